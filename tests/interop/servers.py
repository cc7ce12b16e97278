"""Starts the server on free loopback ports."""

import json
import os
import subprocess
import tempfile
import time
import urllib.request
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
BINARY = Path(os.environ.get("TENSORSPLICE_BINARY", ROOT / "target/debug/tensorsplice")).resolve()
# Only turns a hang into a failure.
PATIENCE_SECONDS = 120


@dataclass
class Server:
    address: str
    metrics_address: str

    def metric(self, series):
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        lines = direct.open(f"http://{self.metrics_address}/metrics").read().decode().splitlines()
        (line,) = (line for line in lines if line.startswith(f"tensorsplice_{series} "))
        return float(line.split()[-1])


def clean_env():
    return {key: value for key, value in os.environ.items() if not key.startswith("TENSORSPLICE_")}


def await_line(process, log, line):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        lines = log.read_text().splitlines(keepends=True)
        events = [json.loads(line) for line in lines if line.startswith("{") and line[-1] == "\n"]
        said = {event.get("message"): event.get("address") for event in events}
        if line in said and "listening" in said:
            return Server(said["listening"], said["serving metrics"])
        time.sleep(0.01)
    pytest.fail(f"the server did not log {line!r}:\n{log.read_text()}")


@contextmanager
def serve(listen, *flags, device="cpu", env=None, user=None, until="ready"):
    """Runs a server, and yields it once it has logged `until`."""
    if not BINARY.is_file():
        pytest.fail(f"there is no {BINARY}: run `cargo build`, or set TENSORSPLICE_BINARY")
    command = [BINARY, "serve", "--listen", listen, "--metrics-listen", "127.0.0.1:0"]
    command += ["--log-format", "json", "--device", device, *flags]
    env = clean_env() | {"RUST_LOG": "info"} | (env or {})
    # The log goes to a file, since a pipe that nobody reads would fill and stall the server.
    with tempfile.NamedTemporaryFile() as log, BINARY.open("rb") as binary:
        # Another user may not be let into the checkout, but can run a file that is open.
        become = {"user": user, "group": user, "pass_fds": [binary.fileno()]}
        become["executable"] = f"/proc/self/fd/{binary.fileno()}"
        process = subprocess.Popen(command, stderr=log, env=env, **(become if user else {}))
        try:
            yield await_line(process, Path(log.name), until)
        finally:
            process.kill()
            process.wait()
