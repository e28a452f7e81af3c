"""Complete a model for training on a copy, so that `Trainer` runs the very operators that a workspace would."""

from __future__ import annotations

import copy
from dataclasses import dataclass

from netbuilder import core, scope
from netbuilder.errors import MissingOptimizerError, ModelError
from netbuilder.model_helper import ModelHelper
from netbuilder.modeling.backward import Gradient
from netbuilder.modeling.parameter_info import ParameterInfo
from netbuilder.optimizer.base import Optimizer
from netbuilder.optimizer.fallback import record_update
from netbuilder.optimizer.settings import warn
from netbuilder.optimizer_context import checked_optimizer
from netbuilder.proto.caffe2_pb2 import OperatorDef
from netbuilder.runtime.collector import collector_paused
from netbuilder.utils import OPTIMIZER_ITERATION_NAME as ITERATION


@dataclass(frozen=True)
class TrainingProgram:
    """One step of training, and what sets it up.

    Attributes:
        parameters: Every trainable parameter, frozen ones included; `computed` has the running statistics.
        param_to_grad: The gradient of each parameter that is trained.
        optimizers: The optimizer of each of those; None if the user called it by hand.
        slots: The blobs that hold the optimizer's state for each of those.
        clips_rate: Whether a `build_*(max_gradient_norm=)` is in force.
        evaluation_ops: Operators that overwrite parameters with the weights to evaluate, where those differ.
        spare_gradients: The blob that `spare_updates` read the gradient from, for each parameter that has an optimizer
            but is not reached by the loss. Those operators are not in `net`: another loss may need them.
    """

    net: core.Net
    param_init_net: core.Net
    parameters: dict[str, ParameterInfo]
    computed: dict[str, ParameterInfo]
    param_to_grad: dict[str, Gradient]
    optimizers: dict[str, Optimizer | None]
    slots: dict[str, list[str]]
    clips_rate: bool
    evaluation_ops: list[OperatorDef]
    spare_gradients: dict[str, str]
    spare_updates: list[OperatorDef]


@collector_paused()
def record_training(
    model: ModelHelper, loss: str | core.BlobReference, fallback: Optimizer | None = None
) -> TrainingProgram:
    """Record whatever `model` lacks of penalties, gradients, updates and projections. The model stays as it is."""
    if fallback is not None:
        checked_optimizer(fallback, "Trainer's optimizer")
    with scope.EmptyNameScope():
        twin = _clone(model)
        _refuse_written_parameters(twin)
        _complete_gradients(twin, str(loss))
        forks: dict[int, Optimizer] = {}
        trained = _complete_updates(twin, fallback, forks)
        if not twin.param_to_grad and not any(map(_is_frozen, twin.parameter_infos().values())):
            warn(f"No gradient of {str(loss)!r} reaches a parameter of the model, so training will change nothing.")
        _free_counters_of_mutexes(twin)
        operators = twin.net.Proto().op
        count = len(operators)
        spare = _record_spare_updates(twin, fallback, forks)
        _free_counters_of_mutexes(twin)
        evaluation = core.Net("evaluation")
        for info in (*trained, *spare):
            if isinstance(optimizer := twin._updated_by.get(info.name), Optimizer):
                optimizer.record_evaluation(evaluation, info.blob)
    infos = twin.parameter_infos()
    slots, spare_updates = _slots(twin, [info.name for info in (*trained, *spare)], set(infos)), list(operators[count:])
    del operators[count:]
    return TrainingProgram(
        net=twin.net,
        param_init_net=twin.param_init_net,
        parameters={str(param): infos[str(param)] for param in twin.params},
        computed={str(param): infos[str(param)] for param in twin._computed_params},
        param_to_grad={info.name: info.grad for info in trained if info.grad is not None},
        optimizers={info.name: twin._updated_by.get(info.name) for info in trained},
        slots=slots,
        clips_rate=twin._clips_rate,
        evaluation_ops=list(evaluation.Proto().op),
        spare_gradients={info.name: str(info.grad) for info in spare},
        spare_updates=spare_updates,
    )


def _is_frozen(info: ParameterInfo) -> bool:
    return getattr(info.optimizer, "frozen", False)


def _clone(model: ModelHelper) -> ModelHelper:
    twin = copy.copy(model)
    vars(twin).update({name: copy.copy(value) for name, value in vars(model).items() if isinstance(value, list | dict)})
    twin._parameters_info = {name: copy.copy(info) for name, info in model._parameters_info.items()}
    twin.net, twin.param_init_net = _copy_of(model.net), _copy_of(model.param_init_net)
    return twin


def _copy_of(net: core.Net) -> core.Net:
    """A copy under the same name, so that generated blob names do not depend on how many copies were made."""
    twin = net.Clone("training")
    twin.Proto().name = net.Name()
    return twin


def _refuse_written_parameters(model: ModelHelper) -> None:
    params = set(map(str, model.params))
    for op in model.net.Proto().op:
        written = params.intersection(op.output)
        if written and op.role == core.Role.FORWARD and op.type != "StopGradient":
            raise ModelError(
                f"The {op.type} operator at {op.location} updates the parameter {min(written)!r} by hand. Trainer "
                "does not run that: use an optimizer (update_rule makes one of your formula), or the workspace."
            )


