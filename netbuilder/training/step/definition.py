"""What a trainer runs: the recorded operators, sorted into the phases of a step."""

from __future__ import annotations

import copy
import fnmatch
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from netbuilder import execution as ex
from netbuilder.core import GradientSlice
from netbuilder.core.dag import get_undefined_blobs, versioned
from netbuilder.errors import ArgumentError, did_you_mean
from netbuilder.ops import registry
from netbuilder.proto import arguments_of, from_plain, make_argument, to_plain
from netbuilder.proto.caffe2_pb2 import OperatorDef, Role
from netbuilder.proto.dependencies import needed_places

FORWARD, BACKWARD, UPDATE = range(3)
_PHASE_OF_ROLE = {Role.FORWARD: FORWARD, Role.BACKWARD: BACKWARD, Role.GRADIENT_EDIT: UPDATE, Role.UPDATE: UPDATE}


class GradientBlobs(NamedTuple):
    """The blob that holds a gradient, and for a sparse one the blob with its rows' ids."""

    values: str
    indices: str | None = None

    @classmethod
    def of(cls, recorded: Any) -> GradientBlobs:
        return cls(
            *map(str, (recorded.values, recorded.indices) if isinstance(recorded, GradientSlice) else [recorded])
        )


class Phases(NamedTuple):
    """The instructions of a step. Gradient edits, such as weight decay, open the update: they come after clipping."""

    forward: list[ex.Instruction]
    backward: list[ex.Instruction]
    update: list[ex.Instruction]

    def changed(self, change: Callable[[list[ex.Instruction]], list[ex.Instruction]]) -> Phases:
        """With both passes changed alike."""
        return Phases(change(self.forward), change(self.backward), self.update)


@dataclass(frozen=True, eq=False)
class NetDefinition:
    """A net with all that training needs to know of it. It holds no values, and fits in a checkpoint."""

    operators: Sequence[OperatorDef]
    loss: str | None = None
    parameters: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """Each parameter's tags. Running statistics and frozen parameters are here too."""
    gradients: Mapping[str, GradientBlobs] = field(default_factory=dict)
    """Of the parameters that are trained."""
    slots: Mapping[str, Sequence[str]] = field(default_factory=dict)
    evaluation: Sequence[OperatorDef] = ()
    """Operators that turn parameters into the weights to predict with, where an optimizer tells the two apart."""
    spare_gradients: Mapping[str, GradientBlobs] = field(default_factory=dict)
    """Of the parameters that have an optimizer, but that only another loss can reach."""
    spare_updates: Sequence[OperatorDef] = ()

    @classmethod
    def of(cls, program: Any, loss: str) -> NetDefinition:
        """From what `record_training` returned."""
        tags = {str(name): tuple(map(str, info.tags)) for name, info in program.parameters.items()}
        return cls(
            list(program.net.Proto().op),
            loss,
            tags | {str(name): tags.get(str(name), ("COMPUTED_PARAM",)) for name in program.computed},
            {str(name): GradientBlobs.of(blob) for name, blob in program.param_to_grad.items()},
            {str(name): tuple(map(str, slots)) for name, slots in program.slots.items()},
            copy.deepcopy(list(program.evaluation_ops)),
            {str(name): GradientBlobs(str(blob)) for name, blob in program.spare_gradients.items()},
            program.spare_updates,
        )

    def to_plain(self) -> dict[str, Any]:
        return {
            "operators": [to_plain(op) for op in self.operators],
            "loss": self.loss,
            "parameters": {name: list(tags) for name, tags in self.parameters.items()},
            "gradients": {name: list(blobs) for name, blobs in self.gradients.items()},
            "slots": {name: list(slots) for name, slots in self.slots.items()},
            "evaluation": [to_plain(op) for op in self.evaluation],
            "spare_gradients": {name: list(blobs) for name, blobs in self.spare_gradients.items()},
            "spare_updates": [to_plain(op) for op in self.spare_updates],
        }

    @classmethod
    def from_plain(cls, plain: Mapping[str, Any]) -> NetDefinition:
        return cls(
            [from_plain(op, OperatorDef) for op in plain["operators"]],
            plain["loss"],
            {name: tuple(tags) for name, tags in plain["parameters"].items()},
            {name: GradientBlobs(*blobs) for name, blobs in plain["gradients"].items()},
            {name: tuple(slots) for name, slots in plain["slots"].items()},
            [from_plain(op, OperatorDef) for op in plain["evaluation"]],
            {name: GradientBlobs(*blobs) for name, blobs in plain.get("spare_gradients", {}).items()},
            [from_plain(op, OperatorDef) for op in plain.get("spare_updates", ())],
        )

    @cached_property
    def forward_operators(self) -> list[OperatorDef]:
        return self.operators_in(FORWARD)

    def operators_in(self, *wanted: int) -> list[OperatorDef]:
        """Those of the `wanted` phases."""
        flow = ((Role.BACKWARD if op.is_gradient_op else op.role, op.input, op.output) for op in self.operators)
        phases = _phases(flow, self.parameters)
        return [op for op, phase in zip(self.operators, phases, strict=True) if phase in wanted]

    @cached_property
    def forward_instructions(self) -> list[ex.Instruction]:
        """Made apart from `phases`, so that a loaded net predicts even if its optimizer is not registered here."""
        return ex.instructions_of(self.forward_operators)

    @cached_property
    def phases(self) -> Phases:
        instructions = ex.instructions_of(self.operators)
        phases: tuple[list[ex.Instruction], list[ex.Instruction], list[ex.Instruction]] = [], [], []
        flow = ((x.role, x.inputs, x.outputs) for x in instructions)
        for instruction, phase in zip(instructions, _phases(flow, self.parameters), strict=True):
            phases[phase].append(instruction)
        return Phases(*phases)

    @cached_property
    def blobs(self) -> set[str]:
        """All that the forward pass reads or writes."""
        return {name for op in self.forward_operators for name in (*op.input, *op.output)}

    @cached_property
    def statistics(self) -> list[str]:
        """The running statistics that the forward pass keeps up."""
        written = {name for op in self.forward_operators for name in op.output}
        return [name for name, tags in self.parameters.items() if "COMPUTED_PARAM" in tags and name in written]

    def operators_for(self, outputs: Iterable[str], given: Collection[str] = ()) -> tuple[list[OperatorDef], set[str]]:
        """The forward operators that `outputs` depend on, and the blobs that must be there before they run.

        The final values of the blobs `given` come from elsewhere.
        """
        outputs, operators = list(outputs), _without_last_writes(self.forward_operators, given)
        for _ in range(2):  # A softmax that has lost its loss needs no labels, nor whatever made them.
            operators = [operators[place] for place in needed_places(((x.input, x.output) for x in operators), outputs)]
            read = {*outputs, *(name for op in operators for name in op.input)}
            operators = [part for op in operators for part in _as_far_as_read(op, read)]
        return operators, get_undefined_blobs(versioned([*operators, OperatorDef(input=outputs)], {}))

    def require_blob(self, name: object, purpose: str) -> str:
        """The name of a blob of the forward pass."""
        if str(name) not in self.blobs and str(name) not in self.parameters:
            raise ArgumentError(
                f"The net's forward pass has no blob {str(name)!r} to use as {purpose}."
                + did_you_mean(str(name), self.blobs)
            )
        return str(name)

    def require_blobs(self, names: object, purpose: str = "an output") -> list[str]:
        """`require_blob`, for one or many."""
        return [self.require_blob(name, purpose) for name in names_of(names)]

    def select(self, patterns: object) -> list[str]:
        """The parameters that any of `patterns` stands for: a name, a tag such as "BIAS", or a glob such as "fc1_*"."""
        chosen: set[str] = set()
        for pattern in names_of(patterns):
            matches = [pattern] if pattern in self.parameters else []
            matches = matches or [name for name, tags in self.parameters.items() if pattern in tags]
            matches = matches or [name for name in self.parameters if fnmatch.fnmatchcase(name, pattern)]
            if not matches:
                raise self.unknown_parameter(pattern)
            chosen.update(matches)
        return [name for name in self.parameters if name in chosen]

    def unknown_parameter(self, name: str) -> ArgumentError:
        return ArgumentError(f"The net has no parameter {name!r}.{did_you_mean(name, self.parameters)}")


