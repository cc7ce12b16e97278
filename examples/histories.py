"""Gathers the embeddings of 64 users' ragged histories, and pads each to its last 100 items."""

import time

import numpy as np
import tensorsplice as ts
from stage import check, report, stage

USERS = 64
KEPT = 100
CALLS = 100

with stage() as (client, tables):
    # Only the check reads the table on this side.
    item = np.load(tables / "item.npy", mmap_mode="r")
    rng = np.random.default_rng(0)
    stats: list[ts.Stats] = []
    seconds = []
    for _ in range(CALLS):
        lengths = rng.integers(0, 2 * KEPT, size=USERS)
        item_ids = ts.Ragged(rng.integers(len(item), size=lengths.sum()), lengths=lengths)

        start = time.perf_counter()
        result = client.recipe("histories", item_ids=item_ids, on_stats=stats.append)
        seconds.append(time.perf_counter() - start)

        expected = np.zeros((USERS, KEPT, 128), np.float16)
        for padded, ids in zip(expected, item_ids.sequences(), strict=True):
            padded[: len(ids)] = item[ids[-KEPT:]]
        check(result["histories"], expected)
        check(result["lengths"], np.minimum(lengths, KEPT))

    print(f"The last call sent {lengths.sum():,} ids, {lengths.min()} to {lengths.max()} a user,")
    print(f"for histories {list(result['histories'].shape)} and their lengths")
    report(stats, seconds)
