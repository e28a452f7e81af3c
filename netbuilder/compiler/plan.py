"""A graph made ready to run against a `Memory`."""

from __future__ import annotations

import itertools
import os
import warnings
from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING

from netbuilder.compiler.memory import Memory
from netbuilder.errors import ArgumentError, NetBuilderWarning, ShapeError
from netbuilder.graph.guards import CheckError
from netbuilder.graph.measuring import AtSizes
from netbuilder.graph.reference import run
from netbuilder.graph.sizes import Formulas, FreeSizes, Values, is_free
from netbuilder.graph.sources import Placeholder
from netbuilder.graph.tensor import Tensor, toposort
from netbuilder.limits import available_cores, reserve
from netbuilder.runtime.collector import collector_paused

if TYPE_CHECKING:
    from netbuilder.compiler.executable import Executable
    from netbuilder.compiler.resizable import ResizableExecutable

_MOST_THREADS = 1024


class Plan:
    """Computes named results from the arrays in a memory, and stores them there. This one interprets in NumPy.

    With free `sizes`, it runs at those of the last `resize`.
    """

    def __init__(self, results: Mapping[str, Tensor], memory: Memory, sizes: FreeSizes | None = None) -> None:
        self.results, self.memory, self.sizes = dict(results), memory, sizes
        self.nodes = toposort(results.values())
        if sizes is None and is_free(*(x.size for x in self.nodes)):
            raise ShapeError("the graph has free sizes, but the plan was not told which")
        self.values: Values = tuple(size.value for size in sizes.named.values()) if sizes else ()
        self._inputs = {node: node.primitive.name for node in self.nodes if isinstance(node.primitive, Placeholder)}

    def resize(self, values: Values) -> bool:
        """Run with these values of the free sizes from now on. False if the plan does not hold for them."""
        holds = self.sizes is None or Formulas(self.sizes)(values) is not None
        self.values = values if holds else self.values
        return holds

    def run(self, steps: int = 1) -> None:
        """Take `steps` steps. A step whose check fails changes no array that the plan reads."""
        if self.sizes is not None:
            at = AtSizes(self.sizes, self.values)
            try:
                Plan(dict(zip(self.results, at.graph(list(self.results.values())), strict=True)), self.memory).run(
                    steps
                )
            except CheckError as error:
                error.args = (at.text(str(error)),)
                raise
            return
        reserve(max((node.size * node.dtype.itemsize for node in self.nodes), default=0), "One step of this net")
        for _ in range(steps):
            self._require_inputs()
            inputs = {node: self.memory[name] for node, name in self._inputs.items()}
            values = [value.copy() for value in run(self.nodes, inputs, list(self.results.values()))]
            for name, value in zip(self.results, values, strict=True):
                self.memory.put(name, value)

    def run_through(self, schedule: Sequence[Values]) -> int:
        """Take a step at each of these values, as long as the plan holds. Returns how many it took: one at least.

        The plan must hold for the first, and no input may change its shape. A check that fails ends the run.
        """
        count = sum(1 for _ in itertools.takewhile(schedule[0].__eq__, schedule))
        self.resize(schedule[0])
        self.run(count)
        return count

    @property
    def nbytes(self) -> int:
        """The space that goes when this plan does."""
        return 0

    def refresh(self) -> None:
        """Say that the steady inputs have changed."""

    def _require_inputs(self) -> None:
        at = AtSizes(self.sizes, self.values) if self.sizes else None
        for node, name in self._inputs.items():
            if name not in self.memory:
                raise ShapeError(f"no value was given for {name!r}")
            array, shape = self.memory[name], at(node.shape) if at and is_free(*node.shape) else node.shape
            if array.shape != shape or array.dtype != node.dtype:
                raise ShapeError(f"{name!r} is {array.dtype} {array.shape}, but {node.dtype} {shape} was planned")


