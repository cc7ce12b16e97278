"""What the tables of every part share: names, ratios, the caption, and a part's finished text."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from . import PRODUCT
from .install import PEERS
from .markdown import Figure, Target
from .results import Part


@dataclass(frozen=True)
class Section:
    # Blocks of Markdown, for the performance page and for the page of long tables.
    summary: list[str]
    details: list[str]
    targets: list[Target]


def title(contender: str) -> str:
    return PEERS[contender].title if contender in PEERS else contender


def ratio(top: Figure, bottom: Figure) -> Figure:
    return top / bottom if top and bottom else None


def over(combine: Callable[[list[float]], float], figures: Iterable[Figure]) -> Figure:
    measured = [figure for figure in figures if figure is not None]
    return combine(measured) if measured else None


def versus(part: Part, case: str, peer: str, key: str) -> Figure:
    return ratio(part.median(case, PRODUCT, key), part.median(case, peer, key))


def caption(name: str, part: Part) -> str:
    peers = ", ".join(f"{title(peer)} {part.versions[peer]}".strip() for peer in part.versions)
    rounds = "one round" if part.rounds == 1 else f"medians of {part.rounds} interleaved rounds"
    text = f"`python benches/compare.py --parts {name}`: {rounds}"
    text += f", with {peers}." if peers else "."
    text += f" {part.product} on {part.hardware}."
    absent = "; ".join(f"{title(peer)} ({why})" for peer, why in part.absent.items())
    return f"{text} Skipped: {absent}." if absent else text
