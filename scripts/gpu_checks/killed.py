"""A caller is killed while the server writes to its region, and that GPU must go on serving.

Run as a program, this is that caller.
"""

import random
import subprocess
import sys
from collections import deque

from . import ROOT, Json, Setup, messages, require
from .connection import Connection, Refused
from .driver import BLOCK_BYTES, Memory
from .server import ran_on_gpu, register, serve

REGION = "doomed"
IN_FLIGHT = 16
# It is killed long before this.
MOST_CALLS = 100_000
INVALID_ARGUMENT = 3


def copy_request(size: int, slot: int) -> Json:
    """Copies the region's first `size` bytes to a later slot of that size."""
    source = {"dtype": "DTYPE_UINT8", "shape": [size], "shared": {"region": REGION, "size": size}}
    place = {"region": REGION, "offset": (1 + slot) * size, "size": size}
    return {"op": {"concat": {}}, "inputs": [source], "output_regions": [place]}


def call_until_killed(path: str, size: int) -> None:
    connection = Connection(path)
    register(connection, REGION, Memory((1 + IN_FLIGHT) * size))
    streams: deque[int] = deque()
    for number in range(MOST_CALLS):
        if len(streams) == IN_FLIGHT:
            connection.finish(streams.popleft())
        request = messages.encode("RunRequest", copy_request(size, number % IN_FLIGHT))
        streams.append(connection.start("Run", request))
        if number == 2 * IN_FLIGHT:
            print("busy", flush=True)


def require_service(connection: Connection, memory: Memory, when: str) -> None:
    data = random.randbytes(memory.size)
    request = {
        "op": {"concat": {}},
        "inputs": [{"dtype": "DTYPE_UINT8", "shape": [len(data)], "data": data}],
        "output_regions": [{"region": "survivor", "size": len(data)}],
    }
    reply = connection.call("Run", request)
    require(ran_on_gpu(reply) and memory.read() == data, f"wrong bytes {when}")
    faults = {
        each["name"]: each.get("fault") for each in connection.call("Describe", {})["devices"]
    }
    require(not faults["cuda:0"], f"the GPU has a fault {when}: {faults['cuda:0']}")
    print(f"another caller is served {when}")


def require_size_check(connection: Connection) -> None:
    request = {"name": "long", "cuda_handle": Memory(BLOCK_BYTES).handle, "size": BLOCK_BYTES + 1}
    code = 0
    try:
        connection.call("RegisterRegion", request)
    except Refused as refusal:
        code = refusal.code
    require(code == INVALID_ARGUMENT, f"a range past its allocation gets status {code}")
    print("a range past its allocation is refused")


def check(setup: Setup) -> None:
    size = 1 << (16 if setup.stand_in else 25)
    with serve(setup) as path:
        connection, memory = Connection(path), Memory(4096)
        register(connection, "survivor", memory)
        require_size_check(connection)
        require_service(connection, memory, "at first")
        command = [sys.executable, "-m", "gpu_checks.killed", path, str(size)]
        with subprocess.Popen(command, cwd=ROOT / "scripts", stdout=subprocess.PIPE) as caller:
            is_busy = caller.stdout and caller.stdout.readline()
            caller.kill()
        require(is_busy, "the caller failed before it could be killed")
        require_service(connection, memory, "after the kill")
        # Its calls may all have ended before its process did. This one surely comes after.
        try:
            connection.call("Run", copy_request(size, 0))
            print("a call on the dead caller's region is served")
        except Refused as refusal:
            print(f"a call on the dead caller's region is refused: {refusal}")
        connection.call("UnregisterRegion", {"name": REGION})
        require_service(connection, memory, "after that region has been used and unregistered")


if __name__ == "__main__":
    call_until_killed(sys.argv[1], int(sys.argv[2]))
