"""From a trained net to an ONNX file."""

from __future__ import annotations

import json
import os
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

import netbuilder
from netbuilder import execution as ex
from netbuilder.atomic import replacing
from netbuilder.compression.exporting import for_other_runtimes
from netbuilder.compression.links import links_in
from netbuilder.errors import ArgumentError, NetBuilderWarning, ShapeError, require
from netbuilder.interop.input_shapes import BATCH, InputShape, Size, input_shapes
from netbuilder.interop.onnx_file import METADATA_KEY, OnnxError
from netbuilder.interop.onnx_graph import type_number, with_free_sizes
from netbuilder.interop.translation import Expansion, Translation
from netbuilder.training import TrainedNet
from netbuilder.training.step.definition import NetDefinition, names_of

OPSET, _IR_VERSION = 20, 9  # onnxruntime refuses the newest.
_SOME_SIZE = 32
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
    steps = ex.prune(NetDefinition(operators).test_steps, names, effects=False)
    if on_host := [str(step) for step in steps if step.host]:
        raise OnnxError(f"These operators run in Python, so they cannot be exported: {'; '.join(on_host)}.")
    inputs = input_shapes(trainer, steps, arrays, {str(name): sizes for name, sizes in (shapes or {}).items()})
    if links_in(steps):
        operators, arrays = for_other_runtimes(trainer, names, _zeros(inputs))
        steps = ex.prune(NetDefinition(operators).test_steps, names, effects=False)
    model = _model(steps, arrays, inputs, names)
    if trainer.metadata:
        text = json.dumps(trainer.metadata, default=_plain)
        model.metadata_props.add(key=METADATA_KEY, value=text)
    with replacing(path) as file:
        file.write(model.SerializeToString())


def _zeros(inputs: Mapping[str, InputShape]) -> dict[str, np.ndarray]:
    """A small batch in the inputs' shapes."""
    free = {
        size: 2 if size == BATCH else _SOME_SIZE for x in inputs.values() for size in x.sizes if isinstance(size, str)
    }
    return {name: np.zeros(*shape.at(free)) for name, shape in inputs.items()}


def _plain(value: Any) -> Any:
    if not isinstance(value, np.generic | np.ndarray):
        raise ArgumentError(f"trainer.metadata must be something that JSON can hold, not a {type(value).__name__}.")
    return value.tolist()


def _trials(free: Sequence[str]) -> list[dict[str, int]]:
    """Sizes to expand the net at: a base, each free size moved alone, and all moved at once.

    They are multiples of 12 for nets that group their rows, and of large primes so as to equal no other size.
    """
    base = {name: 12 * (53 + 6 * place) for place, name in enumerate(free)}
    moved = [{**base, name: base[name] + 12 * 48} for name in free]
    return [base, *moved, {name: size + 12 * (104 + place) for place, (name, size) in enumerate(base.items())}][
        : 1 + len(free) + bool(free)
    ]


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
    trials = _trials(list(axes))
    try:
        expansions = [Expansion(steps, arrays, {name: s.at(free) for name, s in inputs.items()}) for free in trials]
    except ShapeError as error:
        stated = {name: shape.sizes for name, shape in inputs.items()}
        raise OnnxError(f"The net does not take inputs of {stated}. State theirs with shapes=. {error}") from None
    translations = [Translation(expansion, outputs) for expansion in expansions]
    first = translations[0]
    draft = with_free_sizes([translation.draft for translation in translations], trials, axes)
    # A blob that is overwritten in place cannot be both an input and an output under one name.
    results = [
        draft.final_names.get(value) or draft.final_names[draft.keep_name(value, f"{name}_output")]
        for name, value in zip(outputs, first.outputs, strict=True)
    ]
    nodes = draft.renamed(draft.nodes)

    is_open = {name: shape.is_guess and not first.depends_on_sizes for name, shape in inputs.items()}
    described = [_describe_input(name, shape, is_open[name]) for name, shape in inputs.items()]
    sizes = [
        _output_sizes([e.blobs[name].shape for e in expansions], trials, any(is_open.values())) for name in outputs
    ]
    types = [type_number(expansions[0].blobs[name].dtype) for name in outputs]
    used = set(first.names.values())
    weights = [onnx.numpy_helper.from_array(array, name) for name, array in arrays.items() if name in used]
    constants = [
        onnx.helper.make_node("Constant", [], [name], value=onnx.numpy_helper.from_array(value))
        for name, value in draft.constants.items()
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


def _output_sizes(shapes: Sequence[tuple[int, ...]], trials: Sequence[Mapping[str, int]], is_open: bool) -> list[Size]:
    sizes: list[Size] = []
    for axis, seen in enumerate(zip(*shapes, strict=True)):
        same = [name for name in trials[0] if all(free[name] == size for free, size in zip(trials, seen, strict=True))]
        sizes.append(same[0] if same else seen[0] if len(set(seen)) == 1 and not (is_open and axis > 1) else None)
    return sizes
