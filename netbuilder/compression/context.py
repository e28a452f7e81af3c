"""Choose overriders for parameters, activations and gradients by where they are made."""

from __future__ import annotations

import functools
import itertools
import warnings
import weakref
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from netbuilder import core
from netbuilder.compression import recording
from netbuilder.compression.layers import kind_of, product_axes
from netbuilder.compression.links import CHANNEL_MASK, OVERRIDE
from netbuilder.compression.overrider import Overrider, from_plain, to_plain
from netbuilder.compression.pruners import SlimmingPruner
from netbuilder.compression.recording import Chain, Recordable
from netbuilder.compression.site import Kind, Site
from netbuilder.core import BlobReference
from netbuilder.errors import ModelError, NetBuilderWarning
from netbuilder.modeling.parameter_info import ParameterInfo, ParameterTags
from netbuilder.modifier_context import Layer, ModifierContext, UseModifierBase
from netbuilder.proto.caffe2_pb2 import OperatorDef

if TYPE_CHECKING:
    from netbuilder.model_helper import ModelHelper

ACTIVATION = "ACTIVATION"
GRADIENT = "GRADIENT"
INPUT = "INPUT"

_KEY_KINDS: dict[str, Kind] = {ACTIVATION: "activation", INPUT: "activation", GRADIENT: "gradient"}
_WEIGHTED = ("FC", "Conv", "ConvTranspose")
_NORMS = ("SpatialBN", "InstanceNorm", "GroupNorm", "LayerNorm")
_NONLINEAR = ("Relu", "PRelu", "Tanh")
_KEEP_CHANNELS = (*_NONLINEAR, "MaxPool", "AveragePool", "Dropout")


@dataclass(eq=False)
class _Entry:
    """The chain under one key of a block, and what has become of it."""

    chain: Chain
    parameters: list[tuple[ModelHelper, ParameterInfo]] = field(default_factory=list)
    has_slimmed: bool = False


@dataclass
class _Parameter:
    """A parameter's chain. It is recorded at the first use, which tells where the output channels lie."""

    chain: Chain
    links: list[Recordable] | None = None
    results: weakref.WeakKeyDictionary[core.Net, str] = field(default_factory=weakref.WeakKeyDictionary)
    """Held weakly and by name: a net leads back to its parameters, which would then never be freed."""


@dataclass
class _Activation:
    """The chain behind the latest layer. If a normalization comes next, the chain moves behind that."""

    name: str
    entry: _Entry
    links: list[Recordable]


@dataclass
class _Notes:
    """What the hooks remember of one model between layers."""

    masks: dict[str, list[Recordable]] = field(default_factory=dict)
    activations: dict[str, _Activation] = field(default_factory=dict)
    names: set[str] = field(default_factory=set)
    moved: _Activation | None = None
    leaders: list[Recordable] = field(default_factory=list)
    scale: ParameterInfo | None = None

    def claim(self, name: str) -> str:
        """A name for an activation's state, although layers that work in place share theirs."""
        while name in self.names:
            name += "_again"
        self.names.add(name)
        return name


_PARAMETERS: weakref.WeakKeyDictionary[ParameterInfo, _Parameter] = weakref.WeakKeyDictionary()
_NOTES: weakref.WeakKeyDictionary[ModelHelper, _Notes] = weakref.WeakKeyDictionary()


def _notes(model: ModelHelper) -> _Notes:
    return _NOTES.setdefault(model, _Notes())