def _without_last_writes(operators: list[OperatorDef], names: Collection[str]) -> list[OperatorDef]:
    """Those who read the final value of one of `names` then read the blob as it was before the first operator."""
    final: dict[str, int] = {}
    ssa = versioned(operators, final) if names else []
    changed = list(operators)
    for place, (reads, writes) in enumerate(ssa):
        if any(name in names for name, _ in (*reads, *writes)):
            op = changed[place] = copy.deepcopy(operators[place])
            op.input[:] = [f"{x}/{version}" if x in names and version < final[x] else x for x, version in reads]
            op.output[:] = [f"{x}/{version}" if x in names else x for x, version in writes]
    return changed


def _as_far_as_read(op: OperatorDef, read: set[str]) -> list[OperatorDef]:
    """`op`, or if only its first output is `read`, what it declares to give that from its first input."""
    schema = registry.find(op.type)
    if schema is None or schema.first_output is None or not read.isdisjoint(op.output[1:]):
        return [op]
    chain: list[OperatorDef] = []
    for type, arguments in schema.first_output(arguments_of(op)):
        source, arg = op.output[0] if chain else op.input[0], [make_argument(*pair) for pair in arguments.items()]
        chain.append(OperatorDef(type=type, input=[source], output=op.output[:1], arg=arg))
        chain[-1].location = op.location
    return chain


def is_many(blobs: object) -> bool:
    return isinstance(blobs, Iterable) and not isinstance(blobs, str | bytes)


def plain_names(blobs: Any) -> Any:
    """None, one name or a list of them, as JSON holds them."""
    return names_of(blobs) if isinstance(blobs, list | tuple) else blobs and str(blobs)


def names_of(blobs: object) -> list[str]:
    """One blob or many, as strings."""
    return [str(blob) for blob in blobs] if is_many(blobs) else [str(blobs)]  # type: ignore[attr-defined]


def _phases(flow: Iterable[tuple[Role, Iterable[str], Iterable[str]]], parameters: Collection[str]) -> list[int]:
    """The phase of each operator: that of its role, or a later one if it reads what a later phase wrote.

    An operator that was recorded after the updates still sees the parameters as the step found them.
    """
    written_in: dict[str, int] = {}
    phases = []
    for role, inputs, outputs in flow:
        phase = max([_PHASE_OF_ROLE[role], *(written_in.get(x, FORWARD) for x in inputs if x not in parameters)])
        written_in.update(dict.fromkeys(outputs, phase))
        phases.append(phase)
    return phases
