"""An instruction is an operator frozen for running. A list of instructions is plain data flow over names."""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from netbuilder.ops.derived import Derivation
from netbuilder.ops.registry import OperatorSchema
from netbuilder.ops.uses import Use
from netbuilder.proto.caffe2_pb2 import Role
from netbuilder.proto.dependencies import needed_places

HIDDEN = "\0"
"""Starts the names of blobs that the machinery makes for itself."""


def is_hidden(name: str) -> bool:
    return name.startswith(HIDDEN)


def visible(name: str) -> str:
    """The user's blob that a hidden one stands for."""
    return name.rpartition(HIDDEN)[2]


@dataclass(frozen=True, eq=False)
class Instruction:
    """One operator, checked, with its arguments converted.

    A gradient's has the schema and the arguments of its forward operator, and a `derivation`. It reads the forward
    inputs, on the host also the forward outputs, and then the seeds.
    """

    type: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    schema: OperatorSchema
    role: Role = Role.FORWARD
    location: str = ""
    host: bool = False
    arguments: Mapping[str, Any] = field(default_factory=dict)
    keywords: Mapping[str, Any] = field(default_factory=dict)
    recorded: tuple[tuple[str, ...], tuple[str, ...]] = ((), ())
    """The inputs and outputs that the body is told of: those of the forward operator, as the user named them."""
    stream: int | None = 0
    """Sets this operator's random numbers apart from others'; None for a gradient that cannot replay them."""
    seed: int | None = None
    """The operator's own random seed, which replaces that of the run."""
    derivation: Derivation | None = None
    nested: dict[int, list[Instruction]] = field(default_factory=dict)
    """The instructions of the nets among the arguments, by their `id`."""
    remembers: bool = False
    """Whether a gradient instruction will go back through the nets that this one runs on the host."""
    is_frozen: bool = False
    """Its running state is held still, so it runs as in test mode even while the net trains."""
    is_inline: bool = False
    """No recorded operator, but a function that was put among them."""

    def __str__(self) -> str:
        inputs, outputs = self.recorded
        where = f" (recorded at {self.location})" if self.location else ""
        return f"{self.type}({_listed(inputs)}){' -> ' if outputs else ''}{_listed(outputs)}{where}"

    __repr__ = __str__

    @property
    def index_places(self) -> list[int]:
        """Those of the inputs that hold labels, indices or lengths."""
        return [] if self.derivation else self.schema.index_inputs(len(self.inputs), self.arguments)

    def renamed(self, inputs: Iterable[str], outputs: Iterable[str]) -> Instruction:
        return dataclasses.replace(self, inputs=tuple(inputs), outputs=tuple(outputs))


def _listed(names: Sequence[str]) -> str:
    return ", ".join(repr(visible(name)) for name in names[:8]) + (", ..." if len(names) > 8 else "")


def inline(
    function: Callable[..., Any],
    inputs: Iterable[str],
    outputs: Iterable[str],
    host: bool = False,
    role: Role = Role.FORWARD,
    uses: Use | None = None,
    ragged: Sequence[int] = (),
) -> Instruction:
    """An instruction that calls an unregistered function of tensors, or on the host of arrays."""
    names = (tuple(inputs), tuple(outputs))
    name = getattr(function, "__name__", "inline")
    schema = OperatorSchema(name, function, host=host, differentiable=False, uses=uses, ragged=ragged)
    return Instruction(schema.name, *names, schema, role, host=host, recorded=names, is_inline=True)


def keep(*values: Any) -> tuple[Any, ...]:
    return values


def total_of(*terms: Any) -> Any:
    return functools.reduce(operator.add, terms)


def aliases(names: Mapping[str, str], role: Role = Role.FORWARD) -> Instruction:
    """An instruction that gives each value's name the value of its key, at no cost within a segment."""
    return inline(keep, names, names.values(), role=role, uses=Use.MOVED)


def redirected(
    instructions: Iterable[Instruction], names: dict[str, str], name_of: Callable[[int, str], str]
) -> list[Instruction]:
    """Each writes to `name_of(its place, blob)`, and reads where `names` says. That follows the writes."""
    result = []
    for place, instruction in enumerate(instructions):
        inputs = [names.get(name, name) for name in instruction.inputs]
        names |= {name: name_of(place, name) for name in instruction.outputs}
        result.append(instruction.renamed(inputs, map(names.__getitem__, instruction.outputs)))
    return result


def with_writers(instructions: Iterable[Instruction]) -> list[Instruction]:
    """Compile each operator that needs the host only to write its result, and write where the segment ends anyway."""
    result: list[Instruction] = []
    writers: list[Instruction] = []
    for place, each in enumerate(instructions):
        if not (each.host and each.schema.to_file):
            if each.host:
                result += writers
                writers.clear()
            result.append(each)
            continue
        hidden, blobs = f"{HIDDEN}file {place}{HIDDEN}summary", each.recorded[0]
        result.append(dataclasses.replace(each, host=False, outputs=(hidden,), recorded=(blobs, (hidden,))))
        result += [aliases({hidden: name}, each.role) for name in each.outputs]
        schema = OperatorSchema(each.type, each.schema.to_file, host=True, differentiable=False)
        writer = dataclasses.replace(each, schema=schema, keywords={}, recorded=(blobs, ()))
        writers.append(writer.renamed([hidden], []))
    return result + writers


def free_inputs(instructions: Iterable[Instruction]) -> list[str]:
    """The blobs that are read before they are written, in that order."""
    written: set[str] = set()
    free: dict[str, None] = {}
    for instruction in instructions:
        for name in instruction.inputs:
            if name not in written:
                free[name] = None
        written.update(instruction.outputs)
    return list(free)


def prune(
    instructions: Sequence[Instruction], wanted: Iterable[str], effects: bool = True, also: Collection[Instruction] = ()
) -> list[Instruction]:
    """Those that the final values of `wanted` need, and `also`. With `effects`, host ones without outputs stay too."""
    goals = [place for place, x in enumerate(instructions) if x in also or (effects and x.host and not x.outputs)]
    places = needed_places(((x.inputs, x.outputs) for x in instructions), map(str, wanted), goals)
    return [instructions[place] for place in places]
