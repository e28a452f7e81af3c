"""Record a model's backward pass, with the penalties and without the frozen parameters that its contexts chose."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from netbuilder import core
from netbuilder.errors import MissingBlobError, ModelError, did_you_mean
from netbuilder.proto.dependencies import needed_places
from netbuilder.regularizer import RegularizationBy

if TYPE_CHECKING:
    from netbuilder.model_helper import ModelHelper

Gradient = core.BlobReference | core.GradientSlice


def record_gradients(
    model: ModelHelper, ys: Any, skip: int, wrt: Iterable[Any] | None = None
) -> dict[core.BlobReference, Gradient]:
    """The body of `ModelHelper.AddGradientOperators`."""
    seeds = dict(ys) if isinstance(ys, Mapping) else dict.fromkeys(ys if isinstance(ys, list | tuple) else [ys])
    for loss in seeds:
        if not model.net.BlobIsDefined(loss):
            hint = did_you_mean(str(loss), model.net.UsedBlobNames())
            raise MissingBlobError(f"The model {model.name!r} does not compute the loss {str(loss)!r}.{hint}")
    model._losses = [str(loss) for loss in seeds]

    infos = model.parameter_infos()
    frozen = {name for name, info in infos.items() if info.is_frozen}
    needed = _sources(model.net, model._losses) if any(info.regularizer is not None for info in infos.values()) else ()
    penalties = list(model._penalties)
    for name, info in infos.items():
        if info.regularizer is not None and name in needed and name not in frozen:
            penalty = info.regularizer(model.net, model.param_init_net, info.blob, by=RegularizationBy.ON_LOSS)
            penalties += [] if penalty is None else [penalty]

    if frozen:
        # Operators that were pasted into the proto read blobs that it does not list as inputs.
        inputs = core.get_undefined_blobs(core.get_ssa(model.net)[0])
        wrt = [blob for blob in ([*inputs, *model.params] if wrt is None else wrt) if str(blob) not in frozen]
    # Updates and weight decay overwrite a parameter's gradient, so no two may share one.
    gradients = model.net.AddGradientOperators(seeds | dict.fromkeys(penalties), skip, wrt=wrt, distinct=model.params)
    return {blob: gradient for blob, gradient in gradients.items() if str(blob) not in frozen}


def require_no_own_penalty(*bodies: ModelHelper | None) -> None:
    """Refuse the body of a branch, a loop or a recurrent step if a penalty of it would not reach the loss."""
    for body in filter(None, bodies):
        outside = {str(blob) for blob in body.param_model._penalties} if body.param_model else set()
        if lost := [str(blob) for blob in body._penalties if str(blob) not in outside]:
            raise ModelError(
                f"The penalty {lost[0]!r} is inside the nested net {body.name!r}, from where it cannot reach the loss. "
                "Compute it in the outer model. For a SlimmingPruner, pass weight=0 and put an L1Norm on the scales."
            )


def _sources(net: core.Net, outputs: Iterable[str]) -> set[str]:
    """The blobs whose gradient `outputs` may have."""
    accesses = [(() if op.type == "StopGradient" else op.input, op.output) for op in net.Proto().op]
    needed = set(outputs)
    needed.update(*(accesses[place][0] for place in needed_places(accesses, needed)))
    return needed
