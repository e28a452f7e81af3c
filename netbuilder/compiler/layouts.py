"""In which order to store the axes of named arrays, so that kernels read weights as they lie."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from netbuilder.compiler.memory import Memory
from netbuilder.compiler.simplify import has_few_columns
from netbuilder.graph.autodiff import Identity
from netbuilder.graph.elementwise import Map
from netbuilder.graph.guards import Check
from netbuilder.graph.indexing import Gather, Scatter, UpdateRows
from netbuilder.graph.recurrence import Scan
from netbuilder.graph.reductions import MatMul
from netbuilder.graph.sizes import is_free
from netbuilder.graph.sources import Placeholder
from netbuilder.graph.tensor import Shape, Tensor
from netbuilder.graph.views import Broadcast, Transpose
from netbuilder.graph.windows import Conv, ConvInputGradient

# The input that each primitive wants in row-major order.
_STREAMED_INPUT = {MatMul: 1, Conv: 1, ConvInputGradient: 1, Gather: 0, Scatter: 0, UpdateRows: 1}


def _is_too_narrow_to_care(node: Tensor) -> bool:
    return isinstance(node.primitive, MatMul) and not is_free(node.shape[-1]) and has_few_columns(node)


def _wishes(node: Tensor) -> Iterator[tuple[Tensor, Shape]]:
    """The tensors that `node` would like to find stored in some order, each with that order.

    No wish depends on the batch size. A layout sets the order of sums, so the first batch would leave its mark on the
    bits of all later steps, and a resumed run would differ.
    """
    if isinstance(node.primitive, Scan):
        outside = dict(zip(node.primitive.body.parameters, node.inputs, strict=True))
        for x, order in (wish for inner in node.primitive.body.nodes for wish in _wishes(inner)):
            if x in outside and outside[x].shape == x.shape:
                yield outside[x], order
    elif type(node.primitive) in _STREAMED_INPUT and not _is_too_narrow_to_care(node):
        x = node.inputs[_STREAMED_INPUT[type(node.primitive)]]
        order = tuple(range(x.ndim))
        while isinstance(x.primitive, Transpose):
            order, x = tuple(x.primitive.axes[axis] for axis in order), x.inputs[0]
        yield x, order


def choose_layouts(nodes: Sequence[Tensor], results: Mapping[str, Tensor], memory: Memory) -> None:
    """Settle each placeholder as its first demanding reader wants it, which is the forward pass.

    Tensors that meet element by element share the choice: a weight, its slots, its mask and its gradient.
    """
    leaders: dict[Tensor, Tensor] = {}

    def leader(x: Tensor) -> Tensor:
        while x in leaders:
            leaders[x] = leaders.get(leaders[x], leaders[x])
            x = leaders[x]
        return x

    def join(a: Tensor, b: Tensor) -> None:
        if a.shape == b.shape and (a := leader(a)) is not (b := leader(b)):
            leaders[a] = b

    wishes: list[tuple[Tensor, Shape]] = []
    names = {node: node.primitive.name for node in nodes if isinstance(node.primitive, Placeholder) and node.ndim > 1}
    for node in nodes:
        kind = type(node.primitive)
        if kind is Map:
            for x in node.inputs if node.ndim > 1 else ():
                if type(x.primitive) is not Broadcast:
                    join(node, x)
        elif issubclass(kind, (Identity, Check)):
            join(node, node.inputs[0])
        elif kind in _STREAMED_INPUT or kind is Scan:
            wishes += _wishes(node)
    for node, name in names.items():
        join(node, results.get(name, node))

    settled = [(node, known) for node, name in names.items() if (known := memory.order(name))]
    chosen = {leader(x): order for x, order in reversed(settled + wishes)}
    for node, name in names.items():
        if memory.order(name) is None and leader(node) in chosen:
            memory.settle(name, chosen[leader(node)])
