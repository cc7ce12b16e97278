"""A concat served by Arrow Flight: `flight_server.py PORT`.

A request is a record batch with a column of fixed-size lists for each input, and a reply is a batch
with the output's elements. Neither is copied on its way to or from NumPy.
"""

import sys
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pyarrow import flight

REPLY = pa.schema([("output", pa.float32())])


def concat(batch: pa.RecordBatch) -> NDArray[np.float32]:
    rows = batch.num_rows
    pieces = [column.values.to_numpy().reshape(rows, -1) for column in batch.columns]
    return np.concatenate(pieces, axis=1)


class Server(flight.FlightServerBase):  # type: ignore[misc]
    def do_exchange(
        self,
        _context: object,
        _descriptor: object,
        reader: flight.MetadataRecordBatchReader,
        writer: flight.MetadataRecordBatchWriter,
    ) -> None:
        writer.begin(REPLY)
        for chunk in reader:
            joined = concat(chunk.data)
            output = pa.Array.from_buffers(pa.float32(), joined.size, [None, pa.py_buffer(joined)])
            writer.write_batch(pa.RecordBatch.from_arrays([output], schema=REPLY))

    def do_action(self, _context: object, action: flight.Action) -> Iterator[pa.Buffer]:
        """Flight's nearest thing to a unary call."""
        yield pa.py_buffer(concat(pa.ipc.open_stream(action.body).read_next_batch()))


if __name__ == "__main__":
    Server(f"grpc://127.0.0.1:{sys.argv[1]}").serve()
