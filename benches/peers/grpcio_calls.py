"""Calls Run from grpcio, with every default but the limit on a reply's size.

Calls have no deadline, which would cost a server a timer. The harness ends a client that hangs.
"""

import sys

import grpc
import tensorsplice_pb2 as schema
from closed_loop import Call


class Caller:
    def __init__(self, address: str) -> None:
        self.channel = grpc.insecure_channel(address, [("grpc.max_receive_message_length", -1)])
        # As a generated stub makes it.
        self.run = self.channel.unary_unary(
            "/tensorsplice.v1.TensorService/Run",
            request_serializer=schema.RunRequest.SerializeToString,
            response_deserializer=schema.RunResponse.FromString,
            _registered_method=True,
        )

    def start(
        self, request: schema.RunRequest, shape: list[int], expected: bytes, is_alone: bool
    ) -> Call:
        """A call that is alone blocks, as its caller's would. The others are futures."""
        outcome = (self.run if is_alone else self.run.future)(request)

        def wait() -> bytes:
            (output,) = (outcome if is_alone else outcome.result()).outputs
            if output.dtype != schema.DTYPE_FLOAT32 or output.shape != shape:
                sys.exit("a reply has the wrong dtype or shape")
            return bytes(output.data)

        return wait, expected.__eq__
