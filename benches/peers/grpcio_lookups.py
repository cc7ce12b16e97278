"""Calls the lookup recipe, or a 32-byte concat, from grpcio: `grpcio_lookups.py ADDRESS TABLES`."""

import random
import sys
from pathlib import Path

import numpy as np
import tensorsplice_pb2 as schema
from closed_loop import Call, drive
from grpcio_calls import Caller
from lookups import FEATURES, TABLE_ROWS, WIDTH
from worker import Json, answer_each

BATCH_SIZES = range(1, 9)


class Job:
    def __init__(self, address: str, folder: Path) -> None:
        self.caller = Caller(address)
        self.tables = [np.asarray(np.load(folder / f"table{at}.npy", "r")) for at in FEATURES]
        self.rng = np.random.default_rng()
        self.batch = 0

    def lookups(self) -> Call:
        self.batch = random.choice([size for size in BATCH_SIZES if size != self.batch])
        ids = self.rng.integers(TABLE_ROWS, size=(len(FEATURES), self.batch))
        request = schema.RunRequest(recipe="lookups")
        for at, row in enumerate(ids):
            request.inputs.add(
                name=f"ids{at}", dtype=schema.DTYPE_INT64, shape=row.shape, data=row.tobytes()
            )
        expected = np.hstack(
            [table.take(row, 0) for table, row in zip(self.tables, ids, strict=True)]
        )
        shape = [self.batch, len(FEATURES) * WIDTH]
        return self.caller.start(request, shape, expected.tobytes(), is_alone=True)

    def tiny(self) -> Call:
        joined = random.randbytes(32)
        request = schema.RunRequest(op={"concat": {"axis": 1}})
        for half in (joined[:16], joined[16:]):
            request.inputs.add(dtype=schema.DTYPE_FLOAT32, shape=[1, 4], data=half)
        return self.caller.start(request, [1, 8], joined, is_alone=True)

    def load(self, order: Json) -> Json:
        return drive(order, {"lookups": self.lookups, "tiny": self.tiny}[order["size"]])


if __name__ == "__main__":
    answer_each(Job(sys.argv[1], Path(sys.argv[2])).load)
