"""PyTorch's `embedding_bag` for each table and the join, on one thread and on huge pages."""

import itertools
from collections.abc import Callable
from functools import partial

import torch
from pooled_job import Method, PooledJob
from pooled_timer import PooledTimer
from pytorch_bags import Lookups, Tensors, huge_output, inputs_as, lay_out, lookups_for
from splice_job import pages
from worker import answer_each

Join = Callable[[Tensors, torch.Tensor], object]


def joins(job: PooledJob, output: torch.Tensor) -> dict[str, Join]:
    windows = list(output.split([*job.widths, job.dense], 1))
    ways: dict[str, Join] = {
        "cat": lambda sums, dense: torch.cat([*sums, dense], 1, out=output),
        "foreach_copy": lambda sums, dense: torch._foreach_copy_(windows, [*sums, dense]),
    }
    if job.dtype != "float16":
        return ways
    # cat has a fast path only for inputs of the output's dtype.
    left, right = output.split([sum(job.widths), job.dense], 1)
    halves = torch.empty(left.shape, dtype=torch.float16)

    def cat_then_cast(sums: Tensors, dense: torch.Tensor) -> None:
        left.copy_(torch.cat(sums, 1, out=halves))
        right.copy_(dense)

    def cast_then_cat(sums: Tensors, dense: torch.Tensor) -> None:
        torch.cat([*(each.float() for each in sums), dense], 1, out=output)

    return ways | {"cat then cast": cat_then_cast, "cast then cat": cast_then_cat}


def methods(job: PooledJob) -> dict[str, Method]:
    tables, output = lay_out(job, pages), huge_output(job)
    modes = {"eager": lookups_for(job), "scripted": torch.jit.script(lookups_for(job))}

    def method(lookups: Lookups, join: Join, id_dtype: str, has_last: bool) -> Method:
        def run(ids: Tensors, offsets: Tensors, dense: torch.Tensor) -> torch.Tensor:
            join(lookups(tables, ids, offsets, has_last), dense)
            return output

        return Method(partial(inputs_as, id_dtype, has_last), run)

    choices = itertools.product(
        modes.items(), joins(job, output).items(), ("int32", "int64"), (True, False)
    )
    return {
        f"{mode}, {way}, {ids}, include_last_offset={last}": method(lookups, join, ids, last)
        for (mode, lookups), (way, join), ids, last in choices
    }


if __name__ == "__main__":
    torch.set_num_threads(1)
    with torch.inference_mode():
        answer_each(PooledTimer(methods))
