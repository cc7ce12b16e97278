"""Loads triton_model.py over gRPC: `triton_client.py ADDRESS [TABLES]`."""

import sys
from itertools import count
from multiprocessing.shared_memory import SharedMemory
from pathlib import Path
from queue import SimpleQueue

import grpc
from closed_loop import Call, Reply, concat_inputs, drive
from grpc_options import OPTIONS
from ranking import Array, Ranking
from tritonclient.grpc.service_pb2 import (
    ModelInferRequest,
    SystemSharedMemoryRegisterRequest,
    SystemSharedMemoryUnregisterRequest,
)
from tritonclient.grpc.service_pb2_grpc import GRPCInferenceServiceStub as Stub
from worker import Json, answer_each

TYPES = {"float32": "FP32", "float16": "FP16", "int64": "INT64"}
PATIENCE_SECONDS = 60


def encode(inputs: list[Array]) -> ModelInferRequest:
    request = ModelInferRequest(model_name="job")
    for at, array in enumerate(inputs):
        request.inputs.add(name=f"input{at}", datatype=TYPES[array.dtype.name], shape=array.shape)
        request.raw_input_contents.append(array.tobytes())
    return request


def call(stub: Stub, request: ModelInferRequest) -> Reply:
    future = stub.ModelInfer.future(request, timeout=PATIENCE_SECONDS)
    return lambda: future.result().raw_output_contents[0]


def load_concat(stub: Stub, order: Json) -> Json:
    inputs, expected = concat_inputs(order)
    request = encode(inputs)
    if not order["stream"]:
        return drive(order, lambda: (call(stub, request), expected.__eq__))

    outbox: SimpleQueue[ModelInferRequest | None] = SimpleQueue()
    replies = stub.ModelStreamInfer(iter(outbox.get, None), timeout=PATIENCE_SECONDS)

    def send() -> Call:
        outbox.put(request)
        return lambda: next(replies).infer_response.raw_output_contents[0], expected.__eq__

    try:
        return drive(order, send)
    finally:
        outbox.put(None)


def load_ranking_into(region: SharedMemory, stub: Stub, job: Ranking, order: Json) -> Json:
    numbers = count()

    def send() -> Call:
        inputs, is_checked = (
            job.draw(*order["row_range"]),
            next(numbers) % order["check_every"] == 0,
        )
        request = encode(inputs)
        parameters = request.outputs.add(name="output").parameters
        parameters["shared_memory_region"].string_param = region.name
        parameters["shared_memory_byte_size"].int64_param = region.size
        future = stub.ModelInfer.future(request, timeout=PATIENCE_SECONDS)

        def wait() -> bytes:
            future.result()
            return b""

        def is_right(_reply: bytes) -> bool:
            return not is_checked or bytes(region.buf or b"").startswith(job.expected(*inputs))

        return wait, is_right

    stub.SystemSharedMemoryRegister(
        SystemSharedMemoryRegisterRequest(name=region.name, key=region.name, byte_size=region.size)
    )
    report = drive(order, send)
    stub.SystemSharedMemoryUnregister(SystemSharedMemoryUnregisterRequest(name=region.name))
    return report


def load_ranking(stub: Stub, job: Ranking, order: Json) -> Json:
    if order["shared_memory"]:
        region = SharedMemory(create=True, size=job.features[: order["row_range"][1]].nbytes)
        try:
            return load_ranking_into(region, stub, job, order)
        finally:
            region.close()
            region.unlink()

    numbers = count()

    def send() -> Call:
        inputs, is_checked = (
            job.draw(*order["row_range"]),
            next(numbers) % order["check_every"] == 0,
        )
        wait = call(stub, encode(inputs))
        return wait, lambda reply: not is_checked or reply == job.expected(*inputs)

    return drive(order, send)


def main() -> None:
    channel = grpc.insecure_channel(sys.argv[1], OPTIONS)
    stub = Stub(channel)
    job = Ranking(Path(sys.argv[2]), only_checks=True) if sys.argv[2:] else None
    answer_each(lambda order: load_ranking(stub, job, order) if job else load_concat(stub, order))


if __name__ == "__main__":
    main()
