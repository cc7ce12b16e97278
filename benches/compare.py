"""Runs tensorsplice beside its peers in interleaved rounds, and writes the tables and charts.

    cargo build --release && python benches/compare.py

It needs Linux, Python 3.11, micromamba, Cargo, Go, openssl and a C and C++ compiler, and installs
the peers on first use. A peer that cannot be installed is reported as skipped. A wrong result fails
the run; a missed target does not.
"""

import argparse
import os
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Collection
from pathlib import Path

from harness import ROOT, BenchError, report
from harness.install import PEERS, install
from harness.parts import PARTS
from harness.processes import output_of
from harness.results import Part, Results, describe_hardware
from harness.rounds import Setup


def names_from(known: Collection[str]) -> Callable[[str], list[str]]:
    def names(text: str) -> list[str]:
        chosen = [name for name in text.split(",") if name]
        if unknown := [name for name in chosen if name not in known]:
            raise argparse.ArgumentTypeError(f"{unknown[0]} is none of {', '.join(known)}")
        return chosen

    return names


def between(kind: type[int | float], low: float, high: float) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not low <= kind(text) <= high:
            raise argparse.ArgumentTypeError(f"must be from {low} to {high}")
        return kind(text)

    return number


def path(text: str) -> Path:
    return Path(text).absolute()


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add(
        "--binary",
        type=path,
        default=ROOT / "target/release/tensorsplice",
        metavar="FILE",
        help="default: target/release/tensorsplice",
    )
    add(
        "--baseline",
        type=path,
        metavar="FILE",
        help="another tensorsplice binary, to serve in the same rounds of the call parts; "
        "report.md shows it, and the docs never do",
    )
    for flag, known in (("--parts", PARTS), ("--peers", PEERS)):
        some = f"some of {', '.join(known)}, with commas"
        add(flag, type=names_from(known), default=list(known), metavar="LIST", help=some)
    add(
        "--only",
        type=lambda text: text.split(","),
        default=[],
        metavar="LIST",
        help="workloads and cases, as benches/README.md names them, or patterns such as 'split_*' "
        "and 'grpcio-*', with commas",
    )
    add("--workloads", type=path, metavar="FILE", help="other workloads for the part kernels")
    add(
        "--rounds",
        type=between(int, 1, 100),
        metavar="N",
        help="default: " + ", ".join(f"{plan.rounds} for {name}" for name, plan in PARTS.items()),
    )
    add(
        "--seconds",
        type=between(float, 0.1, 30),
        default=0.4,
        help="how long a server is loaded in each round; large calls get longer "
        "(default: %(default)s)",
    )
    add(
        "--peers-dir",
        type=path,
        default=os.environ.get("BENCH_PEERS_DIR") or ROOT / "target/peers",
        metavar="DIR",
        help="where the peers are installed (default: $BENCH_PEERS_DIR, or target/peers)",
    )
    add(
        "--out",
        type=path,
        default=ROOT / "target/bench",
        metavar="DIR",
        help="where report.md, results.json and the charts go (default: target/bench)",
    )
    add(
        "--docs",
        type=path,
        nargs="?",
        const=ROOT / "docs",
        metavar="DIR",
        help="also rewrite the marked regions of DIR/performance.md, DIR/performance-tables.md and "
        "DIR/../README.md, and put the charts in DIR (default: docs)",
    )
    add("--results", type=path, metavar="FILE", help="report an earlier run's results.json")
    add("--install-only", action="store_true", help="install the peers, and measure nothing")
    arguments = parser.parse_args()
    if arguments.docs and (arguments.only or arguments.workloads):
        parser.error("--docs takes only whole parts, so neither --only nor --workloads")
    return arguments


def install_peers(arguments: argparse.Namespace) -> dict[str, str]:
    """Gives the reason for each peer that will not run."""
    absent = {peer: "not asked for" for peer in PEERS if peer not in arguments.peers}
    needed = {peer for name in arguments.parts for peer in PARTS[name].peers}
    for peer in PEERS:
        if peer in needed and peer not in absent and not install(peer, arguments.peers_dir):
            absent[peer] = "could not be installed"
    return absent


def measure(arguments: argparse.Namespace, scratch: Path) -> Results:
    if not arguments.binary.is_file():
        raise BenchError(f"there is no {arguments.binary}: build it, or give --binary")
    if arguments.baseline and not arguments.baseline.is_file():
        raise BenchError(f"there is no baseline {arguments.baseline}")
    absent, start = install_peers(arguments), time.monotonic()
    setup = Setup(
        arguments.binary,
        arguments.baseline,
        arguments.peers_dir,
        scratch,
        arguments.only,
        arguments.workloads,
        arguments.seconds,
    )
    results, product = Results(), output_of([setup.binary, "--version"]).strip()
    for name in arguments.parts:
        plan = PARTS[name]
        part = Part(
            rounds=arguments.rounds or plan.rounds,
            versions={peer: PEERS[peer].version for peer in plan.peers if peer not in absent},
            absent={peer: absent[peer] for peer in plan.peers if peer in absent},
            is_narrowed=bool(setup.only or (setup.workloads and name == "kernels")),
            product=product,
            hardware=describe_hardware(),
        )
        setup.caveats.clear()
        plan.measure(setup, part)
        if part.cases:
            results.parts[name] = part
            part.hardware = ", ".join([part.hardware, *sorted(setup.caveats)])
            # A failure later on leaves this much to report with --results.
            results.save(arguments.out / "results.json")
            print(f"{name}: done, {time.monotonic() - start:.0f} s into the run", file=sys.stderr)
    if not results.parts:
        raise BenchError("nothing was measured: check --parts, --peers and --only")
    return results


def main(arguments: argparse.Namespace) -> None:
    if arguments.install_only:
        install_peers(arguments)
        return
    arguments.out.mkdir(parents=True, exist_ok=True)
    if arguments.results:
        results = Results.read(arguments.results)
    else:
        with tempfile.TemporaryDirectory(prefix="compare-") as scratch:
            results = measure(arguments, Path(scratch))
    print(report.write_report(results, arguments.out), end="")
    if arguments.docs:
        report.update_docs(results, arguments.docs)


if __name__ == "__main__":
    # The servers are in process groups of their own, so they end only if this unwinds.
    for ending in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(ending, signal.default_int_handler)
    try:
        main(parse_arguments())
    except (BenchError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
