"""Measures the parts that call servers."""

import json
import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

from . import BenchError
from .clients import Client, connect, load_command, report_of
from .fixtures import EXAMPLE_RECIPES, lookup_files, ranking_tables
from .processes import Json, Process
from .results import Part
from .rounds import Setup, announced, turns
from .scenarios import (
    CALLS,
    IN_PROCESS,
    IN_REPLY,
    LATENCY,
    RANKING,
    RECIPE,
    SERVERS,
    SMALL,
    TRIPS,
    Scenario,
)
from .servers import Starter

WARM_UP_SECONDS = 0.1
SMALL_CALLS_PER_SECOND = 1000
TONIC_SERVERS = ("tonic", "tuned")

# What takes one sample, by case and contender.
Entries = dict[tuple[str, str], Callable[[], Json]]


def race(title: str, part: Part, entries: Entries) -> None:
    for number in announced(title, part.rounds if entries else 0):
        for case, name in turns(list(entries), number):
            sample = entries[case, name]()
            if sample["errors"] or not sample["requests"]:
                raise BenchError(f"{case}: calls to {name} failed: {sample}")
            part.add(case, name, sample)


def usual_calls(scenario: Scenario, report: Json) -> float:
    """How many calls of the usual size the load came to.

    A round has too few medium or large calls for their random sizes to even out. Their cost
    follows their bytes, so they are counted by those.
    """
    if scenario.vary_batch and scenario.size in ("medium", "large"):
        return float(report["bytes_per_second"] * report["seconds"] / scenario.message_bytes())
    return float(report["requests"])


def warm_and_load(setup: Setup, client: Client) -> Json:
    process, factor = client.server.process, client.scenario.time_factor
    client.load(WARM_UP_SECONDS * factor)
    faults, cpu = process.page_faults(), process.cpu_seconds()
    report = client.load(setup.load_seconds * factor)
    cpu, faults = process.cpu_seconds() - cpu, process.page_faults() - faults
    calls = usual_calls(client.scenario, report) or 1
    return report | {"cpu_seconds": cpu / calls, "page_faults": faults / calls}


def race_servers(
    part: Part,
    case: str,
    starter: Starter,
    peers: list[str],
    measure: Callable[[Setup, Client], Json] = warm_and_load,
) -> None:
    """Each case has new servers, since an allocator's state depends on the sizes it has seen."""
    setup = starter.setup
    if not setup.wants(case):
        return
    with starter.running as running:
        entries: Entries = {}
        for server in starter.start_all(peers):
            client = connect(setup, running, server, starter.scenario)
            entries[case, server.name] = partial(measure, setup, client)
        race(case, part, entries)


def entries_for(starter: Starter, scenarios: dict[str, Scenario]) -> Entries:
    """Cases that are compared with each other share their rounds, and one server of each build."""
    setup, entries = starter.setup, Entries()
    for server in starter.start_all([]):
        for case in filter(setup.wants, scenarios):
            client = connect(setup, starter.running, server, scenarios[case])
            entries[case, server.name] = partial(warm_and_load, setup, client)
    return entries


def has(part: Part, title: str, *needed: str) -> bool:
    if absent := [peer for peer in needed if peer not in part.versions]:
        print(f"skipping {title}, which needs the peer {absent[0]}", file=sys.stderr)
    return not absent


def measure_calls(setup: Setup, part: Part) -> None:
    peers = [peer for peer in TONIC_SERVERS if peer in part.versions]
    for case, scenario in CALLS.items():
        if scenario.client == "tonic" or has(part, case, scenario.client):
            race_servers(part, case, Starter(setup, ExitStack(), scenario), peers)


def measure_servers(setup: Setup, part: Part) -> None:
    for case, scenario in SERVERS.items():
        race_servers(part, case, Starter(setup, ExitStack(), scenario), list(part.versions))


def small_beside_large(setup: Setup, client: Client) -> Json:
    """Small calls come at a fixed rate, so that those held up by a large one all count."""
    large, server = warm_and_load(setup, client), client.server
    seconds, idle = setup.load_seconds, server.process.cpu_seconds()
    small = load_command(setup, server, SMALL, seconds)
    with Process(load_command(setup, server, client.scenario, seconds + 1)) as streamer:
        streamer.wait_until(
            lambda: server.process.cpu_seconds() - idle > large["cpu_seconds"], "load the server"
        )
        report = report_of([*small, "--rate", SMALL_CALLS_PER_SECOND])
        if streamer.child.poll() is not None:
            raise streamer.failure("ended before the small calls did; is the machine busy?")
        beside = json.loads(streamer.output())
    return report | {"large_seconds": large["p50_seconds"], "large_requests": beside["requests"]}


def measure_latency(setup: Setup, part: Part) -> None:
    for case, measure in (("lone", warm_and_load), ("tail", small_beside_large)):
        starter = Starter(setup, ExitStack(), LATENCY[case])
        race_servers(part, case, starter, list(part.versions), measure)


def measure_recipe(setup: Setup, part: Part) -> None:
    if any(map(setup.wants, RECIPE)) and has(part, "the recipe", "grpcio"):
        with ExitStack() as running:
            starter = Starter(setup, running, RECIPE["lookups"], *lookup_files(setup))
            race("recipe", part, entries_for(starter, RECIPE))


def measure_ranking(setup: Setup, part: Part) -> None:
    if has(part, "the ranking job", "numpy"):
        peers = [peer for peer in part.versions if peer != "numpy"]
        for case in filter(setup.wants, RANKING):
            tables = ranking_tables(setup)
            starter = Starter(setup, ExitStack(), RANKING[case], tables, EXAMPLE_RECIPES)
            race_servers(part, case, starter, peers)


def in_process(local: Process, scenario: Scenario, seconds: float) -> Json:
    local.ask(scenario.order(WARM_UP_SECONDS))
    return local.ask(scenario.order(seconds))


def measure_trips(setup: Setup, part: Part) -> None:
    if not (any(map(setup.wants, TRIPS | IN_PROCESS)) and has(part, "trips", "numpy", "grpcio")):
        return
    tables = ranking_tables(setup)
    with ExitStack() as running:
        entries = entries_for(Starter(setup, running, IN_REPLY, tables, EXAMPLE_RECIPES), TRIPS)
        local = running.enter_context(Process([*setup.python("numpy", "numpy_ranking.py"), tables]))
        local.ask({})
        for case in filter(setup.wants, IN_PROCESS):
            entries[case, "numpy"] = partial(
                in_process, local, IN_PROCESS[case], setup.load_seconds
            )
        race("trips", part, entries)
