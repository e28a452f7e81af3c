"""The gradient operators of one forward operator."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

from netbuilder.core.blob import GradientSlice
from netbuilder.graph import NoGradientError
from netbuilder.ops import derived, registry
from netbuilder.proto.caffe2_pb2 import Argument, OperatorDef, Role
from netbuilder.proto.values import arguments_of, make_argument, nested_operators

Gradient = str | GradientSlice | None

CUSTOM_RULES: dict[str, Callable[[OperatorDef, list[Any]], Any]] = {}
"""Rules that users registered, by operator type. They win over derived ones."""


class GradientOfGradientError(NoGradientError):
    """A loss depends on an operator of a backward pass."""


@dataclass(frozen=True)
class Situation:
    """What the rest of the net means for one operator's gradient."""

    wanted: Collection[int]
    """The inputs whose gradients somebody needs."""
    overwritten: Collection[int]
    """The inputs whose blobs hold another value at the end of the forward pass."""
    later_twins: int = 0


def backward_operator(
    like: OperatorDef | None, type: str, inputs: Sequence[str], outputs: Sequence[str]
) -> OperatorDef:
    """An operator of the backward pass, on the device and at the user's line of `like`."""
    op = OperatorDef(type=type, name="", input=inputs, output=outputs)
    op.role = Role.BACKWARD
    if like is not None:
        op.location, op.caller = like.location, like.caller
        if like.HasField("device_option"):
            op.device_option.CopyFrom(like.device_option)
    return op


def differentiable_inputs(op: OperatorDef) -> list[int]:
    """The places of the inputs to which the operator passes a gradient."""
    if op.type in CUSTOM_RULES or op.type == "ZeroGradient":
        return list(range(len(op.input)))
    where = f" (recorded at {op.location})" if op.location else ""
    if op.is_gradient_op:
        raise GradientOfGradientError(
            f"The loss depends on {op.type}{where}, which has no gradient. Use brew.gradient, or StopGradient."
        )
    schema = registry.lookup(op.type)
    schema.check_input_count(len(op.input))
    if schema.host and schema.gradient is None and schema.differentiable is not False and len(op.input):
        raise NoGradientError(
            f"The loss depends on {op.type}{where}, which has no gradient. Use StopGradient after it."
        )
    return [] if op.type == "StopGradient" else schema.differentiable_inputs(len(op.input), _arguments(op, schema))


def _arguments(op: OperatorDef, schema: registry.OperatorSchema) -> dict[str, Any]:
    return arguments_of(op) if callable(schema.differentiable) or schema.sparse_gradient else {}


def gradient_of(
    op: OperatorDef, seeds: Sequence[Gradient], situation: Situation
) -> tuple[list[OperatorDef], list[Gradient]]:
    """The operators that turn the gradients of the outputs into those of the inputs, and the names of the latter."""
    if op.type in CUSTOM_RULES:
        made, gradients = CUSTOM_RULES[op.type](op, list(seeds))
        operators = [] if made is None else [made] if isinstance(made, OperatorDef) else list(made)
        operators = [OperatorDef._copy_of(each, [0]) for each in operators]  # The rule may keep its own.
        for each in operators:
            each.role = Role.BACKWARD
        return operators, [plain(gradient) for gradient in gradients]

    if CUSTOM_RULES:
        _refuse_nested_rules(op)
    places = range(len(op.input))
    if op.type == "ZeroGradient":
        return [backward_operator(op, "ZerosLike", op.input, [op.input[0] + "_grad"])], [op.input[0] + "_grad"]
    if op.type == "Sum" and len(op.output) == 1:
        return [], [seeds[0] if place in situation.wanted else None for place in places]
    sparse = _sparse_inputs(op, situation)
    if op.type == "Gather" and sparse:
        return [], [GradientSlice(op.input[1], seeds[0]), None]

    wanted = sorted(situation.wanted)
    names = {place: op.input[place] + ("_grad_values" if place in sparse else "_grad") for place in wanted}
    derivation = derived.Derivation(
        inputs=len(op.input),
        outputs=len(op.output),
        seeded=tuple(place for place, seed in enumerate(seeds) if seed is not None),
        wanted=tuple(wanted),
        sparse=tuple(sparse),
        later_twins=situation.later_twins,
        overwritten=int(bool(situation.overwritten)),
    )
    inputs = [*op.input, *op.output, *(str(seed) for seed in seeds if seed is not None)]
    made = backward_operator(op, op.type + derived.SUFFIX, inputs, list(names.values()))
    made.is_gradient_op = True
    made.arg.extend([*op.arg, *_recorded(derivation)])
    made.vetted = len(made.arg)
    return [made], [
        GradientSlice(op.input[sparse[place]], names[place]) if place in sparse else names.get(place)
        for place in places
    ]


@functools.lru_cache(256)
def _recorded(derivation: derived.Derivation) -> list[Argument]:
    return [make_argument(*pair) for pair in derivation.to_arguments().items()]


def _refuse_nested_rules(op: OperatorDef) -> None:
    """A nested net is differentiated as a whole, so a registered rule would be passed over there."""
    for inner in nested_operators(op):
        if inner.type in CUSTOM_RULES:
            where = f" (recorded at {inner.location})" if inner.location else ""
            raise NoGradientError(
                f"{inner.type}{where} has a rule from RegisterGradient, which cannot apply inside {op.type}. "
                "Move it out of the nested net, or register an operator whose body uses graph.custom_gradient."
            )


def _sparse_inputs(op: OperatorDef, situation: Situation) -> dict[int, int]:
    """The inputs that get a `GradientSlice`, with the inputs that are its indices."""
    schema = registry.lookup(op.type)
    arguments = _arguments(op, schema) if schema.sparse_gradient else {}
    # On another axis, or with negative indices that wrap, the indices are not the numbers of rows.
    if op.type == "Gather" and any(arguments.get(name) for name in ("axis", "wrap_indices", "dense_gradient")):
        return {}
    return {
        table: indices
        for table, indices in schema.sparse_inputs(len(op.input), arguments).items()
        if table in situation.wanted and table not in situation.overwritten and indices not in situation.overwritten
    }


def plain(gradient: Any) -> Gradient:
    """A gradient with strings for its blob references."""
    if isinstance(gradient, GradientSlice):
        return GradientSlice(str(gradient.indices), str(gradient.values))
    return None if gradient is None else str(gradient)
