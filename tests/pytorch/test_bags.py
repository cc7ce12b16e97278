"""`embedding_bag` and `gather_rows` give PyTorch's bits.

PyTorch departs from our rules in three places: its mean in 16 bits divides the rounded sum, its
bfloat16 ties round away from zero, and it does not fuse weights where there is a `padding_idx`.
There the oracle is PyTorch in float32, on bags without their padding, rounded once.
"""

from dataclasses import replace

import numpy as np
import pytest
import tensorsplice as ts
import torch
from oracle import (
    FLOATS,
    KEYED,
    PACK,
    ROWS,
    TABLES,
    Bags,
    Table,
    assert_same_bits,
    bits,
    embedding_bag,
    mixed_lengths,
    spread,
)
from tensorsplice import ops

POOLS = ["sum", "mean", "sqrt", "max", "first", "last"]
MODES = [*POOLS, "weighted"]
# recipes/features.toml has these two as well.
PADDING = 7
DEFAULT_ROW = 5


def each_table(tables):
    return pytest.mark.parametrize("table", list(tables), ids=lambda table: table.name)


def of_kinds(*kinds):
    return each_table(table for table in TABLES.values() if table.kind in kinds)


def draw(rng, mode, lengths=None):
    """The pool that the mode asks for, and bags for it."""
    lengths = mixed_lengths(rng) if lengths is None else lengths
    weighted = mode == "weighted"
    return "sum" if weighted else mode, Bags.draw(rng, lengths, weighted)


def with_padding(rng, bags):
    """A third of the ids become padding, as do all of the first two bags that have any."""
    is_padding = torch.from_numpy(rng.random(len(bags.rows)) < 1 / 3)
    is_padding[:3] = True
    return replace(bags, rows=bags.rows.masked_fill(is_padding, PADDING))


def padding_id(table):
    return PADDING if table.keys is None else table.keys[PADDING]


def look_up(client, table, bags, pool, **parameters):
    ids = table.ids(bags)
    return client.embedding_bag(table.handle, ids, bags.weights, pool=pool, **parameters)


@each_table(TABLES.values())
@pytest.mark.parametrize("mode", MODES)
def test_bags_are_pooled_in_float32_and_rounded_once(client, rng, table, mode):
    pool, bags = draw(rng, mode)
    exact = table.pooled(bags, pool)
    assert_same_bits(look_up(client, table, bags, pool), exact.to(table.dtype))
    for dtype in (torch.float16, torch.bfloat16, torch.float32, torch.float64):
        assert_same_bits(look_up(client, table, bags, pool, dtype=dtype), exact.to(dtype))


@each_table(TABLES.values())
@pytest.mark.parametrize("mode", MODES)
def test_padding_is_left_out_and_not_counted(client, rng, table, mode):
    pool, bags = draw(rng, mode)
    bags = with_padding(rng, bags)
    expected = table.pooled(bags.only(bags.rows != PADDING), pool).to(table.dtype)
    assert_same_bits(look_up(client, table, bags, pool, padding_id=padding_id(table)), expected)


@of_kinds("float32")
@pytest.mark.parametrize("pool", ["sum", "mean", "max"])
def test_padding_id_is_pytorchs_padding_idx(client, rng, table, pool):
    bags = with_padding(rng, Bags.draw(rng, mixed_lengths(rng)))
    found = look_up(client, table, bags, pool, padding_id=padding_id(table))
    assert_same_bits(found, embedding_bag(table.stored, bags, pool, PADDING))


@of_kinds("float16")
@pytest.mark.parametrize(
    ("mode", "padded"),
    [("sum", False), ("sum", True), ("max", False), ("max", True), ("weighted", False)],
)
def test_float16_is_pytorchs_own_float16(client, rng, table, mode, padded):
    pool, bags = draw(rng, mode)
    # PyTorch takes weights in the table's dtype only.
    bags = replace(bags, weights=None if bags.weights is None else bags.weights.half().float())
    bags = with_padding(rng, bags) if padded else bags
    found = look_up(client, table, bags, pool, padding_id=padding_id(table) if padded else None)
    assert_same_bits(found, embedding_bag(table.stored, bags, pool, PADDING if padded else None))


