"""An ONNX graph in the making, and how several drafts of one for fixed sizes become one with free sizes.

Primitives have fixed shapes. So a net is written out for several batch sizes, and each constant that differs between
the drafts is replaced by the straight line through its values. One more draft checks every such line.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from netbuilder.errors import require
from netbuilder.graph import Tensor
from netbuilder.interop.onnx_file import OnnxError


def type_number(dtype: np.dtype) -> int:
    return require("onnx.helper", "interop").np_dtype_to_tensor_dtype(np.dtype(dtype))


class Draft:
    """Nodes, and the constants that they read. Names are given in order, so like drafts name like things alike."""

    def __init__(self, taken: set[str]) -> None:
        self.helper = require("onnx.helper", "interop")
        self.nodes: list[Any] = []
        self.constants: dict[str, np.ndarray] = {}
        self.sources: dict[str, Any] = {}  # The operator that each name was made for.
        self.source: Any = None
        self.final_names: dict[str, str] = {}
        self._taken = set(taken)

    def name(self, stem: str) -> str:
        name = f"{stem}_{len(self.sources)}"
        while name in self._taken:
            name += "_"
        self.sources[name] = self.source
        return name

    def constant(self, value: Any, dtype: Any = np.int64) -> str:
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
        if value in self.final_names or value not in self.sources or value in self.constants:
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


def _slopes(base: np.ndarray, others: Sequence[np.ndarray], moves: Sequence[Sequence[int]]) -> np.ndarray | None:
    """How `base` changes with each free size, or None if not along a straight line.

    Row i of `moves` says how far the sizes of `others[i]` are from the base's: one size each, and last all of them.
    """
    if any(other.shape != base.shape for other in others) or base.dtype.kind not in "if":
        return None
    exact = np.int64 if base.dtype.kind == "i" else np.float64
    rises = np.stack(others).astype(exact) - base.astype(exact)
    steps = np.diagonal(moves).reshape(-1, *[1] * base.ndim)
    found = rises[:-1] // steps if exact is np.int64 else rises[:-1] / steps
    return found if np.allclose(np.tensordot(moves, found, 1), rises, rtol=1e-6, atol=0) else None


def with_free_sizes(
    drafts: Sequence[Draft], sizes: Sequence[Mapping[str, int]], axes: Mapping[str, tuple[str, int]]
) -> Draft:
    """The first draft, made to read each free size from the axis of an input that `axes` names."""
    base, others = drafts[0], drafts[1:]
    moves = [[each[name] - size for name, size in sizes[0].items()] for each in sizes[1:]]
    for other in others:
        for ours, theirs in zip(base.nodes, other.nodes, strict=False):
            if ours != theirs:
                raise _fixed_size_error(base.sources.get(ours.output[0], ours.output[0]), axes)
    varying = {
        name: value
        for name, value in base.constants.items()
        if any(other.constants[name].tobytes() != value.tobytes() for other in others)
    }
    with base.nested() as prologue:
        offsets = [
            base.add(
                "Sub", base.add("Gather", base.add("Shape", blob), base.constant(axis)), base.constant(sizes[0][name])
            )
            for name, (blob, axis) in axes.items()
            if varying
        ]
        for name, value in varying.items():
            if (rates := _slopes(value, [other.constants[name] for other in others], moves)) is None:
                raise _fixed_size_error(base.sources[name], axes)
            total = base.constant(base.constants.pop(name), rates.dtype)
            for offset, rate in zip(offsets, rates, strict=True):
                if rate.any():
                    total = base.add(
                        "Add", total, base.add("Mul", base.cast(offset, rate.dtype), base.constant(rate, rate.dtype))
                    )
            base.cast(total, value.dtype)
            prologue[-1].output[0] = name
    base.nodes = prologue + base.nodes
    return base


def _fixed_size_error(source: Any, axes: Mapping[str, Any]) -> OnnxError:
    return OnnxError(
        f"{source} cannot be exported while the sizes {', '.join(axes)} are free. "
        'Fix some of them, as in shapes={"data": (1, 3, 224, 224)}.'
    )
