"""Which weights are parameters, and their tags. ONNX does not say, so the way in which each is used decides."""

from __future__ import annotations

import fnmatch
from collections.abc import Iterable, Mapping

import numpy as np

from netbuilder.errors import ArgumentError, MissingBlobError, did_you_mean
from netbuilder.interop.source import Node, Source
from netbuilder.interop.torch_notes import marked_parameters
from netbuilder.modeling.parameter_info import ParameterTags

Tags = tuple[str, ...]
Choices = Mapping[str, str | Iterable[str] | None]

WEIGHT, BIAS, COMPUTED = (ParameterTags.WEIGHT,), (ParameterTags.BIAS,), (ParameterTags.COMPUTED_PARAM,)
SCALE, SHIFT = (*WEIGHT, ParameterTags.NORM), (*BIAS, ParameterTags.NORM)
TABLE = (*WEIGHT, ParameterTags.EMBEDDING)

_NORM: dict[int, Tags] = {1: SCALE, 2: SHIFT}
_IN_LAYERS: dict[str, dict[int, Tags]] = {
    **{layer: {1: WEIGHT, 2: BIAS} for layer in ("Conv", "ConvTranspose", "PRelu")},
    **{f"{kind}Normalization": _NORM for kind in ("Group", "Instance", "Layer", "RMS")},
    **{layer: {1: WEIGHT, 2: WEIGHT, 3: BIAS, 7: WEIGHT} for layer in ("GRU", "LSTM", "RNN")},
    "BatchNormalization": {**_NORM, 3: COMPUTED, 4: COMPUTED},
    "Gemm": {0: WEIGHT, 1: WEIGHT, 2: BIAS},
    "Gather": {0: TABLE},
}
_AT_ANY_PLACE = {"Add": BIAS, "Concat": WEIGHT, "Einsum": WEIGHT, "MatMul": WEIGHT, "Mul": WEIGHT}
_VIEWS = {"Cast", "Expand", "Identity", "Reshape", "Slice", "Split", "Squeeze", "Tile", "Transpose", "Unsqueeze"}
_MASK_VALUE = 1e4  # Masks that are added to scores hold -10,000, or something lower still.


def guess_tags(source: Source) -> dict[str, Tags]:
    """The tags of each float weight that a layer reads, directly or through views."""
    floats = {name: array for name, array in source.weights.items() if array.dtype.kind == "f"}
    marked, origins = marked_parameters(source), {name: name for name in floats}
    writers = {name: node.kind for node in source.nodes for name in node.outputs}
    found: dict[str, Tags] = {}
    for node in source.nodes:
        if node.kind in _VIEWS and node.inputs and node.inputs[0] in origins:
            origins.update(dict.fromkeys(node.outputs, origins[node.inputs[0]]))
        for place, name in enumerate(node.inputs):
            tags = _IN_LAYERS.get(node.kind, {}).get(place) or _AT_ANY_PLACE.get(node.kind)
            if not tags or name not in origins:
                continue
            weight = origins[name]
            if tags == COMPUTED or (
                _looks_trained(floats[weight], node, writers) if marked is None else weight in marked
            ):
                found.setdefault(weight, tags)
    return {**{name: WEIGHT for name in floats if marked and name in marked}, **found}


def _looks_trained(array: np.ndarray, reader: Node, writers: Mapping[str, str]) -> bool:
    """Whether it is no mask, constant factor or other fixed helper, as far as its values and its reader tell."""
    if not array.ndim or not array.size or not abs(array).max() < _MASK_VALUE:
        return False
    is_uniform, others = array.min() == array.max(), {writers.get(name) for name in reader.inputs}
    if reader.kind == "InstanceNormalization":  # With ones and zeros, on reshaped groups, it is half a group norm.
        return not (is_uniform and writers.get(reader.inputs[0]) == "Reshape")
    if reader.kind in _IN_LAYERS:
        return True
    if array.size == 1:
        return reader.kind == "MatMul" or (reader.kind == "Add" and "MatMul" in others)
    return is_uniform or not np.isin(array, (0, 1)).all()


def retagged(
    source: Source, found: Mapping[str, Tags], choices: Choices | None, aliases: Mapping[str, str] | None = None
) -> dict[str, Tags]:
    """`found`, changed as the user chose. A later choice wins.

    A glob reaches constants and running statistics only if it matches no trained weight, so `"encoder.*"` trains no
    mask. `aliases` has other names by which weights can be chosen.
    """
    if not isinstance(choices, Mapping | None):
        raise ArgumentError(
            f'tags is a dict from names or globs to tags, such as {{"head.*": "HEAD"}}: {choices!r:.60}'
        )
    names = {**(aliases or {}), **{name: name for name in source.weights}}
    tags = dict(found)
    for pattern, chosen in (choices or {}).items():
        matches = [names[pattern]] if pattern in names else [names[x] for x in names if fnmatch.fnmatchcase(x, pattern)]
        floats = [name for name in matches if source.weights[name].dtype.kind == "f"]
        if not floats:
            raise MissingBlobError(f"{source.label} has no float weight {pattern!r}.{did_you_mean(pattern, names)}")
        for name in [name for name in floats if found.get(name, COMPUTED) != COMPUTED] or floats:
            tags[name] = () if chosen is None else (chosen,) if isinstance(chosen, str) else tuple(chosen)
    return {name: each for name, each in tags.items() if each}
