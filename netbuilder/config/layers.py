"""Expands the layers and modules of the `model` section into one list, in an order in which they can be recorded."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import networkx as nx

from netbuilder import brew
from netbuilder.config.contexts import CONTEXT_KEYS, Block
from netbuilder.config.objects import Count, arguments_in, convert, has_type, type_of
from netbuilder.config.references import Resolver, Scope
from netbuilder.config.tree import MAX_DEPTH, Node, nearest
from netbuilder.errors import did_you_mean

PARAMETER = "parameter"
LAYER_KEYS = ("type", "from", "outputs", "repeat", *CONTEXT_KEYS)

_INPUT_KEYS: dict[Any, tuple[str, ...]] = {
    brew.attention: ("memory", "mask"),
    **dict.fromkeys((brew.lstm, brew.gru, brew.embedding), ("lengths",)),
}
_MODULE_KEYS = ("arguments", "inputs", "outputs", "layers", *CONTEXT_KEYS)
_MAX_LAYERS = 5000
_NAME = re.compile(r"[^\W\d]\w{0,99}")


@dataclass(frozen=True)
class Layer:
    """One call of a helper or an operator. The names of its blobs hold those of the modules around it."""

    type: Node
    inputs: list[str]
    outputs: list[str]
    arguments: Node
    blocks: tuple[Block, ...] = ()
    """The contexts around it, outermost first."""
    input_keys: tuple[str, ...] = ()
    """The helper's keywords for the last of `inputs`, such as "mask"."""


@dataclass
class _Entry:
    """A layer as its list states it, with the names that hold within that list."""

    name: str
    node: Node
    sources: list[Node]
    outputs: list[str]
    input_keys: tuple[str, ...]


@dataclass
class Expansion:
    """Collects the layers of a model."""

    modules: Mapping[str, Node]
    resolver: Resolver
    layers: list[Layer] = field(default_factory=list)
    _calls: list[str] = field(default_factory=list)
    _count: int = 0

    def expand(
        self, layers: Node, inputs: Mapping[str, str], prefix: str, blocks: tuple[Block, ...]
    ) -> tuple[dict[str, str], str]:
        """Add resolved `layers`. Returns the blob behind each of their names, and the name of the last to run."""
        entries = _entries(layers, list(inputs), self.modules)
        blobs = dict(inputs)
        ordered = _ordered(entries, inputs)
        for entry in ordered:
            sources = [blobs[source.value] for source in entry.sources]
            repeat = _get(entry.node, "repeat")
            inside = (*blocks, Block(entry.node))
            if repeat.value is None:
                results = self._call(entry, sources, prefix, "", inside)
            else:
                for turn in range(1, convert(repeat, Count) + 1):
                    results = self._call(entry, sources, prefix, f"_{turn}", inside)
                    sources = [*results, *sources[len(results) :]]
            blobs.update(zip(entry.outputs, results, strict=True))
        return blobs, ordered[-1].outputs[0]

    def _call(self, entry: _Entry, inputs: list[str], prefix: str, suffix: str, blocks: tuple[Block, ...]) -> list[str]:
        self._count += 1
        if self._count > _MAX_LAYERS:
            raise entry.node.error(
                f"With its modules and repeats written out, the model has over {_MAX_LAYERS:,} layers."
            )
        self.resolver.charge(entry.node, entry.node.size)
        kind, arguments = type_of(entry.node), arguments_in(entry.node, *LAYER_KEYS, *entry.input_keys)
        if kind.value in self.modules:
            return self._instance(entry, kind, arguments, inputs, f"{prefix}{entry.name}{suffix}/", blocks)
        outputs = [prefix + name + suffix for name in entry.outputs]
        self.layers.append(Layer(kind, inputs, outputs, arguments, blocks, entry.input_keys))
        return outputs

    def _instance(
        self, entry: _Entry, kind: Node, arguments: Node, inputs: list[str], prefix: str, blocks: tuple[Block, ...]
    ) -> list[str]:
        name = kind.value
        if name in self._calls:
            raise kind.error(
                f"The modules make a cycle: {' -> '.join([*self._calls[self._calls.index(name) :], name])}."
            )
        if len(self._calls) >= MAX_DEPTH:
            raise kind.error(f"Modules are nested more than {MAX_DEPTH} deep.")
        module = self.resolver.resolve(self.modules[name]) if self.modules[name].is_template else self.modules[name]
        module.require_keys(_MODULE_KEYS, f"The module {name!r}")
        scope = self._scope(module, arguments, name)
        module = self.resolver.resolve(module.without("arguments"), scope)
        expected = _names(module.get("inputs")) or ["input"]
        if len(inputs) != len(expected):
            raise entry.node.error(f"The module {name!r} has the inputs {expected}, but from names {len(inputs)}.")

        self._calls.append(name)
        # What the caller chooses wins over what the module does, so the caller's block is the inner one.
        inside = (*blocks[:-1], Block(module), blocks[-1])
        blobs, last = self.expand(module.get("layers"), dict(zip(expected, inputs, strict=True)), prefix, inside)
        self._calls.pop()
        results = [find_blob(each, blobs) for each in listed(module.get("outputs"))] or [blobs[last]]
        if len(results) < len(entry.outputs):
            raise entry.node.error(f"The module {name!r} has {len(results)} output(s), not {len(entry.outputs)}.")
        return results[: len(entry.outputs)]

    def _scope(self, module: Node, given: Node, name: str) -> Scope:
        declared = module.get("arguments").mapping()
        given.require_keys([*declared, *LAYER_KEYS], f"The module {name!r}", "argument")
        scope: dict[str, Node] = {}
        for key, default in declared.items():
            if key in LAYER_KEYS:
                raise default.error(f"{key!r} is a key of every layer, so it cannot name an argument.")
            if key not in given.mapping() and default.value is None:
                raise given.error(f"The module {name!r} needs the argument {key!r}.")
            scope[key] = given.get(key) if key in given.mapping() else self.resolver.resolve(default, scope)
        return scope


