"""Many calls on one stream."""

import asyncio
import threading
from contextlib import aclosing
from contextvars import ContextVar

import numpy as np
import pytest

import tensorsplice as ts
from harness import PATIENCE, noise, same, until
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


def on_loop(loop, server, body):
    """Runs `body` with an AsyncClient, and asserts that it leaves no task behind."""

    async def main():
        before = asyncio.all_tasks()
        async with ts.AsyncClient(server.address) as client:
            await body(client)
        if left := asyncio.all_tasks() - before:
            await asyncio.wait(left)

    asyncio.run_coroutine_threadsafe(main(), loop).result(PATIENCE)


async def then_idle(*calls):
    for call in calls:
        yield call
    await asyncio.Event().wait()


def test_results_come_while_an_async_source_is_idle(server, loop):
    async def body(client):
        answers = asyncio.Queue()

        async def calls():
            for n in range(20):
                yield ops.concat([[n]])
                assert await answers.get() == n

        async for result in client.pipeline(calls(), live=True):
            answers.put_nowait(result[0])
        assert answers.empty()

    on_loop(loop, server, body)


def test_a_call_is_retried_while_an_async_source_is_idle(server, proxy_to, loop):
    proxy, x = proxy_to(server), noise(100_000)
    proxy.cuts["up"] = [50_000]

    async def body(client):
        async with aclosing(client.pipeline(then_idle(ops.concat([x])), live=True)) as results:
            same(await anext(results), x)

    on_loop(loop, proxy, body)
    assert proxy.cuts["up"] == []


def test_draws_and_deadlines_go_on_while_the_server_and_an_async_source_idle(serve, loop):
    server, drawn = serve(), []

    async def calls():
        for n in range(3):
            await asyncio.sleep(0)
            drawn.append(n)
            yield ops.concat([[n]], timeout=0.05 if n == 0 else None)
        await asyncio.Event().wait()

    async def body(client):
        await client.describe()
        server.freeze()
        async with aclosing(client.pipeline(calls(), return_errors=True, live=True)) as results:
            assert isinstance(await anext(results), ts.DeadlineExceeded)
            second = asyncio.ensure_future(anext(results))
            await asyncio.to_thread(until, lambda: len(drawn) == 3)
            server.thaw()
            same(await second, [1])

    on_loop(loop, server, body)


def test_an_async_source_keeps_its_task_its_bound_and_its_failures_turn(server, loop):
    variable, tasks, results = ContextVar("variable"), [], []

    async def calls():
        token = variable.set(1)
        for n in range(20):
            tasks.append(asyncio.current_task())
            assert n - len(results) < 3
            yield ops.concat([[n]])
        variable.reset(token)
        raise ZeroDivisionError

    async def body(client):
        async for result in client.pipeline(calls(), in_flight=3, live=True):
            results.append(result[0])

    with pytest.raises(ZeroDivisionError):
        on_loop(loop, server, body)
    assert (results, len(set(tasks))) == (list(range(20)), 1)


@pytest.mark.parametrize("how", ["close", "cancel"])
def test_leaving_early_unwinds_an_idle_async_source(server, loop, how):
    async def body(client):
        source = then_idle(ops.concat([[1]]))
        results = client.pipeline(source, live=True)
        same(await anext(results), [1])
        if how == "close":
            await results.aclose()
        else:
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(anext(results), 0.01)
        assert source.ag_frame is None

    on_loop(loop, server, body)


def test_with_one_in_flight_each_result_precedes_the_next_draw(client):
    order = []
    calls = (order.append("draw") or ops.concat([[n]]) for n in range(3))
    for _ in client.pipeline(calls, in_flight=1):
        order.append("result")
    assert order == ["draw", "result"] * 3


def test_an_async_source_can_be_closed_after_a_break_unless_the_pipeline_is_live(server, loop):
    async def calls():
        for n in range(20):
            yield ops.concat([[n]])
            await asyncio.sleep(0.01)

    async def body(client):
        async with aclosing(calls()) as source:
            results = client.pipeline(source, in_flight=4)
            same(await anext(results), [0])
            assert not source.ag_running
        await results.aclose()

    on_loop(loop, server, body)
