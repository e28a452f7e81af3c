"""The NumPy interpreter of the primitives: the oracle of the tests, and the engine for debugging."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from netbuilder.errors import ShapeError
from netbuilder.graph.sources import Placeholder
from netbuilder.graph.tensor import Tensor, toposort


def run(nodes: Sequence[Tensor], values: dict[Tensor, Any], outputs: Sequence[Tensor]) -> list[np.ndarray]:
    """Evaluate `nodes` in order, starting from `values`, and drop each value after its last use."""
    last_reader: dict[Tensor, Tensor | None] = {x: node for node in nodes for x in node.inputs}
    last_reader.update(dict.fromkeys(outputs))
    with np.errstate(all="ignore"):
        for node in nodes:
            if node not in values:
                value = node.primitive.evaluate(node, *(values[x] for x in node.inputs))
                values[node] = value if node.dtype == object else np.asarray(value, node.dtype)
            for x in node.inputs:
                if last_reader[x] is node:
                    values.pop(x, None)
    return [values[x] for x in outputs]


def evaluate(outputs: Sequence[Tensor], feeds: Mapping[str, Any] | None = None) -> list[np.ndarray]:
    """The values of `outputs`, with placeholders read from `feeds`. They may be read-only views."""
    nodes = toposort(outputs)
    values = {}
    for node in nodes:
        if isinstance(node.primitive, Placeholder):
            name = node.primitive.name
            if feeds is None or name not in feeds:
                raise ShapeError(f"no value was given for {name!r}")
            values[node] = np.asarray(feeds[name], node.dtype)
            if values[node].shape != node.shape:
                raise ShapeError(f"{name!r} has the shape {values[node].shape}, but {node.shape} was planned")
    return run(nodes, values, outputs)


def static_value(x: Tensor) -> np.ndarray | None:
    """The value of `x` if it depends on no placeholder, else None."""
    return evaluate([x])[0] if x.is_static else None
