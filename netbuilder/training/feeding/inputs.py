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
_READ_WHOLE |= {"Apply", "BrewAttention", "BrewCrossEntropy"}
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


def find_inputs(
    instructions: Sequence[ex.Instruction], held: Collection[str], float_type: np.dtype
) -> dict[str, Input]:
    """The blobs that they read, but neither write first nor find among `held`, in the order of first use."""
    readers: dict[str, list[tuple[ex.Instruction, int]]] = {}
    kinds: dict[str, Kind] = {}
    declarations = {x.inputs[0]: x for x in instructions if x.type == "Input"}
    for instruction in reversed([x for x in instructions if x.type != "Input"]):
        of_result = kinds.get(instruction.outputs[0]) if instruction.outputs else None
        for name in instruction.outputs:
            kinds.pop(name, None)
            readers.pop(name, None)
        for place, (name, parameter) in enumerate(
            zip(instruction.inputs, instruction.schema.input_names(len(instruction.inputs)), strict=True)
        ):
            kinds[name] = max(kinds.get(name, Kind.AS_GIVEN), _kind(instruction, place, parameter, of_result))
            readers.setdefault(name, []).append((instruction, place))

    free = [name for name in ex.free_inputs(instructions) if name not in held]
    bags = _bags(instructions, set(free))
    inputs = {}
    for name in free:
        own, kind, dtype = readers.get(name) or [(declarations[name], 0)], kinds.get(name, Kind.FLOAT), float_type
        if name in declarations:
            dtype = np.dtype(declarations[name].keywords.get("dtype", "float32"))
            kind = {"f": Kind.FLOAT, "b": Kind.AS_GIVEN}.get(
                dtype.kind, Kind.INDEX if dtype.itemsize > 2 else Kind.AS_GIVEN
            )
        inputs[name] = Input(
            name,
            own[-1][0],
            kind,
            dtype if dtype.kind == "f" else float_type,
            finite=not any(instruction.type in _EXPECT_NAN for instruction, _ in own),
            bags=bags.get(name),
            paddable=name in bags and all(place in instruction.schema.ragged for instruction, place in own),
        )
    return inputs


def _kind(instruction: ex.Instruction, place: int, parameter: str, of_result: Kind | None) -> Kind:
    if place in instruction.index_places:
        return Kind.INDEX
    if parameter == "labels" and instruction.schema.indices is not None:
        return Kind.PROBABILITIES
    if instruction.type in _READ_ANY_TYPE or parameter == "like":
        return Kind.AS_GIVEN
    if instruction.type in _KEEP_THE_TYPE and of_result is Kind.INDEX:
        return Kind.INDEX
    is_foreign = not getattr(instruction.schema.body, "__module__", "").startswith("netbuilder.")
    if (
        instruction.type in _READ_WHOLE
        or parameter in _WHOLE_PARAMETERS
        or instruction.host
        or instruction.nested
        or is_foreign
    ):
        return Kind.FLOAT_OR_WHOLE
    return of_result if instruction.type in _MOVE_ELEMENTS and of_result is not None else Kind.FLOAT


def _bags(instructions: Sequence[ex.Instruction], inputs: set[str]) -> dict[str, Bags]:
    """The inputs that reach an operator which divides them by lengths."""
    bags: dict[str, Bags] = {}
    if not any(instruction.type.startswith(_SPLIT_INTO_BAGS) for instruction in instructions):
        return bags
    sources: dict[str, frozenset[tuple[str, bool]]] = {name: frozenset([(name, False)]) for name in inputs}
    for instruction in instructions:
        named = dict(zip(instruction.schema.input_names(len(instruction.inputs)), instruction.inputs, strict=True))
        lengths = named.get("lengths") if instruction.type.startswith(_SPLIT_INTO_BAGS) else None
        read = [name for name in instruction.inputs if lengths is None or name not in (lengths, named.get("table"))]
        found = frozenset().union(*(sources.get(name, ()) for name in read))
        if lengths is not None and (lengths in inputs or not sources.get(lengths)):
            bags = {name: Bags(lengths if lengths in inputs else None, reshaped) for name, reshaped in found} | bags
        if instruction.type in _MERGE_AXES:
            found = frozenset((name, True) for name, _ in found)
        sources.update(
            dict.fromkeys(instruction.outputs, frozenset() if lengths or instruction.type == "ConstantFill" else found)
        )
    return bags
