"""Pooling, default rows, casts and reshapes, as callers write them."""

import json

import ml_dtypes
import numpy as np
import pytest

import tensorsplice as ts
from harness import same, until
from tensorsplice import ops

TABLE = np.float32([[1, 2], [3, 4], [5, 6]])
# The last bag has an id that the table lacks.
BAGS = ts.Ragged([0, 2, 1, 7], lengths=[2, 0, 2])
LARGE_KEY = 2**63 + 5


@pytest.fixture
def keyed(connect, serve, tmp_path):
    """A client of a server with TABLE under uint64 keys, as it is and in int8."""
    keys = np.uint64([40, LARGE_KEY, 0])
    np.savez(tmp_path / "plain", **{"plain": TABLE, "plain.keys": keys, "packed.keys": keys})
    scale_and_bias = np.float32([0.5, 1]).tobytes()
    rows = b"".join(bytes([code, code + 2]) + scale_and_bias for code in (0, 4, 8))
    packed = {"dtype": "U8", "shape": [3, 10], "data_offsets": [0, len(rows)]}
    header = json.dumps({"packed": packed, "__metadata__": {"packed.encoding": "int8_rowwise"}})
    start = len(header).to_bytes(8, "little") + header.encode()
    (tmp_path / "packed.safetensors").write_bytes(start + rows)
    client = connect(serve("--tables", tmp_path))
    until(client.healthy)
    return client


@pytest.mark.parametrize(
    ("parameters", "last", "missing_ids"),
    [
        ({"missing": "zero"}, [1.5, 2], 1),
        ({"missing": "skip"}, [3, 4], 1),
        ({"missing_row": 0}, [2, 3], 1),
        ({"missing_row": np.int32(2)}, [4, 5], 1),
        ({"missing": "row", "missing_row": 2}, [4, 5], 1),
        ({"padding_id": 7}, [3, 4], 0),
    ],
)
def test_a_bag_treats_an_absent_id_as_it_is_told(client, parameters, last, missing_ids):
    seen = []
    pooled = client.embedding_bag(TABLE, BAGS, pool="mean", on_stats=seen.append, **parameters)
    same(pooled, np.float32([[3, 4], [0, 0], last]))
    assert seen[0].missing_ids == missing_ids


def test_an_absent_id_is_refused_by_default(client):
    with pytest.raises(ts.InvalidArgument, match=r"7 at position 3.*INDEX_OUT_OF_RANGE"):
        client.embedding_bag(TABLE, BAGS, pool="sum")


def test_a_padding_id_of_zero_is_not_taken_for_none(client):
    same(client.embedding_bag(TABLE, [[0, 1]], pool="sum", padding_id=0), TABLE[[1]])
    same(client.embedding_bag(TABLE, [[0, 1]], pool="sum"), np.float32([[4, 6]]))


@pytest.mark.parametrize("row", [0, 2])
def test_missing_row_alone_gives_a_gather_its_default_row(client, row):
    same(client.gather_rows(TABLE, [1, -1, 3], missing_row=row), TABLE[[1, row, row]])
    joined = client.concat([ops.gather_rows(TABLE, [9], missing_row=row), TABLE])
    same(joined, TABLE[[row, 0, 1, 2]])


@pytest.mark.parametrize("name", ["plain", "packed"])
def test_a_uint64_key_may_be_the_default_row_or_the_padding(keyed, name):
    table, ids = ts.Table(name, "float32"), [[0, LARGE_KEY, 40]]
    same(keyed.gather_rows(table, [40, 41], missing_row=LARGE_KEY), TABLE[:2])
    pooled = keyed.embedding_bag(table, ids, pool="sum", padding_id=np.uint64(LARGE_KEY))
    same(pooled, np.float32([[6, 8]]))


def test_describe_gives_a_tables_encoding(keyed):
    tables = keyed.describe().tables
    assert (tables["plain"].encoding, tables["packed"].encoding) == (None, "int8_rowwise")
    assert (tables["packed"].dtype, tables["packed"].shape) == ("float32", (3, 2))


def test_weights_are_float32_or_a_list(client):
    weights = np.float32([2, 1, 0.5, 1])
    for given in (
        weights,
        [2, 1, 0.5, 1],
        ts.Ragged(weights, offsets=BAGS.offsets),
        ops.cast(weights.astype("f8"), "float32"),
    ):
        pooled = client.embedding_bag(TABLE, BAGS, given, pool="sum", padding_id=7)
        same(pooled, np.float32([[7, 10], [0, 0], [1.5, 2]]))
    with pytest.raises(ts.InvalidArgument, match="must be float32, but is float64"):
        client.embedding_bag(TABLE, BAGS, weights.astype("f8"), pool="sum", padding_id=7)


def test_outer_levels_stay(client):
    ids = ts.Ragged([0, 1, 2], lengths=[[2, 1], [2, 0, 1]])
    for pooled in (
        client.embedding_bag(TABLE, ids, pool="last"),
        client.sequence_pool(ops.gather_rows(TABLE, ids), "last"),
    ):
        same(pooled.values, np.float32([[3, 4], [0, 0], [5, 6]]))
        assert [level.tolist() for level in pooled.lod] == [[0, 2, 3]]


@pytest.mark.parametrize("pad_value", [-1, -0.0, np.float16(0.5), -np.inf])
def test_an_empty_sequence_gives_the_pad_value(client, pad_value):
    rows = ts.Ragged(TABLE, lengths=[0, 3])
    pooled = client.sequence_pool(rows, "max", dtype="float16", pad_value=pad_value)
    same(pooled, np.float16([[pad_value] * 2, [5, 6]]))


