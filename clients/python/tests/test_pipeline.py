"""Many calls on one stream."""

import asyncio
import threading

import numpy as np
import pytest

import tensorsplice as ts
from harness import noise, same, until
from tensorsplice import ops


def test_results_come_in_order_whatever_their_sizes(client):
    tensors = [noise(3 << 20 if n % 25 == 0 else n, seed=n) for n in range(100)]
    for result, x in zip(client.pipeline(ops.concat([x]) for x in tensors), tensors, strict=True):
        same(result, x)
    assert list(client.pipeline([])) == []


def test_it_draws_no_further_ahead_than_it_was_told(client):
    drawn = []
    calls = (drawn.append(n) or ops.concat([[n]]) for n in range(100))
    ahead = [len(drawn) - n for n, _ in enumerate(client.pipeline(calls, in_flight=5))]
    assert (len(ahead), max(ahead) <= 5) == (100, True)


def test_a_window_past_the_servers_budget_and_bound_on_ids(connect, serve):
    client, x = connect(serve("--memory-budget=4MiB")), noise(20_000)
    results = client.pipeline((ops.concat([x]) for _ in range(2500)), in_flight=2500)
    assert sum(np.array_equal(result, x) for result in results) == 2500


def test_it_goes_on_sending_and_reading_while_the_caller_is_away(connect, serve):
    server, x = serve("--memory-budget=16MiB"), noise(2 << 20)
    drawn = []
    results = connect(server).pipeline(drawn.append(1) or ops.concat([x]) for _ in range(32))
    same(next(results), x)
    until(lambda: server.requests() >= len(drawn))
    assert sum(np.array_equal(result, x) for result in results) == 31


def test_a_failure_takes_its_turn(client):
    calls = [ops.gather_rows([10, 11], [n]) for n in (0, 2, 1)]
    results = client.pipeline(calls)
    same(next(results), [10])
    with pytest.raises(ts.InvalidArgument):
        next(results)
    first, error, last = client.pipeline(calls, return_errors=True)
    assert (first[0], error.reason, last[0]) == (10, "INDEX_OUT_OF_RANGE", 11)


def test_a_failure_of_the_source_follows_the_results_before_it(client):
    results = client.pipeline(ops.concat([[1 // n]]) for n in (1, 0))
    same(next(results), [1])
    with pytest.raises(ZeroDivisionError):
        next(results)


def test_leaving_early_ends_the_streams_threads(server):
    with ts.Client(server.address) as client:
        before = set(threading.enumerate())
        for result in client.pipeline(ops.concat([[n]]) for n in range(1000)):
            same(result, [0])
            break
        until(lambda: set(threading.enumerate()) <= before)


def test_calls_may_come_from_an_async_iterable(server, loop):
    async def calls():
        for n in range(100):
            await asyncio.sleep(0)
            yield ops.concat([[n]])

    async def main():
        async with ts.AsyncClient(server.address) as client:
            return [result[0] async for result in client.pipeline(calls())]

    assert asyncio.run_coroutine_threadsafe(main(), loop).result() == list(range(100))
