"""What a net asks of each input blob, read from the operators that use it."""

from __future__ import annotations

import enum
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from netbuilder import execution as ex
from netbuilder import graph as g


class Kind(enum.IntEnum):
    """What type an input must get. Where its readers differ, the greatest wins."""

    AS_GIVEN = 0
    FLOAT = 1
    FLOAT_OR_WHOLE = 2
    INDEX = 3
    PROBABILITIES = 4
    """Labels that their reader does not take for class numbers."""


_WHOLE_PARAMETERS = {"condition", "sizes", "shape", "new_shape", "repeats", "count", "along", "first", "last"}
_READ_ANY_TYPE = {"Cast", "HalfToFloat", "Shape", "Size", "Print", "ConstantFill"}
_READ_WHOLE = {"And", "Or", "Xor", "Not", "EQ", "NE", "LT", "LE", "GT", "GE", "IsMemberOf", "Mod", "SumInt"}
_READ_WHOLE |= {"BitwiseAnd", "BitwiseOr", "BitwiseXor", "SumElementsInt", "IndexHash", "Onnx"}
_MOVE_ELEMENTS = {"Alias", "Concat", "Copy", "ExpandDims", "Flatten", "FlattenToVec", "Gather", "MergeDim"}
_MOVE_ELEMENTS |= {"PrependDim", "Reshape", "Slice", "Split", "Squeeze", "StopGradient", "Tile", "Transpose"}
_KEEP_THE_TYPE = {"Add", "Sub", "Mul", "Mod", "Min", "Max", "Clip"}
_EXPECT_NAN = {"ReplaceNaN", "IsNaN"}
_MERGE_AXES = {"FlattenToVec", "Reshape", "MergeDim"}
_SPLIT_INTO_BAGS = ("SparseLengths", "Lengths", "PackSegments")


class Bags(NamedTuple):
    """How an input is divided into bags, one for each row."""

    lengths: str | None
    """The input with their sizes; None if the net fills in one size for all."""
    reshaped: bool
    """The net flattens the input by itself, so it may come with one row for each bag."""


@dataclass(frozen=True)
class Input:
    """A blob that the user feeds."""

    name: str
    reader: ex.Instruction | None
    kind: Kind
    float_type: np.dtype
    finite: bool = True
    bags: Bags | None = None
    paddable: bool = False

    def is_flat(self, array: np.ndarray) -> bool:
        """Whether `array` lists the members of all bags one after the other, and so has no row for each sample."""
        return self.bags is not None and (array.ndim == 1 or (array.ndim > 1 and not self.bags.reshaped))

    @property
    def lengths(self) -> str | None:
        return self.bags and self.bags.lengths

    def target(self, given: np.dtype) -> np.dtype:
        """The type that the net gets for data of the type `given`."""
        if self.kind is Kind.INDEX:
            return np.dtype(np.int64 if given.itemsize == 8 or given == np.uint32 else np.int32)
        if self.kind is Kind.AS_GIVEN or (self.kind is Kind.FLOAT_OR_WHOLE and given.kind != "f"):
            return given.newbyteorder("=")
        return self.float_type

    def cast(self, x: g.Tensor) -> g.Tensor:
        return x.astype(self.target(x.dtype))

    def checked_cast(self, x: g.Tensor) -> g.Tensor:
        """The compiled form of `checks.scan`, which words the error when this fails."""
        y = self.cast(x)
        if x.dtype.kind != "f" or not self.finite:
            return y
        ok = g.isfinite(y) if y.dtype.kind == "f" else g.equal(g.floor(x), x) & (abs(x) < exact_limit(x.dtype))
        return g.check(y, ok, f"{self.name!r} has the value {{value}} at {{index}}", x)


def exact_limit(dtype: np.dtype) -> float:
    """From here on, floats of this type skip whole numbers."""
    return 2.0 ** (np.finfo(dtype).nmant + 1)


def find_inputs(steps: Sequence[ex.Instruction], held: Collection[str], float_type: np.dtype) -> dict[str, Input]:
    """The blobs that `steps` read, but neither write first nor find among `held`, in the order of first use."""
    readers: dict[str, list[tuple[ex.Instruction, int]]] = {}
    kinds: dict[str, Kind] = {}
    for step in reversed(steps):
        of_result = kinds.get(step.outputs[0]) if step.outputs else None
        for name in step.outputs:
            kinds.pop(name, None)
            readers.pop(name, None)
        for place, (name, parameter) in enumerate(
            zip(step.inputs, step.schema.input_names(len(step.inputs)), strict=True)
        ):
            kinds[name] = max(kinds.get(name, Kind.AS_GIVEN), _kind(step, place, parameter, of_result))
            readers.setdefault(name, []).append((step, place))

    free = [name for name in ex.free_inputs(steps) if name not in held]
    bags = _bags(steps, set(free))
    return {
        name: Input(
            name,
            readers[name][-1][0],
            kinds[name],
            float_type,
            finite=not any(step.type in _EXPECT_NAN for step, _ in readers[name]),
            bags=bags.get(name),
            paddable=name in bags and all(place in step.schema.ragged for step, place in readers[name]),
        )
        for name in free
    }


def _kind(step: ex.Instruction, place: int, parameter: str, of_result: Kind | None) -> Kind:
    if place in step.index_places:
        return Kind.INDEX
    if parameter == "labels" and step.schema.indices is not None:
        return Kind.PROBABILITIES
    if step.type in _READ_ANY_TYPE or parameter == "like":
        return Kind.AS_GIVEN
    if step.type in _KEEP_THE_TYPE and of_result is Kind.INDEX:
        return Kind.INDEX
    is_foreign = not getattr(step.schema.body, "__module__", "").startswith("netbuilder.")
    if step.type in _READ_WHOLE or parameter in _WHOLE_PARAMETERS or step.host or step.nested or is_foreign:
        return Kind.FLOAT_OR_WHOLE
    return of_result if step.type in _MOVE_ELEMENTS and of_result is not None else Kind.FLOAT


def _bags(steps: Sequence[ex.Instruction], inputs: set[str]) -> dict[str, Bags]:
    """The inputs that reach an operator which divides them by lengths."""
    bags: dict[str, Bags] = {}
    if not any(step.type.startswith(_SPLIT_INTO_BAGS) for step in steps):
        return bags
    sources: dict[str, frozenset[tuple[str, bool]]] = {name: frozenset([(name, False)]) for name in inputs}
    for step in steps:
        named = dict(zip(step.schema.input_names(len(step.inputs)), step.inputs, strict=True))
        lengths = named.get("lengths") if step.type.startswith(_SPLIT_INTO_BAGS) else None
        read = [name for name in step.inputs if lengths is None or name not in (lengths, named.get("table"))]
        found = frozenset().union(*(sources.get(name, ()) for name in read))
        if lengths is not None and (lengths in inputs or not sources.get(lengths)):
            bags = {name: Bags(lengths if lengths in inputs else None, reshaped) for name, reshaped in found} | bags
        if step.type in _MERGE_AXES:
            found = frozenset((name, True) for name, _ in found)
        sources.update(dict.fromkeys(step.outputs, frozenset() if lengths or step.type == "ConstantFill" else found))
    return bags
