"""Runs the fuzz targets, starting from the conformance cases.

    python fuzz/campaign.py [--seconds 600] [TARGET ...]

Needs a nightly Rust, cargo-fuzz and buf. A failing input is left under fuzz/artifacts.
"""

import argparse
import json
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import Any

FUZZ = Path(__file__).resolve().parent
TARGETS = ["prescan", "request", "stream"]
SEEDS_PER_FILE = 32


def seed_requests() -> Iterator[dict[str, Any]]:
    for path in sorted((FUZZ.parent / "tests" / "conformance").glob("*.jsonl")):
        lines = path.read_text().splitlines()
        for line in lines[:: 1 + len(lines) // SEEDS_PER_FILE]:
            request = json.loads(line)["request"]
            yield request
            yield as_program(request)


def as_program(request: dict[str, Any]) -> dict[str, Any]:
    """The request's op, with its first output joined to itself and cut again."""
    given = request.get("inputs", [])
    inputs = [tensor | {"name": f"i{at}"} for at, tensor in enumerate(given)]
    steps = [
        {"op": request["op"], "inputs": [tensor["name"] for tensor in inputs], "outputs": ["a"]},
        {"op": {"concat": {"axis": -1}}, "inputs": ["a", "a"], "outputs": ["b"]},
        {"op": {"split": {"sections": [1, -1]}}, "inputs": ["b"], "outputs": ["c", "d"]},
    ]
    return {"inputs": inputs, "program": {"steps": steps, "outputs": ["d", "a"]}}


def seed(target: str) -> None:
    corpus = FUZZ / "corpus" / target
    # The stream's target reads its input as a script, which random bytes already are.
    if target == "stream" or corpus.exists():
        return
    corpus.mkdir(parents=True)
    kind = "RunRequest" if target == "request" else "StreamRequest"
    for number, request in enumerate(seed_requests()):
        message = request if target == "request" else {"id": number, "run": request}
        convert = ["buf", "convert", "--type", f"tensorsplice.v1.{kind}", "--from", "-#format=json"]
        convert += ["--to", f"{corpus / str(number)}#format=binpb"]
        subprocess.run(convert, input=json.dumps(message), text=True, check=True, cwd=FUZZ.parent)


def main() -> None:
    parser = argparse.ArgumentParser(description="Run the fuzz targets.")
    parser.add_argument("targets", nargs="*", default=TARGETS, metavar="TARGET")
    parser.add_argument("--seconds", type=int, default=600, help="for each target")
    arguments = parser.parse_args()
    for target in arguments.targets:
        seed(target)
        limits = [f"-max_total_time={arguments.seconds}", "-timeout=10", "-max_len=1024"]
        limits += ["-len_control=20"]
        command = ["cargo", "+nightly", "fuzz", "run", "--codegen-units=16", target, "--", *limits]
        subprocess.run(command, check=True, cwd=FUZZ.parent)


if __name__ == "__main__":
    main()
