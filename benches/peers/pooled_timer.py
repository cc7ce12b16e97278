"""Times a peer's pooled lookups as `tensorsplice bench` times its own, by its fastest method."""

import statistics
import sys
import time
from collections.abc import Callable

import numpy as np
from kernel_timer import MAX_CALLS, copy_buffers
from pooled_job import Method, PooledJob
from worker import Json

# Lays out a job's tables, and gives the peer's ways of doing it, by name.
Methods = Callable[[PooledJob], dict[str, Method]]

MIN_CALLS, SECONDS = 11, 0.5
# In each heat of a trial, so many of the fastest methods so far make so many calls.
HEATS = ((None, 5), (4, 25))


def time_after_copy(job: PooledJob, method: Method) -> float:
    """The ids are drawn after the plain copy, and so are in the cache as the product's are."""
    source, target = copy_buffers(job.output_bytes)
    np.copyto(target, source)
    return job.time_call(method)


def trial(job: PooledJob, methods: dict[str, Method]) -> str:
    """The methods take turns call by call, so that a slow moment does not choose among them."""
    names = list(methods)
    for entrants, calls in HEATS:
        times: dict[str, list[float]] = {name: [] for name in names[:entrants]}
        for _ in range(calls):
            for name, seconds in times.items():
                seconds.append(time_after_copy(job, methods[name]))
        medians = {name: statistics.median(seconds) for name, seconds in times.items()}
        names = sorted(medians, key=medians.__getitem__)
    for name in names:
        if job.is_right(methods[name]):
            return name
        print(f"{name} is wrong, and is left out", file=sys.stderr)
    sys.exit("the fastest methods all gave a wrong result")


class PooledTimer:
    """Holds a workload's tables only while it is timed, and tries every method when it is new."""

    def __init__(self, methods: Methods) -> None:
        self.methods = methods
        self.fastest: dict[str, str] = {}

    def __call__(self, workload: Json) -> Json:
        job = PooledJob(workload)
        methods = self.methods(job)
        if workload["name"] not in self.fastest:
            self.fastest[workload["name"]] = trial(job, methods)
        name = self.fastest[workload["name"]]
        # The first call faults the output's pages in.
        time_after_copy(job, methods[name])
        times: list[float] = []
        deadline = time.perf_counter() + SECONDS
        while len(times) < MIN_CALLS or (len(times) < MAX_CALLS and time.perf_counter() < deadline):
            times.append(time_after_copy(job, methods[name]))
        if not job.is_right(methods[name]):
            sys.exit(f"{workload['name']}: {name} gave a wrong result")
        return {"seconds": statistics.median(times), "method": name}
