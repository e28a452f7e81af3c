"""Puts off costly gradients that nothing reads, such as that of the data, until somebody asks for them.

The plan stores copies of what such a blob is computed from, so its value is the same whenever it is asked for.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from netbuilder import graph as g
from netbuilder.compiler import Memory, compile_plan
from netbuilder.execution.instructions import Instruction
from netbuilder.graph import Tensor
from netbuilder.graph.blocks import substitute
from netbuilder.graph.guards import Check
from netbuilder.graph.measuring import AtSizes
from netbuilder.graph.reductions import MatMul
from netbuilder.graph.sizes import Values, value_at_hand
from netbuilder.graph.tensor import toposort

_LEAST_WORK = 1_000_000
_WORK_PER_COPY = 32
"""Copying an element takes about as long as this many multiply-adds of a matrix product."""


@dataclass(frozen=True, eq=False)
class Deferred:
    """Stands in a store for a blob that is not computed yet."""

    name: str
    value: Tensor
    sizes: g.FreeSizes | None = None
    values: Values = ()
    """Of the free sizes, in the run that put it off."""

    def compute(self, memory: Memory) -> None:
        value = AtSizes(self.sizes, self.values)(self.value) if self.sizes else self.value
        compile_plan({self.name: value}, memory).run()


def unread_gradients(instructions: Sequence[Instruction]) -> list[str]:
    read = {name for instruction in instructions for name in instruction.inputs}
    return [
        name
        for instruction in instructions
        if instruction.derivation
        for name in instruction.outputs
        if name not in read
    ]


def defer(results: dict[str, Tensor], candidates: Iterable[str], hidden: Callable[[str], str]) -> dict[str, Deferred]:
    """Replace in `results` each candidate that is worth it by the values that it shares with the other results."""
    postponed = [name for name in dict.fromkeys(candidates) if name in results]
    shared = set(toposort(results[name] for name in results.keys() - postponed)) if postponed else set()
    deferred = {}
    for name in postponed:
        own, sources = _split(results[name], shared)
        products = (node for node in own if isinstance(node.primitive, MatMul))
        work = sum(value_at_hand(node.size * node.inputs[0].shape[-1]) for node in products)
        least = max(_LEAST_WORK, _WORK_PER_COPY * sum(value_at_hand(x.size) for x in sources))
        if work < least or any(isinstance(node.primitive, Check) for node in own):
            continue
        copies = {hidden(f"{name} {place}"): x for place, x in enumerate(sources)}
        stand_ins = {x: g.placeholder(copy, x.shape, x.dtype) for copy, x in copies.items()}
        deferred[name] = Deferred(name, substitute(own, stand_ins, [results.pop(name)])[0])
        results.update(copies)
    return deferred


def _split(result: Tensor, shared: set[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
    """The nodes that only the operator which made `result` needs, in order, and those that they read."""
    own, sources, pending = set(), set(), [result]
    while pending:
        node = pending.pop()
        if node.is_static or node in own:
            continue
        if node in shared or node.primitive.is_variable or node.origin is not result.origin:
            sources.add(node)
        else:
            own.add(node)
            pending += node.inputs
    return sorted(own, key=lambda node: node.serial), sorted(sources, key=lambda node: node.serial)
