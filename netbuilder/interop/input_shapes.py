"""The shapes and types of an exported net's inputs: as the user states them, as last seen, or as layers need them."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from netbuilder import execution as ex
from netbuilder.core.shapes import DECLARATION
from netbuilder.errors import MissingBlobError, NetBuilderError, did_you_mean
from netbuilder.graph.sizes import LEAST_FREE
from netbuilder.graph.solving import solved
from netbuilder.interop.onnx_file import OnnxError
from netbuilder.interop.onnx_sizes import conditions, has_clip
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
    unknown = [blob for name, blob in inputs.items() if name not in shapes]
    shapes |= _found(unknown, steps, arrays, shapes, float_type) if unknown else {}
    return {name: shapes[name] for name in inputs}


def _forms(blob: Input) -> Iterator[tuple[str, ...]]:
    """Ids, rows or images, with a name for each size."""
    if blob.kind is Kind.INDEX:
        yield (f"members_of_{blob.lengths}" if blob.lengths else BATCH,)
    yield from ((BATCH, *(f"{blob.name}_{axis}" for axis in range(1, rank))) for rank in (2, 4))


def _found(
    unknown: Sequence[Input],
    steps: Sequence[ex.Instruction],
    arrays: Mapping[str, np.ndarray],
    known: Mapping[str, InputShape],
    float_type: np.dtype,
) -> dict[str, InputShape]:
    """The least sizes that the layers ask for. A width that none of them minds stays free."""
    shapes, values, sought = dict(known), dict[str, int](), set[str]()

    def moves(names: Sequence[str], now: Mapping[str, int], named: int) -> Iterator[dict[str, int]]:
        own, numbers = (
            [name for name in names if name in sought],
            range(1, max(_LARGEST_IMAGE, named, *now.values()) + 1),
        )
        for moving in (own, *([name] for name in own if own[1:])):  # Together first, so that images are square.
            yield from (dict.fromkeys(moving, n) for n in numbers if moving)

    def trace(free: Mapping[str, int]) -> Expansion:
        return Expansion(_runnable(steps, {*arrays, *shapes}), arrays, {name: x.at(free) for name, x in shapes.items()})

    for blob in unknown:
        for form in _forms(blob):
            shapes[blob.name] = InputShape(form, np.dtype(np.int64) if blob.kind is Kind.INDEX else float_type, True)
            sought.update(form[1:])
            start = {size: LEAST_FREE for x in shapes.values() for size in x.sizes if isinstance(size, str)}
            with contextlib.suppress(NetBuilderError):
                _, sizes, values = solved(trace, start | values, moves)
                break
        else:
            raise _not_known(blob)
    ties = (x.serial for x in conditions(sizes) if x.function is operator.eq and not has_clip(x))
    free = set(sizes.named).difference(
        sizes.pinned_names(), (x.arguments[0] for x in sizes.needed(ties) if not x.function)
    )
    for blob in unknown:
        rows, *rest = shapes[blob.name].sizes
        if rest and free.issuperset(rest) and (rest[1:] or not arrays):
            raise _not_known(blob)
        rest = rest if free.issuperset(rest) else [values[str(name)] for name in rest]
        shapes[blob.name] = shapes[blob.name]._replace(sizes=(rows, *rest))
    return shapes


def _runnable(steps: Sequence[ex.Instruction], ready: set[str]) -> list[ex.Instruction]:
    runnable = []
    for step in steps:
        if ready.issuperset(step.inputs):
            runnable.append(step)
            ready.update(step.outputs)
    return runnable


def _not_known(blob: Input) -> OnnxError:
    return OnnxError(
        f"The shape of the input {blob.name!r} is not known. Predict once first, "
        f'or state it, as in shapes={{"{blob.name}": (None, 3, 224, 224)}} or with --shape.'
    )
