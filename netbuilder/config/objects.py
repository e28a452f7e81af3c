"""Makes Python values of nodes, as the annotations of the function that receives them ask."""

from __future__ import annotations

import inspect
import keyword
import math
import os
import re
import sys
import types
import typing
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

from netbuilder.config.registry import KINDS, find_class
from netbuilder.config.tree import Node
from netbuilder.errors import did_you_mean
from netbuilder.ops.updates.policies import policy_arguments
from netbuilder.optimizer import Optimizer, RuleOptimizer
from netbuilder.optimizer.settings import own_names

_MISMATCH = object()
_LISTS = (Sequence, Collection, Iterable, list, tuple)
_NOUNS = {int: "a whole number", float: "a number", bool: "true or false", str: "text", Path: "a path"}


@dataclass(frozen=True)
class Range:
    """Annotates a number that is at least `low`, and under `below`."""

    low: float
    below: float = math.inf


Count = Annotated[int, Range(1)]
Whole = Annotated[int, Range(0)]
Share = Annotated[float, Range(0, 1)]


class Argument(NamedTuple):
    keyword: str
    annotation: Any = Any
    required: bool = False


def arguments_of(function: Callable[..., Any]) -> dict[str, Argument]:
    """What a function or class takes, by the names that a config uses: `from_` is written `from`."""
    owners = function.__mro__[::-1] if isinstance(function, type) else [function]
    modules = filter(None, (sys.modules.get(owner.__module__) for owner in owners))
    namespace = {name: value for module in modules for name, value in vars(module).items()}
    found = {}
    for name, parameter in inspect.signature(function).parameters.items():
        if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            written = name[:-1] if name.endswith("_") and keyword.iskeyword(name[:-1]) else name
            found[written] = Argument(name, _hint(parameter, namespace), parameter.default is parameter.empty)
    return found


def _hint(parameter: inspect.Parameter, namespace: dict[str, Any]) -> Any:
    if parameter.annotation is parameter.empty:
        return Any
    holder = types.SimpleNamespace(__annotations__={"it": parameter.annotation})
    try:
        return typing.get_type_hints(holder, namespace, include_extras=True)["it"]
    except NameError:  # imported only for type checkers
        return Any


def keywords(node: Node, arguments: Mapping[str, Argument], owner: str) -> dict[str, Any]:
    """The entries of `node`, checked and converted. A null leaves the default, unless None is allowed."""
    node.require_keys(arguments, owner)
    given = {}
    for name, entry in node.mapping().items():
        if entry.value is not None or type(None) in _options(arguments[name].annotation):
            given[arguments[name].keyword] = convert(entry, arguments[name].annotation)
    for name, argument in arguments.items():
        if argument.required and argument.keyword not in given:
            raise node.error(f"{owner} needs the key {name!r}.")
    return given


def construct(cls: Callable[..., Any], node: Node, owner: str, **fixed: Any) -> Any:
    """Call `cls` with the entries of `node`, and with the `fixed` arguments, which a config cannot give."""
    arguments = {name: each for name, each in arguments_of(cls).items() if name not in fixed}
    if isinstance(cls, type) and issubclass(cls, Optimizer) and not cls.frozen:
        arguments = _optimizer_arguments(cls, node, arguments)
    given = keywords(node, arguments, owner)
    with node.blamed():
        return cls(**given, **fixed)


def _optimizer_arguments(cls: type, node: Node, own: dict[str, Argument]) -> dict[str, Argument]:
    """An optimizer also takes the settings of its rule and of its schedule."""
    if issubclass(cls, RuleOptimizer) and cls.__init__ is RuleOptimizer.__init__:
        own = dict(list(arguments_of(cls.rule).items())[2:]) | own
    own = {name: Argument(name, str) for name in ("policy", "sparse_dedup_aggregator")} | own
    policy = node.get("policy")
    with policy.blamed():
        names = policy_arguments("fixed" if policy.value is None else convert(policy, str), node.plain())
    arguments = {name: Argument(name) for name in names} | own
    for name in node.mapping():
        if name not in arguments and (meant := own_names(name, own)):
            if twice := [each for each in meant if each in node.mapping()]:
                raise node.get(name).error(f"{name!r} and {twice[0]!r} are one setting of {cls.__name__}. Keep one.")
            arguments[name] = Argument(name, own[meant[0]].annotation if len(meant) == 1 else Sequence[float])
    return arguments


