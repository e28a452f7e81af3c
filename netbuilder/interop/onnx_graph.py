"""An ONNX graph in the making."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from netbuilder.errors import require
from netbuilder.graph import Tensor
from netbuilder.graph.sizes import is_free
from netbuilder.interop.onnx_sizes import SizeWriter


def type_number(dtype: np.dtype) -> int:
    return require("onnx.helper", "interop").np_dtype_to_tensor_dtype(np.dtype(dtype))


class Draft:
    """Nodes, and the constants that they read. `axes` names the input and the axis that tell each free size."""

    def __init__(self, taken: set[str], axes: Mapping[str, tuple[str, int]]) -> None:
        self.sizes = SizeWriter(self, axes)
        self.helper = require("onnx.helper", "interop")
        self.nodes: list[Any] = []
        self.constants: dict[str, np.ndarray] = {}
        self._made: set[str] = set()
        self.final_names: dict[str, str] = {}
        self._taken = set(taken)

    def name(self, stem: str) -> str:
        name = f"{stem}_{len(self._made)}"
        while name in self._taken:
            name += "_"
        self._made.add(name)
        return name

    def constant(self, value: Any, dtype: Any = np.int64) -> str:
        """An array, a number or a list of numbers. Free sizes may be among the last two."""
        if is_free(value):
            return self.reshape(self.constant([value], dtype), ())
        if isinstance(value, list | tuple) and is_free(*value):
            wide = np.float64 if any(isinstance(x, float) for x in value) else np.int64
            joined = self.add("Concat", *(self.sizes.write(x, wide) for x in value), axis=0)
            return joined if np.dtype(dtype) == wide else self.cast(joined, dtype)
        name = self.name("constant")
        self.constants[name] = np.asarray(value, dtype)
        return name

    def add(self, kind: str, *inputs: str, **attributes: Any) -> str:
        return self.add_many(kind, inputs, 1, **attributes)[0]

    def add_many(self, kind: str, inputs: Sequence[str], count: int, **attributes: Any) -> list[str]:
        outputs = [self.name(kind.lower()) for _ in range(count)]
        self.nodes.append(self.helper.make_node(kind, inputs, outputs, **attributes))
        return outputs

    def keep_name(self, value: str, name: str) -> str:
        """Have `value` called `name` in the end. One that has a name of its own already is copied."""
        if value in self.final_names or value not in self._made or value in self.constants:
            value = self.add("Identity", value)
        self.final_names[value] = name
        return value

    def renamed(self, nodes: Sequence[Any]) -> Sequence[Any]:
        for node in nodes:
            for names in (node.input, node.output):
                names[:] = [self.final_names.get(name, name) for name in names]
            for attribute in node.attribute:
                self.renamed(attribute.g.node)
        return nodes

    def read_by(self, nodes: Sequence[Any]) -> set[str]:
        inner = (self.read_by(attribute.g.node) for node in nodes for attribute in node.attribute)
        return {name for node in nodes for name in node.input}.union(*inner)

    def cast(self, name: str, dtype: Any) -> str:
        return self.add("Cast", name, to=type_number(dtype))

    def reshape(self, name: str, shape: Sequence[int]) -> str:
        return self.add("Reshape", name, self.constant(shape), allowzero=1)

    def full(self, shape: Sequence[int], value: float, dtype: Any) -> str:
        return self.add("Expand", self.constant(value, dtype), self.constant(shape))

    def arange(self, count: int, dtype: Any = np.int64) -> str:
        return self.add("Range", *(self.constant(number, dtype) for number in (0, count, 1)))

    @contextlib.contextmanager
    def nested(self) -> Iterator[list[Any]]:
        """Collect nodes for the graph of a branch or a loop."""
        outer, self.nodes = self.nodes, []
        yield self.nodes
        self.nodes = outer

    def describe(self, name: str, like: Tensor) -> Any:
        return self.helper.make_tensor_value_info(name, type_number(like.dtype), [None] * like.ndim)
