"""Measures the parts that call servers: CPU a call, latency, and the ranking job."""

import json
import sys
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path

from . import PRODUCT, ROOT, BenchError
from .processes import Json, Process, output_of
from .results import Part
from .rounds import Setup, announced, turns
from .scenarios import CALLS, RANKING, Scenario
from .servers import Server, Starter, load_command, report_of

WARM_UP_SECONDS = 0.25
LONE = replace(CALLS["small"], in_flight=1)
UNIQUE = replace(CALLS["stream"], size="unique")
LARGE_STREAM = replace(CALLS["large"], stream=True)
SMALL_CALLS_PER_SECOND = 1000

Contenders = dict[str, Callable[[], Json]]


def race(part: Part, case: str, contenders: Contenders) -> None:
    for number in announced(case, part.rounds):
        for name in turns(list(contenders), number):
            sample = contenders[name]()
            if sample["errors"] or not sample["requests"]:
                raise BenchError(f"{case}: calls to {name} failed: {sample}")
            part.add(case, name, sample)


def warm_and_load(setup: Setup, server: Server) -> Json:
    server.load(WARM_UP_SECONDS)
    faults, cpu = server.process.page_faults(), server.process.cpu_seconds()
    report = server.load(setup.load_seconds)
    cpu, faults = server.process.cpu_seconds() - cpu, server.process.page_faults() - faults
    calls = max(1, report["requests"])
    return report | {"cpu_seconds": cpu / calls, "page_faults": faults / calls}


def race_servers(
    setup: Setup, part: Part, case: str, starter: Starter, measure: Callable[[Setup, Server], Json]
) -> None:
    """Each case has new servers, since an allocator's state depends on the sizes it has seen."""
    if setup.wants(case):
        with starter.running:
            servers = {name: starter.start(name) for name in [PRODUCT, *part.versions]}
            race(part, case, {name: partial(measure, setup, servers[name]) for name in servers})


def measure_calls(setup: Setup, part: Part) -> None:
    for case, scenario in CALLS.items():
        race_servers(setup, part, case, Starter(setup, ExitStack(), scenario), warm_and_load)


def measure_unique(setup: Setup, part: Part) -> None:
    race_servers(setup, part, "unique", Starter(setup, ExitStack(), UNIQUE), warm_and_load)


def small_beside_large(setup: Setup, server: Server) -> Json:
    """Small calls come at a fixed rate, so that those held up by a large one all count."""
    large = warm_and_load(setup, server)
    seconds, idle = setup.load_seconds, server.process.cpu_seconds()
    small = load_command(setup, server.address, CALLS["small"], seconds)
    with Process(load_command(setup, server.address, LARGE_STREAM, seconds + 1)) as streamer:
        streamer.wait_until(
            lambda: server.process.cpu_seconds() - idle > large["cpu_seconds"], "load the server"
        )
        report = report_of([*small, "--rate", SMALL_CALLS_PER_SECOND])
        if streamer.child.poll() is not None:
            raise streamer.failure("ended before the small calls did; is the machine busy?")
        beside = json.loads(streamer.output())
    return report | {"large_seconds": large["p50_seconds"], "large_requests": beside["requests"]}


def measure_latency(setup: Setup, part: Part) -> None:
    race_servers(setup, part, "lone", Starter(setup, ExitStack(), LONE), warm_and_load)
    race_servers(setup, part, "tail", Starter(setup, ExitStack(), LARGE_STREAM), small_beside_large)


def make_tables(setup: Setup) -> Path:
    """They are kept with the peers, since they take 640 MB and some seconds to make."""
    folder = setup.peers_folder / "tables"
    if not all((folder / name).exists() for name in ("item.npy", "author.npy")):
        output_of([*setup.python("numpy", ROOT / "examples/make_tables.py"), folder])
    return folder


def in_process(local: Process, scenario: Scenario, seconds: float) -> Json:
    local.ask(scenario.order(WARM_UP_SECONDS))
    return local.ask(scenario.order(seconds))


def measure_ranking(setup: Setup, part: Part) -> None:
    if "numpy" not in part.versions:
        print("skipping the ranking job, whose tables the peer numpy makes", file=sys.stderr)
        return
    servers = [PRODUCT, *(peer for peer in part.versions if peer != "numpy")]
    for case in filter(setup.wants, RANKING):
        scenario, tables = RANKING[case], make_tables(setup)
        with ExitStack() as running:
            starter = Starter(setup, running, scenario, tables)
            contenders: Contenders = {
                name: partial(warm_and_load, setup, starter.start(name)) for name in servers
            }
            if scenario.shared_memory:
                command = [*setup.python("numpy", "numpy_ranking.py"), tables]
                local = running.enter_context(Process(command))
                local.ask({})
                contenders["numpy"] = partial(in_process, local, scenario, setup.load_seconds)
            race(part, case, contenders)
