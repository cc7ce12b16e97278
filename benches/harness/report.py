"""Writes a run's tables and charts, as a report of their own or into the performance page."""

from pathlib import Path

from . import BenchError
from .markdown import fill_region, number
from .parts import PARTS
from .results import Results
from .tables import caption

PAGE = "performance.md"


def regions(results: Results) -> dict[str, str]:
    texts = {"hardware": f"{results.product} on {results.hardware}."}
    for name, part in results.parts.items():
        texts[name] = "\n\n".join([caption(name, part), *PARTS[name].tabulate(part).blocks])
    return texts


def score(results: Results) -> str:
    sections = (PARTS[name].tabulate(part) for name, part in results.parts.items())
    targets = [target for section in sections for target in section.targets]
    measured = [target for target in targets if target.measured is not None]
    missed = [target for target in measured if not target.is_met()]
    unmeasured = len(targets) - len(measured)
    lines = [
        f"{len(measured) - len(missed)} met, {len(missed)} missed, {unmeasured} not measured.\n"
    ]
    lines += [f"- {each.title}: {number(each.measured)}, not {each.goal()}" for each in missed]
    return "\n".join(lines).strip()


def write_charts(results: Results, folder: Path) -> None:
    for name, part in results.parts.items():
        draw = PARTS[name].draw
        if draw and (chart := draw(part, results.hardware.partition(",")[0])):
            (folder / f"bench-{name}.svg").write_text(chart, "utf-8")


def write_report(results: Results, folder: Path) -> str:
    texts = regions(results) | {"targets": score(results)}
    report = "\n".join(f"## {name.capitalize()}\n\n{text}\n" for name, text in texts.items())
    (folder / "report.md").write_text(report, "utf-8")
    write_charts(results, folder)
    return report


def update_docs(results: Results, folder: Path) -> None:
    """Only the regions of the parts that ran are touched, and none unless all of them exist."""
    if narrowed := [name for name, part in results.parts.items() if part.is_narrowed]:
        raise BenchError(f"the page takes only whole parts, and {narrowed[0]} was narrowed")
    page = (folder / PAGE).read_text("utf-8")
    for name, text in regions(results).items():
        filled = fill_region(page, name, text)
        if filled is None:
            marks = f"<!-- bench:{name} --> and <!-- /bench:{name} -->"
            raise BenchError(f"{folder / PAGE} has no region between {marks}")
        page = filled
    (folder / PAGE).write_text(page, "utf-8")
    write_charts(results, folder)
