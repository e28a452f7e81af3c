"""The `Python` operator, which calls a user's function between two compiled segments."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from netbuilder.errors import ArgumentError
from netbuilder.graph import NoGradientError
from netbuilder.ops.queues import others_may_run
from netbuilder.ops.registry import OpContext, operator
from netbuilder.proto.values import DTYPES


class TensorCPU:
    """A tensor as a Python operator sees it. Shape an output with `reshape` or `init` and fill `data`, or `feed` it."""

    def __init__(self, array: Any = None) -> None:
        self._array = np.zeros(0, np.float32) if array is None else array

    @property
    def data(self) -> np.ndarray:
        return self._array

    @property
    def shape(self) -> tuple[int, ...]:
        return self.data.shape

    def feed(self, array: Any) -> None:
        self._array = np.array(array)

    def fetch(self) -> np.ndarray:
        return self.data.copy()

    def reshape(self, shape: Sequence[int]) -> None:
        """Take this shape. The elements stay if their number does."""
        fits = self.data.size == np.prod(shape, dtype=int)
        self.feed(self.data.reshape(shape) if fits else np.zeros(shape, self.data.dtype))

    def init(self, shape: Sequence[int], data_type: int) -> None:
        if DTYPES.get(data_type, np.dtype(object)).kind == "O":
            raise ArgumentError(f"Only a tensor of numbers can be made by init, and {data_type} is no such type.")
        self.feed(np.zeros(shape, DTYPES[data_type]))


@dataclass(frozen=True)
class _Functions:
    forward: Any
    backward: Any
    wrapper: Callable[..., Any] | None
    pass_workspace: bool


# A net holds only a token that is valid in this process, so a file can never bring code.
_FUNCTIONS: dict[str, _Functions] = {}


def register_functions(f: Any, grad_f: Any, python_func_type: Any, pass_workspace: bool) -> str:
    """Keep the functions of a Python operator, and return the token that its arguments name them by."""
    for function in (f,) if grad_f is None else (f, grad_f):
        if not callable(function[0] if isinstance(function, tuple) else function):
            raise ArgumentError(f"A Python operator takes a function or (builder, args, kwargs), not {function!r}.")
    token = f"{getattr(f, '__name__', 'builder')}:{os.urandom(8).hex()}"
    _FUNCTIONS[token] = _Functions(f, grad_f, python_func_type, pass_workspace)
    return token


def _functions(token: str) -> _Functions:
    if token not in _FUNCTIONS:
        raise ArgumentError("This Python operator was recorded in another process. Record it again with net.Python.")
    return _FUNCTIONS[token]


def _copied(value: Any) -> Any:
    return TensorCPU(value.copy()) if isinstance(value, np.ndarray) else value


def _call(function: Any, token: str, inputs: list[Any], outputs: list[TensorCPU], op: OpContext) -> list[Any]:
    functions = _functions(token)
    if "function" not in op.state:
        built = function[0](*function[1], **function[2]) if isinstance(function, tuple) else function
        op.state["function"] = functions.wrapper(built) if functions.wrapper else built
    with others_may_run(op):
        op.state["function"](inputs, outputs, *([op.blobs.owner] if functions.pass_workspace else []))
    return [output.data for output in outputs]


def _differentiable(count: int, arguments: Mapping[str, Any]) -> Iterable[int]:
    if count and _functions(arguments.get("token", "")).backward is None:
        raise NoGradientError("A gradient reaches a Python operator that has no grad_f. Give it one, or StopGradient.")
    return arguments.get("grad_input_indices") or range(count)


def _gradient(
    inputs: Sequence[Any],
    outputs: Sequence[Any],
    seeds: Sequence[Any],
    *,
    token: str,
    grad_output_indices: Sequence[int] = (),
    grad_input_indices: Sequence[int] = (),
    op: OpContext,
) -> list[Any]:
    places = grad_input_indices or range(len(inputs))
    given = [*inputs, *outputs, *(seeds[place] for place in grad_output_indices or range(len(seeds)))]
    results = _call(_functions(token).backward, token, list(map(_copied, given)), [TensorCPU() for _ in places], op)
    found = dict(zip(places, results, strict=True))
    return [found.get(place) for place in range(len(inputs))]


@operator("Python", host=True, differentiable=_differentiable, gradient=_gradient, reaches="code")
def python(
    *inputs: Any,
    token: str,
    grad_output_indices: Sequence[int] = (),
    grad_input_indices: Sequence[int] = (),
    op: OpContext,
) -> list[Any]:
    """Calls `f(inputs, outputs)`. Record it with `net.Python(f, grad_f)(inputs, outputs)`."""
    # As in Caffe2, an output starts as its blob is, and is the very tensor of an input of its name.
    held = {name: op.blobs.get(name) for name in op.outputs} | dict(zip(op.inputs, inputs, strict=True))
    tensors = {name: _copied(value) for name, value in held.items()}
    outputs = [tensors[name] if isinstance(tensors[name], TensorCPU) else TensorCPU() for name in op.outputs]
    return _call(_functions(token).forward, token, [tensors[name] for name in op.inputs], outputs, op)