@pytest.mark.parametrize(
    ("given", "dtype"),
    [
        ("float16", np.float16),
        ("bfloat16", ml_dtypes.bfloat16),
        (np.float64, np.float64),
        (float, np.float64),
        (np.dtype(">f2"), np.float16),
        (ml_dtypes.bfloat16, ml_dtypes.bfloat16),
    ],
)
def test_a_dtype_is_a_name_or_a_type(client, given, dtype):
    expected = TABLE.astype(dtype)
    same(client.cast(TABLE, given), expected)
    same(client.embedding_bag(TABLE, [[0], [1], [2]], pool="sum", dtype=given), expected)
    same(client.sequence_pool(ts.Ragged(TABLE, lengths=[1] * 3), "sum", dtype=given), expected)


def test_reshape_takes_any_integers_and_keeps_a_lod_with_its_rows(client):
    for shape in (-1, [6], (2, -1), np.int32([1, 2, 3])):
        same(client.reshape(TABLE, shape), TABLE.reshape(shape))
    same(client.reshape([[7]], ()), np.int64(7))
    ragged = ts.Ragged(TABLE, lengths=[1, 2])
    assert client.reshape(ragged, (3, 1, 2)).offsets.tolist() == [0, 1, 3]
    same(client.reshape(ragged, (2, 3)), TABLE.reshape(2, 3))


def test_lookups_casts_and_their_concat_are_one_request(client, server, item):
    before, ids = server.requests(), np.array([[5, 7], [9, 9]])
    columns = [
        ops.embedding_bag(ts.Table("item"), ids, pool="sum", dtype="float32"),
        ops.cast(ops.reshape(ops.gather_rows(ts.Table("item"), ids), (2, -1)), np.float32),
        ops.cast([[1], [2]], np.float32),
    ]
    rows = item[ids].astype(np.float32)
    expected = [rows.sum(1), rows.reshape(2, -1), np.float32([[1], [2]])]
    same(client.concat(columns, axis=1), np.concatenate(expected, 1))
    assert server.requests() == before + 1


def test_a_pad_value_takes_the_dtype_that_an_earlier_step_gives(client, item):
    ids = ts.Ragged([4], lengths=[[0, 1], [1]])
    rows = ops.gather_rows(ts.Table("item"), ts.Ragged([4], lengths=[0, 1]))
    for step in (
        ops.cast(rows, "float32"),
        ops.embedding_bag(ts.Table("item", "float16"), ids, pool="max", dtype="float32"),
        ops.sequence_pool(ops.gather_rows(item, ids), "max", dtype="float32"),
    ):
        padded, _ = client.sequence_pad(step, pad_value=-1)
        same(padded, np.float32([[np.full(128, -1)], item[[4]]]))


def test_an_empty_list_takes_the_dtype_that_a_pool_or_a_cast_needs(client):
    nothing, zeros = ts.Ragged([], lengths=[0, 0]), np.zeros((2, 2), np.float32)
    for weights in (None, [], nothing):
        same(client.embedding_bag(TABLE, nothing, weights, pool="sum"), zeros)
    same(client.embedding_bag(TABLE, [[], []], pool="max"), zeros)
    same(client.sequence_pool(nothing, "mean", pad_value=3), np.float32([3, 3]))
    same(client.cast([], "int32"), np.int32([]))
    same(client.gather_rows(TABLE, ops.reshape([], (0, 4))), np.zeros((0, 4, 2), np.float32))
    same(client.concat([[], ops.cast([1], "float16")]), np.float16([1]))
    same(client.concat([[], ops.cast([], "int8")]), np.int8([]))


def test_a_pooled_result_goes_to_shared_memory(client):
    with client.shared_memory(64) as region:
        out = region.array((1, 2), np.float16)
        client.embedding_bag(TABLE, [[0, 2]], pool="sum", dtype=out.dtype, out=out)
        assert out.tolist() == [[6, 8]]


@pytest.mark.parametrize(
    ("mistake", "kind", "message"),
    [
        (lambda: ops.embedding_bag(TABLE, BAGS), TypeError, "pool"),
        (lambda: ops.embedding_bag(TABLE, BAGS, [1j], pool="sum"), TypeError, "complex"),
        (lambda: ops.sequence_pool(BAGS, "average"), ValueError, r"pool must be one of \['sum'"),
        (lambda: ops.sequence_pool(BAGS, "sum", pad_value="1"), TypeError, "must be a number"),
        (lambda: ops.gather_rows(TABLE, [0], missing="zero", missing_row=0), ValueError, "'row'"),
        (lambda: ops.gather_rows(TABLE, [0], missing_row=2**64), ValueError, "64 bits"),
        (lambda: ops.gather_rows(TABLE, [0], missing_row=1.0), TypeError, "integer"),
        (lambda: ops.cast(TABLE, None), TypeError, "must be given"),
        (lambda: ops.cast(TABLE, "fp16"), TypeError, "one of bool, .*, but is fp16"),
        (lambda: ops.cast(TABLE, str), TypeError, "one of bool, "),
        (lambda: ops.reshape(TABLE, [1.5]), TypeError, "integer"),
    ],
)
def test_arguments_that_make_no_request_say_why(mistake, kind, message):
    with pytest.raises(kind, match=message):
        mistake()


def test_a_default_row_is_never_assumed():
    with pytest.raises(ValueError, match="missing_row must be given"):
        ts.ops.gather_rows(TABLE, [0], missing="row")
