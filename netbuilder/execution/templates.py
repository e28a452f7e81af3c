"""A deep net applies the same few operators to the same shapes. Each is expanded once, and copied after that."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from netbuilder.graph import Tensor
from netbuilder.graph.guards import Check
from netbuilder.graph.sizes import Size, is_free
from netbuilder.graph.tensor import next_serial, toposort

if TYPE_CHECKING:
    from netbuilder.execution.expansion import Context

_LONGEST_ARGUMENTS = 500


class _Template(NamedTuple):
    inputs: Sequence[Tensor]
    nodes: Sequence[Tensor]
    results: Sequence[Tensor | None]

    def copy(self, inputs: Sequence[Tensor]) -> list[Any]:
        """What does not depend on a changed input is shared, as the rate of an update is.

        A custom gradient still speaks of the original, but no operator may take a gradient through another's nodes.
        """
        copies = {old: new for old, new in zip(self.inputs, inputs, strict=True) if old is not new}
        is_unchanged = copies.keys().isdisjoint
        for node in self.nodes:
            if not is_unchanged(sources := node.inputs):
                copies[node] = Tensor(node.primitive, map(copies.get, sources, sources), node.shape, node.dtype)
        return [copies.get(x, x) for x in self.results]  # type: ignore[arg-type]


class Templates:
    """For the instructions of one graph. Only the library's operators are copied: a user's body may have effects."""

    def __init__(self) -> None:
        self._known: dict[Hashable, _Template | None] = {}

    def results(self, op: Context, inputs: list[Tensor], expand: Callable[[Context, list[Tensor]], list[Any]]) -> Any:
        if (key := _key(op, inputs)) is None:
            return expand(op, inputs)
        if template := self._known.get(key):
            return template.copy(inputs)
        since = next_serial()
        results = expand(op, inputs)
        if key not in self._known:
            self._known[key] = None if op.is_particular else _template(inputs, results, since)
        return results


def _key(op: Context, inputs: Sequence[Tensor]) -> tuple[Any, ...] | None:
    """All that a body can see, but for the names of its blobs."""
    instruction = op.instruction
    if instruction.nested or not getattr(instruction.schema.body, "__module__", "").startswith("netbuilder.ops."):
        return None
    arguments = repr(instruction.keywords)
    if len(arguments) > _LONGEST_ARGUMENTS or "array(" in arguments or any([x.is_static for x in inputs]):  # noqa: C419
        return None
    types = [(_plain(x.shape), x.dtype, type(x.primitive), inputs.index(x)) for x in inputs]
    in_place = [name in op.inputs and op.inputs.index(name) + 1 for name in op.outputs]
    return id(instruction.schema), instruction.derivation, arguments, op.training, *types, *in_place


def _plain(shape: Sequence[Any]) -> Hashable:
    return tuple(n.key if type(n) is Size else n for n in shape) if is_free(*shape) else shape


def _template(inputs: Sequence[Tensor], results: Sequence[Any], since: int) -> _Template | None:
    """None if the results read other tensors from outside, or hold a loop or a message."""
    tensors = [x for x in results if x is not None]
    if not all(isinstance(x, Tensor) for x in tensors):
        return None
    nodes = toposort(tensors, since)
    outside = {x for node in nodes for x in node.inputs}.union(tensors).difference(nodes, inputs)
    if outside or any(node.dtype == object or isinstance(node.primitive, Check) for node in nodes):
        return None
    return _Template(inputs, nodes, results)
