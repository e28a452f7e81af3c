"""Between free sizes and numbers: a graph at given sizes, and the arithmetic that nets do on their own shapes."""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from netbuilder.graph.autodiff import Identity
from netbuilder.graph.blocks import Block
from netbuilder.graph.elementwise import Map
from netbuilder.graph.guards import Check
from netbuilder.graph.indexing import Gather
from netbuilder.graph.reductions import Reduce
from netbuilder.graph.reference import evaluate
from netbuilder.graph.sizes import FreeSizes, Size, derive, is_free
from netbuilder.graph.sources import Measure, constant
from netbuilder.graph.tensor import Primitive, Tensor, toposort
from netbuilder.graph.views import Concatenate, View
from netbuilder.graph.windows import Window

T = TypeVar("T")


class AtSizes:
    """Makes copies with plain numbers in place of free sizes. `values` are those of the named sizes, in order."""

    def __init__(self, sizes: FreeSizes, values: Sequence[int]) -> None:
        self._sizes = sizes
        self._values, self._numbers = values, dict[int, Any]()
        self.tensors: dict[Tensor, Tensor] = {}
        """The copies so far. What is put here beforehand stands for its key."""
        self.replaced: dict[int, Size] = {}
        """By their serials, the sizes that have been asked for or met in a copy; not those that they are made of."""

    def __call__(self, x: T) -> T:
        """A size, a tensor with all that it depends on, or a tuple or primitive that holds some."""
        return self._copy(x)

    def number(self, x: Size) -> Any:
        if x.serial not in self._numbers:
            arguments = [self.number(n) if type(n) is Size else self._copy(n) for n in x.arguments]
            self._numbers[x.serial] = x.function(*arguments) if x.function else self._values[x.serial]
        return self._numbers[x.serial]

    def _copy(self, x: Any) -> Any:
        if type(x) is int:
            return x
        if type(x) is Size:
            self.replaced[x.serial] = x
            return self.number(x)
        if type(x) is tuple:
            return tuple([n if type(n) is int else self._copy(n) for n in x])
        if isinstance(x, Tensor):
            return self.tensors[x] if x in self.tensors else self.graph([x])[0]
        if isinstance(x, tuple):
            return getattr(x, "_make", tuple)(map(self._copy, x))
        if isinstance(x, Block) and _holds_size(x):
            self.graph([*x.parameters, *x.outputs])
        if type(x) is not Map and isinstance(x, (Block, Primitive, Window)) and _holds_size(x):
            return type(x)(**{field.name: self._copy(getattr(x, field.name)) for field in dataclasses.fields(x)})
        return x

    def graph(self, outputs: Sequence[Tensor]) -> list[Tensor]:
        for node in toposort(outputs):
            if node not in self.tensors:
                self.node(node)
        return [self.tensors[x] for x in outputs]

    def node(self, node: Tensor) -> Tensor:
        """The copy of one node, whose inputs have theirs."""
        primitive, shape = self._copy(node.primitive), self._copy(node.shape)
        if isinstance(primitive, Measure):
            primitive = constant(primitive.numbers, node.dtype).primitive
        copy = self.tensors[node] = Tensor(primitive, [self.tensors[x] for x in node.inputs], shape, node.dtype)
        copy.origin = node.origin
        return copy

    def used(self) -> list[Size]:
        """The named sizes that the copies so far depend on."""
        return [size for size in self._sizes.named.values() if size.serial in self._numbers]

    def text(self, message: str) -> str:
        """A message that was written while tracing, with the values of the sizes that it mentions."""
        for written, size in sorted(self._sizes.mentioned.items(), key=lambda pair: -len(pair[0])):
            if written in message:
                message = message.replace(written, str(self._copy(size)))
        return message


def _holds_size(x: Any) -> bool:
    if type(x) is Size:
        return True
    if isinstance(x, Block):
        return any(map(depends_on_sizes, [*x.parameters, *x.nodes]))
    if isinstance(x, Primitive | Window):
        return any(map(_holds_size, vars(x).values()))
    return isinstance(x, tuple) and any(map(_holds_size, x))


