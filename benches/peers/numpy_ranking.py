"""Times the ranking job in process: `numpy_ranking.py TABLES`."""

import statistics
import sys
import time
from functools import partial
from pathlib import Path

from ranking import CALLS_PER_CHECK, Ranking
from worker import Json, answer_each


def time_calls(job: Ranking, order: Json) -> Json:
    times: list[float] = []
    deadline = time.perf_counter() + order["seconds"]
    while len(times) < order["count"] and time.perf_counter() < deadline:
        for _ in range(CALLS_PER_CHECK):
            inputs = job.draw()
            start = time.perf_counter()
            features = job.assemble(*inputs)
            times.append(time.perf_counter() - start)
        if features.tobytes() != job.expected(*inputs):
            sys.exit("the ranking job gave a wrong result")
    return {"requests": len(times), "errors": 0, "p50_seconds": statistics.median(times)}


if __name__ == "__main__":
    answer_each(partial(time_calls, Ranking(Path(sys.argv[1]))))
