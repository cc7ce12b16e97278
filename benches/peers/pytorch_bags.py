"""The pooled job's tables and inputs as PyTorch takes them, and its lookup for each format."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from pooled_job import CODE_BITS, Batch, PooledJob
from splice_job import Bytes, pages

Tensors = list[torch.Tensor]
# Takes the tables, their ids, their offsets, and whether those end with the number of ids.
Lookups = Callable[[Tensors, Tensors, Tensors, bool], Tensors]


def lay_out(job: PooledJob, allocate: Callable[[int], Bytes]) -> Tensors:
    """A quantised row is its codes, and then its scale and bias: float32 for int8, else float16."""
    tensors = []
    for table in job.tables:
        pairs = table.scale_and_bias.astype("f4" if job.dtype == "int8_rowwise" else "f2")
        memory = allocate(table.rows * (table.data[0].nbytes + pairs[0].nbytes))
        table.fill(memory, table.data, pairs)
        dtype = "uint8" if job.dtype in CODE_BITS else job.dtype
        tensors.append(torch.from_numpy(memory.view(dtype).reshape(table.rows, -1)))
    return tensors


def huge_output(job: PooledJob) -> torch.Tensor:
    return torch.from_numpy(pages(job.output_bytes).view(np.float32).reshape(job.output_shape))


def inputs_as(id_dtype: str, has_last: bool, batch: Batch) -> tuple[Any, ...]:
    bounds = batch.offsets if has_last else [offsets[:-1] for offsets in batch.offsets]
    ids, offsets = (
        [torch.from_numpy(array.astype(id_dtype, copy=False)) for array in arrays]
        for arrays in (batch.ids, bounds)
    )
    return ids, offsets, torch.from_numpy(batch.dense)


# These three keep to what TorchScript compiles.
def float_bags(tables: Tensors, ids: Tensors, offsets: Tensors, has_last: bool) -> Tensors:
    return [
        torch.embedding_bag(table, ids[at], offsets[at], False, 0, False, None, has_last)[0]
        for at, table in enumerate(tables)
    ]


def int8_bags(tables: Tensors, ids: Tensors, offsets: Tensors, has_last: bool) -> Tensors:
    return [
        torch.ops.quantized.embedding_bag_byte_rowwise_offsets(
            table, ids[at], offsets[at], False, 0, False, None, None, has_last
        )
        for at, table in enumerate(tables)
    ]


def int4_bags(tables: Tensors, ids: Tensors, offsets: Tensors, has_last: bool) -> Tensors:
    return [
        torch.ops.quantized.embedding_bag_4bit_rowwise_offsets(
            table, ids[at], offsets[at], False, 0, False, None, None, has_last
        )
        for at, table in enumerate(tables)
    ]


def lookups_for(job: PooledJob) -> Lookups:
    return {"int8_rowwise": int8_bags, "int4_rowwise": int4_bags}.get(job.dtype, float_bags)
