"""Measures the parts that use no network: `tensorsplice bench` beside the kernel peers."""

import json
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from . import PRODUCT, ROOT, BenchError
from .processes import Command, Json, Process, output_of
from .results import Part
from .rounds import Setup, announced, turns

SUITES = ROOT / "benches/workloads"
DEFAULTS: Json = {"axis": 0, "repeat": 1, "layout": "row_major", "output_layout": None, "batch": 1}
SCALED_WORKLOAD = "concat_wide"
ONE_WORKER, TWO_WORKERS = "one worker", "two workers"

Contenders = dict[str, Callable[[Json], Json]]


def read(file: Path) -> list[Json]:
    try:
        workloads = [DEFAULTS | workload for workload in json.loads(file.read_text("utf-8-sig"))]
        names = {workload["name"] for workload in workloads}
    except (KeyError, TypeError, ValueError) as error:
        raise BenchError(f"{file} is not a list of named workloads: {error}") from None
    if len(names) < len(workloads):
        raise BenchError(f"{file} has two workloads of one name")
    return workloads


def time_product(setup: Setup, threads: int, workload: Json) -> Json:
    file = setup.scratch / "workload.json"
    file.write_text(json.dumps([workload]))
    command: Command = [setup.binary, "bench", "--json", "--threads", threads, "--workloads", file]
    timing = json.loads(output_of(command))
    return {key: timing[key] for key in ("bytes", "seconds", "total_seconds", "memcpy_seconds")}


def time_peer(peer: str, worker: Process, workload: Json) -> Json:
    """The sample is empty where the peer has no such op."""
    ops = ["concat", "split", *(["gather_rows"] if peer == "numpy" else [])]
    return worker.ask(workload) if workload["op"] in ops and workload["batch"] == 1 else {}


def race(title: str, part: Part, workloads: list[Json], contenders: Contenders) -> None:
    """The contenders take turns at each workload, so that they meet the machine in one mood."""
    for number in announced(title, part.rounds if workloads else 0):
        for workload in workloads:
            for name in turns(list(contenders), number):
                part.add(workload["name"], name, contenders[name](workload))


def race_peers(title: str, setup: Setup, part: Part, workloads: list[Json]) -> None:
    workloads = [workload for workload in workloads if setup.wants(workload["name"])]
    contenders: Contenders = {PRODUCT: partial(time_product, setup, 1)}
    with ExitStack() as running:
        for peer in part.versions if workloads else ():
            worker = running.enter_context(Process(setup.python(peer, f"{peer}_kernels.py")))
            contenders[peer] = partial(time_peer, peer, worker)
            # Its imports must be over before anything is timed.
            worker.ask({})
        race(title, part, workloads, contenders)


def measure_kernels(setup: Setup, part: Part) -> None:
    race_peers("kernels", setup, part, read(setup.workloads or SUITES / "splice.json"))


def measure_shapes(setup: Setup, part: Part) -> None:
    race_peers("shapes", setup, part, read(SUITES / "shapes.json"))


def measure_layouts(setup: Setup, part: Part) -> None:
    race_peers("layouts", setup, part, read(SUITES / "layouts.json"))


def measure_gathers(setup: Setup, part: Part) -> None:
    gathers = [each for each in read(SUITES / "rows.json") if each["op"] == "gather_rows"]
    race_peers("gathers", setup, part, gathers)


def measure_scaling(setup: Setup, part: Part) -> None:
    large = [each for each in read(SUITES / "splice.json") if each["name"] == SCALED_WORKLOAD]
    contenders: Contenders = {
        ONE_WORKER: partial(time_product, setup, 1),
        TWO_WORKERS: partial(time_product, setup, 2),
    }
    race("scaling", part, large if setup.wants(SCALED_WORKLOAD) else [], contenders)
