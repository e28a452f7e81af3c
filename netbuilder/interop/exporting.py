"""From a trained net to an ONNX file."""

from __future__ import annotations

import json
import math
import operator
import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

import netbuilder
from netbuilder import execution as ex
from netbuilder.atomic import replacing
from netbuilder.compression.exporting import for_other_runtimes
from netbuilder.compression.links import links_in
from netbuilder.errors import ArgumentError, NetBuilderWarning, ShapeError, require
from netbuilder.graph.sizes import LEAST_FREE, FreeSizes, is_free
from netbuilder.graph.solving import solved
from netbuilder.interop.input_shapes import BATCH, InputShape, Size, input_shapes
from netbuilder.interop.onnx_file import METADATA_KEY, OnnxError
from netbuilder.interop.onnx_graph import type_number
from netbuilder.interop.onnx_sizes import conditions
from netbuilder.interop.translation import Expansion, Translation
from netbuilder.training import TrainedNet
from netbuilder.training.step.definition import NetDefinition, names_of

OPSET, _IR_VERSION = 20, 9  # onnxruntime refuses the newest.
_SOME_SIZE = 32
_FIRST_VALUE, _GREATEST_VALUE = 636, 4097  # The first is a large number that hardly a layer has as its size.
_LARGEST_FILE = 2**31 - 2**20


def export_onnx(
    trainer: TrainedNet,
    path: str | os.PathLike[str],
    outputs: Any = None,
    *,
    shapes: Mapping[str, Sequence[Size]] | None = None,
) -> None:
    """Write what `trainer.predict(data, outputs)` computes. Blobs keep their names, and the batch size stays free.

    A net with overriders is written as `compression.export` would write it, with its batch norms folded too. Quantized
    weights are int8, behind DequantizeLinear.

    Args:
        trainer: A `Trainer`, or what `netbuilder.load` returns.
        shapes: For inputs whose shape is not that of the last data with the batch first. None stands for the batch
            size, and a string for another free size.
    """
    require("onnx", "interop")
    if not isinstance(trainer, TrainedNet):
        raise ArgumentError(f"export_onnx takes a Trainer or a loaded net, not a {type(trainer).__name__}.")
    if not (names := list(dict.fromkeys(names_of(trainer.outputs or () if outputs is None else outputs)))):
        raise ArgumentError('Name the blobs to export, as in export_onnx(trainer, "net.onnx", ["softmax"]).')
    operators, arrays = trainer.forward_net(names)
    steps = ex.prune(NetDefinition(operators).forward_instructions, names, effects=False)
    if on_host := [str(step) for step in steps if step.host]:
        raise OnnxError(f"These operators run in Python, so they cannot be exported: {'; '.join(on_host)}.")
    inputs = input_shapes(trainer, steps, arrays, {str(name): sizes for name, sizes in (shapes or {}).items()})
    if links_in(steps):
        operators, arrays = for_other_runtimes(trainer, names, _zeros(inputs, trainer.input_types))
        steps = ex.prune(NetDefinition(operators).forward_instructions, names, effects=False)
    model = _model(steps, arrays, inputs, names)
    if trainer.metadata:
        text = json.dumps(trainer.metadata, default=_plain)
        model.metadata_props.add(key=METADATA_KEY, value=text)
    with replacing(path) as file:
        file.write(model.SerializeToString())


