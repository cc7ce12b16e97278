"""The whole check of the CUDA backend on a machine with a GPU.

    python scripts/gpu_check.py path/to/tensorsplice

Runs the self-test, the self-test under compute-sanitizer, and the benchmark beside a
device-to-device copy and PyTorch. It needs only the binary and PyTorch; without compute-sanitizer
that step is reported as skipped. It fails on a wrong byte or a sanitizer finding. Speed is
reported against the targets, and never fails the run.
"""

import argparse
import json
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

import torch

Workload = dict[str, Any]
Call = Callable[[], object]

ROUNDS = 31
# Keeps the GPU busy while the host queues a call, so that PyTorch's host time is not counted.
BUSY_CYCLES = 8_000_000


def run(title: str, command: list[str]) -> None:
    print(f"== {title}", flush=True)
    if subprocess.run(command, check=False).returncode != 0:
        sys.exit(f"{title} failed")


def check_results(binary: str) -> None:
    selftest = [binary, "selftest", "--device", "cuda"]
    run("self-test", selftest)
    sanitizer = shutil.which("compute-sanitizer") or shutil.which(
        "compute-sanitizer", path="/usr/local/cuda/bin"
    )
    for tool, rounds in [("memcheck", 20), ("racecheck", 2), ("synccheck", 5)]:
        if sanitizer is None:
            print(f"== {tool}: skipped, since compute-sanitizer is not installed")
            continue
        guard = [sanitizer, "--tool", tool, "--error-exitcode", "1"]
        run(tool, [*guard, *selftest, "--no-huge", "--seed", "2", "--rounds", str(rounds)])


def random_tensor(shape: list[int], dtype: str) -> torch.Tensor:
    return torch.randint(0, 100, shape, device="cuda", dtype=torch.uint8).to(getattr(torch, dtype))


def reorder_call(source: torch.Tensor, before: str, after: str) -> Call:
    """A strided copy, with the channels seen as blocks of 16 made of two blocks of 8."""
    n, c, h, w = source.shape
    orders = {
        "row_major": [0, 1, 2, 3, 4],
        "nhwc": [0, 4, 1, 2, 3],
        "nchw8c": [0, 1, 2, 4, 3],
        "nchw16c": [0, 1, 4, 2, 3],
    }
    dims = [n, c // 16, 2, 8, h * w]

    def logical(tensor: torch.Tensor, order: list[int]) -> torch.Tensor:
        stored = tensor.view([dims[axis] for axis in order])
        return stored.permute([order.index(axis) for axis in range(5)])

    src, dst = logical(source, orders[before]), logical(torch.empty_like(source), orders[after])
    return lambda: dst.copy_(src)


def pytorch_call(workload: Workload) -> Call | None:
    """The same work into outputs that already exist, or None where PyTorch has no such op."""
    shapes = workload["pieces"] * workload["repeat"]
    pieces = [random_tensor(shape, workload["dtype"]) for shape in shapes]
    first, axis, op = pieces[0], workload["axis"], workload["op"]
    if workload["output_layout"] or workload["layout"] != "row_major":
        is_reorder = workload["output_layout"] and len(pieces) == 1 and first.shape[1] % 16 == 0
        before, after = workload["layout"], workload["output_layout"]
        return reorder_call(first, before, after) if is_reorder else None
    if op in ("concat", "split"):
        whole = torch.cat(pieces, axis)
        if op == "concat":
            return lambda: torch.cat(pieces, axis, out=whole)
        sizes = [shape[axis] for shape in shapes]
        return lambda: torch.split_with_sizes_copy(whole, sizes, axis, out=pieces)
    if op == "scatter_rows":
        places, out = torch.randperm(len(first), device="cuda"), torch.empty_like(first)
        return lambda: out.index_copy_(0, places, first)
    if op == "gather_rows":
        index = torch.randint(len(first), [workload["rows"]], device="cuda")
    elif op == "repeat_rows":
        index = torch.arange(len(first), device="cuda").repeat_interleave(workload["rows"])
    else:
        return None
    rows = first.index_select(0, index)
    return lambda: torch.index_select(first, 0, index, out=rows)


def device_seconds(call: Call) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    times = []
    for _ in range(ROUNDS):
        torch.cuda._sleep(BUSY_CYCLES)
        start.record()
        call()
        end.record()
        end.synchronize()
        times.append(float(start.elapsed_time(end)) / 1e3)
    return statistics.median(times)


def wall_seconds(calls: list[Call]) -> float:
    times = []
    for _ in range(ROUNDS):
        start = time.perf_counter()
        for call in calls:
            call()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def copy_seconds(count: int) -> float:
    source = random_tensor([count], "uint8")
    target = torch.empty_like(source)
    return device_seconds(lambda: target.copy_(source))


def report_large(result: Workload) -> None:
    # The faster of two measurements of the same copy is the fairer limit.
    ours, copy = result["seconds"], min(result["memcpy_seconds"], copy_seconds(result["bytes"]))
    line = f"{result['name']:<24}{result['bytes'] / 1e6:>6.0f}{ours * 1e6:>9.1f}{copy * 1e6:>9.1f}"
    line += f"{copy / ours:>9.0%}"
    if call := pytorch_call(result):
        try:
            theirs = device_seconds(call)
            line += f"{theirs * 1e6:>12.1f}{theirs / ours:>9.2f}x"
        except RuntimeError as error:
            line += f"  PyTorch failed: {str(error).splitlines()[0]}"
    print(line, flush=True)


def report_batch(result: Workload) -> None:
    calls = [call for _ in range(result["batch"]) if (call := pytorch_call(result))]
    ours, kernel = result["total_seconds"], result["seconds"]
    line = f"{result['name']}: {ours * 1e6:.0f} us with host time (kernel {kernel * 1e6:.1f} us)"
    if calls:
        theirs = wall_seconds(calls)
        line += f", PyTorch {theirs * 1e6:.0f} us: {theirs / ours:.1f}x"
    print(line)


def benchmark(binary: str, workloads: str | None) -> None:
    print(f"== benchmark on {torch.cuda.get_device_name()}, PyTorch {torch.__version__}")
    print("targets: 85% of the copy on runs of 16 bytes or more, 1x PyTorch, 5x on small batches")
    chosen = ["--workloads", workloads] if workloads else ["--suite", "gpu"]
    command = [binary, "bench", "--device", "cuda", "--json", *chosen]
    lines = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    print(f"{'workload':<24}{'MB':>6}{'us':>9}{'copy us':>9}{'of copy':>9}{'PyTorch us':>12}")
    for result in map(json.loads, lines.splitlines()):
        (report_batch if result["batch"] > 1 else report_large)(result)


def main() -> None:
    parser = argparse.ArgumentParser(description="Check and time the CUDA backend on a GPU.")
    parser.add_argument("binary", help="the release build of tensorsplice")
    parser.add_argument("--workloads", help="a workload file, in place of the gpu suite")
    parser.add_argument("--bench-only", action="store_true", help="leave out the self-tests")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("PyTorch finds no GPU")
    start = time.monotonic()
    if not arguments.bench_only:
        check_results(arguments.binary)
    benchmark(arguments.binary, arguments.workloads)
    print(f"== done in {time.monotonic() - start:.0f} s")


if __name__ == "__main__":
    main()
