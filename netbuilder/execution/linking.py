"""Freezes operators into instructions, and ties each gradient operator to what its forward one read."""

from __future__ import annotations

import copy
import dataclasses
import hashlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from netbuilder import graph as g
from netbuilder.errors import ArgumentError, NetBuilderError
from netbuilder.execution.instructions import HIDDEN, Instruction, aliases, free_inputs, is_hidden
from netbuilder.execution.reporting import blame
from netbuilder.ops import derived, registry
from netbuilder.proto.caffe2_pb2 import NetDef, OperatorDef, Role
from netbuilder.proto.devices import require_cpu
from netbuilder.proto.values import arguments_of
from netbuilder.runtime.collector import collector_paused

MAX_NESTING = 32

Signature = tuple[str, tuple[str, ...], tuple[str, ...]]
"""An operator's type, inputs and outputs."""


@collector_paused()
def instructions_of(
    operators: Iterable[OperatorDef], earlier: Mapping[Signature, Sequence[str]] | None = None, depth: int = 0
) -> list[Instruction]:
    """Checked instructions that later edits of the operators do not reach.

    Where a blob is overwritten before a gradient needs it, an instruction is added that keeps it under a hidden name.
    `earlier` names the blobs that hold the inputs of forward operators that are not in the list, but have run.
    """
    if depth > MAX_NESTING:
        raise ArgumentError(f"Nets are nested more than {MAX_NESTING} deep.")
    linker = _Linker(earlier or {})
    for op in operators:
        try:
            linker.add(op, depth)
        except NetBuilderError as error:
            names = (tuple(op.input), tuple(op.output))
            raise blame(error, Instruction(op.type, *names, _SEED, location=op.location, recorded=names)) from None
    return linker.finish()


def _ones(loss: g.Tensor) -> g.Tensor:
    """The seed of a loss is recorded as a float32 fill, as in Caffe2; a float64 loss needs a float64 one."""
    return g.ones_like(loss) if loss.dtype.kind == "f" else g.full(loss.shape, 1.0)


_SEED = registry.OperatorSchema("ConstantFill", _ones)


def _stream(outputs: Sequence[str], occurrence: int) -> int:
    """From names, so that adding a layer leaves the numbers of the others as they were."""
    digest = hashlib.blake2b(repr((tuple(outputs), occurrence)).encode(), digest_size=7).digest()
    return int.from_bytes(digest, "little")


def _own_seed(op: OperatorDef) -> int | None:
    has_seed = op.HasField("device_option") and op.device_option.HasField("random_seed")
    return op.device_option.random_seed if has_seed else None


def _nets_among(arguments: Mapping[str, Any]) -> list[NetDef]:
    nets = []
    for value in arguments.values():
        if isinstance(value, NetDef):
            nets.append(value)
        elif isinstance(value, list) and value and isinstance(value[0], NetDef):
            nets += value
    return nets


