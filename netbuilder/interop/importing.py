"""From an ONNX file to a model that can be trained."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from netbuilder import execution
from netbuilder.interop import sequences
from netbuilder.interop.onnx_file import metadata_of, read_model
from netbuilder.interop.recording import record_nodes, record_weights
from netbuilder.interop.source import Source
from netbuilder.interop.tags import Choices, guess_tags, retagged
from netbuilder.interop.torch_notes import layer_names, unfold, untie
from netbuilder.model_helper import ModelHelper
from netbuilder.ops.onnx import definitions
from netbuilder.ops.onnx.table import ELEMENT_TYPES
from netbuilder.training import TrainedNet


def onnx_operators() -> list[str]:
    """The ONNX operators that can be imported."""
    return sorted([*definitions(), *sequences.OPERATORS])


def import_onnx(
    path: str | os.PathLike[str], *, tags: Choices | None = None, train_batch_norm: bool = False
) -> ModelHelper:
    """A model with the file's operators and blob names, whose parameters start at the file's weights.

    The contexts that are open around the call apply. The file's outputs are `net.external_outputs`. A file does not
    mark its parameters: `summary()` shows which weights are trained, and which were left constant.

    Args:
        tags: Other tags for some weights, by name or glob, as in `{"head.*": "HEAD"}`. A tag of your own picks out
            layers; None makes a weight a constant, and a tag makes a constant a parameter.
        train_batch_norm: Let training use each batch's statistics and update the running ones. By default they stay
            fixed, as the file says.
    """
    source, _ = _read(Path(path))
    untie(source)
    unfold(source)
    model = record_weights(source, retagged(source, guess_tags(source), tags, layer_names(source)))
    record_nodes(model, source, train_batch_norm)
    return model


def load_onnx(path: str | os.PathLike[str], *, threads: int | None = None) -> TrainedNet:
    """The file's net, ready to `predict` its outputs."""
    source, metadata = _read(Path(path))
    model, names = record_weights(source, {}), source.outputs
    record_nodes(model, source)
    arrays = execution.initial_values(model.param_init_net.Proto().op)
    net = TrainedNet(model.net.Proto().op, arrays, outputs=names if names[1:] else names[0], threads=threads)
    net.metadata.update(metadata)
    for name, value in source.inputs.items():
        sizes = [size if isinstance(size, int) else 0 for size in value.sizes or ()]
        if sizes and all(sizes[1:]):
            net.input_types[name] = ((sizes[0] or 1, *sizes[1:]), ELEMENT_TYPES[value.type_number])
    return net


def _read(path: Path) -> tuple[Source, dict[str, Any]]:
    proto = read_model(path)
    source = Source.of(proto, repr(str(path)), path)
    sequences.unroll_sequences(source)
    source.require_supported()
    given, nodes = set(source.weights), []
    for node in source.nodes:
        if node.kind == "Identity" and node.inputs and node.outputs and node.inputs[0] in given:
            source.weights[node.outputs[0]] = source.weights[node.inputs[0]]  # PyTorch stores equal weights this way.
        else:
            nodes.append(node)
    source.nodes = nodes
    return source, metadata_of(proto, path)
