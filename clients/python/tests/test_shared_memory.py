"""Regions, and arrays over them as inputs and outputs."""

import asyncio
import subprocess
import sys
from pathlib import Path

import grpc
import numpy as np
import pytest

import tensorsplice as ts
from harness import PATIENCE, noise, same, until
from tensorsplice import ops

OBJECTS = Path("/dev/shm")


def mapped(server):
    return Path(f"/proc/{server.process.pid}/maps").read_text().count("/dev/shm/tensorsplice")


def interrupt_once(client, method, failure, *, sent):
    """Makes the next call of `method` raise, before it is sent or in place of its reply."""
    transport = getattr(client, "_client", client)._session.transport
    unary = transport.unary

    async def interrupted(path, request, timeout):
        if not path.endswith(f"/{method}"):
            return await unary(path, request, timeout)
        transport.unary = unary
        if sent:
            await unary(path, request, timeout)
        raise failure

    transport.unary = interrupted


def test_inputs_and_outputs_never_cross_the_socket(connect, server, proxy_to):
    proxy = proxy_to(server)
    client = connect(proxy)
    with client.shared_memory(4 << 20) as region:
        x, out = region.array((1000, 100), "f8"), region.array((1500, 100), "f8")
        x[:] = noise(x.shape, "f8")
        result = client.concat([x[500:], x], out=out)
    same(out, np.concatenate([x[500:], x]))
    same(result, out)
    assert np.shares_memory(result, out)
    assert max(proxy.bytes.values()) < 10_000


def test_places_go_by_position_and_may_be_larger_or_raw(client, item):
    ids = ts.Ragged([3, 4], lengths=[2])
    with client.shared_memory(1 << 20) as region:
        rows, raw = region.array((8, 100, 128), "f2"), region.array(100, "u1")
        result = client.recipe("histories", item_ids=ids, out=[rows])
        assert result["histories"].shape == (1, 100, 128)
        same(rows[0, :2], item[3:5])
        (result,) = client.pipeline([ops.recipe("histories", item_ids=ids, out=[None, raw])])
        same(result["lengths"], [2])
        same(raw[:8].view("i8"), [2])


def test_strided_and_empty_views_of_a_region(client):
    with client.shared_memory(1000) as region:
        x, nothing = region.array((4, 4), "i4"), region.array((0, 4), "i4")
        x[:] = noise(x.shape, "i4")
        same(client.concat([x.T, x[::2], nothing]), np.concatenate([x.T, x[::2]]))
        same(client.concat([x[:0]], out=nothing), nothing)


def test_a_bad_place_is_refused(client):
    with client.shared_memory(256) as region:
        x = region.array(8, "i8")
        for place in (np.empty(8, "i8"), x[::2]):
            with pytest.raises(ValueError, match="out must be"):
                client.concat([[1]], out=place)
        with pytest.raises(TypeError, match="out has the dtype int64"):
            client.concat([[1.5]], out=x)
        with pytest.raises(ts.InvalidArgument):
            client.concat([np.arange(9)], out=x)
        with pytest.raises(ts.InvalidArgument, match="overlap"):
            client.concat([x], out=x)
        with pytest.raises(ValueError, match="192 are left"):
            region.array(193, "u1")


def test_leaving_removes_the_region_but_not_its_arrays(connect, serve):
    server = serve("--allow-shared-memory")
    client, maps = connect(server), Path(f"/proc/{server.process.pid}/maps")
    with client.shared_memory(64) as region:
        x = region.array(2, "i8")
        assert (OBJECTS / region.name).stat().st_mode & 0o777 == 0o600
        assert region.name in maps.read_text()
    assert not (OBJECTS / region.name).exists()
    assert region.name not in maps.read_text()
    x[:] = 7
    same(client.concat([x]), [7, 7])


