"""Turns the kernel parts' samples into tables, and sets their figures against their targets."""

import statistics

from . import PRODUCT
from .figures import Section, over, ratio, title
from .kernels import ONE_WORKER, TWO_WORKERS
from .markdown import Figure, Target, micros, number, table, target_table
from .results import Part


def speeds(part: Part, key: str = "seconds") -> dict[str, Figure]:
    """For each workload, the product's speed over that of the best peer."""
    return {
        case: ratio(
            over(min, (part.median(case, peer, "seconds") for peer in part.versions)),
            part.median(case, PRODUCT, key),
        )
        for case in part.cases
    }


def over_memcpy(part: Part, case: str, key: str = "seconds") -> Figure:
    return ratio(part.median(case, PRODUCT, key), part.median(case, PRODUCT, "memcpy_seconds"))


def workload_table(part: Part, speed_title: str, key: str = "seconds") -> str:
    peers = [f"{title(peer)} µs" for peer in part.versions]
    header = ["Workload", "MB", "memcpy µs", f"{PRODUCT} µs", *peers]
    rows = (
        [
            case,
            number(part.median(case, PRODUCT, "bytes"), 1e-6),
            micros(part.median(case, PRODUCT, "memcpy_seconds")),
            micros(part.median(case, PRODUCT, key)),
            *(micros(part.median(case, peer, "seconds")) for peer in part.versions),
            number(over_memcpy(part, case, key)),
            number(speed),
        ]
        for case, speed in speeds(part, key).items()
    )
    return table([*header, "Time over memcpy's", speed_title], rows)


def kernels(part: Part) -> Section:
    mean, speed = statistics.geometric_mean, speeds(part).values()
    whole = not (part.is_narrowed or part.absent)
    copies = over(mean, (over_memcpy(part, case) for case in part.cases))
    targets = [
        Target(
            "Speed over the best peer, geometric mean", over(mean, speed), "at least", 1.5, whole
        ),
        Target(
            "Speed over the best peer, worst workload", over(min, speed), "at least", 0.85, whole
        ),
        Target("Time over memcpy's, geometric mean", copies, "at most", 1.5, not part.is_narrowed),
    ]
    summary = [target_table(targets)]
    if checked := over(mean, speeds(part, "total_seconds").values()):
        summary.append(
            "With the time to check each request and bind its plan, the mean speed over the best "
            f"peer is {number(checked)}."
        )
    return Section(summary, [workload_table(part, "Speed over the best peer")], targets)


def layouts(part: Part) -> Section:
    speed, name = speeds(part).values(), "Speed over oneDNN's reorder"
    mean, whole = over(statistics.geometric_mean, speed), not part.is_narrowed
    targets = [
        Target(f"{name}, geometric mean", mean, "at least", 1, whole),
        Target(f"{name}, worst workload", over(min, speed), "at least", 1, whole),
    ]
    return Section([target_table(targets)], [workload_table(part, "Speed over oneDNN")], targets)


def gathers(part: Part) -> Section:
    """The product's time includes checking the indices, as a call to `take` does."""
    speed, name = speeds(part, "total_seconds").values(), "Speed over `numpy.take`"
    worst, best = over(min, speed), over(max, speed)
    summary = f"{name}: {f'from {number(worst)} to {number(best)}' if best else 'not measured'}."
    return Section([summary], [workload_table(part, name, "total_seconds")], [])


def scaling(part: Part) -> Section:
    rows = []
    for case in part.cases:
        one, two = (part.median(case, workers, "seconds") for workers in (ONE_WORKER, TWO_WORKERS))
        size = number(part.median(case, ONE_WORKER, "bytes"), 1e-6)
        rows.append([case, size, micros(one), micros(two), number(ratio(one, two))])
    header = ["Workload", "MB", "One worker, µs", "Two workers, µs", "Speed-up"]
    return Section([table(header, rows)], [], [])
