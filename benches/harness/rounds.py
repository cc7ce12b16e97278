"""What every part is given to run with, and the order in which its contenders take turns."""

import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import TypeVar

from . import PEER_SOURCES
from .processes import Command

Contender = TypeVar("Contender")


@dataclass(frozen=True)
class Setup:
    binary: Path
    baseline: Path | None
    peers_folder: Path
    # Removed when the run ends.
    scratch: Path
    # Patterns for the names of the cases to run.
    only: list[str]
    workloads: Path | None
    load_seconds: float
    # What was not as it should be, to be said with the hardware.
    caveats: set[str] = field(default_factory=set)

    def wants(self, case: str) -> bool:
        return not self.only or any(fnmatchcase(case, pattern) for pattern in self.only)

    def python(self, peer: str, script: str | Path) -> Command:
        return [self.peers_folder / peer / "bin/python", PEER_SOURCES / script]


def turns(contenders: Sequence[Contender], number: int) -> list[Contender]:
    """Each round starts with another contender, so that none always follows the same pause."""
    first = number % len(contenders)
    return [*contenders[first:], *contenders[:first]]


def announced(title: str, rounds: int) -> Iterator[int]:
    for number in range(rounds):
        print(f"{title}: round {number + 1} of {rounds}", file=sys.stderr)
        yield number
