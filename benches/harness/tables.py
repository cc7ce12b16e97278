"""Turns each part's samples into its tables, and sets its figures against their targets."""

import statistics
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from . import PRODUCT
from .install import PEERS
from .kernels import ONE_WORKER, TWO_WORKERS
from .markdown import Figure, Target, micros, number, table, target_table
from .results import Part
from .scenarios import CALLS, RANKING
from .services import SMALL_CALLS_PER_SECOND

# The most that the product's server CPU a call may be, over each peer's.
CPU_TARGETS = {
    "small": {"tonic": 0.6, "grpcio": 0.08},
    "stream": {"tonic": 1.0, "grpcio": 0.03},
    "medium": {"tonic": 0.55, "grpcio": 0.3, "tcp": 2.5},
    "large": {"tonic": 0.5, "grpcio": 0.4, "tcp": 2.0},
}
PEERS_TO_BEAT = ("flight", "triton")


@dataclass(frozen=True)
class Section:
    blocks: list[str]
    targets: list[Target]


def title(contender: str) -> str:
    return PEERS[contender].title if contender in PEERS else contender


def ratio(top: Figure, bottom: Figure) -> Figure:
    return top / bottom if top and bottom else None


def over(combine: Callable[[list[float]], float], figures: Iterable[Figure]) -> Figure:
    measured = [figure for figure in figures if figure is not None]
    return combine(measured) if measured else None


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
    blocks = [target_table(targets), workload_table(part, "Speed over the best peer")]
    if checked := over(mean, speeds(part, "total_seconds").values()):
        blocks.append(
            "With the time to check each request and bind its plan, the mean speed over the best "
            f"peer is {number(checked)}."
        )
    return Section(blocks, targets)


def layouts(part: Part) -> Section:
    speed, name = speeds(part).values(), "Speed over oneDNN's reorder"
    mean, whole = over(statistics.geometric_mean, speed), not part.is_narrowed
    targets = [
        Target(f"{name}, geometric mean", mean, "at least", 1, whole),
        Target(f"{name}, worst workload", over(min, speed), "at least", 1, whole),
    ]
    return Section([target_table(targets), workload_table(part, "Speed over oneDNN")], targets)


def gathers(part: Part) -> Section:
    """The product's time includes checking the indices, as a call to `take` does."""
    return Section([workload_table(part, "Speed over `numpy.take`", "total_seconds")], [])


def scaling(part: Part) -> Section:
    rows = []
    for case in part.cases:
        one, two = (part.median(case, workers, "seconds") for workers in (ONE_WORKER, TWO_WORKERS))
        size = number(part.median(case, ONE_WORKER, "bytes"), 1e-6)
        rows.append([case, size, micros(one), micros(two), number(ratio(one, two))])
    header = ["Workload", "MB", "One worker, µs", "Two workers, µs", "Speed-up"]
    return Section([table(header, rows)], [])


def versus(part: Part, case: str, peer: str, key: str) -> Figure:
    return ratio(part.median(case, PRODUCT, key), part.median(case, peer, key))


def load_cells(part: Part, case: str, contender: str) -> list[str]:
    cpu, rate, p50, p99 = (
        part.median(case, contender, key)
        for key in ("cpu_seconds", "requests_per_second", "p50_seconds", "p99_seconds")
    )
    faults = part.median(case, contender, "page_faults")
    faulted = "" if faults is None else f"{faults:,.0f}"
    return [micros(cpu), faulted, number(rate), micros(p50), micros(p99)]


LOAD_HEADER = [
    "Server CPU a call, µs",
    "Page faults a call",
    "Calls a second",
    "Median, µs",
    "p99, µs",
]


def cpu_target(part: Part, case: str, peer: str) -> Target | None:
    name = f"{CALLS[case].title}: server CPU over {title(peer)}"
    measured = versus(part, case, peer, "cpu_seconds")
    if peer in PEERS_TO_BEAT:
        return Target(name, measured, "under", 1)
    bound = CPU_TARGETS[case].get(peer)
    return Target(name, measured, "at most", bound) if bound else None


