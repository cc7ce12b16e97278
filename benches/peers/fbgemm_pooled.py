"""FBGEMM's table-batched embedding bags (TBE) and the join, on one thread and on huge pages."""

# mypy: disable-error-code="import-not-found"

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from fbgemm_gpu.split_embedding_configs import SparseType
from fbgemm_gpu.split_table_batched_embeddings_ops_common import BoundsCheckMode, EmbeddingLocation
from fbgemm_gpu.split_table_batched_embeddings_ops_inference import (
    IntNBitTableBatchedEmbeddingBagsCodegen,
)
from pooled_job import Batch, Method, PooledJob
from pooled_timer import PooledTimer
from pytorch_bags import huge_output
from splice_job import pages
from worker import answer_each

FORMATS = {"float32": "fp32", "float16": "fp16", "int8_rowwise": "int8", "int4_rowwise": "int4"}

Lookup = Callable[..., torch.Tensor]


def batched_tables(job: PooledJob) -> IntNBitTableBatchedEmbeddingBagsCodegen:
    """It leaves out the pass that checks the ids, as the product's kernel time does."""
    specs = [
        ("", table.rows, width, SparseType(FORMATS[job.dtype]), EmbeddingLocation.HOST)
        for table, width in zip(job.tables, job.widths, strict=True)
    ]
    module = IntNBitTableBatchedEmbeddingBagsCodegen(
        specs, device="cpu", output_dtype=SparseType.FP32, bounds_check_mode=BoundsCheckMode.NONE
    )
    # This takes the place of initialize_weights, which would use PyTorch's allocator.
    module.weights_host = torch.from_numpy(pages(module.host_size))
    module.initialize_logical_weights_placements_and_offsets()
    module.weight_initialized = True
    stored = module.split_embedding_weights(split_scale_shifts=False)
    for table, (rows, _) in zip(job.tables, stored, strict=True):
        table.fill(rows.view(-1).numpy(), table.scale_and_bias, table.data)
    return module


def bare_operator(module: IntNBitTableBatchedEmbeddingBagsCodegen) -> Lookup:
    """The call that the module makes, without the Python around it."""
    names = ["weights_placements", "weights_offsets", "weights_tys", "D_offsets", "total_D"]
    names += [f"max_{kind}_D" for kind in ("int2", "int4", "int8", "float16", "float32")]
    return partial(
        torch.ops.fbgemm.int_nbit_split_embedding_codegen_lookup_function.default,
        module.weights_host,
        module.weights_uvm,
        *(getattr(module, name) for name in names),
        pooling_mode=int(module.pooling_mode),
        indice_weights=None,
        output_dtype=module.output_dtype,
        row_alignment=module.row_alignment,
    )


def inputs_as(id_dtype: str, batch: Batch) -> tuple[Any, ...]:
    """All the tables' ids are one tensor, and so are their offsets."""
    ends = np.diff(batch.offsets).cumsum()
    ids, offsets = np.concatenate(batch.ids, dtype=id_dtype), np.pad(ends, (1, 0)).astype(id_dtype)
    return tuple(map(torch.from_numpy, (ids, offsets, batch.dense)))


def methods(job: PooledJob) -> dict[str, Method]:
    module, output = batched_tables(job), huge_output(job)

    def run(
        lookup: Lookup, ids: torch.Tensor, offsets: torch.Tensor, dense: torch.Tensor
    ) -> object:
        return torch.cat([lookup(ids, offsets), dense], 1, out=output)

    return {
        f"{name}, {id_dtype}": Method(partial(inputs_as, id_dtype), partial(run, lookup))
        for name, lookup in (("module", module), ("operator", bare_operator(module)))
        for id_dtype in ("int32", "int64")
    }


if __name__ == "__main__":
    torch.set_num_threads(1)
    with torch.inference_mode():
        answer_each(PooledTimer(methods))
