"""Builds the `model` section: first each layer alone, to learn its shapes, and then all of them in their contexts."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from netbuilder import ModelHelper, UseOverrider
from netbuilder import execution as ex
from netbuilder import graph as g
from netbuilder.config import folds
from netbuilder.config.calls import EMBED_COLUMNS, Call, make_call
from netbuilder.config.contexts import CONTEXT_KEYS, Block
from netbuilder.config.layers import PARAMETER, Expansion, Layer, find_blob, listed
from netbuilder.config.objects import convert
from netbuilder.config.references import Resolver
from netbuilder.config.sources import DATA, Data
from netbuilder.config.tree import Node
from netbuilder.core.operators import recording_at
from netbuilder.errors import NetBuilderWarning
from netbuilder.training.feeding.inputs import find_inputs

MODEL_KEYS = ("name", "modules", "layers", "loss", "output", "metrics", *CONTEXT_KEYS)

_ROWS = 2
"""The batch that shapes are worked out for. With one row, a wrong shape could pass by broadcasting."""


@dataclass(frozen=True)
class Built:
    """A model, and the blobs that matter in it."""

    model: ModelHelper
    loss: str
    output: str
    metrics: list[str]
    names_an_optimizer: bool
    has_overriders: bool


def build_model(section: Node, resolver: Resolver, data: Data) -> Built:
    modules = section.get("modules")
    modules = resolver.resolve(modules) if modules.is_template else modules
    section = resolver.resolve(section.without("modules"))
    expansion, outermost = Expansion(modules.mapping(), resolver), Block(section)
    inputs = sorted(data.train, key=lambda name: (name != DATA, name == data.target))
    if data.members > 1 and (section.get("loss").value is not None or section.get("output").value is not None):
        raise section.error("data.folds adds the loss and the output of the ensemble. Leave out model.loss and output.")
    prefixes = [f"fold{member + 1}/" for member in range(data.members)] if data.members > 1 else [""]
    copies = [expansion.expand(section.get("layers"), {x: x for x in inputs}, each, (outermost,)) for each in prefixes]
    names, last = copies[0]
    if data.embeds and not any(layer.type.value == EMBED_COLUMNS for layer in expansion.layers):
        raise section.get("layers").error(f"With data.embed, the data holds ids. Start with a layer {EMBED_COLUMNS}.")
    shapes = _Shapes(data, list(expansion.modules))
    calls = [(layer, shapes.add(layer)) for layer in expansion.layers]

    def blob(key: str, default: str) -> str:
        node = section.get(key)
        return default if node.value is None else find_blob(node.holding(convert(node, str)), names)

    output = names[last]
    metrics: list[str] = []
    if section.get("loss").value is None:
        head = _head(section.get("layers").get(last), [blobs[last] for blobs, _ in copies], shapes, data)
        calls += [(layer, shapes.add(layer)) for layer in head]
        output, metrics = (
            ("softmax", ["accuracy"]) if data.classes else ("prediction" if data.members > 1 else output, [])
        )
    elif section.get("output").value is None:
        raise section.get("loss").error("A model that names its loss also needs output: the layer to predict.")
    metrics += [find_blob(name, blobs) for blobs, _ in copies for name in listed(section.get("metrics"))]

    loss, output = blob("loss", "loss"), blob("output", output)
    _warn_of_loose_ends([layer for layer, _ in calls], {loss, output, *metrics, folds.BLEND})

    model = ModelHelper(convert(section.get("name"), str | None))
    _record(model, calls, inputs)
    keys = {key for layer, _ in calls for block in layer.blocks for key in block.entries}
    return Built(model, loss, output, metrics, "optimizer" in keys, "overrider" in keys)


def _warn_of_loose_ends(layers: Sequence[Layer], results: set[str]) -> None:
    read = results.union(*(layer.inputs for layer in layers))
    for layer in layers:
        if read.isdisjoint(layer.outputs):
            message = f"{layer.arguments.mark}: Nothing reads {layer.outputs[0]!r}, so it changes nothing."
            warnings.warn(
                f"{message} Unless model.loss is set, the last layer gets the loss.", NetBuilderWarning, stacklevel=5
            )


def _head(node: Node, outputs: list[str], shapes: _Shapes, data: Data) -> list[Layer]:
    """The loss that suits the target, behind the last layer of each member."""
    if data.target is None:
        raise node.error("The data has no target, so the model must name its loss.")
    shape = shapes.shape_of(last := outputs[0])
    wanted = (data.classes,) if data.classes else data.train[data.target].shape[1:]
    may_be_wider = data.classes and data.encoding is None  # arrays need not hold every class
    if shape is not None and shape[1:] != wanted and not (may_be_wider and len(shape) == 2 and shape[1:] > wanted):
        raise node.error(
            f"The last layer gives each row the shape {shape[1:]}, but the target needs {wanted}. "
            "End with {type: fc, dim_out: $(auto.outputs)}, or name a loss of your own."
        )
    steps: list[folds.Step]
    if len(outputs) > 1:
        steps = folds.head(outputs, data.target, bool(data.classes))
    elif data.classes:
        steps = [
            ("SoftmaxWithLoss", [last, data.target], ["softmax", "loss"], {}),
            ("accuracy", ["softmax", data.target], ["accuracy"], {}),
        ]
    else:
        steps = [
            ("SquaredL2Distance", [last, data.target], ["distance"], {}),
            ("AveragedLoss", ["distance"], ["loss"], {}),
        ]
    for name in (name for _, _, written, _ in steps for name in written if name in shapes.tensors):
        raise node.error(f"The loss that is added needs the name {name!r}. Rename that layer, or set model.loss.")
    return [Layer(node.holding(kind), read, written, Node.of(given, node.mark)) for kind, read, written, given in steps]


class _Shapes:
    """Follows the shapes through the layers, so that `dim_in` can be left out and a misfit is found at its line."""

    def __init__(self, data: Data, modules: Sequence[str]) -> None:
        self.modules, self.encoding, self.fed = modules, data.encoding, set(data.train)
        self.tensors: dict[str, g.Tensor | None] = {}
        for name, array in data.train.items():
            dtype = np.float32 if array.dtype.kind == "f" else np.int64 if array.dtype.itemsize == 8 else np.int32
            self.tensors[name] = g.placeholder(name, (_ROWS, *array.shape[1:]), dtype)

    def shape_of(self, name: str) -> tuple[int, ...] | None:
        return None if (tensor := self.tensors[name]) is None else tuple(tensor.shape)

    def add(self, layer: Layer) -> Call:
        call = make_call(layer, list(map(self.shape_of, layer.inputs)), self.modules, self.encoding)
        alone = ModelHelper("layer")
        with layer.arguments.blamed():
            results = call(alone, layer.inputs)
            if len(results) < len(layer.outputs):
                raise layer.type.error(f"{layer.type.value} has {len(results)} output(s), not {len(layer.outputs)}.")
            for op in alone.net.Proto().op:
                op.location = ""
            parameters = {
                name: g.placeholder(name, x.shape or (), np.float32) for name, x in alone.parameter_infos().items()
            }
            for name in dict.fromkeys([*layer.outputs, *parameters]):
                if name in self.tensors:
                    raise layer.type.error(f"Another layer or parameter is named {name!r} already. Rename one.")
            found = self._traced(ex.instructions_of(alone.net.Proto().op), layer.inputs, parameters)
        self.tensors |= parameters
        for name, result in zip(layer.outputs, results, strict=False):
            tensor = found.get(str(result))
            self.tensors[name] = None if tensor is None else g.placeholder(name, tensor.shape, tensor.dtype)
        return call

    def _traced(
        self, steps: list[ex.Instruction], inputs: Sequence[str], parameters: dict[str, g.Tensor]
    ) -> dict[str, g.Tensor]:
        """The tensors that the steps write, as far as they can be told without a run."""
        known = {name: tensor for name in inputs if (tensor := self.tensors[name]) is not None}
        for name, fed in find_inputs(steps, parameters, np.dtype(np.float32)).items():
            if name in self.fed and name in known:
                known[name] = fed.cast(known[name])
                if fed.lengths and fed.bags and not fed.bags.reshaped:  # Trainer lays a table of ids end to end.
                    known[name] = known[name].reshape(-1, *known[name].shape[2:])
        return ex.trace(steps, known | parameters)


def _record(model: ModelHelper, calls: Sequence[tuple[Layer, Call]], inputs: Sequence[str]) -> None:
    """Make the calls, with each block open from its first layer to its last, as a `with` statement would be."""
    blobs: dict[str, Any] = {name: name for name in inputs}
    own_tags = [
        x.value for layer, _ in calls if layer.type.value == PARAMETER for x in listed(layer.arguments.get("tags"))
    ]

    def within(run: Sequence[tuple[Layer, Call]], depth: int) -> None:
        start = 0
        while start < len(run):
            layer, call = run[start]
            end = start + 1
            if len(layer.blocks) == depth:
                with layer.arguments.blamed(), recording_at(layer.arguments.mark.location):
                    blobs.update(zip(layer.outputs, call(model, [blobs[name] for name in layer.inputs]), strict=False))
            else:
                block = layer.blocks[depth]
                while end < len(run) and run[end][0].blocks[depth : depth + 1] == (block,):
                    end += 1
                with block.opened(own_tags):
                    within(run[start:end], depth + 1)
            start = end

    with contextlib.ExitStack() as stack:
        # Overriders follow a layer into its batch norm only while some block of theirs is open.
        if any("overrider" in block.entries for layer, _ in calls for block in layer.blocks):
            stack.enter_context(UseOverrider({}))
        within(calls, 0)
