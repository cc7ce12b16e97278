"""Checks the server's memory under overload, as a request grows, and over a long mixed run.

    pip install ./clients/python
    python benches/soak.py target/release/tensorsplice [--seconds 600]

It fails on a wrong byte, an unexpected error, or memory that is not given back.
"""

import argparse
import json
import socket
import statistics
import subprocess
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import grpc
import numpy as np
import tensorsplice as ts

MIB = 1 << 20
SERVICE = "/tensorsplice.v1.TensorService"
MAX_TURNS = 10_000_000
# Longer than any idle buffer is kept, so that what remains would show a leak.
REST_SECONDS = 15
Rng = np.random.Generator


@dataclass
class Server:
    pid: int
    address: str
    metrics: str

    def mib(self, field: str) -> float:
        lines = Path(f"/proc/{self.pid}/status").read_text().splitlines()
        return next(int(line.split()[1]) for line in lines if line.startswith(field)) / 1024

    def cpu_seconds(self) -> float:
        tasks = Path(f"/proc/{self.pid}/task").glob("*/schedstat")
        return sum(int(task.read_text().split()[0]) for task in tasks) / 1e9

    def await_no_reservation(self) -> None:
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        for _ in range(300):
            page = direct.open(f"http://{self.metrics}/metrics").read()
            require(b'code="INTERNAL"' not in page, "the server answered INTERNAL")
            if b"\ntensorsplice_memory_reserved_bytes 0\n" in page:
                return
            time.sleep(0.1)
        require(False, "memory stayed reserved")


def require(holds: bool, otherwise: str) -> None:
    if not holds:
        raise SystemExit(otherwise)


@contextmanager
def serve(binary: str, budget: str) -> Iterator[Server]:
    ports = ["--listen", "127.0.0.1:0", "--metrics-listen", "127.0.0.1:0"]
    command = [binary, "serve", *ports, "--memory-budget", budget, "--log-format", "json"]
    with tempfile.NamedTemporaryFile() as log, subprocess.Popen(command, stderr=log) as process:
        try:
            while '"ready"' not in (text := Path(log.name).read_text()):
                require(process.poll() is None, text)
                time.sleep(0.05)
            said = {
                each["message"]: each.get("address") for each in map(json.loads, text.splitlines())
            }
            yield Server(process.pid, said["listening"], said["serving metrics"])
        finally:
            process.kill()


def overload(binary: str) -> None:
    for mode in ([], ["--stream"]):
        with serve(binary, "256MiB") as server:
            load = [binary, "load", "--server", server.address, "--scenario", "large", "--json"]
            load += ["--connections", "48", "--concurrency", "48", "--duration", "5s", *mode]
            report = json.loads(subprocess.run(load, capture_output=True, check=False).stdout)
            server.await_no_reservation()
            print(
                f"48 connections {mode}: {report['requests']} exact results, {report['errors']} "
                f"errors ({report.get('first_error')}), peak {server.mib('VmHWM'):.0f} MiB"
            )


def scaling(binary: str) -> None:
    for rows in (4096, 40_960):
        pieces = [np.full((rows, 256), at, np.float32) for at in range(4)]
        with serve(binary, "2GiB") as server, ts.Client(server.address) as client:
            idle, times = server.mib("VmHWM"), []
            for _ in range(7):
                before = server.cpu_seconds()
                joined = client.concat(pieces, axis=1)
                times.append(server.cpu_seconds() - before)
                require(np.array_equal(joined, np.concatenate(pieces, 1)), "a wrong byte")
            milliseconds, peak = 1e3 * statistics.median(times), server.mib("VmHWM") - idle
            print(f"{rows // 256} MiB: {milliseconds:.0f} ms of CPU, peak {peak:.0f} MiB over idle")


