"""Tables that arrive by the tools that people use, with calls beside them."""

import os
import shutil
import subprocess
import tempfile
import threading
import time
from contextlib import contextmanager
from pathlib import Path

import grpc
import numpy as np
import pytest
from servers import PATIENCE_SECONDS, serve

ROWS = 20_000
IDS = np.array([0, 1, ROWS // 2, ROWS - 1])
IMAGE_USER = 65532
BROKEN = 'broken_files{kind="table"}'

needs_rsync = pytest.mark.skipif(not shutil.which("rsync"), reason="there is no rsync")
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can be another user")
as_any_user = pytest.mark.parametrize("user", [None, pytest.param(IMAGE_USER, marks=needs_root)])


def rows_for(version, ids):
    """Each row says whose it is, and in which version."""
    return np.stack([ids, np.full_like(ids, version)], axis=1)


def save_pair(folder, version):
    keys = np.random.default_rng(version).permutation(ROWS)
    for name, array in [("t.keys.npy", keys), ("t.npy", rows_for(version, keys))]:
        np.save(folder / name, array)
        # rsync passes over a file of the same size and second.
        os.utime(folder / name, (version, version))


def until(holds):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.fixture
def tables():
    """A folder that other users can reach."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder).chmod(0o755)
        yield Path(folder)


@pytest.fixture
def version(connect):
    """Gives a function that tells the one version which some of a server's tables are in."""

    def of(server, *names):
        run = connect(server.address).method("Run")
        inputs = [{"name": name, "table": name} for name in names]
        inputs += [{"name": "ids", "dtype": "DTYPE_INT64", "shape": [4], "data": IDS.tobytes()}]
        steps = [
            {"op": {"gather_rows": {}}, "inputs": [name, "ids"], "outputs": [f"{name} rows"]}
            for name in names
        ]
        program = {"steps": steps, "outputs": [step["outputs"][0] for step in steps]}

        def ask():
            outputs = run({"inputs": inputs, "program": program}).outputs
            found = [np.frombuffer(each.data, np.int64).reshape(-1, 2) for each in outputs]
            assert all(np.array_equal(each, rows_for(found[0][0, 1], IDS)) for each in found), found
            return found[0][0, 1]

        return ask

    return of


@contextmanager
def calls_beside(ask):
    """Calls throughout, and yields the versions seen. Any wrong row or error fails the test."""
    seen, failures, done = [], [], threading.Event()

    def call():
        deadline = time.monotonic() + PATIENCE_SECONDS
        try:
            while not done.wait(0.005) and time.monotonic() < deadline:
                seen.append(ask())
        except (AssertionError, grpc.RpcError) as failure:
            failures.append(failure)

    caller = threading.Thread(target=call)
    caller.start()
    try:
        yield seen
    finally:
        done.set()
        caller.join()
    assert failures == []
    assert seen


@needs_rsync
@as_any_user
@pytest.mark.parametrize("flags", [[], ["--inplace"]])
def test_rsync_gives_the_old_pair_and_then_the_new(tables, tmp_path, version, user, flags):
    save_pair(tables, 1)
    save_pair(tmp_path, 2)
    with serve("127.0.0.1:0", "--tables", tables, user=user) as server:
        ask = version(server, "t")
        with calls_beside(ask):
            files = sorted(tmp_path.iterdir())
            subprocess.run(["rsync", "-a", "--bwlimit=150", *flags, *files, tables], check=True)
            until(lambda: ask() == 2)
        until(lambda: server.metric(BROKEN) == 0)


@as_any_user
@pytest.mark.parametrize("mode", ["w+", "r+"])
def test_a_mapped_file_is_served_once_its_writer_has_gone(tables, version, user, mode):
    ids = np.arange(ROWS)
    np.save(tables / "t.npy", rows_for(1, ids))
    with serve("127.0.0.1:0", "--tables", tables, user=user) as server:
        ask = version(server, "t")
        with calls_beside(ask):
            table = np.lib.format.open_memmap(tables / "t.npy", mode, np.int64, (ROWS, 2))
            # Every page is dirty after this, so the rest changes no time of the file's.
            table[::2] = rows_for(2, ids[::2])
            until(lambda: server.metric(BROKEN) == 1)
            table[1::2] = rows_for(2, ids[1::2])
            assert ask() == 1
            del table
            until(lambda: ask() == 2)


def test_a_swapped_link_never_mixes_versions(tables, version):
    def release(number):
        (tables / str(number)).mkdir()
        for name in "abc":
            np.save(tables / f"{number}/{name}.npy", rows_for(number, np.arange(10 * ROWS)))
        (tables / "next").symlink_to(str(number))
        (tables / "next").rename(tables / "current")

    release(1)
    with serve("127.0.0.1:0", "--tables", tables / "current") as server:
        ask = version(server, *"abc")
        with calls_beside(ask):
            for number in (2, 3, 4):
                release(number)
                until(lambda number=number: ask() == number)


def test_a_read_that_failed_once_is_tried_again(tables, tmp_path, version):
    source, library = Path(__file__).with_name("fail_once.c"), tmp_path / "fail_once.so"
    subprocess.run(
        [os.environ.get("CC", "cc"), "-shared", "-fPIC", source, "-o", library], check=True
    )
    save_pair(tables, 1)
    with serve("127.0.0.1:0", "--tables", tables, env={"LD_PRELOAD": str(library)}) as server:
        assert version(server, "t")() == 1
        assert server.metric('reloads_total{kind="table",result="error"}') == 1
        assert server.metric(BROKEN) == 0


@needs_root
def test_a_file_that_only_its_writer_may_read_gives_the_cause_until_it_is_mended(tables, version):
    np.savez_compressed(tables / "all.npz", t=rows_for(1, np.arange(ROWS)))
    (tables / "all.npz").chmod(0o600)
    with serve("127.0.0.1:0", "--tables", tables, user=IMAGE_USER, until="not ready") as server:
        ask = version(server, "t")
        with pytest.raises(
            grpc.RpcError, match=r"(?s)UNAVAILABLE.*all.npz: user 65532 may not read"
        ):
            ask()
        assert (server.metric("serving"), server.metric(BROKEN)) == (0, 1)
        (tables / "all.npz").chmod(0o644)
        until(lambda: server.metric("serving") == 1)
        assert ask() == 1
