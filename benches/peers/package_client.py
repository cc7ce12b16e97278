"""Times the ranking job through the project's client: `package_client.py ADDRESS TABLES`."""

import sys
from functools import partial
from pathlib import Path

import tensorsplice as ts
from ranking import Array, Ranking
from round_trips import time_calls
from worker import Json, answer_each


def assemble(
    client: ts.Client,
    out: Array | None,
    user: Array,
    item_ids: Array,
    author_ids: Array,
    cross: Array,
) -> Array:
    features: Array = client.recipe(
        "ranking", user=user, item_ids=item_ids, author_ids=author_ids, cross=cross, out=out
    )["features"]
    return features


def main() -> None:
    job = Ranking(Path(sys.argv[2]), only_checks=True)
    with ts.Client(sys.argv[1]) as client, client.shared_memory(job.features.nbytes) as region:
        shared = region.array(job.features.shape, job.features.dtype)

        def load(order: Json) -> Json:
            out = shared if order["shared_memory"] else None
            return time_calls(job, partial(assemble, client, out), order)

        answer_each(load)


if __name__ == "__main__":
    main()