class OverriderContext(ModifierContext[_Entry]):
    """The open `UseOverrider` blocks."""

    noun = "overrider"
    known_keys = (*ModifierContext.known_keys, ACTIVATION, INPUT, GRADIENT)

    def check(self, key: str, modifier: Any) -> _Entry:
        chain = tuple(modifier) if isinstance(modifier, list | tuple) else () if modifier is None else (modifier,)
        for overrider in chain:
            if not isinstance(overrider, Overrider):
                raise ModelError(
                    f"The entry {key!r} of UseOverrider must be an overrider, such as MagnitudePruner(0.1), "
                    f"or a list of them, and not {overrider!r}."
                )
            name = type(overrider).__name__
            allowed = {**_KEY_KINDS, INPUT: None} if isinstance(overrider, SlimmingPruner) else _KEY_KINDS
            if allowed.get(key, "parameter") not in overrider.kinds:
                keys = [key for key, each in allowed.items() if each in overrider.kinds] or ["WEIGHT"]
                raise ModelError(f"{name} cannot stand under the key {key!r}. Put it under {' or '.join(keys)}.")
            if vars(overrider).keys() - to_plain(overrider).keys() or from_plain(to_plain(overrider)) != overrider:
                raise ModelError(f"{name} must be a frozen dataclass of numbers, strings and overriders, to be saved.")
        return _Entry(chain)

    def on_parameter(self, model: ModelHelper, info: ParameterInfo) -> None:
        if info.is_computed:
            return
        # Pruning nine in ten of a batch norm's scales is never what a WEIGHT entry means.
        is_norm = ParameterTags.NORM in info.tags
        choice = self.choose(info.name, [ParameterTags.NORM] if is_norm else info.tags)
        if choice and choice.modifier.chain and (choice.key == ParameterTags.NORM or not is_norm):
            _PARAMETERS[info] = _Parameter(choice.modifier.chain)
            choice.modifier.parameters.append((model, info))
        if entry := self._entry(GRADIENT):
            links = _prepare(model, entry.chain, Site(f"{info.name}_grad", "gradient"), info.shape or ())
            model.gradient_hooks.append(functools.partial(recording.override_gradient, info.blob, links))

    def before_layer(self, model: ModelHelper, layer: Layer) -> None:
        if not layer.inputs:
            return
        notes, source = _notes(model), str(layer.inputs[0])
        kind, axes = kind_of(layer.type, layer.arguments), product_axes(layer.type, layer.arguments)
        notes.moved = self._take_back(model, source) if kind in _NORMS else None
        notes.leaders = notes.masks.get(source, []) if kind in (*_KEEP_CHANNELS, *_NORMS[:2]) else []
        originals = list(layer.inputs)
        notes.scale = model.get_param_info(originals[1]) if kind in _NORMS and len(originals) > 1 else None
        for place, blob in enumerate(originals):
            info = model.get_param_info(blob)
            if info is not None and info in _PARAMETERS:
                layer.inputs[place] = _overridden(model, info, axes[1] if axes and place == 1 else 0)
                if place == 1 and kind in _WEIGHTED:
                    notes.leaders = recording.filter_pruners(_PARAMETERS[info].links or [])
        for place in range(2 if kind in _WEIGHTED else 1, min(3, len(originals))):
            if kind in (*_WEIGHTED, *_NORMS):
                layer.inputs[place] = recording.follow_masks(
                    model, layer.inputs[place], notes.leaders, str(originals[place])
                )
        if kind in _NONLINEAR and source not in notes.activations and (entry := self._entry(ACTIVATION)):
            # Others may read the input, as a shortcut does, so it is not changed in place.
            name = str(core.ScopedBlobReference(layer.outputs[0])) if layer.outputs else source
            for link in _activation_links(model, notes.claim(name), entry, layer):
                layer.inputs[0] = link.record(model, layer.inputs[0])
        has_weight = axes and (kind in _WEIGHTED or model.get_param_info(originals[1]))
        if axes and has_weight and layer.outputs and (entry := self._entry(INPUT)):
            name = notes.claim(f"{core.ScopedBlobReference(layer.outputs[0])}_input")
            for link in _prepare(model, entry.chain, Site(name, "activation", axes[0])):
                layer.inputs[0] = link.record(model, layer.inputs[0])

    def after_layer(self, model: ModelHelper, layer: Layer) -> None:
        if not (layer.inputs and layer.outputs):
            return
        notes, output, kind = _notes(model), layer.outputs[0], kind_of(layer.type, layer.arguments)
        notes.masks[str(output)] = notes.leaders
        notes.activations.pop(str(output), None)
        if kind not in (*_WEIGHTED, *_NORMS):
            return
        activation = notes.moved
        if activation is None and (entry := self._entry(ACTIVATION)):
            activation = _Activation(notes.claim(str(output)), entry, [])
        if activation is not None:
            activation.links = _activation_links(model, activation.name, activation.entry, layer)
            # In place, so that later layers that give this one's name as a string get the overridden value.
            for link in activation.links:
                link.record(model, output, output)
            notes.activations[str(output)] = activation

    def _entry(self, key: str) -> _Entry | None:
        return self.get_modifier(key) if self.has_modifier(key) and self.get_modifier(key).chain else None

    def _take_back(self, model: ModelHelper, blob: str) -> _Activation | None:
        """Remove the chain that was just recorded on `blob`, unless the normalization has a chain of its own."""
        activation, ops = _notes(model).activations.get(blob), model.net.Proto().op
        own = self._entry(ACTIVATION)
        if activation is None or (own and own.chain != activation.entry.chain):
            return None
        start = len(ops) - len(activation.links)
        if any(op.type != OVERRIDE or list(op.output) != [blob] for op in ops[start:]):
            return None
        del ops[start:]
        del _notes(model).activations[blob]
        return activation


def _prepare(model: ModelHelper, chain: Chain, site: Site[Any], *args: Any, **kwargs: Any) -> list[Recordable]:
    with OverriderContext():  # Trained slots are parameters, but get no overriders of their own.
        return recording.prepare(model, chain, site, *args, **kwargs)


