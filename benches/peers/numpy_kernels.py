"""NumPy's concat, split and gather, into outputs that already exist."""

import math
import sys
from functools import partial

import numpy as np
from kernel_timer import Call, SpliceTimer, median_seconds
from splice_job import Job, element_bytes, pages, raw_dtype, scramble
from worker import Json, answer_each


def methods(job: Job) -> dict[str, Call]:
    if {job.whole.layout, job.pieces[0].layout} != {"row_major"}:
        return {}
    whole, pieces = job.whole.elements(), [piece.elements() for piece in job.pieces]
    targets, sources = (job.windows(), pieces) if job.is_concat else (pieces, job.windows())
    pairs = list(zip(targets, sources, strict=True))

    def assign() -> None:
        for target, source in pairs:
            target[...] = source

    if job.is_concat:
        return {"assign": assign, "concatenate": lambda: np.concatenate(pieces, job.axis, whole)}
    return {"assign": assign}


def time_gather(workload: Json) -> Json:
    """Fresh rows for each call. "raise" buffers the output, and "clip" refuses no index."""
    (shape,), rows, width = workload["pieces"], workload["rows"], element_bytes(workload["dtype"])
    dtype = raw_dtype(width)
    row_bytes, rng = math.prod(shape[1:]) * width, np.random.default_rng()
    source, target = pages(shape[0] * row_bytes), pages(rows * row_bytes)
    scramble(source)
    table, out = source.view(dtype).reshape(shape), target.view(dtype).reshape(rows, *shape[1:])
    index = np.empty(rows, np.int64)

    def draw() -> None:
        index[:] = rng.integers(len(table), size=rows)

    times = {}
    for mode in ("raise", "clip"):
        take = partial(table.take, index, axis=0, out=out, mode=mode)
        times[mode] = median_seconds(take, out.nbytes, min_calls=21, before=draw)
        if out.tobytes() != table[index].tobytes():
            sys.exit(f"{workload['name']}: take gave a wrong result")
    seconds, fastest = min((seconds, mode) for mode, seconds in times.items())
    return {"seconds": seconds, "method": f"take, {fastest}"}


if __name__ == "__main__":
    splice = SpliceTimer(methods)
    answer_each(lambda work: time_gather(work) if work["op"] == "gather_rows" else splice(work))
