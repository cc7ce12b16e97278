"""Compares the server's gather with numpy.take, each on one thread.

    python benches/numpy_rows.py path/to/tensorsplice

Both read fresh random rows of a table of random bytes into an output that already exists. The
server's time includes checking the indices, and no network. NumPy's is that of its faster mode:
"raise" checks the indices too but buffers the output, and "clip" refuses no index.
"""

import argparse
import json
import math
import statistics
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

Workload = dict[str, Any]
Mode = Literal["raise", "clip"]

WORKLOADS = Path(__file__).resolve().parent / "workloads/rows.json"
ROUNDS = 3
CALLS_PER_ROUND = 31


def time_server(binary: str, workload: Workload) -> float:
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder) / "workload.json"
        file.write_text(json.dumps([workload]))
        output = subprocess.check_output([binary, "bench", "--json", "--workloads", file])
    return float(json.loads(output)["total_seconds"])


def time_numpy(table: NDArray[Any], rows: int, mode: Mode, rng: np.random.Generator) -> float:
    out = np.empty((rows, *table.shape[1:]), table.dtype)
    seconds = []
    for _ in range(1 + CALLS_PER_ROUND):
        index = rng.integers(len(table), size=rows, dtype=np.int64)
        start = time.perf_counter()
        np.take(table, index, axis=0, out=out, mode=mode)
        seconds.append(time.perf_counter() - start)
    # The first call faults the output's pages in.
    return statistics.median(seconds[1:])


def random_table(workload: Workload, rng: np.random.Generator) -> NDArray[Any]:
    (shape,), dtype = workload["pieces"], np.dtype(workload["dtype"])
    # NumPy asks for huge pages, as the server does, but only for memory that it allocates itself.
    data = rng.integers(256, size=math.prod(shape) * dtype.itemsize, dtype=np.uint8)
    return data.view(dtype).reshape(shape)


def compare(binary: str, workload: Workload, rng: np.random.Generator) -> str:
    table, rows = random_table(workload, rng), workload["rows"]
    rounds = [
        (
            time_server(binary, workload),
            time_numpy(table, rows, "raise", rng),
            time_numpy(table, rows, "clip", rng),
        )
        for _ in range(ROUNDS)
    ]
    server, raising, clipping = (statistics.median(times) for times in zip(*rounds, strict=True))
    return (
        f"{workload['name']:<12}{table[0].nbytes:>10}{server * 1e3:>17.3f}{raising * 1e3:>16.3f}"
        f"{clipping * 1e3:>15.3f}{min(raising, clipping) / server:>9.2f}x"
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("binary", help="a release build of tensorsplice")
    binary = parser.parse_args().binary
    rng = np.random.default_rng(1)
    print(f"NumPy {np.__version__}; medians of {ROUNDS} rounds; speed-up over NumPy's faster mode")
    print("workload     row bytes  tensorsplice ms  numpy raise ms  numpy clip ms  speed-up")
    for workload in json.loads(WORKLOADS.read_text()):
        if workload["op"] == "gather_rows":
            print(compare(binary, workload, rng), flush=True)


if __name__ == "__main__":
    main()
