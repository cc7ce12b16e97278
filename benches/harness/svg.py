"""Draws bar charts as SVG, in colours that read on both a white and a near-black page."""

from dataclasses import dataclass
from html import escape

WIDTH = 800
ROW = 21
INK, OURS, THEIRS = "#747d88", "#2f81f7", "#9aa3ad"
# About the width of a bold letter, since SVG cannot fit a margin to its text.
LETTER = 8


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


def margin(rows: list[Bar]) -> int:
    return 16 + LETTER * max(len(bar.label) for bar in rows)


def ratio_chart(heading: str, note: str, rows: list[Bar], rival: str, mark: float = 1) -> str:
    """One scale for all the bars, with a line named `rival` at `mark`."""
    left, top, bottom = max(170, margin(rows)), 80, 80 + ROW * len(rows)
    unit_width = (WIDTH - left - 70) / max(mark, *(bar.value for bar in rows))
    tie = left + mark * unit_width
    shapes = [
        f'<path d="M{tie:.0f} {top - 6}V{bottom}" stroke="{INK}" stroke-dasharray="2 3"/>',
        text(tie, top - 12, rival, 'text-anchor="middle" font-size="12"'),
        *bars(left, top, unit_width, rows, mark),
    ]
    return figure(heading, note, bottom + 6, shapes)


def panel_chart(heading: str, note: str, panels: dict[str, list[Bar]], columns: int = 1) -> str:
    """Titled panels, each with a scale of its own."""
    left = margin([bar for rows in panels.values() for bar in rows])
    width, groups = WIDTH / columns, list(panels.items())
    shapes, top = [], 72
    for first in range(0, len(groups), columns):
        line = groups[first : first + columns]
        for at, (name, rows) in enumerate(line):
            unit_width = (width - left - 85) / max(bar.value for bar in rows)
            shapes.append(text(at * width, top, name, 'font-weight="600"'))
            shapes += bars(at * width + left, top + 10, unit_width, rows)
        top += 40 + ROW * max(len(rows) for _, rows in line)
    return figure(heading, note, top - 24, shapes)