@of_kinds("bfloat16")
@pytest.mark.parametrize("mode", ["sum", "max", "weighted"])
def test_bfloat16_is_pytorchs_own_bfloat16_but_for_ties(client, rng, table, mode):
    pool, bags = draw(rng, mode)
    bags = replace(bags, weights=None if bags.weights is None else bags.weights.bfloat16().float())
    exact = table.pooled(bags, pool)
    is_tie = torch.from_numpy(bits(exact) & 0xFFFF == 0x8000)
    expected = exact.bfloat16().where(is_tie, embedding_bag(table.stored, bags, pool))
    assert_same_bits(look_up(client, table, bags, pool), expected)


@each_table(TABLES.values())
@pytest.mark.parametrize("mode", ["sum", "mean", "max", "weighted"])
def test_ids_may_be_a_matrix_or_a_column(client, rng, table, mode):
    pool, bags = draw(rng, mode, [11] * 9)
    expected = table.pooled(bags, pool).to(table.dtype)
    ids = table.ids(bags).values.astype(np.int32 if table.keys is None else np.uint64)
    for given in (ids.reshape(9, 11), ts.Ragged(ids[:, None], lengths=bags.lengths)):
        weights = None if bags.weights is None else bags.weights.reshape(np.shape(given))
        assert_same_bits(client.embedding_bag(table.handle, given, weights, pool=pool), expected)


@each_table([*KEYED, TABLES["float16_67"], TABLES["int8_rowwise_17"], TABLES["int4_rowwise_66"]])
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("missing", ["skip", "row", "zero"])
def test_an_absent_id_is_left_out_or_stands_for_a_row(client, rng, table, mode, missing):
    pool, bags = draw(rng, mode)
    bags, seen = with_padding(rng, bags), []
    ids, absent = table.ids(bags), bags.rows == PADDING
    ids = ts.Ragged(np.where(absent, rng.choice([-1, ROWS], len(absent)), ids), offsets=ids.offsets)
    if missing == "skip":
        expected = table.pooled(bags.only(~absent), pool)
    elif missing == "row":
        expected = table.pooled(bags, pool)
    else:
        zeroed = table.stored.index_fill(0, torch.tensor(PADDING), 0)
        expected = replace(table, stored=zeroed).pooled(bags, pool)
    parameters = {"missing_row": padding_id(table)} if missing == "row" else {"missing": missing}
    found = client.embedding_bag(
        table.handle, ids, bags.weights, pool=pool, on_stats=seen.append, **parameters
    )
    assert_same_bits(found, expected.to(table.dtype))
    assert seen[0].missing_ids == absent.sum()


@of_kinds(*PACK)
def test_a_gather_from_a_quantised_table_gives_bags_of_one(client, rng, table):
    bags = Bags.draw(rng, [1] * 60)
    ids, expected = table.ids(bags).values, table.pooled(bags, "sum")
    assert_same_bits(client.gather_rows(table.handle, ids), expected)
    matrix = client.gather_rows(table.handle, ids.reshape(5, 12))
    assert_same_bits(matrix, expected.reshape(5, 12, -1))
    assert_same_bits(client.cast(ops.gather_rows(table.handle, ids), "float16"), expected.half())
    found = client.gather_rows(table.handle, [ROWS, ids[1]], missing_row=ids[0])
    assert_same_bits(found, expected[:2])
    found = client.gather_rows(table.handle, [ROWS, ids[1]], missing="zero")
    assert_same_bits(found, expected[:2].index_fill(0, torch.tensor(0), 0))


@each_table(TABLES.values())
@pytest.mark.parametrize("pool", POOLS)
def test_a_gather_and_then_sequence_pool_pools_the_decoded_rows(client, rng, table, pool):
    bags = Bags.draw(rng, mixed_lengths(rng))
    expected = Table("", "float32", table.decoded()).pooled(bags, pool).to(table.dtype)
    gather = ops.gather_rows(table.handle, table.ids(bags))
    assert_same_bits(client.sequence_pool(gather, pool), expected)
    assert_same_bits(client.sequence_pool(client.run(gather), pool), expected)


