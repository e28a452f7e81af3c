"""What the command line chose."""

from __future__ import annotations

import importlib.util
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks.engines import ENGINES
from benchmarks.workloads import CHANGING, WORKLOADS, sizes_of


@dataclass(frozen=True)
class Settings:
    threads: int
    workloads: Sequence[str] = ()  # empty: each suite's own choice, as for `engines`
    engines: Sequence[str] = ()
    sizes: Mapping[str, int] = field(default_factory=dict)
    seconds: float = 3.0
    rounds: int = 15
    timeout: float = 180
    caffe2_python: str | None = None
    cache: Path | None = None

    def choose_workloads(self, default: Sequence[str] = ()) -> Sequence[str]:
        return self.workloads or default or [name for name in WORKLOADS if name not in CHANGING]

    def choose_engines(self, default: Sequence[str] = ()) -> Sequence[str]:
        """The engines that were named, or else those of `default` (or of all that train) that are installed."""
        default = default or [name for name, spec in ENGINES.items() if spec.trains]
        return self.engines or [name for name in default if self.is_installed(name)]

    def is_installed(self, engine: str) -> bool:
        package = ENGINES[engine].package
        return bool(self.caffe2_python if package == "caffe2" else importlib.util.find_spec(package))

    def sizes_for(self, workload: str) -> dict[str, int]:
        """The chosen sizes that this workload has."""
        return {name: size for name, size in self.sizes.items() if name in sizes_of(workload)}

    def title_of(self, workload: str) -> str:
        return " ".join([workload, *(f"{name}={size}" for name, size in self.sizes_for(workload).items())])