def input_keys(kind: str) -> tuple[str, ...]:
    """The keys of this type of layer that name a blob, as `from` does."""
    return _INPUT_KEYS.get(brew.find_helper(kind), ()) if brew.has_helper(kind) else ()


def _get(layer: Node, key: str) -> Node:
    return arguments_in(layer).get(key)


def listed(node: Node) -> list[Node]:
    """The names in a value that is one name, a list of them, or null."""
    items = node.value if isinstance(node.value, list) else [] if node.value is None else [node]
    return [item.holding(convert(item, str)) for item in items]


def _names(node: Node) -> list[str]:
    names = [_checked_name(item.value, item) for item in listed(node)]
    if len(set(names)) < len(names):
        raise node.error(f"{node.key} has a name twice.")
    return names


def _checked_name(name: str, node: Node) -> str:
    if not _NAME.fullmatch(name):
        raise node.error(f"{name[:60]!r} is no name: use letters, digits and underscores, and start with no digit.")
    return name


def find_blob(name: Node, blobs: Mapping[str, str]) -> str:
    if name.value not in blobs:
        raise name.error(f"{name.describe()} is neither a layer nor an input.{nearest(name.value, blobs)}")
    return blobs[name.value]


def _entries(layers: Node, inputs: Sequence[str], modules: Collection[str]) -> list[_Entry]:
    if isinstance(layers.value, list):
        raise layers.error("layers maps each layer's name to the layer. Write 'fc1: {type: fc, ...}', without a dash.")
    stated = {name: node for name, node in layers.mapping().items() if node.value is not None}
    if not stated:
        raise layers.error("layers needs at least one layer, as in fc1: {type: fc, dim_out: 10}.")
    entries, previous = [], inputs[0]
    for name, node in stated.items():
        if not has_type(node) and not did_you_mean("type", node.value):
            # Most likely a change to a layer of an earlier file, under a misspelt name.
            hint = did_you_mean(name, [other for other, each in stated.items() if has_type(each)])
            raise node.error(f"The layer {name[:60]!r} is new, so it needs the key 'type'.{hint}")
        is_parameter = type_of(node).value == PARAMETER
        source = _get(node, "from")
        sources = listed(source) if source.value is not None or is_parameter else [source.holding(previous)]
        kind = type_of(node).value
        keys = () if kind in modules else input_keys(kind)
        named = {key: each.holding(convert(each, str)) for key in keys if (each := _get(node, key)).value is not None}
        outputs = _names(_get(node, "outputs")) or [name]
        entries.append(_Entry(_checked_name(name, node), node, [*sources, *named.values()], outputs, tuple(named)))
        previous = previous if is_parameter else entries[-1].outputs[0]
    return entries


def _ordered(entries: list[_Entry], inputs: Mapping[str, str]) -> list[_Entry]:
    """In the order of the file, but each after those that it reads."""
    writers: dict[str, int] = {}
    for place, entry in enumerate(entries):
        for name in entry.outputs:
            if name in inputs or writers.setdefault(name, place) != place:
                raise entry.node.error(f"{name!r} is the name of an input or of another layer's output. Rename it.")
    known = {**inputs, **{name: name for name in writers}}
    graph = nx.DiGraph()
    graph.add_nodes_from(range(len(entries)))
    for place, entry in enumerate(entries):
        for source in entry.sources:
            find_blob(source, known)
            if source.value in writers:
                graph.add_edge(writers[source.value], place)
    try:
        return [entries[place] for place in nx.lexicographical_topological_sort(graph)]
    except nx.NetworkXUnfeasible:
        cycle = [entries[place] for place, _ in nx.find_cycle(graph)]
        names = " -> ".join(entry.name for entry in [*cycle, cycle[0]])
        raise cycle[0].node.error(
            f"The layers make a cycle: {names}. One without from reads the layer above."
        ) from None
