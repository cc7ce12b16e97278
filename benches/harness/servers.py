"""Starts each server on loopback with its best settings."""

import os
import shutil
import socket
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from . import BASELINE, PEER_SOURCES, PRODUCT, BenchError
from .congestion import choose_reno
from .fixtures import certificate
from .install import TRITON
from .processes import Command, Process, output_of
from .rounds import Setup
from .scenarios import Scenario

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
# tensorsplice chooses Reno itself, and stock tonic is left as it comes.
NOT_GIVEN_RENO = (PRODUCT, BASELINE, "tonic")


@dataclass(frozen=True)
class Server:
    name: str
    process: Process
    address: str
    # Where calls with their output in shared memory go.
    unix_address: str = ""
    tables: Path | None = None

    def address_for(self, scenario: Scenario) -> str:
        return self.unix_address if scenario.shared_memory else self.address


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


def triton_config(scenario: Scenario, tables: Path | None) -> str:
    if tables:
        kinds = ["FP16", "INT64", "INT64", "FP16"]
        inputs = list(zip(kinds, [[1, 200], [-1], [-1], [-1, 13]], strict=True))
        settings = f'parameters {{ key: "tables" value {{ string_value: "{tables}" }} }}'
        output = "TYPE_FP16 dims: [-1, -1]"
    else:
        rows, columns = scenario.rows, scenario.columns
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
    recipes: Path | None = None
    # Given to the product, in place of its defaults.
    flags: tuple[str, ...] = ()

    def start_all(self, peers: list[str]) -> list[Server]:
        """The product, the baseline if there is one, and these peers."""
        builds = [PRODUCT, BASELINE] if self.setup.baseline else [PRODUCT]
        return [self.start(name) for name in [*builds, *peers]]

    def start(self, name: str) -> Server:
        starters: dict[str, Callable[[int], Server]] = {
            PRODUCT: partial(self.product, PRODUCT, self.setup.binary),
            "tonic": partial(self.tonic, "tonic", "stock-tonic"),
            "tuned": partial(self.tonic, "tuned", "tuned-tonic"),
            "grpcio": partial(self.python, "grpcio"),
            "flight": partial(self.python, "flight"),
            "triton": self.triton,
            "tcp": self.tcp,
        }
        if self.setup.baseline:
            starters[BASELINE] = partial(self.product, BASELINE, self.setup.baseline)
        server = starters[name](free_port())
        if name not in NOT_GIVEN_RENO and not choose_reno(server.process.child.pid):
            self.setup.caveats.add("where the system would not let the peers be given Reno")
        return server

    def spawn(self, command: Command, port: int, variables: dict[str, str]) -> Process:
        process = self.running.enter_context(Process(command, variables))
        process.wait_until(lambda: is_listening(f"127.0.0.1:{port}"), f"listen on port {port}")
        return process

    def unix_address(self, port: int) -> str:
        return f"unix:{self.setup.scratch}/{port}.sock"

    def product(self, name: str, binary: Path, port: int) -> Server:
        """With its defaults, so validation, the budget and metrics are all on."""
        address = f"127.0.0.1:{port}"
        command: list[str | Path] = [binary, "serve", "--device", "cpu", *self.flags]
        command += ["--listen", address, "--metrics-listen", "127.0.0.1:0"]
        if self.scenario.tls:
            cert, key = certificate(self.setup)
            command += ["--tls-cert", cert, "--tls-key", key]
        if not (self.tables and self.recipes):
            return Server(name, self.spawn(command, port, {}), address)
        command += ["--listen", self.unix_address(port), "--allow-shared-memory"]
        command += ["--tables", self.tables, "--recipes", self.recipes]
        process = self.spawn(command, port, {})
        process.wait_until(
            lambda: succeeds([binary, "health", "--server", address]), "load its tables"
        )
        return Server(name, process, address, self.unix_address(port), self.tables)

    def tonic(self, name: str, program: str, port: int) -> Server:
        identity = certificate(self.setup) if self.scenario.tls else ()
        command: Command = [self.setup.peers_folder / "tonic/release" / program, port, *identity]
        return Server(name, self.spawn(command, port, {}), f"127.0.0.1:{port}")

    def python(self, name: str, port: int) -> Server:
        command: Command = [*self.setup.python(name, f"{name}_server.py"), port]
        return Server(name, self.spawn(command, port, TUNED_MALLOC), f"127.0.0.1:{port}")

    def triton(self, port: int) -> Server:
        home, models = self.setup.peers_folder / "triton", self.setup.scratch / f"models-{port}"
        (models / "job/1").mkdir(parents=True)
        (models / "job/config.pbtxt").write_text(triton_config(self.scenario, self.tables))
        shutil.copy(PEER_SOURCES / "triton_model.py", models / "job/1/model.py")
        shutil.copy(PEER_SOURCES / "ranking.py", models / "job/1")
        host = self.unix_address(port) if self.scenario.shared_memory else "127.0.0.1"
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
        return Server("triton", process, address, address, self.tables)

    def tcp(self, port: int) -> Server:
        sizes = [port, self.scenario.message_bytes(), self.scenario.in_flight]
        process = self.spawn([self.setup.peers_folder / "tcp/echo", "serve", *sizes], port, {})
        return Server("tcp", process, f"127.0.0.1:{port}")


def succeeds(command: Command) -> bool:
    try:
        output_of(command)
    except BenchError:
        return False
    return True