def _with_nested_blobs(
    inputs: Sequence[str], outputs: Sequence[str], nets: Sequence[Sequence[Instruction]]
) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The nets of a hand-written If or While share all blobs with the net around them, listed or not."""
    reads = dict.fromkeys(name for instructions in nets for name in free_inputs(instructions) if name not in inputs)
    writes = dict.fromkeys(
        x for instructions in nets for instruction in instructions for x in instruction.outputs if x not in outputs
    )
    return (*inputs, *reads), (*outputs, *(name for name in writes if not is_hidden(name)))


class _Linker:
    def __init__(self, earlier: Mapping[Signature, Sequence[str]]) -> None:
        self.earlier = earlier
        self.instructions: list[Instruction] = []
        self.places: dict[Signature, list[int]] = defaultdict(list)
        self.last_write: dict[str, int] = {}
        self.occurrences: Counter[tuple[str, ...]] = Counter()
        self.kept: dict[int, dict[str, str]] = defaultdict(dict)
        """For each place, the blobs to keep in front of it."""

    def add(self, op: OperatorDef, depth: int) -> None:
        if op.HasField("device_option"):
            require_cpu(op.device_option)
        kind, arguments = op.type, arguments_of(op)
        if kind.endswith(derived.SUFFIX) and "derived_inputs" in arguments:
            instruction = self._gradient(op, arguments, depth)
        else:
            inputs, outputs = tuple(op.input), tuple(op.output)
            instruction = self._forward(op, kind, (inputs, outputs), arguments, depth)
            self.places[kind, inputs, outputs].append(len(self.instructions))
            self.occurrences[instruction.outputs] += 1
        self.last_write.update(dict.fromkeys(instruction.outputs, len(self.instructions)))
        self.instructions.append(instruction)

    def _forward(self, op: OperatorDef, type: str, names: Any, arguments: dict[str, Any], depth: int) -> Instruction:
        inputs, outputs = names
        is_seed = type == "ConstantFill" and len(inputs) == 1 and arguments == {"value": 1.0}
        if is_seed and outputs == (inputs[0] + derived.SEED_SUFFIX,):
            return Instruction(type, inputs, outputs, _SEED, Role.BACKWARD, op.location, recorded=names)
        schema = registry.lookup(type)
        schema.check_input_count(len(inputs))
        # Caffe2's brew put `order` on every operator, so its files are full of it.
        if unvetted := op.arg[op.vetted :]:
            schema.warn_of_unknown(a.name for a in unvetted if a.name in arguments and a.name != "order")
        nested = {}
        if _nets_among(arguments):
            unused = [name for name, x in arguments.items() if name in schema.ignored and isinstance(x, NetDef)]
            arguments = copy.deepcopy({name: x for name, x in arguments.items() if name not in unused})
            nested = {id(net): instructions_of(net.op, depth=depth + 1) for net in _nets_among(arguments)}
        if "own_scope" in schema.arguments and not arguments.get("own_scope"):
            inputs, outputs = names = _with_nested_blobs(inputs, outputs, list(nested.values()))
        return Instruction(
            type,
            inputs,
            outputs,
            schema,
            role=Role.BACKWARD if op.is_gradient_op else op.role,
            location=op.location,
            host=schema.host
            or bool(schema.to_file and arguments.get("to_file"))
            or (bool(nested) and any(x.host for instructions in nested.values() for x in instructions)),
            arguments=arguments,
            keywords=schema.bind(arguments),
            recorded=names,
            stream=_stream(outputs, self.occurrences[outputs]),
            seed=_own_seed(op),
            nested=nested,
        )

    def _gradient(self, op: OperatorDef, arguments: dict[str, Any], depth: int) -> Instruction:
        derivation, arguments = derived.Derivation.split(arguments, len(op.input), len(op.output))
        count, blobs = derivation.inputs, tuple(op.input)
        inputs, outputs = blobs[:count], blobs[count : count + derivation.outputs]
        signature = (op.type.removesuffix(derived.SUFFIX), inputs, outputs)
        if len(places := self.places.get(signature, [])) > derivation.later_twins:
            place = places[-1 - derivation.later_twins]
            if (forward := self.instructions[place]).host:
                forward = self.instructions[place] = dataclasses.replace(forward, remembers=True)
            sources = [self._value_at(place, name) for name in inputs]
            sources += [self._value_at(place + 1, name) for name in outputs if forward.host]
        else:
            forward = self._forward(op, signature[0], (inputs, outputs), arguments, depth)
            if signature not in self.earlier:
                if derivation.overwritten:
                    raise ArgumentError(
                        "it needs a value that the forward pass overwrites. Run both passes in one net, or give the "
                        "operator that works in place another output name"
                    )
                forward = dataclasses.replace(forward, stream=None)
            elif derivation.later_twins and derivation.overwritten:
                raise ArgumentError("a later operator of the same type and blobs hides its forward one. Run one net")
            sources = [*self.earlier.get(signature, inputs), *(outputs if forward.host else ())]
        if unlisted := forward.inputs[count:]:
            raise ArgumentError(f"its nested net reads {unlisted[0]!r}. List that blob as an input, for its gradient")
        return dataclasses.replace(
            forward,
            type=op.type,
            inputs=(*sources, *blobs[count + derivation.outputs :]),
            outputs=tuple(op.output),
            role=Role.BACKWARD,
            derivation=derivation,
        )

    def _value_at(self, place: int, name: str) -> str:
        """The name that now holds what `name` held in front of the instruction at `place`."""
        if self.last_write.get(name, -1) < place:
            return name
        return self.kept[place].setdefault(name, f"{HIDDEN}{place}{HIDDEN}{name}")

    def finish(self) -> list[Instruction]:
        instructions = []
        for place, instruction in enumerate(self.instructions):
            instructions += [
                aliases({name: hidden}, instruction.role) for name, hidden in self.kept.get(place, {}).items()
            ]
            instructions.append(instruction)
        return instructions