def test_a_region_left_open_is_unlinked_at_exit(server):
    code = f"held = __import__('tensorsplice').Client({server.address!r}).shared_memory(1)\n"
    code += "print(held.__enter__().name)"
    name = subprocess.check_output([sys.executable, "-c", code], text=True, timeout=120).strip()
    assert name.startswith("tensorsplice-")
    assert not (OBJECTS / name).exists()


def test_a_server_that_does_not_allow_it(connect, serve, cleanup):
    with pytest.raises(ts.Unsupported, match="--allow-shared-memory"):
        cleanup.enter_context(connect(serve()).shared_memory(64))


@pytest.mark.parametrize("piped", [False, True])
def test_a_restarted_server_is_told_of_the_region_again(connect, serve, piped):
    server = serve("--allow-shared-memory")
    client = connect(server)
    with client.shared_memory(64) as region:
        out = region.array(4, "i8")
        server.drain()
        server.start("--allow-shared-memory")
        calls = [ops.concat([[n + 1]], out=out[n : n + 1]) for n in range(4)]
        list(client.pipeline(calls) if piped else map(client.run, calls))
        same(out, [1, 2, 3, 4])
        with pytest.raises(ts.NotFound, match="nothing"):
            client.gather_rows(ts.Table("nothing"), [0], out=out)


@pytest.mark.parametrize("kind", [ts.DeadlineExceeded, ts.Unavailable])
def test_a_registration_whose_reply_is_lost_is_undone(connect, serve, cleanup, kind):
    server = serve("--allow-shared-memory")
    client = connect(server, retry_for=0)
    interrupt_once(client, "RegisterRegion", kind(grpc.StatusCode.UNKNOWN, "", ""), sent=True)
    with pytest.raises(kind):
        cleanup.enter_context(client.shared_memory(64))
    assert mapped(server) == 0


def test_an_interrupted_registration_is_undone_and_close_finishes_an_exit(serve, cleanup):
    server = serve("--allow-shared-memory")
    with ts.Client(server.address) as client:
        interrupt_once(client, "RegisterRegion", KeyboardInterrupt, sent=True)
        with pytest.raises(KeyboardInterrupt):
            cleanup.enter_context(client.shared_memory(64))
        assert mapped(server) == 0
        interrupt_once(client, "UnregisterRegion", KeyboardInterrupt, sent=False)
        with pytest.raises(KeyboardInterrupt), client.shared_memory(64) as region:
            pass
        assert not (OBJECTS / region.name).exists()
    assert mapped(server) == 0


@pytest.mark.parametrize("again", [False, True])
@pytest.mark.parametrize("moment", ["RegisterRegion", "UnregisterRegion", "close"])
def test_cancellation_leaves_no_region(serve, loop, moment, again):
    server = serve("--allow-shared-memory")
    client = ts.AsyncClient(server.address)
    transport, reached, resume = client._session.transport, asyncio.Event(), asyncio.Event()
    unary = transport.unary

    async def held(path, request, timeout):
        """Holds a registration after the server has made it, and its undoing before it is sent."""
        if path.endswith("/UnregisterRegion"):
            reached.set()
            await resume.wait()
        reply = await unary(path, request, timeout)
        if path.endswith("/RegisterRegion") and moment == "RegisterRegion":
            reached.set()
            await resume.wait()
        return reply

    async def use():
        async with client.shared_memory(64), client.shared_memory(64):
            if moment == "close":
                await client.close()

    async def main():
        task = asyncio.create_task(use())
        await reached.wait()
        assert mapped(server) > 0
        while task.cancel() and again:
            await asyncio.sleep(0)
        resume.set()
        await asyncio.wait([task])
        assert task.cancelled()

    transport.unary = held
    try:
        asyncio.run_coroutine_threadsafe(main(), loop).result(PATIENCE)
        until(lambda: mapped(server) == 0)
    finally:
        asyncio.run_coroutine_threadsafe(client.close(), loop).result(PATIENCE)