def depends_on_sizes(node: Tensor) -> bool:
    """Whether the shape of `node`, or what it does with its inputs, changes with a free size."""
    return is_free(*node.shape) or (type(node.primitive) is not Map and _holds_size(node.primitive))


def _truncated_quotient(a: int, b: int) -> int:
    return 0 if b == 0 else abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


_ON_WHOLE_NUMBERS: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": _truncated_quotient,
    "fmod": lambda a, b: 0 if b == 0 else a - b * _truncated_quotient(a, b),
    "negative": operator.neg,
    "absolute": abs,
    "cast": operator.pos,
    "maximum": lambda a, b: derive(max, a, b),
    "minimum": lambda a, b: derive(min, a, b),
}
_TESTS = {"less": operator.lt, "less_equal": operator.le, "equal": operator.eq, "not_equal": operator.ne}


def _one_element(node: Tensor) -> Callable[..., Any]:
    assert isinstance(node.primitive, Map)
    function = node.primitive.function
    if function == "where":
        return lambda test, a, b: a if test else b
    if function in _ON_WHOLE_NUMBERS and all(x.dtype in (np.int32, np.int64) for x in (node, *node.inputs)):
        return _ON_WHOLE_NUMBERS[function]
    if function in _TESTS and node.inputs[0].dtype.kind == "i":
        return _TESTS[function]

    def compute(*numbers: Any) -> Any:
        arrays = [np.asarray(number, x.dtype) for number, x in zip(numbers, node.inputs, strict=True)]
        with np.errstate(all="ignore"):
            return np.asarray(node.primitive.evaluate(node, *arrays), node.dtype).item()

    return lambda *numbers: derive(compute, *numbers)


def _with_sizes(node: Tensor, arrays: Sequence[np.ndarray]) -> np.ndarray | None:
    """The value of a node that reads arrays of `Size` objects, if it can be had without pinning them."""
    primitive = node.primitive
    if isinstance(primitive, Identity | View | Concatenate | Check):
        return primitive.evaluate(node, *arrays)
    if isinstance(primitive, Map):
        columns = zip(*(array.astype(object).flat for array in arrays), strict=True)
        compute = _one_element(node)
        values = np.fromiter((compute(*column) for column in columns), object).reshape(node.shape)
        return values if is_free(*values.flat) else values.astype(node.dtype)
    if isinstance(primitive, Reduce) and node.dtype.kind == "i" and not is_free(node.inputs[0].size):
        return primitive.evaluate(node, *arrays)
    if isinstance(primitive, Gather) and all(0 <= index < len(arrays[0]) for index in arrays[1]):
        return arrays[0][arrays[1].astype(np.int64)]
    return None


def static_numbers(x: Tensor) -> list[Any] | None:
    """The elements of `x` if it depends on no placeholder, else None. Those that come of free sizes stay free."""
    if not x.is_static:
        return None
    nodes = toposort([x])
    if not any(isinstance(node.primitive, Measure) for node in nodes):
        return evaluate([x])[0].ravel().tolist()
    values: dict[Tensor, Any] = {}
    for node in nodes:
        arrays = [values[source] for source in node.inputs]
        if node.dtype == object:
            return evaluate([x])[0].ravel().tolist()
        if isinstance(node.primitive, Measure):
            values[node] = np.fromiter(node.primitive.numbers, object).reshape(node.shape)
        elif any(array.dtype == object for array in arrays) and (value := _with_sizes(node, arrays)) is not None:
            values[node] = value
        else:
            plain = [array.astype(source.dtype) for array, source in zip(arrays, node.inputs, strict=True)]
            with np.errstate(all="ignore"):
                values[node] = np.asarray(node.primitive.evaluate(node, *plain), node.dtype)
    return values[x].ravel().tolist()