def calls(part: Part) -> Section:
    peers = [peer for peer in PEERS if peer in part.versions or peer in part.absent]
    targets, ratios, details = [], [], []
    for case in part.cases:
        cells = [CALLS[case].title]
        for peer in peers:
            if target := cpu_target(part, case, peer):
                targets.append(target)
            cells.append(
                target.cell() if target else number(versus(part, case, peer, "cpu_seconds"))
            )
        ratios.append(cells)
        for name in [PRODUCT, *part.versions]:
            label = CALLS[case].title if name == PRODUCT else ""
            details.append([label, title(name), *load_cells(part, case, name)])
    header = ["Server CPU a call (target)", *(f"over {title(peer)}" for peer in peers)]
    return Section([table(header, ratios), table(["", "Server", *LOAD_HEADER], details)], targets)


def unique(part: Part) -> Section:
    servers = [PRODUCT, *part.versions]
    rows = [[title(server), *load_cells(part, "unique", server)] for server in servers]
    return Section([table(["Server", *LOAD_HEADER], rows)], [])


def latency(part: Part) -> Section:
    lone = versus(part, "lone", "tonic", "p50_seconds")
    tail = ratio(*(part.median("tail", PRODUCT, key) for key in ("p99_seconds", "large_seconds")))
    targets = [
        Target("A lone small call's median, over stock tonic's", lone, "at most", 1.2),
        Target(
            "Small calls' p99 beside large ones, over one large call's time", tail, "under", 0.5
        ),
    ]
    beside = f"{SMALL_CALLS_PER_SECOND:,} small calls a second beside a stream of large ones"
    figures = [
        ("A lone small call, median", "lone", "p50_seconds"),
        ("A lone small call, p99", "lone", "p99_seconds"),
        ("A lone large call on a stream, median", "tail", "large_seconds"),
        (f"{beside}, median", "tail", "p50_seconds"),
        ("The same, p99", "tail", "p99_seconds"),
    ]
    servers = [PRODUCT, *part.versions]
    rows = (
        [label, *(micros(part.median(case, name, key)) for name in servers)]
        for label, case, key in figures
        if case in part.cases
    )
    header = ["", *(f"{title(name)} µs" for name in servers)]
    return Section([target_table(targets), table(header, rows)], targets)


def ranking(part: Part) -> Section:
    numpy = part.median("shared", "numpy", "p50_seconds")
    kernel = part.median("shared", PRODUCT, "kernel_p50_seconds")
    trip = part.median("shared", PRODUCT, "p50_seconds")
    reply, shared = (versus(part, case, "triton", "cpu_seconds") for case in RANKING)
    targets = [
        Target("Kernel time, over NumPy's", ratio(kernel, numpy), "at most", 0.5),
        Target("Round trip with shared memory, over NumPy's", ratio(trip, numpy), "at most", 1.5),
        Target("Server CPU over Triton's, output in a TCP reply", reply, "at most", 0.2),
        Target("Server CPU over Triton's, output in shared memory", shared, "at most", 0.2),
    ]
    rows = [
        ["In process", "NumPy", *load_cells(part, "shared", "numpy")],
        ["", f"{PRODUCT}'s kernel", "", "", "", micros(kernel), ""],
        *(
            [
                RANKING[case].title if name == PRODUCT else "",
                title(name),
                *load_cells(part, case, name),
            ]
            for case, measured in part.cases.items()
            for name in (PRODUCT, "triton")
            if name in measured
        ),
    ]
    return Section([target_table(targets), table(["", "", *LOAD_HEADER], rows)], targets)


def caption(name: str, part: Part) -> str:
    peers = ", ".join(f"{title(peer)} {part.versions[peer]}".strip() for peer in part.versions)
    rounds = "one round" if part.rounds == 1 else f"medians of {part.rounds} interleaved rounds"
    text = f"`python benches/compare.py --parts {name}`: {rounds}"
    text += f", beside {peers}." if peers else "."
    absent = "; ".join(f"{title(peer)} ({why})" for peer, why in part.absent.items())
    return f"{text} Skipped: {absent}." if absent else text
