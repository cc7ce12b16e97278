"""Times a peer's kernels as `tensorsplice bench` times its own, by the peer's fastest method."""

import functools
import statistics
import sys
import time
from collections.abc import Callable

import numpy as np
from splice_job import Bytes, Job, pages, scramble
from worker import Json

Call = Callable[[], object]
# A peer's ways of doing a job, by name. It has none for a job that it cannot do.
Methods = Callable[[Job], dict[str, Call]]

# The product's pieces lie end to end. Pieces whose size is a power of two then share cache sets,
# which a peer's own allocator might avoid, so each peer may also have them a few lines apart.
GAPS_BYTES = (0, 192)
MAX_CALLS = 201


@functools.lru_cache(maxsize=1)
def copy_buffers(size: int) -> tuple[Bytes, Bytes]:
    source, target = pages(size), pages(size)
    scramble(source)
    return source, target


def median_seconds(
    call: Call, size: int, min_calls: int = 7, seconds: float = 0.1, before: Call = lambda: None
) -> float:
    """A plain copy of `size` bytes comes between calls, and leaves the caches as the product's."""
    source, target = copy_buffers(size)
    times: list[float] = []
    deadline = time.perf_counter() + seconds
    while len(times) < min_calls or (len(times) < MAX_CALLS and time.perf_counter() < deadline):
        before()
        np.copyto(target, source)
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


class SpliceTimer:
    """Tries every method when it first meets a workload. The trial's times are not reported."""

    def __init__(self, methods: Methods) -> None:
        self.methods = methods
        self.fastest: dict[str, tuple[int, str] | None] = {}

    def trial(self, workload: Json) -> tuple[int, str] | None:
        times: dict[tuple[int, str], float] = {}
        for gap in GAPS_BYTES if len(workload["pieces"]) * workload["repeat"] > 1 else (0,):
            job = Job(workload, gap)
            for name, call in self.methods(job).items():
                job.output.fill(0)
                # One call first spares more to a method that is far behind.
                first = median_seconds(call, job.whole.data.size, 1, 0)
                if not job.is_done():
                    print(f"{workload['name']}: {name} is wrong, and is left out", file=sys.stderr)
                elif first < 10 * min(times.values(), default=first):
                    times[gap, name] = median_seconds(call, job.whole.data.size, 3, 0.05)
        return min(times, key=times.__getitem__, default=None)

    def __call__(self, workload: Json) -> Json:
        if workload["name"] not in self.fastest:
            self.fastest[workload["name"]] = self.trial(workload)
        if (fastest := self.fastest[workload["name"]]) is None:
            return {}
        gap, name = fastest
        job = Job(workload, gap)
        call = self.methods(job)[name]
        # The first call faults the output's pages in.
        call()
        seconds = median_seconds(call, job.whole.data.size)
        if not job.is_done():
            sys.exit(f"{workload['name']}: {name} gave a wrong result")
        copy_buffers.cache_clear()
        return {"seconds": seconds, "method": name, "gap_bytes": gap}
