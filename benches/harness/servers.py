"""Starts each server on loopback with its best settings, and pairs it with its client."""

import json
import os
import shutil
import socket
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from . import PEER_SOURCES, PRODUCT, ROOT, BenchError
from .congestion import choose_reno
from .install import TRITON
from .processes import Command, Json, Process, output_of
from .rounds import Setup
from .scenarios import MAX_CALLS, Scenario

# By default glibc gives large blocks back to the system, and faults them in again on every call.
TUNED_MALLOC = {
    "GLIBC_TUNABLES": ":".join(
        f"glibc.malloc.{setting}"
        for setting in (
            f"mmap_threshold={32 << 20}",
            f"trim_threshold={1 << 30}",
            f"top_pad={64 << 20}",
            "arena_max=1",
            "hugetlb=1",
        )
    )
}


@dataclass(frozen=True)
class Server:
    process: Process
    address: str
    # Loads the server for so many seconds, checks the replies, and reports.
    run_client: Callable[[float], Json]

    def load(self, seconds: float) -> Json:
        """A client's failure comes with the server's log, which often has the cause."""
        try:
            return self.run_client(seconds)
        except BenchError as error:
            status = self.process.child.poll()
            state = "is still running" if status is None else f"ended with status {status}"
            raise BenchError(f"{error}\n{self.process.failure(state)}") from None


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


def is_listening(address: str) -> bool:
    if address.startswith("unix:"):
        with socket.socket(socket.AF_UNIX) as probe:
            return probe.connect_ex(address.removeprefix("unix:")) == 0
    host, _, port = address.rpartition(":")
    with socket.socket() as probe:
        return probe.connect_ex((host, int(port))) == 0


def load_command(setup: Setup, address: str, scenario: Scenario, seconds: float) -> Command:
    return [
        *(setup.binary, "load", "--json", "--server", address, "--scenario", scenario.size),
        *("--concurrency", scenario.in_flight),
        *(["--stream"] if scenario.stream else []),
        # As few checks as NumPy gets, since each empties the caches.
        *(["--shared-memory", "--check-every", "32"] if scenario.shared_memory else []),
        *("--count", MAX_CALLS, "--duration", f"{seconds * 1000:.0f}ms"),
    ]


def report_of(command: Command) -> Json:
    return dict(json.loads(output_of(command)))


def triton_config(scenario: Scenario, tables: Path | None) -> str:
    if tables:
        kinds = ["FP16", "INT64", "INT64", "FP16"]
        inputs = list(zip(kinds, [[1, 200], [-1], [-1], [-1, 13]], strict=True))
        settings = f'parameters {{ key: "tables" value {{ string_value: "{tables}" }} }}'
        output = "TYPE_FP16 dims: [-1, -1]"
    else:
        rows, columns = scenario.shape
        inputs = [("FP32", [columns])] * scenario.inputs
        # Requests that are waiting cross to the model's process together.
        batching = " dynamic_batching {}" if scenario.in_flight > 1 else ""
        settings = f"max_batch_size: {rows * scenario.in_flight}{batching}"
        output = "TYPE_FP32 dims: [-1]"
    lines = [
        f'input {{ name: "input{at}" data_type: TYPE_{kind} dims: {dims} }}'
        for at, (kind, dims) in enumerate(inputs)
    ]
    lines += [f'output {{ name: "output" data_type: {output} }}', settings]
    return "\n".join([*lines, 'backend: "python"', "instance_group { kind: KIND_CPU count: 1 }"])


