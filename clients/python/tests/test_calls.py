"""Options, errors, reports and the life of a client."""

import asyncio
import inspect
import pickle
import tempfile
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest

import tensorsplice as ts
from harness import noise, same


@pytest.mark.parametrize("rows", [1, 2 << 20])
def test_an_error_carries_the_code_and_reason(client, rows):
    with pytest.raises(ts.InvalidArgument, match=r"concat: input 1 .*\(SHAPE_MISMATCH\)") as caught:
        client.concat([noise((rows, 3)), noise((1, 4))])
    error = pickle.loads(pickle.dumps(caught.value))
    assert (error.code, error.reason) == (grpc.StatusCode.INVALID_ARGUMENT, "SHAPE_MISMATCH")


def test_unknown_names_are_not_found(client):
    with pytest.raises(ts.NotFound, match="nothing"):
        client.gather_rows(ts.Table("nothing"), [0])
    with pytest.raises(ts.NotFound, match="nothing"):
        client.recipe("nothing")


def test_a_call_overrides_the_clients_device_and_reports_its_stats(connect, server):
    client, seen = connect(server, device="cuda"), []
    with pytest.raises(ts.Unsupported):
        client.concat([[1]])
    for size in (7, 7, 5 << 20):
        client.concat([noise(size)], device="cpu", on_stats=seen.append)
    assert [stats.device for stats in seen] == ["cpu"] * 3
    assert seen[1].cache_hit
    assert seen[2].kernel_ns > 0


def test_stats_count_the_ids_that_gave_zeros(client):
    seen, ids = [], np.array([0, 1, 2])
    for sent in (ids, ids.byteswap()):
        client.gather_rows(ts.Table("item"), sent, missing="zero", on_stats=seen.append)
    assert [stats.missing_ids for stats in seen] == [0, 2]


def test_a_misspelt_option_or_choice_is_refused(client):
    with pytest.raises(TypeError, match="'axes'"):
        client.concat([[1]], axes=0)
    with pytest.raises(ValueError, match=r"one of \['refuse', 'zero', 'row', 'skip'\]"):
        client.gather_rows([1], [0], missing="zeros")


def test_describe_lists_limits_tables_and_recipes(client):
    about = client.describe()
    assert (about.limits.max_message_bytes, about.limits.max_rank) == (64 << 20, 9)
    assert (about.tables["author"].dtype, about.tables["author"].shape) == ("float16", (500, 64))
    assert about.recipes["histories"].outputs == ("histories", "lengths")
    assert about.recipes["histories"].inputs["item_ids"].lod_levels == 1
    assert [device.name for device in about.devices] == ["cpu"]
    assert about.shared_memory


def test_health_on_a_unix_socket_follows_the_server(connect, serve, cleanup):
    server = serve(listen=f"unix:{cleanup.enter_context(tempfile.TemporaryDirectory())}/socket")
    client = connect(server)
    same(client.concat([[1], [2]]), [1, 2])
    assert client.healthy()
    server.drain()
    assert not client.healthy()


def test_a_closed_client_says_so(client):
    client.concat([[1]])
    client.close()
    with pytest.raises(ValueError, match="closed"):
        client.concat([[1]])


@pytest.mark.parametrize("kind", [ts.Client, ts.AsyncClient])
def test_each_function_of_ops_is_a_documented_method(kind):
    for name in ts.ops.__all__:
        method, function = getattr(kind(), name), getattr(ts.ops, name)
        assert method.__doc__ == function.__doc__
        assert inspect.signature(method).parameters == inspect.signature(function).parameters


def test_threads_share_a_client(server):
    with ts.Client(server.address) as client, ThreadPoolExecutor(8) as pool:
        results = pool.map(lambda n: client.concat([[n], [n]]).tolist(), range(200))
        assert list(results) == [[n, n] for n in range(200)]


def test_tasks_share_a_client_and_may_be_cancelled(server, loop):
    client, large = ts.AsyncClient(server.address), noise(8 << 20)

    async def main():
        async with client:
            await client.describe()
            before = asyncio.all_tasks()
            doomed = asyncio.create_task(client.concat([large]))
            await asyncio.sleep(0)
            doomed.cancel()
            results = await asyncio.gather(*(client.concat([[n]]) for n in range(50)))
            assert doomed.cancelled()
            assert asyncio.all_tasks() <= before
            return results

    same(np.concatenate(asyncio.run_coroutine_threadsafe(main(), loop).result()), np.arange(50))
