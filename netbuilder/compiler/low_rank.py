"""Multiplies from the thin end: (a @ b) @ thin becomes a @ (b @ thin), if nothing else needs a @ b.

The gradient of a weight w + u @ d is such a product, and those of u and d are made from it. So an adapter of low rank
costs its rank, and no dense gradient.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Sequence

from netbuilder.compiler.revision import Revision, revise
from netbuilder.compiler.simplify import Simplifier
from netbuilder.graph.elementwise import Map
from netbuilder.graph.reductions import MatMul
from netbuilder.graph.regions import postorder
from netbuilder.graph.tensor import Tensor
from netbuilder.graph.views import Broadcast, Transpose

_THINNESS = 4  # This at least halves the multiplications.
_MOST_TERMS = 16


def _is_scalar(x: Tensor) -> bool:
    return isinstance(x.primitive, Broadcast) and not x.inputs[0].ndim


def _scalars(x: Tensor) -> list[Tensor]:
    return [source.inputs[0] for source in x.inputs if _is_scalar(source)]


def _terms(x: Tensor) -> list[Tensor]:
    """The matrices that `x` transposes, scales or adds up."""
    function = x.primitive.function if isinstance(x.primitive, Map) else None
    if isinstance(x.primitive, Transpose) or function == "add":
        return list(x.inputs)
    if function == "multiply" and any(map(_is_scalar, x.inputs)):
        return [source for source in x.inputs if not _is_scalar(source)]
    return [x.inputs[0]] if function == "divide" and _is_scalar(x.inputs[1]) else []


def _is_thin_beside(reader: Tensor, x: Tensor) -> bool:
    if not isinstance(reader.primitive, MatMul) or reader.inputs[0] is reader.inputs[1]:
        return False
    thickness = reader.shape[1] if reader.inputs[0] is x else reader.shape[0]
    return all(_THINNESS * thickness <= size for size in x.shape)


def reorder_products(s: Simplifier, outputs: Sequence[Tensor]) -> list[Tensor]:
    """The same outputs of a simplified graph."""
    nodes = s.nodes(outputs)
    counts: dict[Tensor, int] = {}  # Of the products that a sum of products has.
    readers: dict[Tensor, list[Tensor]] = defaultdict(list)
    for node in nodes:
        for x in node.inputs if counts else ():
            if x in counts:
                readers[x].append(node)
        if node.ndim == 2 and isinstance(node.primitive, MatMul):
            counts[node] = 1
        elif node.inputs and (node.inputs[0] in counts or node.inputs[-1] in counts):
            terms = [counts.get(x, _MOST_TERMS + 1) for x in _terms(node)]
            if 0 < sum(terms) <= _MOST_TERMS:
                counts[node] = sum(terms)
    spare: set[Tensor] = set()  # Those that nothing would need any more.
    kept = set(outputs)
    for x in reversed(counts):
        if x not in kept and all(
            _is_thin_beside(r, x) and r not in spare if isinstance(r.primitive, MatMul) else r in spare
            for r in readers[x]
        ):
            spare.add(x)
    revisions: dict[Tensor, Revision] = {}
    for x in filter(spare.__contains__, counts):
        parts = list(postorder([x], _terms))
        if spare.issuperset(parts):
            revisions |= {r: _revision(s, r, x, parts) for r in readers[x] if isinstance(r.primitive, MatMul)}
    return revise(s, outputs, revisions)


def _revision(s: Simplifier, product: Tensor, wide: Tensor, parts: Sequence[Tensor]) -> Revision:
    is_left = product.inputs[0] is wide
    needs = [product.inputs[is_left]]
    for x in parts:
        needs += x.inputs if isinstance(x.primitive, MatMul) else _scalars(x)

    def build(values: list[Tensor]) -> Tensor:
        new = dict(zip(needs, values, strict=True))

        def times(x: Tensor, thin: Tensor, is_transposed: bool) -> Tensor:
            """x @ thin, or x.T @ thin."""
            if isinstance(x.primitive, MatMul):
                a, b = (new[side] for side in x.inputs)
                return b.T @ (a.T @ thin) if is_transposed else a @ (b @ thin)
            terms = [times(term, thin, is_transposed != isinstance(x.primitive, Transpose)) for term in _terms(x)]
            total = functools.reduce(Tensor.__add__, terms)
            for scalar in _scalars(x):
                total = total / new[scalar] if x.primitive == Map("divide") else total * new[scalar]
            return total

        return s.adopt(times(wide, values[0], False) if is_left else times(wide, values[0].T, True).T, values)

    return Revision(needs, build)