def _activation_links(model: ModelHelper, name: str, entry: _Entry, layer: Layer) -> list[Recordable]:
    """Slimming is left out, unless the layer is a batch norm."""
    is_first = layer.arguments.get("order", "NCHW") == "NCHW" and layer.arguments.get("axis") != -1
    site: Site[Any] = Site(name, "activation", 1 if is_first else -1)
    scale = _notes(model).scale
    if layer.type != "SpatialBN" or scale is None or scale.shape is None:
        return _prepare(model, tuple(each for each in entry.chain if not isinstance(each, SlimmingPruner)), site)
    entry.has_slimmed = True
    return _prepare(model, entry.chain, site, scale.shape, gamma=scale.blob)


def _overridden(model: ModelHelper, info: ParameterInfo, axis: int) -> BlobReference:
    """The end of a parameter's chain, which is recorded once in each net."""
    parameter = _PARAMETERS[info]
    if info.shape is None:
        raise ModelError(f"Overriders need the shape of {info.name!r}. Pass shape= to AddParameter.")
    if parameter.links is None:
        site: Site[Any] = Site(info.name, "parameter", axis)
        parameter.links = _prepare(model, parameter.chain, site, info.shape, info)
    outer = model.param_model
    if outer is not None and not outer.gradient_ops_added and any(each.has_penalty for each in parameter.chain):
        _overridden(outer, info, axis)  # A penalty that a nested net computes would never reach the loss.
    if model.net not in parameter.results:
        parameter.results[model.net] = str(
            functools.reduce(lambda x, link: link.record(model, x), parameter.links, info.blob)
        )
    return BlobReference(parameter.results[model.net], model.net)


def _direct_readers(model: ModelHelper) -> dict[str, list[OperatorDef]]:
    """For each blob, the forward operators that read it, except our own and those that only pass it to a nested net."""
    readers = defaultdict(list)
    for op in itertools.takewhile(lambda op: op.role == core.Role.FORWARD, model.net.Proto().op):
        if op.type not in (OVERRIDE, CHANNEL_MASK) and not any(arg.HasField("n") or arg.nets for arg in op.arg):
            for name in set(op.input) - set(op.output):
                readers[name].append(op)
    return readers


def _serve(model: ModelHelper, info: ParameterInfo, readers: Sequence[OperatorDef]) -> None:
    """Put a parameter's chain in front of operators that were recorded without a helper, and so passed no hook."""
    if model.gradient_ops_added:
        raise ModelError(f"To override {info.name!r}, call AddGradientOperators after the UseOverrider block ends.")
    result = str(_overridden(model, info, 0))
    for op in readers:
        op.input[:] = [result if name == info.name else name for name in op.input]
    ops, stems = model.net.Proto().op, {link.stem for link in _PARAMETERS[info].links or ()}
    first = next(place for place, op in enumerate(ops) if op is readers[0])
    ops[first:] = sorted(ops[first:], key=lambda op: stems.isdisjoint(op.output))


class UseOverrider(UseModifierBase[Overrider | Sequence[Overrider] | None]):
    """Put overriders in front of what is created inside this block. Blocks nest as those of `UseOptimizer` do::

        with UseOverrider({"WEIGHT": [MagnitudePruner(0.1), Int8Quantizer()], "ACTIVATION": FixedPointQuantizer(8, 4)}):
            hidden = brew.fc(model, "data", "hidden", 784, 256)

    Each entry is an overrider, a list of them that runs in order, or None to lift an outer entry. Its key is:

    - a tag, such as WEIGHT or BIAS, or DEFAULT: those parameters. A normalization's are reached only by NORM.
    - ACTIVATION: the result of each layer, after its normalization and before its nonlinearity.
    - INPUT: what each product or convolution with a weight reads. Other readers get the value as it was.
    - GRADIENT: each parameter's gradient, before the callbacks and the global norm see it.
    """

    context_class = OverriderContext

    def __exit__(self, error_type: type[BaseException] | None, *error: object) -> None:
        super().__exit__(error_type, *error)
        if error_type is not None:
            return
        readers_in = functools.cache(_direct_readers)
        for choice in self._frame.choices.values():
            entry: _Entry = choice.modifier
            for model, info in entry.parameters:
                if readers := readers_in(model).get(info.name):
                    _serve(model, info, readers)
                    readers_in.cache_clear()  # Moving operators has copied them.
                elif _PARAMETERS[info].links is None:
                    _warn(f"Nothing in the block at {choice.location} reads {info.name!r}, so it is not overridden.")
            entry.parameters.clear()
            if self._warn_unused and not entry.has_slimmed and SlimmingPruner in map(type, entry.chain):
                _warn(
                    f"The SlimmingPruner at {choice.location} changes nothing: it needs a brew.spatial_bn in its block."
                )


def _warn(message: str) -> None:
    warnings.warn(message, NetBuilderWarning, stacklevel=3)
