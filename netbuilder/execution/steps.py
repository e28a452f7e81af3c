"""A step is an operator frozen for running. A list of steps is plain data flow over names."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from netbuilder.ops.derived import Derivation
from netbuilder.ops.registry import OperatorSchema
from netbuilder.proto.caffe2_pb2 import Role

HIDDEN = "\0"
"""Starts the names of blobs that the machinery makes for itself."""


def is_hidden(name: str) -> bool:
    return name.startswith(HIDDEN)


def visible(name: str) -> str:
    """The user's blob that a hidden one stands for."""
    return name.rpartition(HIDDEN)[2]


@dataclass(frozen=True, eq=False)
class Step:
    """One operator, checked, with its arguments converted.

    A gradient step has the schema and the arguments of its forward operator, and a `derivation`. It reads the forward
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
    nested: dict[int, list[Step]] = field(default_factory=dict)
    """The snapshots of the nets among the arguments, by their `id`."""
    remembers: bool = False
    """Whether a gradient step will go back through the nets that this one runs on the host."""

    def __str__(self) -> str:
        inputs, outputs = self.recorded
        where = f" (recorded at {self.location})" if self.location else ""
        return f"{self.type}({_listed(inputs)}){' -> ' if outputs else ''}{_listed(outputs)}{where}"

    __repr__ = __str__

    def renamed(self, inputs: Iterable[str], outputs: Iterable[str]) -> Step:
        return dataclasses.replace(self, inputs=tuple(inputs), outputs=tuple(outputs))


def _listed(names: Sequence[str]) -> str:
    return ", ".join(repr(visible(name)) for name in names[:8]) + (", ..." if len(names) > 8 else "")


def inline(
    function: Callable[..., Any],
    inputs: Iterable[str],
    outputs: Iterable[str],
    host: bool = False,
    role: Role = Role.FORWARD,
) -> Step:
    """A step that calls an unregistered function of tensors, or on the host of arrays."""
    names = (tuple(inputs), tuple(outputs))
    schema = OperatorSchema(getattr(function, "__name__", "inline"), function, host=host, differentiable=False)
    return Step(schema.name, *names, schema, role, host=host, recorded=names)


def keep(*values: Any) -> tuple[Any, ...]:
    return values


def aliases(names: Mapping[str, str], role: Role = Role.FORWARD) -> Step:
    """A step that gives each value's name the value of its key, at no cost within a segment."""
    return inline(keep, names, names.values(), role=role)


def free_inputs(steps: Iterable[Step]) -> list[str]:
    """The blobs that are read before they are written, in that order."""
    written: set[str] = set()
    free: dict[str, None] = {}
    for step in steps:
        free.update((name, None) for name in step.inputs if name not in written)
        written.update(step.outputs)
    return list(free)


def prune(steps: Sequence[Step], wanted: Iterable[str], effects: bool = True) -> list[Step]:
    """The steps that the final values of `wanted` need; with `effects`, also host steps without outputs."""
    needed = {str(name) for name in wanted}
    kept = []
    for step in reversed(steps):
        if not needed.isdisjoint(step.outputs) or (effects and step.host and not step.outputs):
            kept.append(step)
            needed.difference_update(step.outputs)
            needed.update(step.inputs)
    return kept[::-1]
