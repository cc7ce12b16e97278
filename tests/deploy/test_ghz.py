"""Runs each ghz scenario briefly, through deploy/ghz/run.py."""

import sys

import pytest
from programs import BINARY, DEPLOY, PATIENCE_SECONDS, TABLE_ROWS, Server, need, run, total

CALLS = 32
AUTHORS = TABLE_ROWS // 2
POOLED_OUTPUT_BYTES = 256 * 1677 * 4
REQUESTS = {
    "large": CALLS,
    "medium": CALLS,
    "ranking": CALLS,
    "small": CALLS,
    "stream": CALLS * 256,
}


def run_scenarios(server, *arguments, check=True):
    """Returns how the script ended, and each scenario's requests and failures from its table."""
    need("ghz")
    done = run(
        *(sys.executable, DEPLOY / "ghz/run.py", "--binary", BINARY, *arguments),
        *("--server", server.address, "--metrics", server.metrics, "--ids-below", AUTHORS),
        *("--time-limit", PATIENCE_SECONDS // 2, "--", "--total", CALLS),
        check=check,
    )
    rows = [line.strip("| ").split(" | ") for line in done.stdout.replace(",", "").splitlines()[2:]]
    return done, {row[0]: (int(row[2]), int(row[-1])) for row in rows}


@pytest.mark.parametrize("flags", [[], ["--schema"]], ids=["reflection", "schema"])
def test_every_usual_scenario_runs_with_no_errors(processes, catalog, flags):
    server = Server(processes, "--device", "cpu", *catalog)
    _, table = run_scenarios(server, *flags)
    assert table == {name: (count, 0) for name, count in REQUESTS.items()}
    assert server.requests() == sum(REQUESTS.values())
    assert total(server.page(), "tensorsplice_missing_ids_total") == 0


@pytest.mark.parametrize("flags", [[], ["--schema"]], ids=["reflection", "schema"])
def test_the_pooled_scenario_runs_when_named(processes, pooled_catalog, flags):
    server = Server(processes, "--device", "cpu", *pooled_catalog)
    _, table = run_scenarios(server, "pooled", *flags)
    assert table == {"pooled": (CALLS, 0)}
    assert total(server.page(), "tensorsplice_moved_bytes_total") == CALLS * POOLED_OUTPUT_BYTES


def test_failed_calls_fail_the_script(processes):
    done, table = run_scenarios(Server(processes, "--device", "cpu"), "ranking", check=False)
    assert (done.returncode, table) == (1, {"ranking": (CALLS, CALLS)})
    assert "NotFound" in done.stderr


def test_requests_that_fail_within_a_stream_fail_the_script(processes, stand_in):
    # A GPU with no room for any job refuses each request, and the stream still ends with OK.
    server = Server(processes, "--device", "cuda", "--device-memory", "1KiB", env=stand_in)
    done, table = run_scenarios(server, "stream", check=False)
    assert (done.returncode, table) == (1, {"stream": (CALLS * 256, CALLS * 256)})
    assert "rpc error" not in done.stderr
