"""A graph made ready to run against a `Memory`."""

from __future__ import annotations

from collections.abc import Collection, Mapping

from netbuilder.compiler.memory import Memory
from netbuilder.graph import Tensor, evaluate


class Plan:
    """Computes named results from the arrays in a memory, and stores them there. This one interprets in NumPy."""

    def __init__(self, results: Mapping[str, Tensor], memory: Memory) -> None:
        self.results, self.memory = dict(results), memory

    def run(self, steps: int = 1) -> None:
        """Take `steps` steps. A step whose check fails changes no array that the plan reads."""
        for _ in range(steps):
            values = [value.copy() for value in evaluate(list(self.results.values()), self.memory)]
            for name, value in zip(self.results, values, strict=True):
                self.memory.put(name, value)

    def refresh(self) -> None:
        """Say that the steady inputs have changed."""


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
    return Plan(results, memory)
