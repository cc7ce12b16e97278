"""Loads flight_server.py: `flight_client.py ADDRESS`."""

import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pyarrow as pa
from closed_loop import Call, concat_inputs, drive
from grpc_options import OPTIONS
from pyarrow import flight
from worker import Json, answer_each

LIMITS = flight.FlightCallOptions(timeout=60)


def by_actions(
    client: flight.FlightClient, order: Json, batch: pa.RecordBatch, expected: bytes
) -> Json:
    body = pa.BufferOutputStream()
    with pa.ipc.new_stream(body, batch.schema) as writer:
        writer.write_batch(batch)
    action = flight.Action("concat", body.getvalue())

    def call() -> bytes:
        (result,) = client.do_action(action, LIMITS)
        return bytes(result.body.to_pybytes())

    with ThreadPoolExecutor(order["in_flight"]) as threads:
        return drive(order, lambda: (threads.submit(call).result, expected.__eq__))


def by_exchange(
    client: flight.FlightClient, order: Json, batch: pa.RecordBatch, expected: bytes
) -> Json:
    writer, reader = client.do_exchange(flight.FlightDescriptor.for_command("concat"), LIMITS)

    def receive() -> bytes:
        return bytes(reader.read_chunk().data.column(0).buffers()[1].to_pybytes())

    def send() -> Call:
        writer.write_batch(batch)
        return receive, expected.__eq__

    with writer:
        writer.begin(batch.schema)
        return drive(order, send)


def load(client: flight.FlightClient, order: Json) -> Json:
    inputs, expected = concat_inputs(order)
    columns = [pa.FixedSizeListArray.from_arrays(piece.ravel(), piece.shape[1]) for piece in inputs]
    batch = pa.record_batch(columns, names=[str(at) for at in range(len(columns))])
    # One call at a time is cheapest on an exchange that stays open.
    unary = order["in_flight"] > 1 and not order["stream"]
    return (by_actions if unary else by_exchange)(client, order, batch, expected)


if __name__ == "__main__":
    address = f"grpc://{sys.argv[1]}"
    answer_each(partial(load, flight.connect(address, generic_options=OPTIONS)))
