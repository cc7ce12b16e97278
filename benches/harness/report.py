"""Writes a run's tables and charts, as a report of their own or into the docs and the README."""

from pathlib import Path

from . import BASELINE, BenchError
from .figures import caption
from .markdown import fill_region, number
from .parts import PARTS
from .results import Part, Results

SUMMARIES, TABLES, README = "performance.md", "performance-tables.md", "../README.md"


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


def write_chart(name: str, part: Part, folder: Path) -> None:
    if chart := PARTS[name].draw(part):
        (folder / f"bench-{name}.svg").write_text(chart, "utf-8")


def write_report(results: Results, folder: Path) -> str:
    blocks = []
    for name, part in results.parts.items():
        section = PARTS[name].tabulate(part)
        blocks += [f"## {name.replace('_', ' ').capitalize()}", caption(name, part)]
        blocks += [*section.summary, *section.details]
        write_chart(name, part, folder)
    report = "\n\n".join([*blocks, "## Targets", score(results)]) + "\n"
    (folder / "report.md").write_text(report, "utf-8")
    return report


def regions(name: str, part: Part) -> dict[str, str]:
    """The text of the part's region, by page."""
    plan = PARTS[name]
    section = plan.tabulate(part)
    texts = {SUMMARIES: "\n\n".join([*section.summary, caption(name, part)])}
    if section.details:
        texts[TABLES] = "\n\n".join([caption(name, part), *section.details])
    if plan.headline:
        texts[README] = plan.headline(part)
    return texts


def update_docs(results: Results, folder: Path) -> None:
    """Only the regions of the parts that ran are touched, and none unless all of them exist."""
    if narrowed := [name for name, part in results.parts.items() if part.is_narrowed]:
        raise BenchError(f"the page takes only whole parts, and {narrowed[0]} was narrowed")
    parts = {name: part.without(BASELINE) for name, part in results.parts.items()}
    pages: dict[Path, str] = {}
    for name, part in parts.items():
        for page, text in regions(name, part).items():
            file = folder / page
            filled = fill_region(pages.get(file) or file.read_text("utf-8"), name, text)
            if filled is None:
                marks = f"<!-- bench:{name} --> and <!-- /bench:{name} -->"
                raise BenchError(f"{file} has no region between {marks}")
            pages[file] = filled
    for file, filled in pages.items():
        file.write_text(filled, "utf-8")
    for name, part in parts.items():
        write_chart(name, part, folder)
