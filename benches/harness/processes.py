"""Starts programs with bounded waits, reads their CPU time, and ends them."""

import ctypes
import json
import os
import select
import shlex
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from . import BenchError

Command = Sequence[str | Path | int | float]
Json = dict[str, Any]

# Only turns a hang into a failure.
PATIENCE_SECONDS = 300
GRACE_SECONDS = 10
LOG_TAIL_BYTES = 4000
# Fields of /proc/PID/stat, counted from the one after the name.
PARENT, MINOR_FAULTS = 1, 7
# A caller's settings must not change what is measured.
IGNORED_VARIABLES = ("TENSORSPLICE_", "MALLOC_", "GLIBC_TUNABLES", "PYTHON", "RUST_LOG")
# One thread for each maths library, and no usage reports from ONNX Runtime.
COMMON_VARIABLES = dict.fromkeys(
    ["OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "ORT_DISABLE_TELEMETRY"], "1"
)
# grpcio would send even a call on loopback to a proxy that the environment names.
NO_PROXY = {"no_grpc_proxy": "127.0.0.1"}

libc = ctypes.CDLL(None)


class Process:
    """A program in a process group of its own, all of which ends with the `with` block."""

    def __init__(self, command: Command, variables: dict[str, str] | None = None) -> None:
        self.words = [str(word) for word in command]
        # A worker ends when its input does.
        self.is_worker = False
        # The log goes to a file, since a pipe that nobody reads would fill and stall the program.
        self.log = tempfile.TemporaryFile()  # noqa: SIM115
        kept = {key: os.environ[key] for key in os.environ if not key.startswith(IGNORED_VARIABLES)}
        self.child = subprocess.Popen(
            self.words,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self.log,
            env=kept | COMMON_VARIABLES | NO_PROXY | (variables or {}),
            text=True,
            process_group=0,
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_error: object) -> None:
        with self.child, self.log:
            if self.child.poll() is not None:
                return
            # It gets the chance to end by itself, and so to remove what it keeps in /dev/shm.
            if not self.is_worker:
                self.child.terminate()
            try:
                self.child.communicate(timeout=GRACE_SECONDS)
            except subprocess.TimeoutExpired:
                os.killpg(self.child.pid, signal.SIGKILL)

    def failure(self, what: str) -> BenchError:
        size = os.fstat(self.log.fileno()).st_size
        tail = os.pread(self.log.fileno(), LOG_TAIL_BYTES, max(0, size - LOG_TAIL_BYTES))
        return BenchError(f"{shlex.join(self.words)} {what}\n{tail.decode(errors='replace')}")

    def output(self) -> str:
        """Waits for it to succeed, and gives what it printed."""
        try:
            printed, _ = self.child.communicate(timeout=PATIENCE_SECONDS)
        except subprocess.TimeoutExpired:
            raise self.failure("did not end") from None
        if self.child.returncode != 0:
            raise self.failure(f"failed with status {self.child.returncode}")
        return printed

    def ask(self, question: Json) -> Json:
        """One exchange with a program that runs peers/worker.py."""
        assert self.child.stdin
        assert self.child.stdout
        self.is_worker = True
        with suppress(BrokenPipeError):
            os.write(self.child.stdin.fileno(), f"{json.dumps(question)}\n".encode())
        if not select.select([self.child.stdout], [], [], PATIENCE_SECONDS)[0]:
            raise self.failure("did not answer")
        if not (line := self.child.stdout.readline()):
            raise self.failure("failed")
        return dict(json.loads(line))

    def wait_until(self, condition: Callable[[], bool], what: str) -> None:
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not condition():
            if self.child.poll() is not None or time.monotonic() > deadline:
                raise self.failure(f"did not {what}")
            time.sleep(0.02)

    def cpu_seconds(self) -> float:
        """User and system time so far, with that of its live descendants."""
        return sum(map(cpu_seconds, family(self.child.pid)))

    def page_faults(self) -> int:
        return sum(int(status(pid)[MINOR_FAULTS]) for pid in family(self.child.pid))


def output_of(command: Command) -> str:
    with Process(command) as process:
        return process.output()


def status(pid: int) -> list[bytes]:
    return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()


def family(root: int) -> list[int]:
    parents = {}
    for folder in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            parents[int(folder.name)] = int(status(int(folder.name))[PARENT])
    members = [root]
    for member in members:
        members.extend(pid for pid, parent in parents.items() if parent == member)
    return members


def cpu_seconds(pid: int) -> float:
    """The scheduler's count in nanoseconds. Unlike schedstat, it keeps threads that have ended."""
    clock = ctypes.c_int()
    if libc.clock_getcpuclockid(pid, ctypes.byref(clock)) != 0:
        raise BenchError(f"process {pid} ended while it was being measured")
    return time.clock_gettime(clock.value)
