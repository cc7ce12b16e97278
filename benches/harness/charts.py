"""Draws the charts as SVG, in colours that read on both a white and a near-black page."""

import statistics
from dataclasses import dataclass
from html import escape

from . import PRODUCT
from .markdown import number
from .results import Part
from .scenarios import CALLS
from .tables import speeds, title

WIDTH = 800
ROW = 21
INK, OURS, THEIRS = "#747d88", "#2f81f7", "#9aa3ad"
SIZES = {"small": "1 KiB", "medium": "432 KiB", "large": "16 MiB"}


@dataclass(frozen=True)
class Bar:
    label: str
    value: float
    text: str
    is_ours: bool = False
    # A limit is drawn hollow, since it is not a rival.
    is_limit: bool = False


def text(x: float, y: float, words: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {style}>{escape(words)}</text>'


def bars(left: float, top: float, unit_width: float, rows: list[Bar], mark: float = 0) -> list[str]:
    """Bars from zero on a linear scale, named on the left. Their values keep clear of `mark`."""
    shapes = []
    for at, bar in enumerate(rows):
        y, width = top + at * ROW, max(1.5, bar.value * unit_width)
        colour = OURS if bar.is_ours else THEIRS
        paint = f'fill="none" stroke="{colour}"' if bar.is_limit else f'fill="{colour}"'
        stress = f'fill="{OURS}" font-weight="600"' if bar.is_ours else ""
        shapes += [
            text(left - 8, y + 12, bar.label, f'text-anchor="end" {stress}'),
            f'<rect x="{left:.0f}" y="{y:.0f}" width="{width:.1f}" height="15" rx="2" {paint}/>',
            text(left + max(width, mark * unit_width) + 6, y + 12, bar.text, stress),
        ]
    return shapes


def figure(heading: str, note: str, height: float, shapes: list[str]) -> str:
    font = 'font-family="system-ui, Segoe UI, Helvetica, Arial, sans-serif" font-size="13"'
    size = f'width="{WIDTH}" height="{height:.0f}" viewBox="0 0 {WIDTH} {height:.0f}"'
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" role="img" {size} {font} fill="{INK}">',
        f"<title>{escape(heading)}</title>",
        text(0, 18, heading, 'font-size="17" font-weight="600"'),
        text(0, 38, note, 'font-size="12"'),
        *shapes,
        "</svg>\n",
    ]
    return "\n".join(lines)


def duration(seconds: float) -> str:
    return f"{number(seconds, 1e6)} µs" if seconds < 1e-3 else f"{number(seconds, 1e3)} ms"


def calls_chart(part: Part, hardware: str) -> str:
    servers = [PRODUCT, *part.versions]
    shapes, panel_height = [], 44 + ROW * len(servers)
    for at, case in enumerate(part.cases):
        left, top = at % 2 * WIDTH / 2, 72 + at // 2 * panel_height
        costs = {name: part.median(case, name, "cpu_seconds") or 0 for name in servers}
        rows = [
            Bar(title(name), cost, duration(cost), name == PRODUCT, is_limit=name == "tcp")
            for name, cost in sorted(costs.items(), key=lambda pair: pair[1])
        ]
        heading = f"{CALLS[case].title} ({SIZES[CALLS[case].size]} each way)"
        shapes.append(text(left, top, heading, 'font-weight="600"'))
        shapes += bars(left + 100, top + 10, 215 / max(costs.values()), rows)
    height = 50 + (len(part.cases) + 1) // 2 * panel_height
    heading = "Server CPU for one concat call (shorter is better)"
    limit = "Raw TCP only echoes the bytes. " if "tcp" in servers else ""
    return figure(heading, f"{limit}{hardware}.", height, shapes)


def kernels_chart(part: Part, hardware: str) -> str | None:
    measured = {case: speed for case, speed in speeds(part).items() if speed}
    if not measured:
        return None
    rows = [Bar(case, speed, number(speed)) for case, speed in measured.items()]
    mean = statistics.geometric_mean(measured.values())
    rows.append(Bar("geometric mean", mean, number(mean), is_ours=True))
    left, top, bottom = 170, 80, 80 + ROW * len(rows)
    unit_width = (WIDTH - left - 60) / max(1, *measured.values())
    tie = left + unit_width
    shapes = [
        f'<path d="M{tie:.0f} {top - 6}V{bottom}" stroke="{INK}" stroke-dasharray="2 3"/>',
        text(tie, top - 12, "the best peer", 'text-anchor="middle" font-size="12"'),
        *bars(left, top, unit_width, rows, mark=1),
    ]
    heading = "Kernel speed over the best peer for each workload (longer is better)"
    peers = ", ".join(map(title, part.versions))
    return figure(heading, f"One thread, beside {peers}. {hardware}.", bottom + 6, shapes)
