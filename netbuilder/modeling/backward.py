"""Record a model's backward pass, with the penalties and without the frozen parameters that its contexts chose."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from netbuilder import core
from netbuilder.errors import MissingBlobError, did_you_mean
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
    needed = _sources(model.net, model._losses)
    penalties = list(model._penalties)
    for name, info in infos.items():
        if info.regularizer is not None and name in needed and name not in frozen:
            penalty = info.regularizer(model.net, model.param_init_net, info.blob, by=RegularizationBy.ON_LOSS)
            penalties += [] if penalty is None else [penalty]

    if frozen:
        wrt = [blob for blob in (model.net.external_inputs if wrt is None else wrt) if str(blob) not in frozen]
    # Updates and weight decay overwrite a parameter's gradient, so no two may share one.
    gradients = model.net.AddGradientOperators(seeds | dict.fromkeys(penalties), skip, wrt=wrt, distinct=model.params)
    return {blob: gradient for blob, gradient in gradients.items() if str(blob) not in frozen}


def _sources(net: core.Net, outputs: Iterable[str]) -> set[str]:
    """The blobs whose gradient `outputs` may have."""
    needed = set(outputs)
    for op in reversed(net.Proto().op):
        if not needed.isdisjoint(op.output):
            if op.type == "StopGradient":
                needed.difference_update(op.output)
            else:
                needed.update(op.input)
    return needed
