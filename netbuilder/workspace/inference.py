"""Shapes and types of blobs, found by expanding nets without running them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from netbuilder import execution
from netbuilder import graph as g
from netbuilder.errors import ArgumentError
from netbuilder.graph.sources import Placeholder
from netbuilder.graph.tensor import toposort
from netbuilder.proto.values import DTYPES, data_type_of
from netbuilder.workspace.nets import as_net_def
from netbuilder.workspace.space import Workspace

_INTEGER_INPUTS = frozenset({"labels", "indices", "lengths", "segment_ids"})


class _Unknown(Exception):
    """A shape depends on values that are not at hand."""


def InferShapesAndTypes(
    nets: Iterable[Any],
    blob_dimensions: Mapping[Any, Sequence[int]] | None = None,
    nets_proto: bool = False,
    blob_types: Mapping[Any, int] | None = None,
    *,
    workspace: Workspace | None = None,
) -> tuple[dict[str, list[int]], dict[str, int]]:
    """The shape and the `core.DataType` of each blob of the nets, leaving out those that cannot be known.

    Inputs have the shapes of `blob_dimensions`, or without it those in the workspace. An input without an entry in
    `blob_types` is int32 if it serves as labels, indices or lengths, and float32 otherwise.
    """
    steps = execution.instructions_of(op for net in nets for op in as_net_def(net).op)
    arrays: Mapping[str, np.ndarray] = (workspace or Workspace.current).store.memory if blob_dimensions is None else {}
    blobs = {name: g.placeholder(name, x.shape, x.dtype) for name, x in arrays.items()}
    types = {str(name): number for name, number in (blob_types or {}).items()}
    integers = _integer_inputs(steps)
    for name, shape in (blob_dimensions or {}).items():
        number = types.get(str(name), data_type_of(np.int32 if str(name) in integers else np.float32))
        if number not in DTYPES:
            raise ArgumentError(f"The type {number} of {str(name)!r} is no core.DataType of numbers.")
        blobs[str(name)] = g.placeholder(str(name), shape, DTYPES[number])

    def value_of(tensor: g.Tensor) -> np.ndarray:
        variables = [node.primitive for node in toposort([tensor]) if node.primitive.is_variable]
        if not all(isinstance(each, Placeholder) and each.name in arrays for each in variables):
            raise _Unknown
        return g.evaluate([tensor], arrays)[0]

    for step in steps:
        try:
            if step.host or not all(name in blobs for name in step.inputs):
                raise _Unknown
            inputs = {name: blobs[name] for name in step.inputs}
            blobs.update(execution.expand([step], inputs, execution.Mode(value_of=value_of)))
        except _Unknown:
            for name in step.outputs:
                blobs.pop(name, None)
    known = {name: x for name, x in blobs.items() if not execution.is_hidden(name)}
    return {name: list(x.shape) for name, x in known.items()}, {
        name: data_type_of(x.dtype) for name, x in known.items()
    }


def _integer_inputs(steps: Iterable[execution.Instruction]) -> set[str]:
    return {
        name
        for step in steps
        if step.derivation is None and not step.arguments.get("label_prob")
        for name, parameter in zip(step.inputs, step.schema.signature.parameters, strict=False)
        if parameter in _INTEGER_INPUTS
    }