def _complete_gradients(model: ModelHelper, loss: str) -> None:
    if not model.gradient_ops_added:
        model.AddGradientOperators([core.BlobReference(loss)], wrt=model.params)
        return
    if loss not in model._losses:
        warn(
            f"The model's gradients are those of {model._losses}, so training will report {loss!r} but minimize those."
        )
    gradients: set[str] = set()
    for op in model.net.Proto().op:
        if op.role == core.Role.FORWARD and not gradients.isdisjoint(op.input):
            op.role = core.Role.GRADIENT_EDIT
        if op.role in (core.Role.BACKWARD, core.Role.GRADIENT_EDIT):
            gradients.update(op.output)
    if loss in gradients:
        raise ModelError(
            f"The loss {loss!r} is computed from the model's own backward pass, which is that of {model._losses}. "
            "To train on a gradient, take it with brew.gradient(model, y, x)."
        )


def _complete_updates(
    model: ModelHelper, fallback: Optimizer | None, forks: dict[int, Optimizer]
) -> list[ParameterInfo]:
    """Record the updates that are missing, and return the parameters that are trained."""
    recorded = {name for op in model.net.Proto().op if op.role == core.Role.UPDATE for name in op.output}
    recorded.update(model._updated_by)
    infos = model.GetOptimizationParamInfo(param for param in model.params if param in model.param_to_grad)
    missing = [info for info in infos if info.name not in recorded]
    if fallback is not None and infos and not missing:
        warn("The model's updates are recorded already, so Trainer's optimizer changes nothing. Drop one of the two.")
    for info in missing:
        chosen = info.optimizer or fallback
        if chosen is None:
            raise MissingOptimizerError(_describe_missing(info))
        _record_with(model, info, chosen, forks)
    return [info for info in infos if not getattr(model._updated_by.get(info.name), "frozen", False)]


def _record_with(model: ModelHelper, info: ParameterInfo, chosen: Optimizer, forks: dict[int, Optimizer]) -> None:
    if id(chosen) not in forks:
        forks[id(chosen)] = chosen._fork() if isinstance(chosen, Optimizer) else chosen
    record_update(model, info, forks[id(chosen)])
    model._updated_by[info.name] = chosen


def _record_spare_updates(
    model: ModelHelper, fallback: Optimizer | None, forks: dict[int, Optimizer]
) -> list[ParameterInfo]:
    """For the parameters that the net reads and the loss does not reach, such as a critic's beside an actor's loss."""
    read, spare = {name for op in model.net.Proto().op for name in op.input}, []
    for param in model.params:
        chosen = model._record_of(param).optimizer or fallback
        if param not in model.param_to_grad and param in read and chosen and not getattr(chosen, "frozen", False):
            model.grad_map[param] = param + "_grad"
            for info in model.GetOptimizationParamInfo([param]):
                _record_with(model, info, chosen, forks)
                spare.append(info)
    return spare


def _describe_missing(info: ParameterInfo) -> str:
    facts = [f"tag{'s' * (len(info.tags) > 1)} {', '.join(info.tags)}" if info.tags else "no tags"]
    facts += [f"created at {info.location}"] if info.location else []
    covered = ", ".join(f"{key} ({location})" for key, location in info.open_keys.items())
    contexts = f"The contexts open there cover only {covered}." if covered else "No UseOptimizer block was open there."
    return (
        f"The parameter {info.name!r} ({', '.join(facts)}) has no optimizer.\n{contexts}\n"
        f"Add a {' or '.join([*info.tags[-1:], 'DEFAULT'])} entry to UseOptimizer({{...}}), "
        "pass Trainer(optimizer=...), or give the parameter optimizer.Frozen()."
    )


def _free_counters_of_mutexes(model: ModelHelper) -> None:
    """A trainer owns its state, so it needs no mutex; and no other net is there to advance a shared counter for it."""
    operators = model.net.Proto().op
    mutexes = {op.input[0] for op in operators if op.type == "AtomicIter"}
    for op in operators:
        if op.type == "AtomicIter":
            op.type = "Iter"
            del op.input[0]
    fills = model.param_init_net.Proto().op
    for place in reversed([place for place, op in enumerate(fills) if mutexes.intersection(op.output)]):
        del fills[place]
    first_use = next((place for place, op in enumerate(operators) if ITERATION in op.input), None)
    if first_use is not None and not any(ITERATION in op.output for op in operators):
        with core.role(operators[first_use].role):
            model.net.insert_op_at_idx(core.CreateOperator("Iter", ITERATION, ITERATION), first_use)


def _slots(model: ModelHelper, trained: list[str], parameters: set[str]) -> dict[str, list[str]]:
    """A slot is a blob that the init net fills and an update overwrites. Its name starts with its parameter's."""
    slots: dict[str, list[str]] = {name: [] for name in trained}
    written = (name for op in model.net.Proto().op if op.role == core.Role.UPDATE for name in op.output)
    for name in dict.fromkeys(written):
        if name not in parameters and name != ITERATION and model.param_init_net.BlobIsDefined(name):
            owner = name
            while owner and owner not in slots:
                owner = owner.rpartition("_")[0]
            if owner:
                slots[owner].append(name)
    return slots
