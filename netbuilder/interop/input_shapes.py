"""The shapes and types of the inputs of an exported net: as the user states them, as last seen, or else as found."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from netbuilder import execution as ex
from netbuilder.core.shapes import DECLARATION
from netbuilder.errors import MissingBlobError, NetBuilderError, did_you_mean
from netbuilder.interop.onnx_file import OnnxError
from netbuilder.interop.translation import Expansion
from netbuilder.training import TrainedNet
from netbuilder.training.feeding.inputs import Input, Kind, find_inputs

BATCH = "batch"
Size = int | str | None  # None is the batch; a string names another free size.
_LARGEST_IMAGE = 600


class InputShape(NamedTuple):
    sizes: tuple[int | str, ...]
    dtype: np.dtype
    is_guess: bool = False

    def at(self, free: Mapping[str, int]) -> tuple[tuple[int, ...], np.dtype]:
        return tuple(free[size] if isinstance(size, str) else size for size in self.sizes), self.dtype


def input_shapes(
    net: TrainedNet,
    steps: Sequence[ex.Instruction],
    arrays: Mapping[str, np.ndarray],
    stated: Mapping[str, Sequence[Size]],
) -> dict[str, InputShape]:
    float_type = next((array.dtype for array in arrays.values() if array.dtype.kind == "f"), np.dtype(np.float32))
    inputs = find_inputs(steps, arrays, float_type)
    for name in stated.keys() - inputs.keys():
        raise MissingBlobError(f"shapes names {name!r}, which the outputs do not need.{did_you_mean(name, inputs)}")
    rows = [net.input_types[name][0][:1] for name, blob in inputs.items() if name in net.input_types and not blob.bags]
    declared = {x.inputs[0]: x.arguments.get("shape", ()) for x in steps if x.type == DECLARATION}
    stated = {**{name: [int(n) if n.isdecimal() else n for n in sizes] for name, sizes in declared.items()}, **stated}
    shapes = {}
    for name, blob in inputs.items():
        usual = np.dtype(np.int64 if blob.kind is Kind.INDEX else np.float32)
        seen, dtype = net.input_types.get(name, (None, usual))
        # The net's first Cast takes any type, so float64 data is no reason for a float64 input.
        dtype = blob.target(float_type if dtype.kind == "f" else dtype)
        if name in stated:
            shapes[name] = InputShape(tuple(BATCH if size is None else size for size in stated[name]), dtype)
        elif seen and blob.bags and blob.bags.lengths and not blob.bags.reshaped:
            shapes[name] = InputShape(
                (f"members_of_{blob.bags.lengths}", *seen[1 if blob.is_flat(np.empty(seen, "V0")) else 2 :]), dtype
            )
        elif seen is not None:
            shapes[name] = InputShape(
                (BATCH, *seen[1:]) if (seen and [seen[:1]] == rows[:1]) or blob.bags else seen, dtype
            )
    for name, blob in inputs.items():
        if name not in shapes:
            shapes[name] = _guess(blob, steps, arrays, shapes, float_type)
    return {name: shapes[name] for name in inputs}


def _candidates(blob: Input, arrays: Mapping[str, np.ndarray]) -> Iterator[tuple[int | str, ...]]:
    if blob.kind is Kind.INDEX:
        yield (f"members_of_{blob.lengths}" if blob.lengths else BATCH,)
    widths = dict.fromkeys(array.shape[1] for array in arrays.values() if array.ndim == 2)
    yield from ((BATCH, width) for width in itertools.islice(widths, 8))
    filters = next((array.shape for array in arrays.values() if array.ndim == 4), None)
    for side in range(1, _LARGEST_IMAGE if filters else 0):
        assert filters is not None
        yield from ((BATCH, filters[1], side, side), (BATCH, side, side, filters[3]))


def _guess(
    blob: Input,
    steps: Sequence[ex.Instruction],
    arrays: Mapping[str, np.ndarray],
    known: Mapping[str, InputShape],
    float_type: np.dtype,
) -> InputShape:
    """The first shape that the weights suggest and the net accepts."""
    ready, runnable = {*arrays, *known, blob.name}, []
    for step in steps:
        if ready.issuperset(step.inputs):
            runnable.append(step)
            ready.update(step.outputs)
    for sizes in _candidates(blob, arrays):
        guess = InputShape(sizes, np.dtype(np.int64) if blob.kind is Kind.INDEX else float_type, is_guess=True)
        shapes = {**known, blob.name: guess}
        free = {size: 2 for shape in shapes.values() for size in shape.sizes if isinstance(size, str)}
        try:
            Expansion(runnable, arrays, {name: shape.at(free) for name, shape in shapes.items()})
        except NetBuilderError:
            continue
        return guess
    raise OnnxError(
        f"The shape of the input {blob.name!r} is not known. Predict once first, "
        f'or state it, as in shapes={{"{blob.name}": (None, 3, 224, 224)}} or with --shape.'
    )
