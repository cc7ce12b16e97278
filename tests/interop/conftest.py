"""Starts the server, and gives the tests a client that learns the schema by reflection alone."""

import json
import os
import subprocess
import tempfile
import time
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import grpc
import numpy as np
import pytest
from google.protobuf.descriptor_pool import DescriptorPool
from google.protobuf.message_factory import GetMessageClass
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

ROOT = Path(__file__).resolve().parents[2]
BINARY = Path(os.environ.get("TENSORSPLICE_BINARY", ROOT / "target/debug/tensorsplice"))
# Only turns a hang into a failure.
PATIENCE_SECONDS = 120


class Client:
    """Calls any method that the server describes."""

    def __init__(self, channel):
        self.channel = channel
        self.pool = DescriptorPool(ProtoReflectionDescriptorDatabase(channel))

    def message(self, name):
        return GetMessageClass(self.pool.FindMessageTypeByName(name))

    def method(self, name, service="tensorsplice.v1.TensorService"):
        """A callable that takes each request as a dict of its fields."""
        method = self.pool.FindServiceByName(service).methods_by_name[name]
        request, reply = GetMessageClass(method.input_type), GetMessageClass(method.output_type)
        bind = self.channel.stream_stream if method.client_streaming else self.channel.unary_unary
        call = bind(
            f"/{service}/{name}",
            request_serializer=lambda fields: request(**fields).SerializeToString(),
            response_deserializer=reply.FromString,
        )
        return partial(call, timeout=PATIENCE_SECONDS)


def await_address(process, log):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        for line in log.read_text().splitlines(keepends=True):
            if line.startswith("{") and line.endswith("\n"):
                event = json.loads(line)
                if event.get("message") == "listening":
                    return event["address"]
        time.sleep(0.01)
    pytest.fail(f"the server did not start listening:\n{log.read_text()}")


@contextmanager
def serve(listen):
    """Runs a server with default limits, and yields the address that it reports."""
    if not BINARY.is_file():
        pytest.fail(f"there is no {BINARY}: run `cargo build`, or set TENSORSPLICE_BINARY")
    command = [BINARY.resolve(), "serve", "--listen", listen, "--metrics-listen", "127.0.0.1:0"]
    command += ["--log-format", "json", "--device", "cpu"]
    env = {key: value for key, value in os.environ.items() if not key.startswith("TENSORSPLICE_")}
    # The log goes to a file, since a pipe that nobody reads would fill and stall the server.
    with tempfile.NamedTemporaryFile() as log:
        process = subprocess.Popen(command, stderr=log, env=env | {"RUST_LOG": "info"})
        try:
            yield await_address(process, Path(log.name))
        finally:
            process.kill()
            process.wait()


@pytest.fixture(scope="session")
def address():
    with serve("127.0.0.1:0") as address:
        yield address


@pytest.fixture
def unix_address():
    # pytest's own folders can pass the limit of about 100 bytes on a socket's path.
    with tempfile.TemporaryDirectory() as folder, serve(f"unix:{folder}/grpc.sock") as address:
        yield address


@pytest.fixture
def connect():
    with ExitStack() as channels:

        def open_client(address, *options):
            channel = grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0), *options])
            return Client(channels.enter_context(channel))

        yield open_client


@pytest.fixture
def client(connect, address):
    return connect(address)


@pytest.fixture
def rng():
    return np.random.default_rng(1)


@pytest.fixture
def readme():
    return (ROOT / "README.md").read_text(encoding="utf-8")