@dataclass(frozen=True)
class Starter:
    """Starts servers for one scenario. They end when `running` closes."""

    setup: Setup
    running: ExitStack
    scenario: Scenario
    tables: Path | None = None

    def start(self, name: str) -> Server:
        starters = {
            PRODUCT: self.product,
            "tonic": self.tonic,
            "grpcio": self.grpcio,
            "flight": self.flight,
            "triton": self.triton,
            "tcp": self.tcp,
        }
        server = starters[name](free_port())
        if name not in (PRODUCT, "tonic") and not choose_reno(server.process.child.pid):
            self.setup.caveats.add("where the system would not let the peers be given Reno")
        return server

    def spawn(self, command: Command, port: int, variables: dict[str, str]) -> Process:
        process = self.running.enter_context(Process(command, variables))
        process.wait_until(lambda: is_listening(f"127.0.0.1:{port}"), f"listen on port {port}")
        return process

    def with_our_client(self, process: Process, port: int, *flags: str | Path) -> Server:
        address = self.unix_address() if self.scenario.shared_memory else f"127.0.0.1:{port}"

        def load(seconds: float) -> Json:
            return report_of([*load_command(self.setup, address, self.scenario, seconds), *flags])

        return Server(process, address, load)

    def with_python_client(self, process: Process, address: str, peer: str) -> Server:
        tables = [self.tables] if self.tables else []
        command: Command = [*self.setup.python(peer, f"{peer}_client.py"), address, *tables]
        client = self.running.enter_context(Process(command, TUNED_MALLOC))
        client.ask({})
        return Server(process, address, lambda seconds: client.ask(self.scenario.order(seconds)))

    def unix_address(self) -> str:
        return f"unix:{self.setup.scratch}/grpc.sock"

    def product(self, port: int) -> Server:
        """With its defaults, so validation, the budget and metrics are all on."""
        command: list[str | Path] = [self.setup.binary, "serve", "--device", "cpu"]
        command += ["--listen", f"127.0.0.1:{port}", "--metrics-listen", "127.0.0.1:0"]
        if self.tables is None:
            return self.with_our_client(self.spawn(command, port, {}), port)
        command += ["--listen", self.unix_address(), "--allow-shared-memory"]
        command += ["--tables", self.tables, "--recipes", ROOT / "examples/recipes"]
        process = self.spawn(command, port, {})
        server = self.with_our_client(process, port, "--tables", self.tables)
        one_call = load_command(self.setup, server.address, self.scenario, 0.01)
        process.wait_until(lambda: succeeds(one_call), "load its tables")
        return server

    def tonic(self, port: int) -> Server:
        binary = self.setup.peers_folder / "tonic/release/stock-tonic"
        return self.with_our_client(self.spawn([binary, port], port, {}), port)

    def grpcio(self, port: int) -> Server:
        command = self.setup.python("grpcio", "grpcio_server.py")
        return self.with_our_client(self.spawn([*command, port], port, TUNED_MALLOC), port)

    def flight(self, port: int) -> Server:
        command = self.setup.python("flight", "flight_server.py")
        process = self.spawn([*command, port], port, TUNED_MALLOC)
        return self.with_python_client(process, f"127.0.0.1:{port}", "flight")

    def triton(self, port: int) -> Server:
        home, models = self.setup.peers_folder / "triton", self.setup.scratch / f"models-{port}"
        (models / "job/1").mkdir(parents=True)
        (models / "job/config.pbtxt").write_text(triton_config(self.scenario, self.tables))
        shutil.copy(PEER_SOURCES / "triton_model.py", models / "job/1/model.py")
        shutil.copy(PEER_SOURCES / "ranking.py", models / "job/1")
        host = self.unix_address() if self.scenario.shared_memory else "127.0.0.1"
        command: Command = [
            home / TRITON / "bin/tritonserver",
            f"--model-repository={models}",
            f"--backend-directory={home / TRITON / 'backends'}",
            *(f"--grpc-address={host}", f"--grpc-port={port}", "--allow-http=false"),
            *("--allow-metrics=false", "--log-info=false", "--disable-auto-complete-config"),
            f"--backend-config=python,shm-default-byte-size={128 << 20}",
        ]
        # The model's process embeds the Python that it finds first on these paths.
        python = {"PATH": f"{home}/bin:{os.defpath}", "LD_LIBRARY_PATH": f"{home}/lib"}
        process = self.running.enter_context(Process(command, TUNED_MALLOC | python))
        # It adds the port even to a socket's path.
        address = f"{host}:{port}"
        process.wait_until(lambda: is_listening(address), f"listen on {address}")
        return self.with_python_client(process, address, "triton")

    def tcp(self, port: int) -> Server:
        echo = self.setup.peers_folder / "tcp/echo"
        sizes = [port, self.scenario.message_bytes(), self.scenario.in_flight]
        return Server(
            self.spawn([echo, "serve", *sizes], port, {}),
            f"127.0.0.1:{port}",
            lambda seconds: report_of([echo, "load", *sizes, MAX_CALLS, seconds]),
        )


def succeeds(command: Command) -> bool:
    try:
        output_of(command)
    except BenchError:
        return False
    return True