def good_call(client: ts.Client, rng: Rng) -> None:
    """From a few bytes to about 20 MB, most of them small."""
    rows, width = int(2 ** rng.uniform(0, 14)), int(2 ** rng.uniform(0, 10))
    table = np.frombuffer(rng.bytes(rows * width), np.uint8).reshape(rows, width)
    ids = rng.integers(rows, size=rows)
    if rng.random() < 0.5:
        found, expected = (
            client.concat([table, table[:, :3]], axis=1),
            np.hstack([table, table[:, :3]]),
        )
    else:
        found = client.concat([ts.ops.gather_rows(table, ids), table[:, :1]], axis=1)
        expected = np.hstack([table[ids], table[:, :1]])
    require(np.array_equal(found, expected), "a wrong byte")


def bad_call(channel: grpc.Channel, rng: Rng) -> None:
    """Random bytes, then an input of 3 bytes that says it has 200."""
    short = bytes.fromhex("0a0b10031a02c8013203010203" + "12020a00")
    for message in (b"\x0a\xff" + rng.bytes(int(rng.integers(100))), short):
        try:
            channel.unary_unary(f"{SERVICE}/Run")(message, timeout=60)
            require(False, "a bad request was served")
        except grpc.RpcError as error:
            expected = (grpc.StatusCode.INVALID_ARGUMENT, grpc.StatusCode.UNAVAILABLE)
            require(error.code() in expected, f"a bad request gave {error}")
    time.sleep(0.01)


def dropped_connection(address: str, rng: Rng) -> None:
    """Hangs up at a random moment of a large call, and once in the middle of the preface."""
    with ts.Client(address, retry_for=0) as client, suppress(ts.Error):
        client.concat([np.zeros(8 * MIB, np.uint8)] * 2, timeout=rng.uniform(0.001, 0.05))
    host, port = address.rsplit(":", 1)
    with socket.create_connection((host, int(port))) as raw:
        raw.sendall(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"[: rng.integers(25)] + rng.bytes(20))
    time.sleep(0.1)


def soak(binary: str, seconds: float) -> None:
    end = time.monotonic() + seconds

    def repeat(seed: int, turn: Callable[[Rng], None]) -> int:
        rng = np.random.default_rng(seed)
        count = 0
        while count < MAX_TURNS and time.monotonic() < end:
            turn(rng)
            count += 1
        return count

    with (
        serve(binary, "256MiB") as server,
        ts.Client(server.address) as client,
        grpc.insecure_channel(server.address, [("grpc.enable_http_proxy", 0)]) as channel,
        ThreadPoolExecutor(4) as pool,
    ):
        turns: list[Callable[[Rng], None]] = [lambda rng: good_call(client, rng)] * 2
        turns += [
            lambda rng: bad_call(channel, rng),
            lambda rng: dropped_connection(server.address, rng),
        ]
        running = [pool.submit(repeat, seed, turn) for seed, turn in enumerate(turns)]
        resident = []
        while time.monotonic() < end:
            resident.append(server.mib("VmRSS"))
            time.sleep(seconds / 600)
        first, second, bad, dropped = (each.result() for each in running)
        server.await_no_reservation()
        time.sleep(REST_SECONDS)
        rested = server.mib("VmRSS")
    print(
        f"{first + second} exact results, {2 * bad} bad requests, {2 * dropped} dropped connections"
    )
    fifths = [f"{np.median(part):.0f}" for part in np.array_split(resident, 5)]
    print(f"resident MiB, median of each fifth: {', '.join(fifths)}; most {max(resident):.0f}")
    print(f"resident MiB after {REST_SECONDS} s of rest: {rested:.0f}")


def main() -> None:
    parser = argparse.ArgumentParser(description="Check the server's memory under load.")
    parser.add_argument("binary")
    parser.add_argument("--seconds", type=float, default=600, help="the length of the soak")
    arguments = parser.parse_args()
    overload(arguments.binary)
    scaling(arguments.binary)
    soak(arguments.binary, arguments.seconds)


if __name__ == "__main__":
    main()
