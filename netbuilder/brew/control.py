"""Branches and loops whose bodies are models."""

from __future__ import annotations

from collections.abc import Iterable

from netbuilder import control_ops_util
from netbuilder.brew.layer import Blob
from netbuilder.brew.registry import helper
from netbuilder.model_helper import ModelHelper
from netbuilder.modeling.backward import require_no_own_penalty


def _outer_scope(model: ModelHelper, external_blobs: Iterable[Blob]) -> list[str]:
    """Each name as given and in the current name scope, and the model's parameters."""
    names = [external_blobs] if isinstance(external_blobs, Blob) else list(external_blobs)
    return [*map(str, names), *(str(control_ops_util.reference(x)) for x in names), *map(str, model.GetAllParams(""))]


def _condition(blob: Blob, *models: ModelHelper | None) -> Blob:
    scoped = control_ops_util.reference(blob)
    return scoped if any(model is not None and model.net.BlobIsDefined(scoped) for model in models) else blob


@helper
def cond(
    model: ModelHelper,
    cond_blob: Blob,
    external_blobs: Iterable[Blob],
    then_model: ModelHelper,
    else_model: ModelHelper | None = None,
) -> None:
    """Run the net of `then_model` if the single boolean `cond_blob` holds, and else that of `else_model`.

    They may read and write `external_blobs` and the parameters of `model`; their other blobs vanish with them.
    Make them with `param_model=model` if they create parameters.
    """
    require_no_own_penalty(then_model, else_model)
    scope, else_net = _outer_scope(model, external_blobs), else_model.net if else_model else None
    control_ops_util.add_if_op(model.net, _condition(cond_blob, model), scope, then_model.net, else_net)


@helper
def loop(
    model: ModelHelper,
    cond_blob: Blob,
    external_blobs: Iterable[Blob],
    loop_model: ModelHelper,
    cond_model: ModelHelper | None = None,
) -> None:
    """Run the net of `loop_model` while `cond_blob` holds. That of `cond_model` computes it before each test.

    They share blobs with `model` as the branches of `cond` do.
    """
    require_no_own_penalty(loop_model, cond_model)
    condition, scope = _condition(cond_blob, cond_model, loop_model), _outer_scope(model, external_blobs)
    control_ops_util.add_while_op(model.net, condition, scope, loop_model.net, cond_model.net if cond_model else None)
