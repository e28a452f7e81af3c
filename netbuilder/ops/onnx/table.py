"""The table of ONNX operators. A body takes the inputs, and the attributes as keywords; `op` and `opset` if it asks."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeVar, get_args, get_origin

import numpy as np

from netbuilder.errors import ArgumentError
from netbuilder.graph import Tensor
from netbuilder.graph.sizes import value_at_hand, whole_sizes
from netbuilder.graph.tensor import toposort
from netbuilder.limits import reserve
from netbuilder.ops.checks import known_numbers
from netbuilder.ops.registry import OpContext

Body = TypeVar("Body", bound=Callable[..., Any])

# By the numbers of TensorProto.DataType.
_NAMES = {1: "f4", 2: "u1", 3: "i1", 4: "u2", 5: "i2", 6: "i4", 7: "i8", 9: "?", 10: "f2", 11: "f8", 12: "u4", 13: "u8"}
ELEMENT_TYPES = {number: np.dtype(name) for number, name in _NAMES.items()}


@dataclass(frozen=True)
class Definition:
    body: Callable[..., Any]
    data: Collection[int] | None  # The inputs that get a gradient; None for all.

    @functools.cached_property
    def signature(self) -> inspect.Signature:
        return inspect.signature(self.body, eval_str=True)

    @functools.cached_property
    def keywords(self) -> set[str]:
        return {p.name for p in self.signature.parameters.values() if p.kind is not p.POSITIONAL_ONLY}

    def unsupported(self, attributes: Mapping[str, Any]) -> list[str]:
        """The attributes that the body lacks, and those with a value that its `Literal` does not list."""
        found = [name for name in attributes if name not in self.keywords or name in ("op", "opset")]
        for name in attributes.keys() - found:
            hint, value = self.signature.parameters[name].annotation, attributes[name]
            hint = get_args(hint)[0] if get_origin(hint) is Sequence else hint
            if get_origin(hint) is Literal:
                values = value if isinstance(value, list | tuple) else [value]
                found += [f"{name}={each!r:.40}" for each in values if each not in get_args(hint)]
        return found

    def apply(self, inputs: Sequence[Tensor | None], attributes: Mapping[str, Any], op: OpContext, opset: int) -> Any:
        context = {name: value for name, value in (("op", op), ("opset", opset)) if name in self.keywords}
        if unsupported := self.unsupported(attributes):
            raise ArgumentError(f"it does not support {', '.join(unsupported)}")
        try:
            call = self.signature.bind(*inputs, **attributes, **context)
        except TypeError as error:
            raise ArgumentError(f"its inputs and attributes do not fit: {error}") from None
        return self.body(*call.args, **call.kwargs)


DEFINITIONS: dict[str, Definition] = {}


def defines(name: str, data: Collection[int] | None = None) -> Callable[[Body], Body]:
    def register(body: Body) -> Body:
        DEFINITIONS[name] = Definition(body, data)
        return body

    return register


def known(op: OpContext, x: Tensor | Any) -> np.ndarray:
    """The value of what newer opsets give as an input, and older ones as an attribute."""
    if not isinstance(x, Tensor):
        return np.asarray(x)
    _reserve(x)
    return op.value(x)


def numbers(op: OpContext, x: Tensor | Any) -> list[Any]:
    """The elements of what is `known`. Those that come of free sizes stay free."""
    if not isinstance(x, Tensor):
        return np.ravel(x).tolist()
    _reserve(x)
    return known_numbers(op, x)


def _reserve(x: Tensor) -> None:
    reserve(max(8 * value_at_hand(node.size) for node in toposort([x])), "A shape that this model computes")


def integers(op: OpContext, x: Tensor | Any) -> list[int]:
    return [] if x is None else list(whole_sizes(numbers(op, x)))


def element_type(number: int) -> np.dtype:
    if number not in ELEMENT_TYPES:
        raise ArgumentError(f"the element type number {number} is not supported")
    return ELEMENT_TYPES[number]
