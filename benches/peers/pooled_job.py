"""The pooled job's tables and inputs, drawn as `tensorsplice bench` draws them, and its check."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from splice_job import Bytes
from worker import Json

Array = NDArray[Any]

# A table repeats this many random rows, since what a row holds does not change its time.
DISTINCT_ROWS = 4099
CODE_BITS = {"int8_rowwise": 8, "int4_rowwise": 4}
# More than float32 loses in a long bag, and far less than one wrong row would change.
SUM_ERROR = 1e-3


@dataclass(frozen=True)
class Table:
    rows: int
    # What each distinct row stands for.
    values: Array
    # The same rows as floats or as packed codes. Only codes have a scale and a bias.
    data: Array
    scale_and_bias: Array

    def fill(self, memory: Bytes, *fields: Array) -> None:
        """Writes every row, each as the bytes of these fields, one after another."""
        block = np.hstack([field.view(np.uint8) for field in fields]).ravel()
        for start in range(0, len(memory), len(block)):
            memory[start : start + len(block)] = block[: len(memory) - start]


def random_table(rng: np.random.Generator, dtype: str, rows: int, width: int) -> Table:
    """Its values lie between about -1 and 1."""
    distinct = min(rows, DISTINCT_ROWS)
    if not (bits := CODE_BITS.get(dtype)):
        values = (2 * rng.random((distinct, width), np.float32) - 1).astype(dtype)
        return Table(rows, values, values, np.empty((distinct, 0), np.float16))
    codes = rng.integers(1 << bits, size=(distinct, width), dtype=np.uint8)
    # float16 holds these exactly, so every peer's layout has the same values.
    pairs = (rng.uniform(0.9, 1, (distinct, 2)) * [2 / (2**bits - 1), -1]).astype(np.float16)
    values = codes * pairs[:, :1].astype(np.float32) + pairs[:, 1:]
    return Table(rows, values, codes if bits == 8 else codes[:, ::2] | codes[:, 1::2] << 4, pairs)


@dataclass(frozen=True)
class Batch:
    """One call's inputs. Each table has its own ids, and offsets that end with their number."""

    ids: list[Array]
    offsets: list[Array]
    dense: Array


@dataclass(frozen=True)
class Method:
    """`prepare` puts a batch in the form that `run` takes, and is not timed."""

    prepare: Callable[[Batch], tuple[Any, ...]]
    run: Callable[..., Any]


class PooledJob:
    def __init__(self, workload: Json) -> None:
        self.rng = np.random.default_rng()
        self.dtype: str = workload["dtype"]
        self.bags: int = workload["bags"]
        self.longest: int = workload["rows"]
        self.dense: int = workload["dense"]
        shapes = workload["pieces"] * workload["repeat"]
        self.tables = [random_table(self.rng, self.dtype, *shape) for shape in shapes]
        self.widths: list[int] = [width for _, width in shapes]
        self.output_shape = (self.bags, sum(self.widths) + self.dense)
        self.output_bytes = self.bags * self.output_shape[1] * 4

    def draw(self) -> Batch:
        """Uniform ids, in bags whose lengths are exponential about a quarter of the longest."""
        lengths = np.ceil(self.rng.exponential(self.longest / 4, (len(self.tables), self.bags)))
        ends = lengths.clip(1, self.longest).astype(np.int64).cumsum(axis=1)
        offsets = list(np.pad(ends, [(0, 0), (1, 0)]))
        counts = zip(self.tables, ends[:, -1], strict=True)
        ids = [self.rng.integers(table.rows, size=count) for table, count in counts]
        return Batch(ids, offsets, self.rng.random((self.bags, self.dense), np.float32))

    def is_right(self, method: Method) -> bool:
        batch = self.draw()
        found = np.asarray(method.run(*method.prepare(batch)))
        sums = [
            np.add.reduceat(table.values[ids % DISTINCT_ROWS], offsets[:-1], dtype=np.float64)
            for table, ids, offsets in zip(self.tables, batch.ids, batch.offsets, strict=True)
        ]
        # PyTorch can only give the sum of float16 rows as a float16.
        rounding = 2**-10 if self.dtype == "float16" else 0
        if found.dtype != np.float32 or found.shape != self.output_shape:
            return False
        return np.allclose(found, np.hstack([*sums, batch.dense]), rounding, SUM_ERROR)

    def time_call(self, method: Method) -> float:
        """The seconds of one call with fresh ids."""
        inputs = method.prepare(self.draw())
        start = time.perf_counter()
        method.run(*inputs)
        return time.perf_counter() - start
