"""oneDNN's concat and reorder, through onednn.cpp, with their primitives made beforehand."""

import ctypes
import math
import sys
import weakref
from ctypes import c_int64, c_void_p
from functools import partial

from kernel_timer import Call, SpliceTimer
from splice_job import Job, Tensor
from worker import answer_each

MAX_RANK = 12
WIDTHS = {"u8": 1, "f16": 2, "bf16": 2, "f32": 4}
LAYOUTS = ["row_major", "nhwc", "nchw8c", "nchw16c"]
CONCAT, REORDER_INTO_WHOLE, REORDER_OUT_OF_WHOLE = range(3)

library = ctypes.CDLL(f"{sys.prefix}/lib/libpeer.so")
library.plan_new.argtypes = [c_int64, c_int64, c_void_p, c_int64]
library.plan_new.restype = c_void_p
library.plan_run.argtypes = library.plan_free.argtypes = [c_void_p]


class Operand(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("type", c_int64),
        ("layout", c_int64),
        ("rank", c_int64),
        ("dims", c_int64 * MAX_RANK),
    )


def operand(tensor: Tensor, dims: list[int], kind: str) -> Operand:
    codes = list(WIDTHS).index(kind), LAYOUTS.index(tensor.layout)
    return Operand(tensor.data.ctypes.data, *codes, len(dims), (c_int64 * MAX_RANK)(*dims))


def as_matrix(tensor: Tensor, axis: int, kind: str) -> Operand:
    columns = math.prod(tensor.shape[axis:]) * tensor.width // WIDTHS[kind]
    return operand(tensor, [math.prod(tensor.shape[:axis]), columns], kind)


def descriptions(job: Job) -> dict[str, tuple[int, list[Operand]]]:
    """Ways to describe the same bytes, each with its axis.

    oneDNN has no 8-byte type, and on many CPUs only a reference kernel for its 2-byte types, so it
    may also see an element as several narrower ones.
    """
    tensors, width = [job.whole, *job.pieces], job.whole.width
    layouts = {tensor.layout for tensor in tensors}
    forms = {
        kind: (job.axis, [operand(tensor, tensor.shape, kind) for tensor in tensors])
        for kind in WIDTHS
        if WIDTHS[kind] == width
    }
    part = "u8" if width < 4 else "f32"
    count = width // WIDTHS[part]
    if layouts == {"row_major"} and (count > 1 or len(job.whole.shape) != 2):
        forms[f"{part} matrices"] = 1, [as_matrix(tensor, job.axis, part) for tensor in tensors]
    elif count > 1 and layouts <= {"row_major", "nhwc"}:
        operands = [operand(tensor, [*tensor.shape, count], part) for tensor in tensors]
        forms[f"{count} x {part}"] = job.axis, operands
    return forms


def methods(job: Job) -> dict[str, Call]:
    kinds = {"reorder": REORDER_INTO_WHOLE if job.is_concat else REORDER_OUT_OF_WHOLE}
    if job.is_concat and len(job.pieces) > 1:
        kinds["concat"] = CONCAT

    calls: dict[str, Call] = {}
    for form, (axis, operands) in descriptions(job).items():
        array = (Operand * len(operands))(*operands)
        for name, kind in kinds.items():
            if plan := library.plan_new(kind, axis, array, len(array)):
                calls[f"{name} of {form}"] = partial(library.plan_run, plan)
                weakref.finalize(job, library.plan_free, plan)
    return calls


if __name__ == "__main__":
    answer_each(SpliceTimer(methods))