def type_of(node: Node) -> Node:
    """The `type` of an object. One without arguments may be written as its type alone."""
    if isinstance(node.value, str):
        return node
    if not node.is_mapping:
        raise node.error(f"{node.key} must be an object, as in {{type: ...}}, not {node.describe()}.")
    name = node.get("type")
    if name.value is None:
        for key, entry in node.value.items():
            if key != "type" and did_you_mean(key, ["type"]):
                raise entry.error(f"{node.key} has no key {key!r}. Did you mean 'type'?")
        raise node.error(f"{node.key} needs the key 'type'.")
    return name.holding(convert(name, str))


def has_type(node: Node) -> bool:
    """Whether `node` states an object, and is not just a change to one."""
    return "type" in node.value if node.is_mapping else node.value is not None


def arguments_in(node: Node, *reserved: str) -> Node:
    """The entries of an object besides its type."""
    return node.without("type", *reserved) if node.is_mapping else node.holding({})


def make_object(base: type, node: Node, **fixed: Any) -> Any:
    """An instance of the registered subclass of `base` that `node` describes."""
    cls = find_class(base, type_of(node))
    return construct(cls, arguments_in(node), cls.__name__, **fixed)


def convert(node: Node, annotation: Any) -> Any:
    """The value of `node` as the annotated type."""
    options = _options(annotation)
    # Any scalar can be read as text, so that is the last resort.
    for option in sorted(options, key=lambda option: option in (str, Path)):
        if (value := _convert(node, option)) is not _MISMATCH:
            return value
    wanted = " or ".join(dict.fromkeys(_describe(option) for option in options if option is not type(None)))
    raise node.error(f"{node.key} must be {wanted}, not {node.describe()}.{_advice(node, options)}")


def _options(annotation: Any) -> tuple[Any, ...]:
    is_union = typing.get_origin(annotation) in (typing.Union, types.UnionType)
    return typing.get_args(annotation) if is_union else (annotation,)


def _convert(node: Node, wanted: Any) -> Any:
    value, origin, parts = node.value, typing.get_origin(wanted) or wanted, typing.get_args(wanted)
    if wanted is Node:
        return node
    if wanted is Any:
        return node.plain()
    if value is None or wanted is type(None):
        return None if value is None and wanted is type(None) else _MISMATCH
    if origin is Annotated:
        number = _convert(node, parts[0])
        return number if number is not _MISMATCH and parts[1].low <= number < parts[1].below else _MISMATCH
    if origin is Literal:
        return value if any(value == each and type(value) is type(each) for each in parts) else _MISMATCH
    if origin in _LISTS:
        items = value if isinstance(value, list) else [node] if parts[:1] == (str,) and not node.is_mapping else None
        return _MISMATCH if items is None else [convert(item, parts[0] if parts else Any) for item in items]
    if origin in (Mapping, dict):
        return (
            {key: convert(x, parts[1] if parts else Any) for key, x in value.items()} if node.is_mapping else _MISMATCH
        )
    if isinstance(origin, type) and issubclass(origin, tuple(KINDS)):
        return make_object(origin, node)
    return _MISMATCH if isinstance(value, dict | list) else _convert_scalar(node, wanted)


def _convert_scalar(node: Node, wanted: Any) -> Any:
    value = node.value
    if wanted is bool:
        return bool(value) if type(value) in (bool, int) and value in (0, 1) else _MISMATCH
    if wanted in (int, float):
        if type(value) not in (int, float) or math.isnan(value):
            return _MISMATCH
        return value if wanted is float else int(value) if abs(value) < 2**63 and value == int(value) else _MISMATCH
    text = str(value) if node.text is None else node.text
    if wanted is Path and isinstance(value, str) and text and "\0" not in text:
        return Path(os.path.normpath(node.mark.folder / os.path.expanduser(text)))
    return text if wanted is str else _MISMATCH


def _describe(wanted: Any) -> str:
    origin, parts = typing.get_origin(wanted) or wanted, typing.get_args(wanted)
    if origin is Annotated:
        upper = f" and under {parts[1].below:g}" if parts[1].below < math.inf else ""
        return f"{_describe(parts[0])} that is at least {parts[1].low:g}{upper}"
    if origin is Literal:
        return " or ".join(map(repr, parts))
    return (
        "a list" if origin in _LISTS else "a mapping" if origin in (Mapping, dict) else _NOUNS.get(wanted, "an object")
    )


def _advice(node: Node, options: Sequence[Any]) -> str:
    if not isinstance(node.value, str):
        return ""
    if "${" in node.value:
        return " A reference is written $(name)."
    if re.fullmatch(r"[-+]?[0-9.]+(?:[eE][-+]?[0-9]+)?|true|false", node.value):
        return " In quotes, it is text: leave them out."
    choices = [str(each) for option in options if typing.get_origin(option) is Literal for each in option.__args__]
    return did_you_mean(node.value[:100], choices)
