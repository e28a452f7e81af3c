"""The keys optimizer, regularizer, overrider and initializer, which a model, a module and a layer may each have."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

from netbuilder import UseOptimizer, UseOverrider, UseRegularizer, ops
from netbuilder.compression import Overrider
from netbuilder.config.objects import Argument, arguments_in, convert, keywords, make_object, type_of
from netbuilder.config.registry import type_hint
from netbuilder.config.tree import Node
from netbuilder.errors import NetBuilderWarning
from netbuilder.modeling.initializers import Fill
from netbuilder.optimizer import Optimizer
from netbuilder.regularizer import Regularizer

CONTEXT_KEYS = ("optimizer", "regularizer", "overrider", "initializer")

_PRIORITY = "_priority"
_TAGS = ("DEFAULT", "WEIGHT", "BIAS", "NORM", "EMBEDDING")
_INITIALIZER_TAGS = ("DEFAULT", "WEIGHT", "BIAS", "EMBEDDING")


class Block:
    """The contexts that one model, module or layer opens."""

    def __init__(self, owner: Node) -> None:
        entries = owner.value if owner.is_mapping else {}
        self.entries = {key: entries[key] for key in CONTEXT_KEYS if key in entries and entries[key].value is not None}

    @contextlib.contextmanager
    def opened(self, own_tags: Collection[str]) -> Iterator[None]:
        """`own_tags` are those that the config gives to parameters of its own."""
        tags = [*_TAGS, *own_tags]
        kinds: dict[str, tuple[Callable[..., Any], list[str], Callable[[Node], Any]]] = {
            "optimizer": (UseOptimizer, tags, lambda node: make_object(Optimizer, node)),
            "regularizer": (UseRegularizer, tags, lambda node: convert(node, Regularizer | None)),
            "overrider": (UseOverrider, [*tags, "ACTIVATION", "GRADIENT"], _chain),
        }
        with contextlib.ExitStack() as stack:
            for key, (use, known, make) in kinds.items():
                if node := self.entries.get(key):
                    chosen = {
                        tag: each for tag, each in _by_tag(node, known).items() if key != "optimizer" or each.value
                    }
                    modifiers = {tag: make(each) for tag, each in chosen.items()}
                    with node.blamed():
                        stack.enter_context(use(modifiers, location=node.mark.location))
            yield


def _by_tag(node: Node, tags: Collection[str]) -> dict[str, Node]:
    """An object or a list that stands in the place of the tags is the DEFAULT."""
    if not node.is_mapping:
        return {"DEFAULT": node}
    if "type" not in node.value:
        node.require_keys([*tags, "type"], node.key, "tag")
        return node.mapping()
    if "DEFAULT" in node.value:
        raise node.get("type").error(
            f"{node.key} has both a type and a DEFAULT ({node.get('DEFAULT').mark}). Keep one."
        )
    return {"DEFAULT": node.without(*tags), **{tag: each for tag, each in node.value.items() if tag in tags}}


def _chain(node: Node) -> list[Overrider] | None:
    """One overrider, a list of them in order, or a mapping of them by falling `_priority`."""
    if node.value is None:
        return None
    if isinstance(node.value, list):
        for item in node.value:
            if item.is_mapping and _PRIORITY in item.value:
                raise item.get(_PRIORITY).error(
                    f"A list runs in its order. {_PRIORITY} belongs in a mapping of overriders."
                )
        return [make_object(Overrider, item) for item in node.value] or None
    is_one = not node.is_mapping or "type" in node.value or any(type(x.value) in (int, float) for x in node.children)
    named = [node] if is_one else [each for each in node.children if each.value is not None]
    priorities = {each: convert(arguments_in(each).get(_PRIORITY), float | None) for each in named}
    if len(unranked := [each.key for each in named if priorities[each] is None]) > 1:
        message = f"{node.mark}: {' and '.join(unranked)} have no {_PRIORITY}, so they run in the order of the file."
        warnings.warn(f"{message} Give each a {_PRIORITY}; the highest runs first.", NetBuilderWarning, stacklevel=2)
    ranked = sorted(named, key=lambda each: -(priorities[each] or 0))
    return [make_object(Overrider, each.without(_PRIORITY) if each.is_mapping else each) for each in ranked] or None


def initializer_for(blocks: Sequence[Block], tags: Sequence[str]) -> Node | None:
    """The entry for the first of `tags` that a block has, or else the DEFAULT. The innermost block wins."""
    entries: dict[str, Node] = {}
    for block in blocks:
        if node := block.entries.get("initializer"):
            entries |= _by_tag(node, _INITIALIZER_TAGS)
    found = next((entries[tag] for tag in (*tags, "DEFAULT") if tag in entries), None)
    return None if found is None or found.value is None else found


def operator_arguments(name: str) -> dict[str, Argument]:
    return {key: Argument(key, each.annotation, each.required) for key, each in ops.lookup(name).arguments.items()}


def make_fill(node: Node) -> Fill:
    """The fill operator that an initializer names, and its arguments."""
    name, fills = type_of(node), [name for name in ops.operator_names() if name.endswith("Fill")]
    if name.value not in fills:
        raise name.error(f"There is no initializer of the type {name.describe()}.{type_hint(name.value, fills)}")
    arguments = {key: each for key, each in operator_arguments(name.value).items() if key != "shape"}
    given = keywords(arguments_in(node), arguments, name.value)
    if type(given.get("value")) is int:  # ConstantFill takes its element type from the value
        given["value"] = float(given["value"])
    return name.value, given
