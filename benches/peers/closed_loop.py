"""The load loop of the Python clients, which reports as `tensorsplice load --json` does."""

import sys
import time
from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from worker import Json

# Waits for a call's reply, and gives its bytes.
Reply = Callable[[], bytes]
# A call that has started: the wait for its reply, and the check of the reply's bytes.
Call = tuple[Reply, Callable[[bytes], bool]]


def concat_inputs(order: Json) -> tuple[list[NDArray[Any]], bytes]:
    """Random inputs, and the bytes of their concat."""
    rng = np.random.default_rng(1)
    shape: list[int] = [order["rows"], order["columns"]]
    inputs = [rng.random(shape, np.float32) for _ in range(order["inputs"])]
    return inputs, np.concatenate(inputs, axis=1).tobytes()


def drive(order: Json, start_call: Callable[[], Call]) -> Json:
    """Keeps `in_flight` calls going until `count` have started or `seconds` have passed."""
    pending: deque[tuple[float, Call]] = deque()
    times: list[float] = []
    start = time.perf_counter()
    while True:
        room = min(order["in_flight"], order["count"] - len(times)) - len(pending)
        if room > 0 and time.perf_counter() - start < order["seconds"]:
            pending.append((time.perf_counter(), start_call()))
            continue
        if not pending:
            break
        sent, (wait, is_right) = pending.popleft()
        reply = wait()
        times.append(time.perf_counter() - sent)
        if not is_right(reply):
            sys.exit("a reply has a wrong byte")
    elapsed = time.perf_counter() - start
    times.sort()
    return {
        "requests": len(times),
        "errors": 0,
        "requests_per_second": len(times) / elapsed,
        "p50_seconds": times[len(times) // 2],
        "p99_seconds": times[len(times) * 99 // 100],
    }
