#!/usr/bin/env python3
"""Runs ghz scenarios against a running server, and prints a Markdown table.

It exits with status 1 if any request failed, which ghz by itself does not.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
import tomllib
import urllib.request
from collections import Counter
from pathlib import Path

HERE = Path(__file__).resolve().parent
SCHEMA = HERE.parents[1] / "proto/tensorsplice/v1/tensorsplice.proto"
# Each scenario's tags, by its name.
SCENARIOS = {
    path.stem: tomllib.loads(path.read_text())["tags"] for path in sorted(HERE.glob("*.toml"))
}
USUAL = [name for name, tags in SCENARIOS.items() if "optional" not in tags]
REQUEST_COUNT = re.compile(r'^tensorsplice_requests_total\{.*code="(\w+)".*\} (\d+)$', re.MULTILINE)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, epilog="Arguments after -- go to ghz: -- --total 100 --concurrency 4"
    )
    add = parser.add_argument
    choices = f"of {', '.join(SCENARIOS)}; default {', '.join(USUAL)}"
    add("scenarios", nargs="*", metavar="SCENARIO", help=choices)
    add("--server", default="127.0.0.1:50051", metavar="HOST:PORT", help="default %(default)s")
    add(
        "--metrics",
        action="append",
        metavar="HOST:PORT",
        help="the server's metrics, once for each replica: ghz cannot see a request fail within a "
        "stream, and they can. The default is 127.0.0.1:9464 if --server is the default too",
    )
    add("--schema", action="store_true", help="read the .proto file rather than use reflection")
    add("--binary", default="tensorsplice", help="the program that makes the payloads")
    add("--ids-below", metavar="N", help="the bound on the ranking and pooled scenarios' ids")
    # Not ghz's own --max-duration, which in 0.121 makes it ignore --total.
    add("--time-limit", type=int, default=300, metavar="SECONDS", help="for each; default 300")
    words = sys.argv[1:]
    split = words.index("--") if "--" in words else len(words)
    arguments = parser.parse_args(words[:split])
    arguments.ghz = words[split + 1 :]
    if unknown := sorted(set(arguments.scenarios) - set(SCENARIOS)):
        parser.error(f"no scenario {unknown[0]}; there are {', '.join(SCENARIOS)}")
    if not arguments.metrics and arguments.server == parser.get_default("server"):
        arguments.metrics = ["127.0.0.1:9464"]
    return arguments


def requests_by_code(addresses: list[str]) -> Counter[str]:
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    counts: Counter[str] = Counter()
    for address in addresses:
        try:
            with direct.open(f"http://{address}/metrics", timeout=10) as page:
                text = page.read().decode()
        except OSError as error:
            sys.exit(f"cannot read the metrics at {address}: {error}")
        for code, count in REQUEST_COUNT.findall(text):
            counts[code] += int(count)
    return counts


def call(command: list[str], seconds: int) -> bytes:
    try:
        return subprocess.run(command, stdout=subprocess.PIPE, check=True, timeout=seconds).stdout
    except subprocess.TimeoutExpired:
        sys.exit(f"{command[0]} was still running at --time-limit")
    except FileNotFoundError:
        sys.exit(f"{command[0]} is not installed, or not on PATH")
    except subprocess.CalledProcessError as error:
        sys.exit(f"{command[0]} ended with status {error.returncode}")


def run_ghz(scenario: Path, tags: dict[str, str], arguments: argparse.Namespace) -> bytes:
    """Makes the scenario's payload, and returns ghz's report in JSON."""
    with tempfile.TemporaryDirectory() as folder:
        file = f"{folder}/{scenario.stem}.bin"
        payload = [arguments.binary, "payload", tags["payload"], "-o", file]
        if "stream" in tags:
            payload += ["--stream", tags["stream"]]
        if ids_below := arguments.ids_below or tags.get("ids-below"):
            payload += ["--ids-below", ids_below]
        call(payload, arguments.time_limit)
        ghz = ["ghz", "--config", str(scenario), "--binary-file", file, "--format", "json"]
        if arguments.schema:
            ghz += ["--proto", str(SCHEMA)]
        return call([*ghz, *arguments.ghz, arguments.server], arguments.time_limit)


def measure(name: str, arguments: argparse.Namespace) -> bool:
    """Prints one scenario's row, and says whether all its requests succeeded."""
    scenario, tags = HERE / f"{name}.toml", SCENARIOS[name]
    before = requests_by_code(arguments.metrics or [])
    report = json.loads(run_ghz(scenario, tags, arguments))
    counted = requests_by_code(arguments.metrics or []) - before

    per_call = int(tags.get("stream", 1))
    sent = report["count"] * per_call
    succeeded = report["statusCodeDistribution"].get("OK", 0) * per_call
    if arguments.metrics:
        succeeded = min(succeeded, counted["OK"])
    # Other callers' requests can make up the count of successes, so a stream needs no failures too.
    failed = max(sent - succeeded, counted.total() - counted["OK"] if per_call > 1 else 0)
    unseen = per_call > 1 and not arguments.metrics and not failed

    latency = {at["percentage"]: at["latency"] for at in report["latencyDistribution"] or []}
    rate = report["rps"] * per_call
    cells = [name, report["options"]["concurrency"], f"{sent:,}", f"{rate:,.0f}"]
    cells += [f"{latency[at] / 1e6:.2f}" if at in latency else "" for at in (50, 99)]
    cells.append("unknown without --metrics" if unseen else f"{failed:,}")
    print("|", " | ".join(map(str, cells)), "|", flush=True)
    if failed:
        for message, count in Counter(report["errorDistribution"]).most_common(3):
            print(f"{name}: {count} x {message}", file=sys.stderr)
        if arguments.metrics:
            print(f"{name}: the server counted {dict(counted)}", file=sys.stderr)
    return sent > 0 and not failed


def main() -> int:
    arguments = parse_arguments()
    print("| Scenario | Calls at once | Requests | Requests/s | p50, ms | p99, ms | Failed |")
    print("|---|--:|--:|--:|--:|--:|--:|", flush=True)
    passed = [measure(name, arguments) for name in arguments.scenarios or USUAL]
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
