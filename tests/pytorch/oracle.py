"""Seeded tables and bags, and what PyTorch's CPU ops make of them."""

from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import safetensors.torch
import tensorsplice as ts
import torch
from servers import PATIENCE_SECONDS, serve
from torch.nn import functional

ROWS = 300
WIDTHS = [1, 3, 7, 8, 17, 20, 64, 67, 130, 200]
# A byte of int4 holds two columns.
EVEN_WIDTHS = [2, 4, 6, 8, 18, 20, 64, 66, 130, 200]
FLOATS = ["float32", "float16", "bfloat16"]
PACK = {
    "int8_rowwise": torch.ops.quantized.embedding_bag_byte_prepack,
    "int4_rowwise": torch.ops.quantized.embedding_bag_4bit_prepack,
}
SUM_PACKED = {
    "int8_rowwise": torch.ops.quantized.embedding_bag_byte_rowwise_offsets,
    "int4_rowwise": torch.ops.quantized.embedding_bag_4bit_rowwise_offsets,
}


@contextmanager
def connected(*flags):
    with (
        serve("127.0.0.1:0", *flags) as server,
        ts.Client(server.address, timeout=PATIENCE_SECONDS) as client,
    ):
        yield client


def spread(rng, *shape):
    """float32 of many magnitudes, so that another order of additions gives other bits."""
    values = rng.standard_normal(shape) * 2.0 ** rng.integers(-6, 4, shape)
    return torch.from_numpy(values.astype(np.float32))


def bits(tensor):
    return tensor.contiguous().view(getattr(torch, f"int{8 * tensor.element_size()}")).numpy()


def assert_same_bits(found, expected):
    """`found` is the server's array, and `expected` PyTorch's tensor."""
    assert type(found) is np.ndarray
    assert (f"torch.{found.dtype}", found.shape) == (str(expected.dtype), expected.shape)
    np.testing.assert_array_equal(found.view(f"i{found.itemsize}"), bits(expected))


@dataclass(frozen=True)
class Bags:
    rows: torch.Tensor
    lengths: torch.Tensor
    weights: torch.Tensor | None = None

    @classmethod
    def draw(cls, rng, lengths, weighted=False):
        count = int(np.sum(lengths))
        rows = torch.from_numpy(rng.integers(ROWS, size=count))
        return cls(rows, torch.tensor(lengths), spread(rng, count) if weighted else None)

    @classmethod
    def of_one(cls, rows):
        return cls(rows, torch.ones_like(rows))

    @property
    def offsets(self):
        return functional.pad(self.lengths.cumsum(0), (1, 0))

    def only(self, kept):
        before = functional.pad(kept.cumsum(0), (1, 0))
        weights = None if self.weights is None else self.weights[kept]
        return Bags(self.rows[kept], before[self.offsets].diff(), weights)


def mixed_lengths(rng):
    """Empty bags at both ends and in a run, short ones, and one of thousands."""
    return [0, 1, 2, 3, 0, 0, *rng.integers(41, size=20).tolist(), 3001, 1, 0]


@dataclass(frozen=True)
class Table:
    name: str
    # A dtype or an encoding.
    kind: str
    stored: torch.Tensor
    keys: torch.Tensor | None = None

    @property
    def handle(self):
        return ts.Table(self.name)

    @property
    def dtype(self):
        return torch.float32 if self.kind in PACK else self.stored.dtype

    def ids(self, bags):
        ids = bags.rows if self.keys is None else self.keys[bags.rows]
        return ts.Ragged(ids, lengths=bags.lengths)

    def decoded(self):
        """Every row in float32. A quantised one is what a bag of it alone sums to."""
        if self.kind not in PACK:
            return self.stored.float()
        return self.pooled(Bags.of_one(torch.arange(len(self.stored))), "sum")

    def pooled(self, bags, pool):
        """The bags in float32, before the one rounding."""
        if pool in ("first", "last"):
            ends = bags.offsets[:-1] if pool == "first" else bags.offsets[1:] - 1
            rows = self.decoded()[bags.rows[ends.clamp(0, len(bags.rows) - 1)]]
            return rows.where(bags.lengths[:, None] > 0, 0)
        if pool == "sqrt" or (pool == "mean" and self.kind in PACK):
            counts = bags.lengths.clamp(min=1).float()[:, None].numpy()
            # NumPy's square root is correctly rounded, and on some CPUs PyTorch's is not.
            divisors = np.sqrt(counts) if pool == "sqrt" else counts
            return self.pooled(bags, "sum") / torch.from_numpy(divisors)
        if pool == "sum" and self.kind in PACK:
            return SUM_PACKED[self.kind](
                self.stored,
                bags.rows,
                bags.offsets,
                per_sample_weights=bags.weights,
                include_last_offset=True,
            )
        return embedding_bag(self.decoded(), bags, pool)


def embedding_bag(rows, bags, pool, padding_idx=None):
    """PyTorch's own op, in the dtype of `rows`."""
    return functional.embedding_bag(
        bags.rows,
        rows,
        bags.offsets,
        mode=pool,
        per_sample_weights=None if bags.weights is None else bags.weights.to(rows.dtype),
        padding_idx=padding_idx,
        include_last_offset=True,
    )


def make_table(kind, width, keyed=False):
    name = f"{kind}_{width}" + "_keyed" * keyed
    rng = np.random.default_rng(list(name.encode()))
    values = spread(rng, ROWS, width)
    stored = PACK[kind](values) if kind in PACK else values.to(getattr(torch, kind))
    keys = torch.from_numpy(rng.integers(-(2**63), 2**63, ROWS)) if keyed else None
    return Table(name, kind, stored, keys)


def save_tables(path, tables):
    tensors = {table.name: table.stored for table in tables}
    tensors |= {f"{table.name}.keys": table.keys for table in tables if table.keys is not None}
    metadata = {f"{table.name}.encoding": table.kind for table in tables if table.kind in PACK}
    safetensors.torch.save_file(tensors, path, metadata)


PLAIN = [
    make_table(kind, width)
    for kind in [*FLOATS, *PACK]
    for width in (EVEN_WIDTHS if kind == "int4_rowwise" else WIDTHS)
]
KEYED = [make_table(kind, 20, keyed=True) for kind in [*FLOATS, *PACK]]
TABLES = {table.name: table for table in PLAIN + KEYED}