def _zeros(inputs: Mapping[str, InputShape], last: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """Two rows in the inputs' shapes. Another free size is as in the last data, which the net is known to take."""
    free = {size: _SOME_SIZE for x in inputs.values() for size in x.sizes if isinstance(size, str)}
    for name in inputs.keys() & last.keys():
        free |= {size: n for size, n in zip(inputs[name].sizes, last[name][0], strict=False) if isinstance(size, str)}
    free[BATCH] = 2
    return {name: np.zeros(*shape.at(free)) for name, shape in inputs.items()}


def _plain(value: Any) -> Any:
    if not isinstance(value, np.generic | np.ndarray):
        raise ArgumentError(f"trainer.metadata must be something that JSON can hold, not a {type(value).__name__}.")
    return value.tolist()


def _other_values(names: Sequence[str], values: Mapping[str, int], _: int) -> Iterator[dict[str, int]]:
    """Best are those that equal nothing else in the net: primes, which no other size has, and not too small."""
    numbers = [*range(_FIRST_VALUE, LEAST_FREE - 1, -1), *range(_FIRST_VALUE + 1, _GREATEST_VALUE)]
    numbers.sort(key=lambda n: (n in values.values(), n > _FIRST_VALUE or not _is_prime(n)))
    yield from ({name: n} for name in reversed(names) for n in numbers)
    yield from (dict.fromkeys(names, n) for n in numbers)


def _is_prime(n: int) -> bool:
    return all(n % factor for factor in range(2, math.isqrt(n) + 1))


def _expansion(
    steps: Sequence[ex.Instruction], arrays: Mapping[str, np.ndarray], inputs: Mapping[str, InputShape]
) -> tuple[Expansion, FreeSizes]:
    """A trace needs a value for each size, though none is written. It decides only which way a branch goes."""
    names = dict.fromkeys(size for shape in inputs.values() for size in shape.sizes if isinstance(size, str))
    try:
        return solved(
            lambda free: Expansion(steps, arrays, {name: x.at(free) for name, x in inputs.items()}),
            {name: _FIRST_VALUE + 72 * place for place, name in enumerate(names)},
            _other_values,
        )[:2]
    except ShapeError as error:
        stated = {name: shape.sizes for name, shape in inputs.items()}
        raise OnnxError(f"The net does not take inputs of {stated}. State theirs with shapes=. {error}") from None


def _require_free(sizes: FreeSizes) -> None:
    """Refuse a net that holds for one value of a size alone."""
    tied = {
        name: sizes.guards[guard.serial]
        for guard in conditions(sizes)
        if guard.function is operator.eq and not is_free(guard.arguments[1])
        for name, size in sizes.named.items()
        if size is guard.arguments[0]
    }
    for name, source in (sizes.pinned_names() | tied).items():
        raise OnnxError(
            f"{source} cannot be exported while the size {name!r} is free. "
            'Fix that size, as in shapes={"data": (1, 3, 224, 224)}.'
        )


def _model(
    steps: Sequence[ex.Instruction],
    arrays: Mapping[str, np.ndarray],
    inputs: Mapping[str, InputShape],
    outputs: Sequence[str],
) -> Any:
    onnx = require("onnx", "interop")
    axes: dict[str, tuple[str, int]] = {}
    for name, shape in inputs.items():
        axes |= {
            size: (name, axis) for axis, size in enumerate(shape.sizes) if isinstance(size, str) and size not in axes
        }
    expansion, free = _expansion(steps, arrays, inputs)
    required = conditions(free, without=[x.origin for x in expansion.layers])  # ONNX's own layers check their inputs.
    translation = Translation(expansion, outputs, axes)
    draft = translation.draft
    for guard in required:
        draft.sizes.require(guard)
    _require_free(free)
    # A blob that is overwritten in place cannot be both an input and an output under one name.
    results = [
        draft.final_names.get(value) or draft.final_names[draft.keep_name(value, f"{name}_output")]
        for name, value in zip(outputs, translation.outputs, strict=True)
    ]
    nodes = draft.renamed([*draft.sizes.nodes, *draft.nodes])

    is_open = {name: shape.is_guess and not translation.depends_on_sizes for name, shape in inputs.items()}
    described = [_describe_input(name, shape, is_open[name]) for name, shape in inputs.items()]
    sizes = [_output_sizes(expansion.blobs[name].shape, any(is_open.values())) for name in outputs]
    types = [type_number(expansion.blobs[name].dtype) for name in outputs]
    used = set(translation.names.values())
    weights = [onnx.numpy_helper.from_array(array, name) for name, array in arrays.items() if name in used]
    read = draft.read_by(nodes)
    constants = [
        onnx.helper.make_node("Constant", [], [name], value=onnx.numpy_helper.from_array(value))
        for name, value in draft.constants.items()
        if name in read  # Runtimes warn of each other one.
    ]
    if sum(array.nbytes for array in (*arrays.values(), *draft.constants.values())) > _LARGEST_FILE:
        raise OnnxError("The weights are larger than the 2 GiB that one ONNX file can hold.")
    described_outputs = list(map(onnx.helper.make_tensor_value_info, results, types, sizes))
    return onnx.helper.make_model(
        onnx.helper.make_graph([*constants, *nodes], "net", described, described_outputs, weights),
        opset_imports=[onnx.helper.make_opsetid("", OPSET)],
        ir_version=_IR_VERSION,
        producer_name="netbuilder",
        producer_version=netbuilder.__version__,
    )


def _describe_input(name: str, shape: InputShape, is_open: bool) -> Any:
    """A guessed image size is left open if no node was written for it, and else pointed out."""
    sizes: list[Size] = list(shape.sizes)
    if shape.is_guess and len(sizes) == 4:
        if is_open:
            sizes[2:] = [None, None]
        else:
            message = (
                f"The input {name!r} was never given, so it is exported as {shape.sizes}. shapes= can say otherwise."
            )
            warnings.warn(message, NetBuilderWarning, stacklevel=4)
    return require("onnx.helper", "interop").make_tensor_value_info(name, type_number(shape.dtype), sizes)


def _output_sizes(shape: Sequence[Any], is_open: bool) -> list[Size]:
    """A free one is named by its expression, such as "time - 1"."""
    return [str(n) if is_free(n) else None if is_open and axis > 1 else n for axis, n in enumerate(shape)]
