"""A graph made ready to run against a `Memory`."""

from __future__ import annotations

import os
import warnings
from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING

from netbuilder.compiler.memory import Memory
from netbuilder.errors import ArgumentError, NetBuilderWarning, ShapeError
from netbuilder.graph.reference import run
from netbuilder.graph.sources import Placeholder
from netbuilder.graph.tensor import Tensor, toposort
from netbuilder.limits import available_cores, reserve
from netbuilder.runtime.collector import collector_paused

if TYPE_CHECKING:
    from netbuilder.compiler.executable import Executable

_MOST_THREADS = 1024


class Plan:
    """Computes named results from the arrays in a memory, and stores them there. This one interprets in NumPy."""

    def __init__(self, results: Mapping[str, Tensor], memory: Memory) -> None:
        self.results, self.memory = dict(results), memory
        self.nodes = toposort(results.values())
        self._inputs = {node: node.primitive.name for node in self.nodes if isinstance(node.primitive, Placeholder)}

    def run(self, steps: int = 1) -> None:
        """Take `steps` steps. A step whose check fails changes no array that the plan reads."""
        reserve(max((node.size * node.dtype.itemsize for node in self.nodes), default=0), "One step of this net")
        for _ in range(steps):
            self._require_inputs()
            inputs = {node: self.memory[name] for node, name in self._inputs.items()}
            values = [value.copy() for value in run(self.nodes, inputs, list(self.results.values()))]
            for name, value in zip(self.results, values, strict=True):
                self.memory.put(name, value)

    @property
    def nbytes(self) -> int:
        """The space that goes when this plan does."""
        return 0

    def refresh(self) -> None:
        """Say that the steady inputs have changed."""

    def _require_inputs(self) -> None:
        for node, name in self._inputs.items():
            if name not in self.memory:
                raise ShapeError(f"no value was given for {name!r}")
            array = self.memory[name]
            if array.shape != node.shape or array.dtype != node.dtype:
                raise ShapeError(f"{name!r} is {array.dtype} {array.shape}, but {node.dtype} {node.shape} was planned")


class JittedPlan(Plan):
    """Runs as machine code. It is compiled on the first run, when the layouts of its inputs are known."""

    def __init__(self, results: Mapping[str, Tensor], memory: Memory, threads: int, steady: Collection[str]) -> None:
        super().__init__(results, memory)
        self._threads, self._steady = threads, frozenset(steady)
        self._executable: Executable | None = None
        self._version = -1
        # A result that changes the shape or type of an input cannot take its place until the step is over.
        self._stand_ins = {
            name: f"{name}\0next"
            for node, name in self._inputs.items()
            if name in results and (results[name].shape, results[name].dtype) != (node.shape, node.dtype)
        }

    def run(self, steps: int = 1) -> None:
        if self._stand_ins and steps != 1:
            for _ in range(steps):
                self.run()
            return
        executable = self._executable
        if self._version != self.memory.version or executable is None:
            executable = self.prepare()
        if failed := executable.tape.run(steps):
            raise executable.failure(failed)
        for name, stand_in in self._stand_ins.items():
            self.memory.put(name, self.memory[stand_in])
            del self.memory[stand_in]

    @property
    def nbytes(self) -> int:
        return self._executable.own_bytes if self._executable else 0

    def refresh(self) -> None:
        self._version = -1

    @collector_paused()
    def prepare(self) -> Executable:
        """Compile if need be, follow the arrays that have moved, and do the work on the steady inputs."""
        from netbuilder.compiler.executable import Executable

        self._require_inputs()
        while self._executable is None or not self._executable.attach():
            results = {self._stand_ins.get(name, name): x for name, x in self.results.items()}
            self._executable = Executable(self.nodes, results, self.memory, self._threads, self._steady)
        if failed := self._executable.setup.run(1):
            raise self._executable.failure(failed)
        self._version = self.memory.version
        return self._executable


def _default_engine() -> str:
    if engine := os.environ.get("NETBUILDER_ENGINE"):
        return engine
    if os.environ.get("NUMBA_DISABLE_JIT", "0") in ("", "0"):
        return "jit"
    warnings.warn("NUMBA_DISABLE_JIT is set, so nets run on the slow reference engine.", NetBuilderWarning, 3)
    return "reference"


def compile_plan(
    results: Mapping[str, Tensor],
    memory: Memory,
    threads: int | None = None,
    steady: Collection[str] = (),
    engine: str | None = None,
) -> Plan:
    """Plan the computation of `results`. A result that has a placeholder's name updates it in place.

    Work that depends only on the `steady` placeholders is done once, and again after `Plan.refresh`.
    `engine` is "jit" or "reference"; NETBUILDER_ENGINE sets the default.
    """
    engine = engine or _default_engine()
    if engine == "reference":
        return Plan(results, memory)
    if engine != "jit":
        raise ArgumentError(f"NETBUILDER_ENGINE is {engine!r}. Set it to 'jit' or 'reference', or unset it.")
    if threads is not None and not 1 <= threads <= _MOST_THREADS:
        raise ArgumentError(f"threads is {threads}, but must be from 1 to {_MOST_THREADS}, or None for every core.")
    return JittedPlan(results, memory, int(threads or available_cores()), steady)
