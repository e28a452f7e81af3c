"""What a file from one of PyTorch's exporters still tells of the module that it came from."""

from __future__ import annotations

import re
from collections.abc import Mapping

import numpy as np

from netbuilder.interop.source import Node, Source

_SIGNATURE = "pkg.torch.export.ExportedProgram.graph_signature"
_CALL = "pkg.torch.onnx.fx_node"
_FOLDED_FROM = "pkg.onnxscript.optimizer.folded_from"
_STATISTICS = {3: "running_mean", 4: "running_var"}


def _held(source: Source, kinds: str) -> dict[str, str]:
    """From the traced program's arguments of these kinds to their names in the module."""
    return dict(re.findall(rf"(\w+): (?:{kinds}) target='([^']*)'", source.notes.get("", {}).get(_SIGNATURE, "")))


def _origins(source: Source, weight: str) -> set[str]:
    """The names of all that a weight was computed from. Folding a batch norm makes a bias named after its weight."""
    folded = re.findall("'([^']*)'", source.notes.get(weight, {}).get(_FOLDED_FROM, ""))
    return {weight, weight.removesuffix("_bias"), *folded}


def marked_parameters(source: Source) -> set[str] | None:
    """The weights that are parameters of the module, or were computed from some. None if the file does not say."""
    if not (parameters := set(_held(source, "PARAMETER").values())):
        return None
    return {name for name in source.weights if _origins(source, name) & parameters}


def untie(source: Source) -> None:
    """The exporter stores equal parameters once, such as those of new layer norms. Each gets its own copy again."""
    held = _held(source, "PARAMETER|BUFFER")
    names, readers = set(held.values()), source.readers()
    for weight, array in list(source.weights.items()):
        origins = _origins(source, weight) & names
        for node, place in readers.get(weight, []) if origins and len(readers.get(weight, [])) > 1 else ():
            owner = _owner(node, place, held)
            if owner and owner not in origins and source.weights.setdefault(owner, array).shape == array.shape:
                node.inputs[place] = owner


def unfold(source: Source) -> None:
    """Undo what the exporter folded and training must not part: a tied weight's transpose, a token for each row."""
    parameters = set(_held(source, "PARAMETER").values())
    for name, array in list(source.weights.items()):
        origins = _origins(source, name) & parameters
        if name in parameters or len(origins) != 1:
            continue
        origin = origins.pop()
        if array.ndim == 2 and origin in source.weights and np.array_equal(source.weights[origin].T, array):
            del source.weights[name]
            source.nodes.insert(0, Node("Transpose", [origin], [name]))
        elif array.ndim == 3 and len(array) > 1 and origin not in source.weights and (array == array[:1]).all():
            del source.weights[name]
            source.weights |= {origin: array[:1], f"{name}/sizes": np.array(array.shape, np.int64)}
            source.nodes.insert(0, Node("Expand", [origin, f"{name}/sizes"], [name]))


def _owner(node: Node, place: int, held: Mapping[str, str]) -> str | None:
    """Of the module's tensors that the traced call was given, the one that this input of its node stands for."""
    given = [held[name] for name in re.findall(r"%(\w+)", node.notes.get(_CALL, "")) if name in held]
    if node.kind == "BatchNormalization" and place in _STATISTICS:
        given = [name for name in given if name.endswith(_STATISTICS[place])]
    elif len(given) > 1:
        given = [name for name in given if name.endswith("bias" if node.kind == "Add" or place == 2 else "weight")]
    return given[0] if len(given) == 1 else None


def layer_names(source: Source) -> dict[str, str]:
    """The module's names for the weights that the file calls `onnx::MatMul_840` or `val_12`."""
    parameters, found = set(_held(source, "PARAMETER").values()), {}
    for weight in source.weights:
        if len(origins := _origins(source, weight) & parameters) == 1:
            found[origins.pop()] = weight
    for node in source.nodes:
        for weight in node.inputs[1:2] if node.name.startswith("/") else ():
            if weight.startswith("onnx::") and weight in source.weights:
                found[".".join([*node.name.split("/")[1:-1], "weight"])] = weight
    return found
