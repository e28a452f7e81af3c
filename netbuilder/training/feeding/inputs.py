"""What a net asks of each input blob, read from the operators that use it."""

from __future__ import annotations

import enum
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from netbuilder import execution as ex
from netbuilder import graph as g
from netbuilder.ops.expressions import declared_input
from netbuilder.ops.uses import Use


class Kind(enum.IntEnum):
    """What type an input must get. Where its readers differ, the greatest wins."""

    AS_GIVEN = 0
    FLOAT = 1
    FLOAT_OR_WHOLE = 2
    INDEX = 3
    PROBABILITIES = 4
    """Labels that their reader does not take for class numbers."""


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
    lists_ids: bool = False
    """All of its readers want one entry for each id, so a table with a row for each bag is flattened for them."""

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


def declarations(instructions: Iterable[ex.Instruction]) -> dict[str, ex.Instruction]:
    """By the name of each input, what `model.input` recorded for it."""
    return {x.inputs[0]: x for x in instructions if x.schema.body is declared_input}


def find_inputs(
    instructions: Sequence[ex.Instruction], held: Collection[str], float_type: np.dtype
) -> dict[str, Input]:
    """The blobs that they read, but neither write first nor find among `held`, in the order of first use."""
    readers: dict[str, list[tuple[ex.Instruction, int]]] = {}
    kinds: dict[str, Kind] = {}
    declared = declarations(instructions)
    for instruction in reversed([x for x in instructions if x.schema.body is not declared_input]):
        of_result = kinds.get(instruction.outputs[0]) if instruction.outputs else None
        for name in instruction.outputs:
            kinds.pop(name, None)
            readers.pop(name, None)
        for place, name in enumerate(instruction.inputs):
            kinds[name] = max(kinds.get(name, Kind.AS_GIVEN), _kind(instruction, place, of_result))
            readers.setdefault(name, []).append((instruction, place))

    free = [name for name in ex.free_inputs(instructions) if name not in held]
    bags = _bags(instructions, set(free))
    inputs = {}
    for name in free:
        own, kind, dtype = readers.get(name) or [(declared[name], 0)], kinds.get(name, Kind.FLOAT), float_type
        if name in declared:
            dtype = np.dtype(declared[name].keywords.get("dtype", "float32"))
            kind = {"f": Kind.FLOAT, "b": Kind.AS_GIVEN}.get(
                dtype.kind, Kind.INDEX if dtype.itemsize > 2 else Kind.AS_GIVEN
            )
        inputs[name] = Input(
            name,
            own[-1][0],
            kind,
            dtype if dtype.kind == "f" else float_type,
            finite=not any(Use.NAN in instruction.schema.use_of(place) for instruction, place in own),
            bags=bags.get(name),
            lists_ids=name in bags and all(place in instruction.schema.ragged for instruction, place in own),
        )
    return inputs


def _kind(instruction: ex.Instruction, place: int, of_result: Kind | None) -> Kind:
    use = instruction.schema.use_of(place)
    if place in instruction.index_places or (Use.ARITHMETIC in use and of_result is Kind.INDEX):
        return Kind.INDEX
    if use & (Use.CONVERTED | Use.SHAPE):
        return Kind.AS_GIVEN
    if Use.PROBABILITIES in use:
        return Kind.PROBABILITIES
    if Use.EXACT in use or instruction.nested:
        return Kind.FLOAT_OR_WHOLE
    return of_result if Use.MOVED in use and of_result is not None else Kind.FLOAT


def _bags(instructions: Sequence[ex.Instruction], inputs: set[str]) -> dict[str, Bags]:
    """The inputs that reach an operator which divides them by lengths."""
    bags: dict[str, Bags] = {}
    sources = {name: {(name, False)} for name in inputs}
    """For each blob, the inputs that it is made from, each with whether it was regrouped on the way."""
    for instruction in instructions if any(x.schema.bags for x in instructions) else ():
        schema, read = instruction.schema, instruction.inputs
        found = {
            (name, reshaped or Use.REGROUPED in schema.use_of(place))
            for place, blob in enumerate(read)
            if (Use.SHAPE not in schema.use_of(place) if schema.bags is None else place in schema.bags)
            for name, reshaped in sources.get(blob, ())
        }
        if schema.bags:
            lengths = read[schema.input_names(len(read)).index("lengths")]
            if lengths in inputs or not sources.get(lengths):
                bags = {name: Bags(lengths if lengths in inputs else None, reshaped) for name, reshaped in found} | bags
        sources.update(dict.fromkeys(instruction.outputs, found if schema.bags is None else set()))
    return bags
