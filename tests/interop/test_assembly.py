"""Tables and the example recipes, held to NumPy."""

import os
import subprocess

import numpy as np
import pytest
import safetensors.numpy
from servers import ROOT, serve

RECIPES = ROOT / "examples/recipes"


@pytest.fixture(scope="module")
def stand_in(tmp_path_factory):
    folder = tmp_path_factory.mktemp("driver")
    flags = ["-std=c++17", "-O1", "-fno-strict-aliasing", "-shared", "-fPIC"]
    source = ROOT / "tests/stand_in/driver.cpp"
    compiler = os.environ.get("CXX", "c++")
    subprocess.run([compiler, *flags, source, "-o", folder / "libcuda.so"], check=True)
    return {"LD_LIBRARY_PATH": str(folder)}


def halves(rng, *shape):
    """Any bits, NaNs included."""
    return rng.integers(0, 1 << 16, shape, dtype=np.uint16).view(np.float16)


def gather(client, table, ids):
    index = {"dtype": "DTYPE_INT64", "shape": [len(ids)], "data": np.int64(ids).tobytes()}
    reply = client.method("Run")({"op": {"gather_rows": {}}, "inputs": [{"table": table}, index]})
    return reply.outputs[0]


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_both_jobs_match_numpy_and_write_only_their_outputs(
    device, stand_in, tmp_path, connect, rng
):
    item, author = halves(rng, 3000, 128), halves(rng, 1000, 64)
    np.save(tmp_path / "item.npy", item)
    np.save(tmp_path / "author.npy", author)
    flags = ["--tables", tmp_path, "--recipes", RECIPES]
    with serve("127.0.0.1:0", *flags, device=device, env=stand_in) as server:
        run = connect(server.address).method("Run")
        user, cross = halves(rng, 1, 200), halves(rng, 500, 13)
        item_ids, author_ids = rng.integers(3000, size=500), rng.integers(1000, size=500)
        inputs = [{"data": each.tobytes()} for each in (user, item_ids, author_ids, cross)]
        reply = run({"recipe": "ranking", "inputs": inputs})
        columns = [user.repeat(500, 0), item[item_ids], author[author_ids], cross]
        assert reply.outputs[0].data == np.concatenate(columns, 1).tobytes()
        assert reply.stats.device == {"cpu": 1, "cuda": 2}[device]
        label = {"cpu": "cpu", "cuda": "cuda:0"}[device]
        assert server.metric(f'moved_bytes_total{{op="recipe",device="{label}"}}') == 405_000

        lengths = np.r_[0, 100, rng.integers(250, size=62)]
        ids = rng.integers(3000, size=lengths.sum())
        ragged = {"data": ids.tobytes(), "lod": [{"lengths": lengths.tolist()}]}
        padded, kept = run({"recipe": "histories", "inputs": [ragged]}).outputs
        expected = np.zeros((64, 100, 128), np.float16)
        for row, history in zip(expected, np.split(ids, lengths.cumsum()[:-1]), strict=True):
            row[: min(len(history), 100)] = item[history[-100:]]
        assert (list(padded.shape), padded.data) == ([64, 100, 128], expected.tobytes())
        assert kept.data == np.minimum(lengths, 100).tobytes()


def test_tables_as_people_save_them_serve_the_same_rows(tmp_path, connect, rng):
    table = rng.standard_normal((130, 3, 5)).astype(np.float32)
    keys = rng.permutation(130) * 10**12 - 5
    np.save(tmp_path / "plain.npy", table)
    np.save(tmp_path / "fortran.npy", np.asfortranarray(table))
    np.save(tmp_path / "both é.npy", np.asfortranarray(table.astype(">f4")))
    np.save(tmp_path / "both é.keys.npy", keys.astype(">i8"))
    safetensors.numpy.save_file({"safe": table, "safe.keys": keys}, tmp_path / "any.safetensors")
    np.savez(tmp_path / "stored", stored=table, words=np.array(["left out"]))
    packed = {"packed": np.asfortranarray(table), "packed.keys": keys.astype(np.uint64)}
    np.savez_compressed(tmp_path / "any", **packed)
    with serve("127.0.0.1:0", "--tables", tmp_path) as server:
        client, rows = connect(server.address), [129, 0, 64]
        for name, ids in [
            ("plain", rows),
            ("fortran", rows),
            ("both é", keys[rows]),
            ("safe", keys[rows]),
            ("stored", rows),
            ("packed", keys[rows]),
        ]:
            assert gather(client, name, ids).data == table[rows].tobytes(), name


def test_a_table_larger_than_two_gibibytes_gives_the_right_rows(tmp_path, connect, rng):
    # The file is sparse, so only the server pays for its size.
    shape = ((1 << 23) + 1000, 128)
    table = np.lib.format.open_memmap(tmp_path / "vast.npy", "w+", np.float16, shape)
    rows = [0, (1 << 23) - 1, 1 << 23, shape[0] - 1]
    table[rows] = values = halves(rng, 4, 128)
    del table
    with serve("127.0.0.1:0", "--tables", tmp_path, "--table-memory", "3GiB") as server:
        assert gather(connect(server.address), "vast", rows).data == values.tobytes()
