"""What a run measured: every round's sample, by part, case and contender."""

import json
import os
import platform
import statistics
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Self

from .processes import Json


@dataclass
class Part:
    rounds: int
    # The peers that ran, each with its version, and why each of the others did not.
    versions: dict[str, str]
    absent: dict[str, str]
    # Whether some of the cases were left out, or others were given.
    is_narrowed: bool
    # The build that was measured, and the machine. Parts of one page may come from several.
    product: str
    hardware: str
    cases: dict[str, dict[str, list[Json]]] = field(default_factory=dict)

    def add(self, case: str, contender: str, sample: Json) -> None:
        self.cases.setdefault(case, {}).setdefault(contender, []).append(sample)

    def median(self, case: str, contender: str, key: str) -> float | None:
        samples = self.cases.get(case, {}).get(contender, [])
        values = [float(sample[key]) for sample in samples if key in sample]
        return statistics.median(values) if values else None

    def without(self, contender: str) -> Self:
        cases = {
            case: {name: samples for name, samples in measured.items() if name != contender}
            for case, measured in self.cases.items()
        }
        return replace(self, cases=cases)


@dataclass
class Results:
    parts: dict[str, Part] = field(default_factory=dict)

    def save(self, file: Path) -> None:
        file.write_text(json.dumps(asdict(self), indent=1) + "\n")

    @classmethod
    def read(cls, file: Path) -> Self:
        saved = json.loads(file.read_text())
        return cls({name: Part(**part) for name, part in saved["parts"].items()})


def describe_hardware() -> str:
    lines = (line.partition(":") for line in Path("/proc/cpuinfo").read_text().splitlines())
    cpu = {key.strip(): value.strip() for key, _, value in lines}
    flags = cpu.get("flags", "").split()
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    facts = [
        f"{len(os.sched_getaffinity(0))} cores of {cpu.get('model name', platform.machine())}",
        # A virtual machine's name for its processor may say no more than the maker's.
        f"family {cpu['cpu family']} model {cpu['model']}" if "cpu family" in cpu else "",
        "AVX-512" if "avx512f" in flags else "AVX2" if "avx2" in flags else "",
        f"{memory / 2**30:.0f} GiB of memory",
        f"Linux {platform.release().partition('-')[0]}",
        "in a virtual machine" if "hypervisor" in flags else "",
    ]
    return ", ".join(filter(None, facts))
