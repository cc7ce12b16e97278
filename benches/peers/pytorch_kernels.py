"""PyTorch's concat and split on one thread, into outputs that already exist."""

import torch
from kernel_timer import Call, SpliceTimer
from splice_job import Job
from worker import answer_each


def methods(job: Job) -> dict[str, Call]:
    if {job.whole.layout, job.pieces[0].layout} != {"row_major"}:
        return {}
    # Its fast paths depend on the dtype, so it gets the workload's own. Random bytes are no bools.
    dtype = torch.uint8 if job.dtype == "bool" else getattr(torch, job.dtype)
    whole, *pieces = (
        torch.from_numpy(tensor.data).view(dtype).view(tensor.shape)
        for tensor in [job.whole, *job.pieces]
    )
    extents, axis = job.extents, job.axis
    windows = list(whole.split(extents, axis))
    if job.is_concat:
        return {
            "cat": lambda: torch.cat(pieces, axis, out=whole),
            "foreach_copy": lambda: torch._foreach_copy_(windows, pieces),
        }
    return {
        "split_copy": lambda: torch.split_with_sizes_copy(whole, extents, axis, out=pieces),
        "foreach_copy": lambda: torch._foreach_copy_(pieces, windows),
    }


if __name__ == "__main__":
    torch.set_num_threads(1)
    with torch.inference_mode():
        answer_each(SpliceTimer(methods))
