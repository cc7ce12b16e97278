"""A workload's tensors, in the kind of memory that `tensorsplice bench` uses, and their check."""

import itertools
import math
import mmap
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from worker import Json

Bytes = NDArray[np.uint8]

BLOCKS = {"nchw8c": 8, "nchw16c": 16}
WIDTHS_UNKNOWN_TO_NUMPY = {"bfloat16": 2, "float8_e4m3fn": 1, "float8_e5m2": 1}
# A prime, so that no misplaced row or column meets the same bytes again.
NOISE_BYTES = 1_000_003


def pages(size: int) -> Bytes:
    """Zeroed memory, in huge pages where the system gives them."""
    block = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    block.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(block, np.uint8)


def scramble(data: Bytes) -> None:
    """Fills with bytes that are never zero, and are a normal number in every float format."""
    noise = np.random.default_rng(1).integers(256, size=NOISE_BYTES, dtype=np.uint8) & 0xBF | 0x20
    for start in range(0, len(data), NOISE_BYTES):
        data[start : start + NOISE_BYTES] = noise[: len(data) - start]


def element_bytes(dtype: str) -> int:
    return WIDTHS_UNKNOWN_TO_NUMPY.get(dtype) or np.dtype(dtype).itemsize


def raw_dtype(width: int) -> str:
    """One that NumPy moves as fast as any other of its width, and compares byte for byte."""
    return f"u{width}" if width <= 8 else f"V{width}"


def stored_shape(shape: Sequence[int], layout: str) -> list[int]:
    if layout == "row_major":
        return list(shape)
    n, c, h, w = shape
    return [n, h, w, c] if layout == "nhwc" else [n, -(-c // BLOCKS[layout]), h, w, BLOCKS[layout]]


@dataclass(frozen=True)
class Tensor:
    data: Bytes
    shape: list[int]
    layout: str
    width: int

    def elements(self) -> NDArray[Any]:
        """In logical order, as integers. It shares the data unless the layout has blocks."""
        stored = self.data.view(raw_dtype(self.width)).reshape(
            stored_shape(self.shape, self.layout)
        )
        if self.layout == "row_major":
            return stored
        if self.layout == "nhwc":
            return stored.transpose(0, 3, 1, 2)
        n, c, h, w = self.shape
        return stored.transpose(0, 1, 4, 2, 3).reshape(n, -1, h, w)[:, :c]


class Job:
    """A concat of `pieces` into `whole`, or a split of `whole` into `pieces`."""

    def __init__(self, workload: Json, gap_bytes: int) -> None:
        """The pieces lie in one buffer, `gap_bytes` apart."""
        self.is_concat: bool = workload["op"] == "concat"
        self.dtype: str = workload["dtype"]
        width = element_bytes(self.dtype)
        shapes, layout = workload["pieces"] * workload["repeat"], workload["layout"]
        self.axis: int = workload["axis"] % len(shapes[0])
        self.extents: list[int] = [shape[self.axis] for shape in shapes]

        sizes = [math.prod(stored_shape(shape, layout)) * width for shape in shapes]
        starts = list(itertools.accumulate((size + gap_bytes for size in sizes), initial=0))
        parts = pages(starts.pop())
        self.pieces = [
            Tensor(parts[start : start + size], shape, layout, width)
            for start, size, shape in zip(starts, sizes, shapes, strict=True)
        ]
        shape = [*shapes[0][: self.axis], sum(self.extents), *shapes[0][self.axis + 1 :]]
        layout = workload["output_layout"] or layout
        whole = pages(math.prod(stored_shape(shape, layout)) * width)
        self.whole = Tensor(whole, shape, layout, width)
        source, self.output = (parts, whole) if self.is_concat else (whole, parts)
        scramble(source)

    def windows(self) -> list[NDArray[Any]]:
        """Each piece's place in the whole."""
        return np.split(self.whole.elements(), np.cumsum(self.extents[:-1]), self.axis)

    def is_done(self) -> bool:
        pairs = zip(self.pieces, self.windows(), strict=True)
        same = all(np.array_equal(piece.elements(), window) for piece, window in pairs)
        # A copy in the wrong direction would also leave them the same, but zero.
        return same and bool(self.output.any())