class JittedPlan(Plan):
    """Runs as machine code. It is compiled on the first run, when the layouts of its inputs are known."""

    def __init__(
        self,
        results: Mapping[str, Tensor],
        memory: Memory,
        threads: int,
        steady: Collection[str],
        sizes: FreeSizes | None = None,
    ) -> None:
        super().__init__(results, memory, sizes)
        self._threads, self._steady = threads, frozenset(steady)
        self._executable: Executable | None = None
        self._version, self._is_stale = -1, False
        # A result that changes the shape or type of an input cannot take its place until the step is over.
        self._stand_ins = {
            name: f"{name}\0next"
            for node, name in self._inputs.items()
            if name in results and (results[name].shape, results[name].dtype) != (node.shape, node.dtype)
        }
        self._stored = {self._stand_ins.get(name, name): x for name, x in self.results.items()}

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
        self._version, self._is_stale = -1, True

    @collector_paused()
    def prepare(self) -> Executable:
        """Compile if need be, follow the arrays that have moved, and do the work on the steady inputs."""
        from netbuilder.compiler.executable import Executable

        self._require_inputs()
        while self._executable is None or not self._executable.attach():
            self._executable = Executable(self.nodes, self._stored, self.memory, self._threads, self._steady)
        self._set_up(self._executable)
        return self._executable

    def _set_up(self, executable: Executable) -> None:
        if (self._is_stale or executable.needs_setup) and (failed := executable.setup.run(1)):
            raise executable.failure(failed)
        self._version, self._is_stale, executable.needs_setup = self.memory.version, False, False


class ResizablePlan(JittedPlan):
    """Machine code for all the sizes at which the guards of its graph, and of its compilation, hold."""

    sizes: FreeSizes
    _executable: ResizableExecutable | None
    _moves = -1

    def resize(self, values: Values) -> bool:
        executable, memory = self._executable, self.memory
        if executable is None or self._moves != memory.moves or self._is_stale:
            return self._attach(values)
        if (fit := executable.fit(values)) is None:
            return False
        executable.select(fit)
        if fit.layout != executable.layouts and not executable.has_room(fit):
            return self._attach(values)
        if self._moves != memory.moves or not executable.finds_shapes(fit):
            return self._attach(values)
        if fit.annex:
            executable.attach_annex(fit.annex)
        self.values, self._version = values, memory.version
        return True

    @collector_paused()
    def _attach(self, values: Values) -> bool:
        from netbuilder.compiler.resizable import ResizableExecutable

        self._version = self._moves = -1
        while True:
            if self._executable is None:
                if not super().resize(values):
                    return False
                self._require_inputs()
                arguments = self.nodes, self._stored, self.memory, self._threads, self._steady, self.sizes
                self._executable = ResizableExecutable(*arguments)
            executable = self._executable
            if (fit := executable.fit(values)) is None:
                return False
            self.values = values
            self._require_inputs()
            executable.make_room([fit])
            executable.select(fit)
            if executable.attach():
                break
            self._executable = None
        is_stale = self._is_stale or executable.needs_setup
        self._set_up(executable)
        if fit.annex:
            executable.attach_annex(fit.annex, is_stale)
        self._moves = self.memory.moves
        return True

    def prepare(self) -> ResizableExecutable:
        if not self.resize(self.values) or self._executable is None:
            raise ShapeError(f"the plan does not hold for the sizes {self.values}")
        return self._executable

    def run_through(self, schedule: Sequence[Values]) -> int:
        self.resize(schedule[0])
        executable = self.prepare()
        fits = executable.fits_in_a_row(schedule)
        if len(fits) < 2 or self._stand_ins:
            return super().run_through(schedule)
        executable.make_room(fits)
        if not self._attach(schedule[0]) or self._executable is not executable:
            return self.run_through(schedule)
        self._version = -1
        executable.run_through(fits)
        return len(fits)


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
    sizes: FreeSizes | None = None,
) -> Plan:
    """Plan the computation of `results`. A result that has a placeholder's name updates it in place.

    Work that depends only on the `steady` placeholders is done once, and again after `Plan.refresh`.
    `engine` is "jit" or "reference"; NETBUILDER_ENGINE sets the default. `sizes` are the free ones in the graph.
    """
    engine = engine or _default_engine()
    if engine == "reference":
        return Plan(results, memory, sizes)
    if engine != "jit":
        raise ArgumentError(f"NETBUILDER_ENGINE is {engine!r}. Set it to 'jit' or 'reference', or unset it.")
    if threads is not None and not 1 <= threads <= _MOST_THREADS:
        raise ArgumentError(f"threads is {threads}, but must be from 1 to {_MOST_THREADS}, or None for every core.")
    return (ResizablePlan if sizes else JittedPlan)(results, memory, int(threads or available_cores()), steady, sizes)
