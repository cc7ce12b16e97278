"""Turns the call parts' samples into tables, and sets their figures against their targets."""

from collections.abc import Callable

from . import BASELINE, PRODUCT
from .figures import Section, ratio, title, versus
from .install import PEERS
from .markdown import Target, micros, number, table, target_table
from .results import Part
from .scenarios import CALLS, RANKING, RECIPE, SERVERS
from .services import SMALL_CALLS_PER_SECOND, TONIC_SERVERS

CPU = "cpu_seconds"
# The most that the product's server CPU a call may be, over each peer's.
CPU_BOUNDS = {
    "tonic-stream": {"tonic": 1.0},
    "small": {"grpcio": 0.08},
    "stream": {"grpcio": 0.03},
    "medium": {"grpcio": 0.3, "tcp": 2.5},
    "large": {"grpcio": 0.4, "tcp": 2.0},
}
PEERS_TO_BEAT = ("tuned", "flight", "triton")
# It shows what a call costs when nothing is remembered, and has no target.
UNIQUE = "tonic-unique"
# These clients are the same for every build, and the product must not cost more than its baseline.
OUTSIDE_CLIENTS = ("grpcio", "ghz")

LOAD_HEADER = [
    "Server CPU a call, µs",
    "Page faults a call",
    "Calls a second",
    "Median, µs",
    "p99, µs",
]


def load_cells(part: Part, case: str, contender: str) -> list[str]:
    cpu, rate, p50, p99 = (
        part.median(case, contender, key)
        for key in ("cpu_seconds", "requests_per_second", "p50_seconds", "p99_seconds")
    )
    faults = part.median(case, contender, "page_faults")
    faulted = "" if faults is None else f"{faults:,.0f}"
    return [micros(cpu), faulted, number(rate), micros(p50), micros(p99)]


def load_table(part: Part, label: Callable[[str], str]) -> str:
    rows = (
        ["" if at else label(case), title(name), *load_cells(part, case, name)]
        for case, measured in part.cases.items()
        for at, name in enumerate(measured)
    )
    return table(["", "", *LOAD_HEADER], rows)


def cpu_target(part: Part, case: str, label: str, peer: str) -> Target | None:
    name, measured = f"{label}: server CPU over {title(peer)}", versus(part, case, peer, CPU)
    if peer == BASELINE:
        is_held = case in CALLS and CALLS[case].client in OUTSIDE_CLIENTS
        return Target(name, measured, "at most", 1) if is_held else None
    if peer in PEERS_TO_BEAT and case != UNIQUE:
        return Target(name, measured, "under", 1)
    bound = CPU_BOUNDS.get(case, {}).get(peer)
    return Target(name, measured, "at most", bound) if bound else None


def has_baseline(part: Part) -> bool:
    return any(BASELINE in measured for measured in part.cases.values())


def cpu_section(part: Part, peers: list[str], label: Callable[[str], str]) -> Section:
    peers = [*peers, BASELINE] if has_baseline(part) else peers
    targets, rows = [], []
    for case in part.cases:
        cells = [label(case), micros(part.median(case, PRODUCT, CPU))]
        for peer in peers:
            if target := cpu_target(part, case, label(case), peer):
                targets.append(target)
            cells.append(target.cell() if target else number(versus(part, case, peer, CPU)))
        rows.append(cells)
    header = ["Server CPU a call (target)", "µs", *(f"over {title(peer)}" for peer in peers)]
    return Section([table(header, rows)], [load_table(part, label)], targets)


def calls(part: Part) -> Section:
    return cpu_section(part, list(reversed(TONIC_SERVERS)), lambda case: CALLS[case].label())


def servers(part: Part) -> Section:
    peers = [peer for peer in PEERS if peer in part.versions or peer in part.absent]
    return cpu_section(part, peers, lambda case: SERVERS[case].title)


def recipe(part: Part) -> Section:
    def over_concat(name: str) -> Target:
        measured = ratio(*(part.median(case, name, CPU) for case in ("lookups", "tiny")))
        return Target("The recipe's server CPU, over a 32-byte concat's", measured, "at most", 2)

    builds = [PRODUCT, BASELINE] if has_baseline(part) else [PRODUCT]
    header = [
        "Server CPU a call (target)",
        "Recipe, µs",
        "32-byte concat, µs",
        "Recipe over concat",
    ]
    rows = (
        [name, *(micros(part.median(case, name, CPU)) for case in RECIPE), over_concat(name).cell()]
        for name in builds
    )
    details = load_table(part, lambda case: RECIPE[case].title)
    return Section([table(header, rows)], [details], [over_concat(PRODUCT)])


def ranking(part: Part) -> Section:
    targets = [
        Target(
            f"{scenario.title}: server CPU over Triton's",
            versus(part, case, "triton", CPU),
            "at most",
            0.2,
        )
        for case, scenario in RANKING.items()
    ]
    details = load_table(part, lambda case: RANKING[case].title)
    return Section([target_table(targets)], [details], targets)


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
    names = list(next(iter(part.cases.values())))
    rows = (
        [label, *(micros(part.median(case, name, key)) for name in names)]
        for label, case, key in figures
        if case in part.cases
    )
    header = ["", *(f"{title(name)} µs" for name in names)]
    return Section([target_table(targets)], [table(header, rows)], targets)
