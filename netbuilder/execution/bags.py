"""The number of ids in a batch of bags is a free size like any other, except that it stays free at 0 and 1.

A request with k features, each with no id, one or many, would otherwise need 3 ** k plans.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from netbuilder.execution.expansion import Mode, expand
from netbuilder.execution.instructions import Instruction
from netbuilder.execution.templates import Templates
from netbuilder.graph import FreeSizes, Tensor
from netbuilder.graph.autodiff import Identity
from netbuilder.graph.elementwise import Map
from netbuilder.graph.guards import Check
from netbuilder.graph.indexing import FirstOccurrence, Gather, Scatter, SegmentIds, SegmentSum, UpdateRows
from netbuilder.graph.reductions import Reduce
from netbuilder.graph.sizes import Size
from netbuilder.graph.tensor import next_serial, toposort
from netbuilder.graph.views import Broadcast, Concatenate, Reshape, Transpose

_TAKE_NOTHING = (
    *(Broadcast, Check, Concatenate, Identity, Map, Reshape, Transpose),
    *(FirstOccurrence, Gather, Scatter, SegmentIds, SegmentSum, UpdateRows),
)


def id_inputs(instructions: Sequence[Instruction], inputs: Iterable[str]) -> set[str]:
    """Those of the inputs that have a row for each id: perhaps after a cast, they reach a `ragged` place."""
    sources, found = {name: name for name in inputs}, set[str]()
    for each in instructions:
        if each.schema.ragged:
            found.update(sources.get(x, "") for place, x in enumerate(each.inputs) if place in each.schema.ragged)
        source = sources.get(each.inputs[0], "") if each.inputs and _hands_on(each) else ""
        sources.update(dict.fromkeys(each.outputs, source))
    return found - {""}


def _hands_on(instruction: Instruction) -> bool:
    return instruction.is_inline or instruction.type == "Input"


def expand_counting(
    instructions: Sequence[Instruction], inputs: Mapping[str, Tensor], mode: Mode, sizes: FreeSizes
) -> dict[str, Tensor]:
    """`expand`, which also takes out of `sizes.counts` those for which the graph may not hold at 0 and 1.

    Any body may treat these values apart, so only ours that were written for bags may see such a size.
    """
    blobs, templates = dict(inputs), Templates()
    for each in instructions:
        read, since = {name: blobs[name] for name in each.inputs if name in blobs}, next_serial()
        blobs |= (written := expand([each], read, mode, templates))
        if each.schema.is_built_in and (each.schema.ragged or _hands_on(each)):
            seen = [x for node in toposort(written.values(), since) if not _takes_nothing(node) for x in node.inputs]
        else:
            seen = list(read.values())
        shapes: list[Any] = [x.shape for x in seen]
        if serials := {n.serial for shape in shapes for n in shape if type(n) is Size}:
            sizes.counts -= {x.serial for x in sizes.needed(serials)}
    return blobs


def _takes_nothing(node: Tensor) -> bool:
    """Whether the node, and its kernel, are right for inputs that turn out to be empty."""
    primitive = node.primitive
    return primitive.kind == "sum" if isinstance(primitive, Reduce) else isinstance(primitive, _TAKE_NOTHING)
