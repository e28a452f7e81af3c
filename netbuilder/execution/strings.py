"""Lets operators that only move elements work on strings, by giving them a number for each string."""

from __future__ import annotations

import numpy as np

from netbuilder import graph as g
from netbuilder.errors import ShapeError
from netbuilder.execution.expansion import Mode, expand
from netbuilder.execution.instructions import Instruction, visible
from netbuilder.execution.reporting import missing_input
from netbuilder.execution.store import Store
from netbuilder.ops.uses import Use

_CODE = np.dtype(np.uint32)
"""Caffe2 has no such element type, so a result of this type stands for strings."""
_SUITS_STRINGS = Use.MOVED | Use.SHAPE | Use.COMPARED


def run_on_objects(instruction: Instruction, store: Store) -> None:
    """Run an instruction of which some input is no tensor of numbers."""
    codes: dict[bytes, int] = {}
    feeds = {}
    for place, name in enumerate(instruction.inputs):
        value = store.get(name)
        if value is None:
            raise missing_input(instruction, name, store)
        if name in store.memory:
            feeds[name] = value
        elif (
            isinstance(value, np.ndarray)
            and not instruction.derivation
            and instruction.schema.use_of(place) & _SUITS_STRINGS
        ):
            feeds[name] = np.array([codes.setdefault(x, len(codes)) for x in value.flat], _CODE).reshape(value.shape)
        else:
            held = "strings" if isinstance(value, np.ndarray | bytes) else f"a {type(value).__name__}"
            raise ShapeError(
                f"{instruction}: the blob {visible(name)!r} holds {held}, and this operator takes numbers."
            )
    blobs = {name: g.placeholder(name, x.shape, x.dtype) for name, x in feeds.items()}
    blobs = expand([instruction], blobs, Mode(value_of=lambda tensor: g.evaluate([tensor], feeds)[0]))
    strings = np.array(list(codes), object)
    results = [x.copy() for x in g.evaluate([blobs[name] for name in instruction.outputs], feeds)]
    for name, result in zip(instruction.outputs, results, strict=True):
        store[name] = strings[result.ravel()].reshape(result.shape) if result.dtype == _CODE else result
