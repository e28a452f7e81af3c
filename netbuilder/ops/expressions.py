"""The operators behind declared inputs, arithmetic on blobs and `brew.gradient`."""

from __future__ import annotations

import json
import operator as arithmetic
from collections.abc import Sequence
from typing import Any

import numpy as np

from netbuilder import graph as g
from netbuilder.errors import ArgumentError, ShapeError
from netbuilder.graph import Tensor
from netbuilder.graph.elementwise import Function
from netbuilder.graph.symbols import RECORDABLE
from netbuilder.ops.array_syntax import SYNTAX
from netbuilder.ops.control import inputs_with_gradient
from netbuilder.ops.registry import OpContext, operator
from netbuilder.ops.uses import Use
from netbuilder.proto.caffe2_pb2 import NetDef

SIZE_ARITHMETIC = {
    name: getattr(arithmetic, name) for name in ("add", "sub", "mul", "floordiv", "truediv", "mod", "pow")
}


@operator("Input")
def declared_input(x: Tensor, *, shape: Sequence[str] = (), dtype: str = "float32", op: OpContext) -> Tensor:
    """An input in its declared type, if it has the declared shape. A size that is no number is free."""
    sizes: dict[str, int] = {}
    fits = x.ndim == len(shape) and all(
        size == (int(name) if name.isdecimal() else sizes.setdefault(name, size))
        for name, size in zip(shape, x.shape, strict=True)
    )
    if not fits:
        raise ShapeError(f"{op.inputs[0]!r} is declared with the shape ({', '.join(shape)}), but has {x.shape}")
    y = x.astype(dtype)
    if y.dtype.kind == "f" or np.can_cast(x.dtype, y.dtype):
        return y
    message = f"{op.inputs[0]!r} has the value {{value}} at position {{index}}, which is no {dtype}"
    return g.check(y, g.equal(y.astype(x.dtype), x), message, x)


@operator("Apply", differentiable=inputs_with_gradient, ignored=("no_gradient",), uses=Use.EXACT)
def apply(*inputs: Tensor, function: str, call: str, syntax: bool = False, arrays: Sequence[Any] = ()) -> Any:
    """Calls a function of `netbuilder.graph`, or with `syntax` one of Python's operators. Blob arithmetic records it.

    `call` is JSON: a list of the positional arguments and a mapping of the others. In these, `{"input": i}` is an
    input, `{"array": i}` one of `arrays`, `{"axis": [i, axis]}` a size, and `{"mul": [a, b]}` arithmetic on sizes.
    """
    functions = SYNTAX if syntax else RECORDABLE
    if function not in functions:
        raise ArgumentError(f"the graph has no function {function!r}. The net may come from a newer netbuilder")
    if not (syntax or isinstance(functions[function], Function)):
        floats = next((x.dtype for x in inputs if x.dtype.kind == "f"), np.dtype(np.float32))
        arrays = [g.constant(x, floats if x.dtype.kind == "f" else None) for x in map(np.asarray, arrays)]

    def decoded(value: Any) -> Any:
        if isinstance(value, list):
            return tuple(map(decoded, value))
        if not isinstance(value, dict):
            return value
        ((kind, content),) = value.items()
        if kind in ("input", "array"):
            return (inputs if kind == "input" else arrays)[content]
        if kind == "axis":
            return inputs[content[0]].shape[content[1]]
        if kind == "ellipsis":
            return ...
        return (slice if kind == "slice" else SIZE_ARITHMETIC[kind])(*decoded(content))

    args, kwargs = json.loads(call)
    return functions[function](*decoded(args), **{name: decoded(value) for name, value in dict(kwargs).items()})


@operator("BrewDerivative", differentiable=inputs_with_gradient, ignored=("no_gradient",))
def derivative(*inputs: Tensor, net: NetDef, result: str, op: OpContext) -> Tensor:
    """The blob `result` of `net`, which repeats part of the forward pass and then goes back through it.

    As one forward operator, it has a gradient in turn. The compiler merges the repeated part with the original.
    """
    return op.expand(net, dict(zip(op.inputs, inputs, strict=True)), same_draws=True)[result]
