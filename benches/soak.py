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
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import grpc
import numpy as np
import tensorsplice as ts
from harness.launch import require, serve

MIB = 1 << 20
SERVICE = "/tensorsplice.v1.TensorService"
MAX_TURNS = 10_000_000
# Longer than any idle buffer is kept, so that what remains would show a leak.
REST_SECONDS = 15
COMPRESSIONS = [grpc.Compression.NoCompression, grpc.Compression.Gzip, grpc.Compression.Deflate]
Rng = np.random.Generator


def overload(binary: str) -> None:
    for mode in ([], ["--stream"]):
        with serve(binary, "--memory-budget", "256MiB") as server:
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
        with (
            serve(binary, "--memory-budget", "2GiB") as server,
            ts.Client(server.address) as client,
        ):
            idle, times = server.mib("VmHWM"), []
            for _ in range(7):
                before = server.cpu_seconds()
                joined = client.concat(pieces, axis=1)
                times.append(server.cpu_seconds() - before)
                require(np.array_equal(joined, np.concatenate(pieces, 1)), "a wrong byte")
            milliseconds, peak = 1e3 * statistics.median(times), server.mib("VmHWM") - idle
            print(f"{rows // 256} MiB: {milliseconds:.0f} ms of CPU, peak {peak:.0f} MiB over idle")


def compressing(address: str, compression: grpc.Compression, retry_for: float = 20) -> ts.Client:
    options = {"grpc.default_compression_algorithm": int(compression)}
    return ts.Client(address, retry_for=retry_for, channel_options=options)


def good_call(client: ts.Client, rng: Rng) -> None:
    """From a few bytes to about 20 MB, most of them small. gRPC compresses only what shrinks."""
    rows, width = int(2 ** rng.uniform(0, 14)), int(2 ** rng.uniform(0, 10))
    table = np.frombuffer(rng.bytes(rows * width), np.uint8).reshape(rows, width) & 0x0F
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
    # So that it is worth compressing.
    zeros = bytes(int(2 ** rng.uniform(0, 20)))
    for message in (b"\x0a\xff" + rng.bytes(int(rng.integers(100))) + zeros, short):
        try:
            compression = COMPRESSIONS[rng.integers(len(COMPRESSIONS))]
            channel.unary_unary(f"{SERVICE}/Run")(message, timeout=60, compression=compression)
            require(False, "a bad request was served")
        except grpc.RpcError as error:
            expected = (grpc.StatusCode.INVALID_ARGUMENT, grpc.StatusCode.UNAVAILABLE)
            require(error.code() in expected, f"a bad request gave {error}")
    time.sleep(0.01)


def dropped_connection(address: str, rng: Rng) -> None:
    """Hangs up at a random moment of a large call, and once in the middle of the preface."""
    compression = COMPRESSIONS[rng.integers(len(COMPRESSIONS))]
    with compressing(address, compression, retry_for=0) as client, suppress(ts.Error):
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
        serve(binary, "--memory-budget", "256MiB") as server,
        ts.Client(server.address) as client,
        compressing(server.address, grpc.Compression.Gzip) as gzip,
        compressing(server.address, grpc.Compression.Deflate) as deflate,
        grpc.insecure_channel(server.address, [("grpc.enable_http_proxy", 0)]) as channel,
        ThreadPoolExecutor(4) as pool,
    ):
        turns: list[Callable[[Rng], None]] = [
            lambda rng: good_call(client, rng),
            lambda rng: good_call(gzip if rng.random() < 0.5 else deflate, rng),
            lambda rng: bad_call(channel, rng),
            lambda rng: dropped_connection(server.address, rng),
        ]
        running = [pool.submit(repeat, seed, turn) for seed, turn in enumerate(turns)]
        resident = []
        while time.monotonic() < end:
            resident.append(server.mib("VmRSS"))
            time.sleep(seconds / 600)
        plain, compressed, bad, dropped = (each.result() for each in running)
        server.await_no_reservation()
        time.sleep(REST_SECONDS)
        rested = server.mib("VmRSS")
    print(f"{plain + compressed} exact results, {compressed} of them with compression on")
    print(f"{2 * bad} bad requests, {2 * dropped} dropped connections")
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
