"""The product's schema served by grpcio, with NumPy's concat: `grpcio_server.py PORT`."""

import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import tensorsplice_pb2 as schema
from grpc_options import OPTIONS


def concat(request: schema.RunRequest, reply: schema.RunResponse) -> None:
    """Fills the reply in place, since protobuf copies a message that is assigned to a field."""
    pieces = [np.ndarray(tuple(piece.shape), np.float32, piece.data) for piece in request.inputs]
    joined = np.concatenate(pieces, request.op.concat.axis)
    output = reply.outputs.add(dtype=schema.DTYPE_FLOAT32, shape=joined.shape)
    output.data = joined.tobytes()


def run(request: schema.RunRequest, _context: object) -> schema.RunResponse:
    reply = schema.RunResponse()
    concat(request, reply)
    return reply


def stream(
    messages: Iterator[schema.StreamRequest], _context: object
) -> Iterator[schema.StreamResponse]:
    for message in messages:
        reply = schema.StreamResponse(id=message.id, last=True)
        concat(message.run, reply.result)
        yield reply


def main() -> None:
    handlers = {
        "Run": grpc.unary_unary_rpc_method_handler(
            run, schema.RunRequest.FromString, schema.RunResponse.SerializeToString
        ),
        "Stream": grpc.stream_stream_rpc_method_handler(
            stream, schema.StreamRequest.FromString, schema.StreamResponse.SerializeToString
        ),
    }
    # More threads would only contend for the interpreter's lock.
    server = grpc.server(ThreadPoolExecutor(1), options=OPTIONS)
    server.add_registered_method_handlers("tensorsplice.v1.TensorService", handlers)
    server.add_insecure_port(f"127.0.0.1:{sys.argv[1]}")
    server.start()
    server.wait_for_termination()


if __name__ == "__main__":
    main()