@pytest.mark.parametrize("kind", FLOATS)
@pytest.mark.parametrize("mode", ["sum", "mean", "max", "weighted"])
def test_a_sent_table_may_hold_zeros_subnormals_and_infinities(client, rng, kind, mode):
    dtype = getattr(torch, kind)
    limits = torch.finfo(dtype)
    corners = [0.0, 1.0, limits.tiny, limits.tiny * limits.eps, limits.max, np.inf]
    values = torch.tensor([*corners, *(-value for value in corners), np.nan], dtype=dtype)
    table = Table("", kind, values[rng.integers(len(values), size=(ROWS, 67))])
    pool, bags = draw(rng, mode, rng.integers(4, size=100))
    expected = table.pooled(bags, pool).to(dtype)
    expected = expected.masked_fill(expected.isnan(), np.nan)
    found = client.embedding_bag(table.stored, table.ids(bags), bags.weights, pool=pool)
    assert_same_bits(found, expected)


@each_table(table for table in TABLES.values() if table.name.endswith("_200"))
def test_a_job_that_workers_share_has_the_same_bits(client, rng, table):
    pool, bags = draw(rng, "weighted", [*rng.integers(41, size=2000), 9000, 0])
    assert_same_bits(look_up(client, table, bags, pool), table.pooled(bags, pool).to(table.dtype))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("seed", range(8))
def test_any_lookups_may_be_cast_and_joined_in_a_program(client, rng, dtype, seed):
    steps, columns = [], []
    for name in rng.choice(list(TABLES), 12):
        table, (pool, bags) = TABLES[name], draw(rng, rng.choice(MODES))
        # The bag's own rounding must survive the cast.
        own = getattr(torch, rng.choice(FLOATS))
        bag = ops.embedding_bag(table.handle, table.ids(bags), bags.weights, pool=pool, dtype=own)
        steps.append(ops.cast(bag, dtype))
        columns.append(table.pooled(bags, pool).to(own).to(dtype))
    assert_same_bits(client.concat(steps, axis=1), torch.cat(columns, 1))


@pytest.mark.parametrize("batch", [1, 3, 29, 500])
def test_a_recipe_builds_a_models_input(client, rng, batch):
    def bags(weighted=False):
        return Bags.draw(rng, rng.permutation(np.resize(mixed_lengths(rng)[1:], batch)), weighted)

    clicks, tags, words, shops, history = bags(), bags(True), bags(), bags(True), bags()
    recent = with_padding(rng, Bags.draw(rng, [6] * batch))
    pairs, author = Bags.draw(rng, [2] * batch), Bags.draw(rng, [1] * batch)
    author.rows[::4] = DEFAULT_ROW
    dense, counts = spread(rng, batch, 13), torch.from_numpy(rng.integers(2**24, size=(batch, 3)))
    keyed = TABLES["int4_rowwise_20_keyed"]
    features = torch.cat(
        [
            embedding_bag(TABLES["float32_67"].stored, clicks, "sum"),
            TABLES["int8_rowwise_17"].pooled(tags, "sum"),
            TABLES["float16_7"].pooled(words, "mean").half().float(),
            keyed.pooled(shops, "sum"),
            TABLES["bfloat16_130"].pooled(recent.only(recent.rows != PADDING), "max"),
            TABLES["float16_7"].pooled(history, "sqrt"),
            TABLES["float16_7"].stored[pairs.rows].reshape(batch, -1).float(),
            TABLES["int8_rowwise_17"].pooled(author, "sum"),
            dense.half().float(),
            counts.float(),
        ],
        1,
    )
    inputs = {
        "clicks": ts.Ragged(clicks.rows, lengths=clicks.lengths),
        "tags": ts.Ragged(tags.rows, lengths=tags.lengths),
        "tag_weights": tags.weights,
        "words": ts.Ragged(words.rows, lengths=words.lengths),
        "shops": keyed.ids(shops),
        "shop_weights": shops.weights,
        "recent": recent.rows.reshape(batch, 6),
        "history": ts.Ragged(history.rows, lengths=history.lengths),
        "pairs": pairs.rows.reshape(batch, 2),
        "author": author.rows.masked_fill(author.rows == DEFAULT_ROW, -1),
        "dense": dense.half(),
        "counts": counts,
    }
    assert_same_bits(client.recipe("features", inputs)["features"], features)
