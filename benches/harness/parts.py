"""The parts of a run: each one's peers, how it is measured, and how it is shown."""

from collections.abc import Callable
from dataclasses import dataclass

from . import charts, kernels, services, tables
from .results import Part
from .rounds import Setup


@dataclass(frozen=True)
class Plan:
    peers: tuple[str, ...]
    rounds: int
    measure: Callable[[Setup, Part], None]
    tabulate: Callable[[Part], tables.Section]
    draw: Callable[[Part, str], str | None] | None = None


KERNEL_PEERS = ("numpy", "pytorch", "onnxruntime", "onednn")

# Parts have more rounds where a target lies within the noise of a few.
PARTS = {
    "kernels": Plan(KERNEL_PEERS, 5, kernels.measure_kernels, tables.kernels, charts.kernels_chart),
    "shapes": Plan(KERNEL_PEERS, 5, kernels.measure_shapes, tables.kernels),
    "layouts": Plan(("onednn",), 11, kernels.measure_layouts, tables.layouts),
    "gathers": Plan(("numpy",), 5, kernels.measure_gathers, tables.gathers),
    "scaling": Plan((), 5, kernels.measure_scaling, tables.scaling),
    "calls": Plan(
        ("tonic", "grpcio", "flight", "triton", "tcp"),
        11,
        services.measure_calls,
        tables.calls,
        charts.calls_chart,
    ),
    "unique": Plan(("tonic",), 5, services.measure_unique, tables.unique),
    "latency": Plan(("tonic",), 5, services.measure_latency, tables.latency),
    "ranking": Plan(("numpy", "triton"), 31, services.measure_ranking, tables.ranking),
}
