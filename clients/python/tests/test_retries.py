"""Deadlines, and calls that outlive a connection or a server."""

import asyncio
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import islice, takewhile

import grpc
import numpy as np
import pytest

import tensorsplice as ts
from harness import PATIENCE, noise, same, until
from tensorsplice import ops
from tensorsplice._errors import from_rpc
from tensorsplice._retry import Attempts

SIZES = [100, 5 << 20]


@pytest.mark.parametrize("size", SIZES)
def test_a_server_that_stays_away(connect, serve, size):
    server = serve()
    server.kill()
    with pytest.raises(ts.Unavailable):
        connect(server, retry_for=0.1).concat([noise(size)])
    with pytest.raises(ts.DeadlineExceeded):
        connect(server, timeout=0.1).concat([noise(size)])


@pytest.mark.parametrize("size", SIZES)
def test_a_deadline_ends_a_call_to_a_frozen_server(connect, serve, size):
    server, x = serve(), noise(size)
    client = connect(server)
    client.describe()
    server.freeze()
    with pytest.raises(ts.DeadlineExceeded):
        client.concat([x], timeout=0.2)
    server.thaw()
    same(client.concat([x]), x)


def test_one_calls_deadline_spares_the_rest_of_its_pipeline(connect, serve):
    server, x = serve(), noise(5 << 20)
    client = connect(server)
    client.describe()
    server.freeze()
    results = client.pipeline([ops.concat([x], timeout=0.2), ops.concat([x])], return_errors=True)
    assert isinstance(next(results), ts.DeadlineExceeded)
    server.thaw()
    same(next(results), x)


@pytest.mark.parametrize("way", ["up", "down"])
@pytest.mark.parametrize(("size", "count"), [(100_000, 1), (5 << 20, 1), (10_000, 200)])
def test_a_connection_that_is_cut_midway(connect, server, proxy_to, way, size, count):
    proxy, tensors = proxy_to(server), [noise(size, seed=n) for n in range(count)]
    proxy.cuts[way] = [size * count // 2, size * count]
    client, calls = connect(proxy), [ops.concat([x]) for x in tensors]
    results = client.pipeline(calls) if count > 1 else map(client.run, calls)
    for result, x in zip(results, tensors, strict=True):
        same(result, x)
    assert proxy.cuts[way] == []


@pytest.mark.parametrize("size", [3 << 20, 5 << 20])
def test_a_reply_that_is_reset_midway_is_asked_for_again(connect, link, size):
    link.resets, x = 2, noise(size)
    same(connect(link).concat([x]), x)
    assert (link.resets, link.connections) == (0, 1)
    link.resets = 1
    with pytest.raises(ts.Unavailable):
        connect(link, retry_for=0).concat([x])


def test_a_reset_at_the_deadline_is_reported_as_the_deadline():
    reset = ts.Unavailable(grpc.StatusCode.CANCELLED, "", "Received RST_STREAM with error code 8")
    with pytest.raises(ts.DeadlineExceeded, match="RST_STREAM"):
        Attempts(timeout=0, retry_for=0).pause_after(reset)


def test_a_refusal_keeps_its_code_when_a_proxy_follows_it_with_a_reset():
    unauthenticated = bytes([1 << 3, grpc.StatusCode.UNAUTHENTICATED.value[0]])
    trailers = grpc.aio.Metadata(("grpc-status-details-bin", unauthenticated))
    failure = grpc.aio.AioRpcError(grpc.StatusCode.CANCELLED, grpc.aio.Metadata(), trailers)
    assert isinstance(from_rpc(failure), ts.Unauthenticated)


def test_a_pipeline_goes_on_after_the_server_ends_its_idle_stream(connect, serve):
    server = serve()

    def calls():
        yield ops.concat([[1]])
        server.drain()
        server.start()
        yield ops.concat([[2]])

    results = connect(server).pipeline(calls(), in_flight=1)
    assert [x.tolist() for x in results] == [[1], [2]]


def test_calls_that_find_the_budget_full_all_succeed(connect, serve):
    server, x = serve("--memory-budget=8MiB"), noise(1 << 20)
    client = connect(server)
    with ThreadPoolExecutor(16) as pool:
        for _ in range(50):
            for result in pool.map(lambda _: client.concat([x] * 2), range(16)):
                same(result, np.tile(x, 2))
            if server.requests("UNAVAILABLE"):
                break
    assert server.requests("UNAVAILABLE")


@pytest.mark.parametrize("stop", ["drain", "kill"])
def test_no_call_fails_while_replicas_restart_in_turn(connect, serve, proxy_to, stop):
    replicas, done = [serve(), serve()], threading.Event()
    proxy, answered = proxy_to(*replicas), [0, 0, 0]

    def load(kind):
        client, x = connect(proxy), noise([100, 5 << 20, 50_000][kind])
        numbers = takewhile(lambda _: not done.is_set(), range(1_000_000))
        calls = (ops.concat([x, np.uint8([n % 256])]) for n in numbers)
        for n, result in enumerate(client.pipeline(calls) if kind == 2 else map(client.run, calls)):
            same(result, np.append(x, np.uint8(n % 256)))
            answered[kind] += 1

    def await_progress():
        goals = [count + 2 for count in answered]
        until(lambda: any(f.done() for f in loads) or all(map(int.__ge__, answered, goals)))

    with ThreadPoolExecutor(3) as pool:
        loads = [pool.submit(load, kind) for kind in range(3)]
        try:
            for replica in replicas * 2:
                await_progress()
                getattr(replica, stop)()
                await_progress()
                replica.start()
            await_progress()
        finally:
            done.set()
    assert [future.exception() for future in loads] == [None] * 3
    assert min(answered) >= 18


def test_pauses_are_jittered_and_double_up_to_a_second():
    attempts, busy = Attempts(1e6, 1e6), ts.Unavailable(grpc.StatusCode.UNAVAILABLE, "", "")
    pauses = list(islice(iter(lambda: attempts.pause_after(busy), None), 12))
    for n, pause in enumerate(pauses):
        assert min(0.01 * 2**n, 1) / 2 <= pause <= min(0.01 * 2**n, 1)
    assert len(set(pauses)) == 12


def test_closing_a_client_does_not_cancel_the_task_of_a_call_in_flight(loop):
    async def main(port):
        client = ts.AsyncClient(f"127.0.0.1:{port}")
        calls = [asyncio.create_task(client.describe()) for _ in range(2)]
        await asyncio.sleep(0)
        calls[1].cancel()
        await client.close()
        await asyncio.wait(calls, timeout=PATIENCE)
        assert [call.cancelled() for call in calls] == [False, True]
        with pytest.raises(ValueError, match="the client is closed"):
            calls[0].result()

    with socket.create_server(("127.0.0.1", 0)) as silent:
        asyncio.run_coroutine_threadsafe(main(silent.getsockname()[1]), loop).result(PATIENCE)
