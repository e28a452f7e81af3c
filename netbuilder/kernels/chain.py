"""A fused run of element-wise steps, and the code that reads its operands and writes its results."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from netbuilder.kernels.builder import Builder
from netbuilder.kernels.functions import apply, narrow_half, widen_half
from netbuilder.kernels.values import F16, U16, Pointer, Value


class Access(enum.IntEnum):
    """How an operand lies along the innermost axis of a loop."""

    VECTOR = enum.auto()  # Side by side.
    STRIDED = enum.auto()
    REPEATED = enum.auto()  # One element for the whole row.
    SCALAR = enum.auto()  # One element for the whole loop.
    POSITION = enum.auto()  # Not in memory: the value is the offset itself.
    GIVEN = enum.auto()  # Handed over by, or to, the kernel that runs the chain.


class Operand(NamedTuple):
    dtype: np.dtype
    access: Access


class Step(NamedTuple):
    """A function of earlier values. The operands are numbered first, then the steps."""

    function: str
    dtype: np.dtype
    inputs: tuple[int, ...]


class Store(NamedTuple):
    value: int
    target: Operand
    reduction: str | None = None


class Chain(NamedTuple):
    operands: tuple[Operand, ...]
    steps: tuple[Step, ...]
    stores: tuple[Store, ...]


def read(place: Pointer, lanes: int = 1, mask: Value | None = None, stride: Value | None = None) -> Value:
    """`Pointer.load`, for float16 too."""
    if place.dtype == F16:
        return widen_half(place.of(U16).load(lanes, mask, stride))
    return place.load(lanes, mask, stride)


def write(place: Pointer, value: Value, mask: Value | None = None, stride: Value | None = None) -> None:
    if place.dtype == F16:
        place, value = place.of(U16), narrow_half(value)
    place.store(value, mask, stride)


class Stream:
    """An operand or a target in a loop nest. Its arguments are NAME, NAME.0, NAME.1, ... and NAME.inner."""

    def __init__(self, k: Builder, name: str, operand: Operand, lanes: int) -> None:
        self.k, self.name, self.lanes = k, name, lanes
        self.dtype, self.access = operand
        if self.access is Access.SCALAR:
            self._scalar = read(k.pointer(name, self.dtype))

    def row(self, index: Sequence[Value]) -> Pointer:
        return self.k.pointer(self.name, self.dtype) + self.k.offset(self.name, index)

    def _stride(self) -> Value | None:
        return None if self.access is Access.VECTOR else self.k.integer(f"{self.name}.inner")

    def load(self, index: Sequence[Value], column: Value, mask: Value | None) -> Value:
        if self.access is Access.SCALAR:
            return self._scalar
        if self.access is Access.REPEATED:
            return read(self.row(index))
        stride = self._stride()
        if stride is None:
            return read(self.row(index) + column, self.lanes, mask)
        if self.access is Access.POSITION:
            first = self.k.integer(self.name) + self.k.offset(self.name, index) + column * stride
            return self.k.vector(range(self.lanes), self.dtype) * stride.to(self.dtype) + first.to(self.dtype)
        return read(self.row(index) + column * stride, self.lanes, mask, stride)

    def store(self, index: Sequence[Value], column: Value, mask: Value | None, value: Value) -> None:
        stride = self._stride()
        write(self.row(index) + (column if stride is None else column * stride), value.splat(self.lanes), mask, stride)


class ChainWriter:
    """Writes the code of a chain, for kernels that supply the loops. Streams are named in0, in1, ..., out0, ..."""

    def __init__(self, k: Builder, chain: Chain, lanes: int) -> None:
        self.chain = chain
        self.sources = [Stream(k, f"in{i}", operand, lanes) for i, operand in enumerate(chain.operands)]
        self.targets = [Stream(k, f"out{i}", store.target, lanes) for i, store in enumerate(chain.stores)]

    def run(self, index: Sequence[Value], column: Value, mask: Value | None, given: Value | None = None) -> list[Value]:
        """Compute one vector and write the plain stores. Returns the value of every store.

        All loads come before all stores, so a target may be an operand too.
        """
        values = [
            given if given is not None and source.access is Access.GIVEN else source.load(index, column, mask)
            for source in self.sources
        ]
        for step in self.chain.steps:
            values.append(apply(step.function, [values[i] for i in step.inputs], step.dtype))
        for store, target in zip(self.chain.stores, self.targets, strict=True):
            if store.reduction is None and target.access is not Access.GIVEN:
                target.store(index, column, mask, values[store.value])
        return [values[store.value] for store in self.chain.stores]
