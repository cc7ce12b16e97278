"""`sequence_pool`, and `embedding_bag` as Paddle would write it, against Paddle's CPU operators."""

import sys
from itertools import pairwise
from pathlib import Path

import numpy as np
import paddle
import pytest

ROOT = Path(__file__).resolve().parents[2]
sys.path[:0] = [str(ROOT / "tests/interop"), str(ROOT / "clients/python/src")]
import tensorsplice as ts  # noqa: E402
from servers import PATIENCE_SECONDS, serve  # noqa: E402

POOLS = ["sum", "mean", "sqrt", "max", "first", "last"]
LENGTHS = {
    "one level": [[3, 1, 40, 2, 17]],
    "empty sequences": [[0, 5, 0, 0, 1, 9, 0]],
    "thousands": [[2, 3001, 0]],
    "two levels": [[2, 1, 3], [4, 0, 7, 1, 0, 12]],
    "two levels, with an empty outer sequence": [[0, 3, 0, 1], [2, 0, 6, 3]],
}


@pytest.fixture(scope="module")
def client():
    with (
        serve("127.0.0.1:0") as server,
        ts.Client(server.address, timeout=PATIENCE_SECONDS) as client,
    ):
        yield client


@pytest.fixture(autouse=True)
def _static_graph():
    """Only the static graph has LoD tensors. Other tests in this process need the dynamic one."""
    paddle.enable_static()
    yield
    paddle.disable_static()


@pytest.fixture
def rng(request):
    return np.random.default_rng(list(request.node.name.encode()))


def paddle_pool(rows, pool, pad_value):
    """Paddle's result, and its LoD."""
    place, program = paddle.CPUPlace(), paddle.static.Program()
    with paddle.static.program_guard(program, paddle.static.Program()):
        x = paddle.static.data("x", [-1, *rows.values.shape[1:]], "float32", len(rows.lod))
        kind = "average" if pool == "mean" else pool
        pooled = paddle.static.nn.sequence_pool(x, kind, pad_value=pad_value)
    given = paddle.base.core.LoDTensor()
    given.set(rows.values, place)
    given.set_lod([level.tolist() for level in rows.lod])
    executor = paddle.static.Executor(place)
    (result,) = executor.run(program, {"x": given}, [pooled], return_numpy=False)
    return np.array(result), result.lod()


def rounding_bound(rows, pool):
    """How far apart two float32 results may be that add a sequence's rows in different orders.

    Each of n additions, and the division, errs by half an epsilon of the sum of magnitudes at most.
    Rows that are only picked, and pad values, must be exact.
    """
    bounds = []
    for start, end in pairwise(rows.offsets):
        count, magnitude = end - start, np.abs(rows.values[start:end]).sum(0, np.float64)
        divisor = {"sum": 1, "mean": max(count, 1), "sqrt": max(count, 1) ** 0.5}.get(pool, np.inf)
        bounds.append((count + 1) * np.finfo(np.float32).eps * magnitude / divisor)
    return np.array(bounds)


def assert_as_paddle(found, rows, pool, pad_value):
    expected, lod = paddle_pool(rows, pool, pad_value)
    assert [level.tolist() for level in getattr(found, "lod", [])] == lod
    found = np.asarray(found)
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
    assert (np.abs(found - expected) <= rounding_bound(rows, pool)).all()


@pytest.mark.parametrize("row", [(1,), (7,), (64,), (67,), (3, 5)], ids=str)
@pytest.mark.parametrize("lengths", LENGTHS)
@pytest.mark.parametrize("pool", POOLS)
def test_sequence_pool_matches_within_float32_rounding(client, rng, pool, lengths, row):
    lengths = LENGTHS[lengths]
    # The mean is not 0, so that a wrong divisor shows in a long sequence too.
    values = rng.normal(0.5, 1, (sum(lengths[-1]), *row)).astype(np.float32)
    rows = ts.Ragged(values, lengths=lengths)
    assert_as_paddle(client.sequence_pool(rows, pool), rows, pool, 0.0)
    assert_as_paddle(client.sequence_pool(rows, pool, pad_value=-0.3), rows, pool, -0.3)


@pytest.mark.parametrize("lengths", LENGTHS)
@pytest.mark.parametrize("pool", POOLS)
def test_a_bag_is_a_lookup_and_then_paddles_sequence_pool(client, rng, pool, lengths):
    lengths, table = LENGTHS[lengths], rng.normal(0.5, 1, (50, 20)).astype(np.float32)
    ids = ts.Ragged(rng.integers(50, size=sum(lengths[-1])), lengths=lengths)
    rows = ts.Ragged(table[ids.values], lengths=lengths)
    assert_as_paddle(client.embedding_bag(table, ids, pool=pool), rows, pool, 0.0)
    fused = client.sequence_pool(ts.ops.gather_rows(table, ids), pool, pad_value=2)
    assert_as_paddle(fused, rows, pool, 2.0)
