"""Markdown for figures, tables and targets. A figure that was not measured is None, and blank."""

import math
import operator
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

Figure = float | None

TESTS = {"at least": operator.ge, "at most": operator.le, "under": operator.lt}
# A ratio this close to its target counts as met.
TOLERANCE = 0.1


def number(value: Figure, scale: float = 1) -> str:
    """Three significant digits, and never an exponent."""
    if value is None:
        return ""
    value = float(f"{value * scale:.3g}")
    decimals = 2 - math.floor(math.log10(value)) if value else 0
    return f"{value:,.{max(0, decimals)}f}"


def micros(seconds: Figure) -> str:
    return number(seconds, 1e6)


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(cells)} |" for cells in [header, *rows]]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]])


@dataclass(frozen=True)
class Target:
    title: str
    measured: Figure
    relation: Literal["at least", "at most", "under"]
    bound: float
    # False if the figure stands on only some of the cases or peers that the target is set for.
    is_whole: bool = True

    def is_met(self, tolerance: float = TOLERANCE) -> bool:
        bound = self.bound * (1 - tolerance if self.relation == "at least" else 1 + tolerance)
        return self.measured is not None and TESTS[self.relation](self.measured, bound)

    def goal(self) -> str:
        return f"{self.relation} {self.bound:g}"

    def verdict(self) -> str:
        if self.measured is None:
            return "not measured"
        word = "met" if self.is_met(0) else "met within a tenth" if self.is_met() else "**missed**"
        return word if self.is_whole else f"{word} on those run"

    def cell(self) -> str:
        figure = "" if self.measured is None else f"{number(self.measured)}, "
        return f"{figure}{self.verdict()} ({self.goal()})"


def target_table(targets: Iterable[Target]) -> str:
    rows = ([each.title, number(each.measured), each.goal(), each.verdict()] for each in targets)
    return table(["", "Measured", "Target", ""], rows)


def fill_region(page: str, name: str, text: str) -> str | None:
    """The page with `text` between the region's marks, or None if it has no such region."""
    start, end = f"<!-- bench:{name} -->", f"<!-- /bench:{name} -->"
    region = re.compile(f"{re.escape(start)}.*?{re.escape(end)}", re.DOTALL)
    filled, count = region.subn(lambda _: f"{start}\n\n{text}\n\n{end}", page)
    return filled if count else None
