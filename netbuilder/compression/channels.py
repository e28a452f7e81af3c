"""Removes the channels that make no difference to a folded net's outputs.

Each output channel of a layer gets an id, which follows it through pooling, activations, normalization, flattening and
concatenation; a sum joins the ids of its terms. A channel stays if a layer gives it weight, or if it reaches an output
or an operator that is not understood here. A channel that does not depend on the data, such as a pruned filter's, need
not stay even then: its constant moves into the reader's bias.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from netbuilder.compression.folding import CONVOLUTIONS, FoldedNet, Node, Stored
from netbuilder.compression.layers import kind_of
from netbuilder.compression.links import CHANNEL_MASK, Link
from netbuilder.execution import Instruction

_ELEMENTWISE = {"Abs", "Alias", "Clip", "Copy", "Dropout", "Scale", "StopGradient", "Relu", "ReluN", "LeakyRelu", "Elu"}
_ELEMENTWISE |= {"Gelu", "HardSigmoid", "Mish", "Selu", "Sigmoid", "Softplus", "Softsign", "Swish", "Tanh"}
_POOLS = frozenset(kind + rank for kind in ("MaxPool", "AveragePool") for rank in ("", "1D", "2D", "3D"))
_PER_CHANNEL = frozenset(("SpatialBN", "InstanceNorm", "AffineChannel", "PRelu"))
_VALID_PADDING = 1


@dataclass(frozen=True)
class _Channels:
    """For each index along one axis of a blob: its id, and whether its values are the same for all data."""

    axis: int
    ids: np.ndarray
    constant: np.ndarray

    def flattened(self, shape: Sequence[int], start: int) -> _Channels:
        """After the axes from `start` on, which include ours, are merged."""
        place = [-1 if axis == self.axis else 1 for axis in range(start, len(shape))]
        ids, constant = (np.broadcast_to(a.reshape(place), shape[start:]).ravel() for a in (self.ids, self.constant))
        return _Channels(start, ids, constant)


def _by_channel(x: np.ndarray, axis: int) -> np.ndarray:
    return np.moveaxis(x, axis, 0).reshape(x.shape[axis], -1)


def _is_zero(x: np.ndarray, axis: int) -> np.ndarray:
    """For each channel, whether it is all zeros."""
    return np.count_nonzero(_by_channel(x, axis), axis=1) == 0


def _image_axis(arguments: Mapping[str, Any], ndim: int) -> int:
    return 1 if arguments.get("order", "NCHW").upper() == "NCHW" else ndim - 1


def _is_padded(arguments: Mapping[str, Any]) -> bool:
    pads = [np.any(value) for name, value in arguments.items() if name.startswith("pad")]
    return any(pads) or arguments.get("legacy_pad", 0) > _VALID_PADDING


def remove_dead_channels(net: FoldedNet, data: Mapping[str, np.ndarray]) -> None:
    """Shrink the net until nothing more can go. `data` is a batch, which gives the shapes and the constants."""
    while _Sweep(net).run(data):
        pass


class _Sweep:
    def __init__(self, net: FoldedNet) -> None:
        from networkx.utils import UnionFind  # Slow to import, and every program imports this module.

        self.net = net
        self.reads = Counter(name for node in net.nodes for name in node.op.input) + Counter(net.outputs)
        self.blobs: dict[str, _Channels] = {}
        self.count = 0
        self.same = UnionFind()
        self.needed: set[int] = set()
        self.layers: list[np.ndarray] = []
        self.folds: list[Callable[[np.ndarray], None]] = []
        """Each is given the mask of all ids that stay, before any array is cut."""
        self.cuts: list[tuple[str, int, np.ndarray]] = []

    def run(self, data: Mapping[str, np.ndarray]) -> bool:
        """Follow the channels through the net once, and cut those that can go; False if there are none."""
        for node, step, inputs, outputs in self.net.trace(data):
            sides_are_unread = all(self.reads[name] <= step.inputs.count(name) for name in step.outputs[1:])
            can_follow = step.inputs and sides_are_unread and not step.host and outputs[0].size
            result = self._follow(node, step, inputs, outputs[0]) if can_follow else None
            if result is None:
                self._pin(step.inputs)
            for name in step.outputs:
                self.blobs.pop(name, None)
            if result is not None:
                self.blobs[step.outputs[0]] = result
        self._pin(self.net.outputs)

        groups = np.array([self.same[each] for each in range(self.count)], int)
        stays = np.isin(groups, groups[list(self.needed)])
        for ids in self.layers:
            if not stays[ids].any():
                stays |= groups == groups[ids[0]]
        if stays.all():
            return False
        for fold in self.folds:
            fold(stays)
        for name, axis, ids in self.cuts:
            self.net.stored[name] = self.net.stored[name].keeping(stays[ids], axis)
        return True

    def _pin(self, names: Sequence[str]) -> None:
        for name in names:
            if name in self.blobs:
                self.needed.update(self.blobs[name].ids.tolist())

    def _new_ids(self, count: int) -> np.ndarray:
        self.count += count
        return np.arange(self.count - count, self.count)

    def _owns(self, names: Sequence[str]) -> bool:
        """Whether these are arrays that only one operator reads."""
        return all(name in self.net.stored and self.reads[name] == 1 for name in names)

    def _follow(self, node: Node, step: Instruction, inputs: list[np.ndarray], y: np.ndarray) -> _Channels | None:
        """The channels of the operator's result, or None if all that it reads must stay."""
        x, source, arguments = inputs[0], self.blobs.get(step.inputs[0]), step.arguments
        kind = kind_of(step.type, arguments)
        if kind in ("FC", *CONVOLUTIONS):
            return self._layer(node, step, inputs, y) if self._owns(step.inputs[1:]) else None
        if kind == "ConvTranspose":
            return self._transposed(step, inputs, y) if self._owns(step.inputs[1:]) else None
        if kind in ("Concat", "DepthConcat"):
            return self._concatenation(step, inputs, y)
        if kind in ("Sum", "Add", "Sub", "Mul"):
            return self._arithmetic(step, inputs, y)
        if source is None:
            return None
        link = Link.of(step)
        if kind in _ELEMENTWISE or (link and link.overrider.elementwise):
            return source if link or len(inputs) == 1 or kind == "Dropout" else None
        if kind in _POOLS:
            return source if source.axis == _image_axis(arguments, x.ndim) else None
        if kind in _PER_CHANNEL or kind == CHANNEL_MASK:
            return self._per_channel(step, inputs, source)
        if kind in ("Flatten", "Reshape") and len(inputs) == 1:
            return self._flattening(node, x, y, source)
        return None

    def _per_channel(self, step: Instruction, inputs: list[np.ndarray], source: _Channels) -> _Channels | None:
        if step.type == "PRelu" and inputs[1].size == 1:
            return source
        ndim = inputs[0].ndim
        axis = step.arguments.get("axis", 0) % ndim if step.type == CHANNEL_MASK else _image_axis(step.arguments, ndim)
        are_vectors = all(each.shape == source.ids.shape for each in inputs[1:])
        if axis != source.axis or not are_vectors or not self._owns(step.inputs[1:]):
            return None
        self.cuts += [(name, 0, source.ids) for name in step.inputs[1:]]
        return _Channels(axis, source.ids, source.constant | ((inputs[1] == 0) & (step.type != "PRelu")))

    def _flattening(self, node: Node, x: np.ndarray, y: np.ndarray, source: _Channels) -> _Channels | None:
        if y.ndim != 2 or len(y) != len(x) or source.axis == 0:
            return None
        if node.op.type == "Reshape":
            if list(node.arguments["shape"]) not in ([0, -1], [0, y.shape[1]], [-1, y.shape[1]]):
                return None
            self.folds.append(lambda stays: node.set_argument("shape", [0, -1]))
        elif node.arguments.get("axis", 1) != 1:
            return None
        return source.flattened(x.shape, 1)

    def _arithmetic(self, step: Instruction, inputs: list[np.ndarray], y: np.ndarray) -> _Channels | None:
        terms = [self.blobs[name] for name in step.inputs if name in self.blobs]
        if len(terms) < len(inputs) or {x.shape for x in inputs} != {y.shape} or len({t.axis for t in terms}) > 1:
            return None
        for ids in zip(*(term.ids.tolist() for term in terms), strict=True):
            self.same.union(*ids)
        constant = np.logical_and.reduce([term.constant for term in terms])
        for term, x in zip(terms, inputs, strict=True) if kind_of(step.type, step.arguments) == "Mul" else ():
            constant |= term.constant & _is_zero(x, term.axis)
        return _Channels(terms[0].axis, terms[0].ids, constant)

    def _concatenation(self, step: Instruction, inputs: list[np.ndarray], y: np.ndarray) -> _Channels | None:
        axis = step.arguments.get("axis", _image_axis(step.arguments, y.ndim)) % y.ndim
        parts = [self.blobs.get(name) for name in step.inputs]
        if step.arguments.get("add_axis") or any(part and part.axis != axis for part in parts):
            return None
        ids, constant = [], []
        for part, x in zip(parts, inputs, strict=True):
            ids.append(part.ids if part else self._new_ids(x.shape[axis]))
            constant.append(part.constant if part else np.zeros(x.shape[axis], bool))
            self.needed.update([] if part else ids[-1].tolist())
        return _Channels(axis, np.concatenate(ids), np.concatenate(constant))

    def _layer(self, node: Node, step: Instruction, inputs: list[np.ndarray], y: np.ndarray) -> _Channels | None:
        (x, weight), source, arguments = inputs[:2], self.blobs.get(step.inputs[0]), step.arguments
        is_dense = step.type == "FC"
        if any(bias.ndim != 1 for bias in inputs[2:]) or (
            is_dense and (weight.ndim, arguments.get("axis_w", 1)) != (2, 1)
        ):
            return None
        axis = y.ndim - 1 if is_dense else _image_axis(arguments, y.ndim)
        constant = _is_zero(weight, 0)
        if (groups := arguments.get("group", 1)) > 1:
            if source is None or source.axis != axis or not groups == x.shape[axis] == y.shape[axis]:
                return None
            ids = source.ids
            constant |= source.constant & _is_zero(x, axis)
            self.folds.append(lambda stays: node.set_argument("group", int(stays[ids].sum())))
        else:
            ids = self._new_ids(len(weight))
            self.layers.append(ids)
            if source is not None and is_dense and source.axis >= axis:
                self._read(node, source.flattened(x.shape, axis), x.reshape(-1, weight.shape[1]).T, 1)
            elif source is not None and source.axis == axis:
                self._read(node, source, _by_channel(x, axis), axis)
            else:
                self._pin(step.inputs[:1])
        self.cuts += [(name, 0, ids) for name in step.inputs[1:]]
        return _Channels(axis, ids, constant)

    def _transposed(self, step: Instruction, inputs: list[np.ndarray], y: np.ndarray) -> _Channels | None:
        """Its weight has the input channels first. Its windows overlap unevenly, so no constant but zero can go."""
        if step.arguments.get("group", 1) > 1 or any(bias.ndim != 1 for bias in inputs[2:]):
            return None
        (x, weight), source, axis = inputs[:2], self.blobs.get(step.inputs[0]), _image_axis(step.arguments, y.ndim)
        if source is not None and source.axis == axis:
            dead = source.constant & _is_zero(x, axis)
            self.needed.update(source.ids[~_is_zero(weight, 0) & ~dead].tolist())
            self.cuts.append((step.inputs[1], 0, source.ids))
        else:
            self._pin(step.inputs[:1])
        ids = self._new_ids(y.shape[axis])
        self.layers.append(ids)
        self.cuts += [(step.inputs[1], axis, ids), *((name, 0, ids) for name in step.inputs[2:])]
        return _Channels(axis, ids, _is_zero(weight, axis))

    def _read(self, node: Node, source: _Channels, values: np.ndarray, axis: int) -> None:
        """A layer reads `source` through axis `axis` of its weight. `values` has a row for each channel."""
        op, stored = node.op, self.net.stored
        weight, level = stored[op.input[1]].values, values[:, 0]
        # Padding is zero, so beside it only a constant of zero acts as a bias does.
        foldable = (
            source.constant & (values == level[:, None]).all(1) & ((level == 0) | (not _is_padded(node.arguments)))
        )
        self.needed.update(source.ids[~_is_zero(weight, axis) & ~foldable].tolist())
        self.cuts.append((op.input[1], axis, source.ids))

        def fold(stays: np.ndarray) -> None:
            sums = np.moveaxis(weight, axis, 1).reshape(len(weight), len(level), -1).sum(2, dtype=np.float64)
            shift = sums @ np.where(foldable & ~stays[source.ids], level, 0)
            if not shift.any():
                return
            if len(op.input) < 3:
                op.input.append(self.net.unused_name(f"{op.output[0]}_b"))
                stored[op.input[2]] = Stored.of(np.zeros(len(weight), weight.dtype))
                self.cuts.append((op.input[2], 0, next(i for n, a, i in self.cuts if (n, a) == (op.input[1], 0))))
            stored[op.input[2]] = Stored.of((stored[op.input[2]].values + shift).astype(weight.dtype))

        self.folds.append(fold)
