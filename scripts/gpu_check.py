"""The whole check of the CUDA backend on a machine with a GPU.

    python scripts/gpu_check.py path/to/tensorsplice

It needs only this checkout, the binary and PyTorch, and ends within five minutes. Each part runs in
a process of its own, under a time limit, and passes, fails or is skipped by itself. The exit status
is 1 if any failed. Speed is reported against the targets, and never fails a part.
It uses the first GPU of CUDA_VISIBLE_DEVICES.
"""

import argparse
import importlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path

from gpu_checks import Failed, Setup, Skipped

# Each part's module and function. This process imports none of them, and never loads the driver.
CHECKS = {
    "driver": "driver.describe",
    "selftest": "selftest.plain",
    "huge": "selftest.huge",
    "memcheck": "selftest.memcheck",
    "racecheck": "selftest.racecheck",
    "synccheck": "selftest.synccheck",
    "conformance": "conformance.check",
    "killed": "killed.check",
    "client": "client.check",
}
TIMED = {"pooled": "pooled.check", "benchmark": "benchmark.measure", "pytorch": "peer.measure"}
PARTS = CHECKS | TIMED
# The parts that run together, and their share of the time. One that is timed has the GPU to itself.
STAGES = [(list(CHECKS), 100), (["pooled"], 45), (["benchmark"], 105), (["pytorch"], 35)]
SKIPPED_STATUS = 77
REAP_SECONDS = 1
NOT_A_GPU = "== THIS IS NO GPU RESULT: it ran on the stand-in driver, with PyTorch on the CPU"


class Part:
    """A part's process, which leads a group that holds whatever it starts."""

    def __init__(self, name: str, scratch: Path) -> None:
        self.name, self.outcome = name, ""
        self._log, self._start = scratch / f"{name}.log", time.monotonic()
        command = [sys.executable, "-u", "-X", "faulthandler", __file__, *sys.argv[1:]]
        command += ["--child", name, str(scratch)]
        # The server would take its settings from these.
        env = {key: text for key, text in os.environ.items() if not key.startswith("TENSORSPLICE_")}
        # The time limits are for one GPU, and the server would load its tables onto all.
        env["CUDA_VISIBLE_DEVICES"] = env.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
        with self._log.open("wb") as log:
            self._process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=env,
                start_new_session=True,
            )

    def kill(self) -> None:
        if not self.outcome:
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)

    def report_if_over(self, deadline: float) -> None:
        status = self._process.poll()
        if status is None and time.monotonic() < deadline:
            return
        self.kill()
        lines = self._log.read_text(errors="replace").splitlines()
        last = lines[-1] if lines else "it said nothing"
        if status is None:
            self.outcome = "FAILED: it ran out of time"
        elif status < 0:
            self.outcome = f"FAILED: it was ended by signal {-status}"
        elif status == 0:
            self.outcome = "passed"
        else:
            self.outcome = f"{'skipped' if status == SKIPPED_STATUS else 'FAILED'}: {last}"
            del lines[-1:]
        title = f"== {self.name} ({time.monotonic() - self._start:.0f} s): {self.outcome}"
        print(title, *lines, sep="\n", flush=True)

    def reap(self, deadline: float) -> None:
        """A process that is stuck in the driver may outlast SIGKILL."""
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(max(deadline - time.monotonic(), 0))


def run_stage(names: list[str], scratch: Path, deadline: float) -> dict[str, str]:
    parts = []
    with ExitStack() as stack:
        for name in names:
            parts.append(Part(name, scratch))
            stack.callback(parts[-1].kill)
        while running := [part for part in parts if not part.outcome]:
            time.sleep(0.05)
            for part in running:
                part.report_if_over(deadline)
    reaped_by = time.monotonic() + REAP_SECONDS
    for part in parts:
        part.reap(reaped_by)
    return {part.name: part.outcome for part in parts}


def run_all(chosen: list[str], seconds: float) -> dict[str, str]:
    """Time that a stage leaves goes to the later ones, and none can take from them."""
    stages = [([name for name in names if name in chosen], share) for names, share in STAGES]
    stages = [(names, share) for names, share in stages if names]
    deadline, outcomes = time.monotonic(), {}
    with tempfile.TemporaryDirectory(prefix="gpu-check-", ignore_cleanup_errors=True) as scratch:
        for names, share in stages:
            deadline += seconds * share / sum(share for _, share in stages)
            outcomes.update(run_stage(names, Path(scratch), deadline))
    return outcomes


def run_child(name: str, setup: Setup) -> int:
    """The last line that it prints is the reason for a failure or a skip."""
    module, function = PARTS[name].split(".")
    try:
        getattr(importlib.import_module(f"gpu_checks.{module}"), function)(setup)
    except (Failed, Skipped) as reason:
        print(reason)
        return SKIPPED_STATUS if isinstance(reason, Skipped) else 1
    return 0


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Check and time the CUDA backend on a GPU.")
    add = parser.add_argument
    add("binary", type=Path, help="the release build of tensorsplice")
    add("--parts", nargs="+", choices=PARTS, metavar="PART", help=f"of: {', '.join(PARTS)}")
    add("--seconds", type=float, default=285, help="the time that the parts share (285)")
    add("--workloads", type=Path, help="a file of workloads to time, in place of the gpu suite")
    add("--stand-in", action="store_true", help="for tests/gpu, which supplies a stand-in driver")
    add("--child", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if not arguments.binary.is_file():
        parser.error(f"there is no file {arguments.binary}")
    return arguments


def main() -> int:
    arguments, start = parse_arguments(), time.monotonic()
    if arguments.child:
        name, scratch = arguments.child
        binary = str(arguments.binary.resolve())
        setup = Setup(binary, Path(scratch), arguments.workloads, arguments.stand_in)
        return run_child(name, setup)
    # The parts are in groups of their own, so these signals would not reach them.
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: sys.exit(1))
    if arguments.stand_in:
        print(NOT_A_GPU, flush=True)
    outcomes = run_all(arguments.parts or list(PARTS), arguments.seconds)
    print(f"== summary, after {time.monotonic() - start:.0f} s")
    for name, outcome in outcomes.items():
        print(f"{name:<13}{outcome}")
    if arguments.stand_in:
        print(NOT_A_GPU)
    return int(any(outcome.startswith("FAILED") for outcome in outcomes.values()))


if __name__ == "__main__":
    sys.exit(main())
