"""Loads a server with concats of varying batch sizes, from grpcio: `grpcio_client.py ADDRESS`."""

import random
import sys
import time
from functools import cache, partial

import numpy as np
import tensorsplice_pb2 as schema
from closed_loop import Call, drive
from grpcio_calls import Caller
from ranking import Array
from worker import Json, answer_each


@cache
def random_rows(inputs: int, rows: int, columns: int) -> tuple[list[Array], Array]:
    """The inputs that each request takes some rows of, and their concat."""
    rng = np.random.default_rng(1)
    pieces = [rng.random((rows, columns), np.float32) for _ in range(inputs)]
    return pieces, np.concatenate(pieces, axis=1)


def load(caller: Caller, order: Json) -> Json:
    fewest, most = order["row_range"]
    pieces, joined = random_rows(order["inputs"], most, order["columns"])
    sent_bytes = 0

    def send() -> Call:
        nonlocal sent_bytes
        rows = random.randint(fewest, most)
        first = random.randint(0, most - rows)
        request = schema.RunRequest(op={"concat": {"axis": 1}})
        for piece in pieces:
            part = piece[first : first + rows]
            request.inputs.add(dtype=schema.DTYPE_FLOAT32, shape=part.shape, data=part.tobytes())
        expected = joined[first : first + rows]
        sent_bytes += expected.nbytes
        return caller.start(
            request, list(expected.shape), expected.tobytes(), order["in_flight"] == 1
        )

    start = time.perf_counter()
    report = drive(order, send)
    seconds = time.perf_counter() - start
    return report | {"seconds": seconds, "bytes_per_second": sent_bytes / seconds}


if __name__ == "__main__":
    answer_each(partial(load, Caller(sys.argv[1])))
