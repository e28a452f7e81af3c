"""Shapes and types of blobs, found by expanding nets without running them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from netbuilder import execution
from netbuilder import graph as g
from netbuilder.errors import ArgumentError
from netbuilder.proto.values import DTYPES, data_type_of
from netbuilder.workspace.nets import as_net_def
from netbuilder.workspace.space import Workspace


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
    blobs = execution.placeholders(arrays)
    types = {str(name): number for name, number in (blob_types or {}).items()}
    integers = {x.inputs[place] for x in steps for place in x.index_places}
    for name, shape in (blob_dimensions or {}).items():
        number = types.get(str(name), data_type_of(np.int32 if str(name) in integers else np.float32))
        if number not in DTYPES:
            raise ArgumentError(f"The type {number} of {str(name)!r} is no core.DataType of numbers.")
        blobs[str(name)] = g.placeholder(str(name), shape, DTYPES[number])

    known = {
        name: x for name, x in execution.trace(steps, blobs, values=arrays).items() if not execution.is_hidden(name)
    }
    return {name: list(x.shape) for name, x in known.items()}, {
        name: data_type_of(x.dtype) for name, x in known.items()
    }
