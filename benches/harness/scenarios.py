"""The loads that the servers are put under. `tensorsplice load` has the same shapes by name."""

import math
from dataclasses import dataclass

from .processes import Json

# With the time, this bounds every load.
MAX_CALLS = 10_000_000


@dataclass(frozen=True)
class Scenario:
    title: str
    # Its name in `tensorsplice load`.
    size: str
    # A concat of this many float32 inputs of this shape, on axis 1. The ranking job has none.
    inputs: int = 0
    shape: tuple[int, ...] = ()
    in_flight: int = 1
    stream: bool = False
    # Whether the output is written to shared memory, and the call made on a Unix socket.
    shared_memory: bool = False

    def message_bytes(self) -> int:
        return self.inputs * math.prod(self.shape) * 4

    def order(self, seconds: float) -> Json:
        """The load, as the Python clients take it."""
        return vars(self) | {"seconds": seconds, "count": MAX_CALLS}


CALLS = {
    "small": Scenario("Small, 32 at once", "small", 4, (1, 64), in_flight=32),
    "stream": Scenario("Small, 256 on a stream", "small", 4, (1, 64), in_flight=256, stream=True),
    "medium": Scenario("Medium", "medium", 27, (256, 16)),
    "large": Scenario("Large", "large", 4, (4096, 256)),
}
RANKING = {
    "ranking": Scenario("Output in a TCP reply", "ranking"),
    "shared": Scenario("Output in shared memory, Unix socket", "ranking", shared_memory=True),
}
