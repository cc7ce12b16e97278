"""Assembles a ranking model's input for one user and 500 candidates, into shared memory."""

import time

import numpy as np
import tensorsplice as ts
from stage import check, report, stage

CANDIDATES = 500
CALLS = 100

with stage() as (client, tables), client.shared_memory(1 << 20) as region:
    # The server writes each result here, where a model would read it.
    features = region.array((CANDIDATES, 200 + 128 + 64 + 13), np.float16)

    # Only the check reads the tables on this side.
    item = np.load(tables / "item.npy", mmap_mode="r")
    author = np.load(tables / "author.npy", mmap_mode="r")
    rng = np.random.default_rng(0)
    stats: list[ts.Stats] = []
    seconds = []
    for _ in range(CALLS):
        user = rng.standard_normal((1, 200)).astype(np.float16)
        item_ids = rng.integers(len(item), size=CANDIDATES)
        author_ids = rng.integers(len(author), size=CANDIDATES)
        cross = rng.standard_normal((CANDIDATES, 13)).astype(np.float16)

        start = time.perf_counter()
        client.recipe(
            "ranking",
            user=user,
            item_ids=item_ids,
            author_ids=author_ids,
            cross=cross,
            out=features,
            on_stats=stats.append,
        )
        seconds.append(time.perf_counter() - start)

        users = np.repeat(user, CANDIDATES, axis=0)
        check(features, np.concatenate([users, item[item_ids], author[author_ids], cross], axis=1))

    sent = user.nbytes + item_ids.nbytes + author_ids.nbytes + cross.nbytes
    print(f"Sent {sent:,} bytes a call, for features {list(features.shape)} in shared memory")
    report(stats, seconds)
