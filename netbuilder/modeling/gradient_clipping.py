"""Clip each parameter's gradient on its own. For all of them together, see `Trainer`'s `max_gradient_norm`."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from netbuilder import core
from netbuilder.errors import ModelError
from netbuilder.modeling.net_modifier import NetModifier, defined_blob, named_after
from netbuilder.optimizer.settings import warn

__all__ = ["GradientClipping"]


class GradientClipping(NetModifier):
    """Clips the gradients in `grad_map` in place. Apply it after `AddGradientOperators` and before a `build_*`.

    "by_value" keeps each element from `clip_min` to `clip_max`. "by_norm" keeps the norm at most `clip_threshold`, or
    with `use_parameter_norm` at most that share of the parameter's norm. Sparse gradients are left alone.
    """

    L1_NORM, L2_NORM = "l1_norm", "l2_norm"
    BY_NORM, BY_VALUE = "by_norm", "by_value"
    GRAD_CLIP_METHODS = (BY_NORM, BY_VALUE)
    CLIP_GRADIENT_NORM_TYPES = (L2_NORM, L1_NORM)

    def __init__(
        self,
        grad_clip_method: str,
        clip_norm_type: str = L2_NORM,
        clip_threshold: float = 0.1,
        use_parameter_norm: bool = False,
        compute_norm_ratio: bool = False,
        clip_max: float = 1,
        clip_min: float = -1,
        blobs_to_include: Iterable[Any] | None = None,
        blobs_to_exclude: Iterable[Any] | None = None,
    ) -> None:
        if grad_clip_method not in self.GRAD_CLIP_METHODS:
            raise ModelError(f"grad_clip_method is one of {self.GRAD_CLIP_METHODS}, not {grad_clip_method!r}.")
        if clip_norm_type not in (*self.CLIP_GRADIENT_NORM_TYPES, None):
            raise ModelError(f"clip_norm_type is one of {self.CLIP_GRADIENT_NORM_TYPES}, not {clip_norm_type!r}.")
        if compute_norm_ratio and not use_parameter_norm:
            warn("As in Caffe2, compute_norm_ratio changes nothing without use_parameter_norm.")
        self.grad_clip_method, self.clip_norm_type = grad_clip_method, clip_norm_type or self.L2_NORM
        self.clip_threshold, self.clip_min, self.clip_max = float(clip_threshold), float(clip_min), float(clip_max)
        self.use_parameter_norm, self.compute_norm_ratio = use_parameter_norm, compute_norm_ratio
        self.blobs_to_include, self.blobs_to_exclude = blobs_to_include, blobs_to_exclude

    def modify_net(self, net: core.Net, init_net: Any = None, grad_map: Any = None, blob_to_device: Any = None) -> None:
        if grad_map is None:
            raise ModelError("GradientClipping needs a grad_map, such as model.param_to_grad.")
        names = grad_map if self.blobs_to_include is None else self.blobs_to_include
        params = [defined_blob(net, name) for name in names]
        excluded = set(map(str, self.blobs_to_exclude or ()))
        if missing := [str(param) for param in params if param not in grad_map]:
            raise ModelError(f"blobs_to_include names {missing[0]!r}, which has no gradient in grad_map.")
        with core.role(core.Role.GRADIENT_EDIT):
            for param in params:
                if param not in excluded and not isinstance(grad_map[param], core.GradientSlice):
                    self._clip(net, param, core.BlobReference(str(grad_map[param])))

    def _clip(self, net: core.Net, param: core.BlobReference, gradient: core.BlobReference) -> None:
        if self.grad_clip_method == self.BY_VALUE:
            net.Clip(gradient, gradient, min=self.clip_min, max=self.clip_max)
            return
        norms = [self._norm(net, blob) for blob in ([gradient, param] if self.use_parameter_norm else [gradient])]
        if self.use_parameter_norm and self.compute_norm_ratio:
            net.Div(norms, named_after(net, param, "_norm_ratio"))
        net.ClipTensorByScaling([gradient, *norms], gradient, threshold=self.clip_threshold)

    def _norm(self, net: core.Net, blob: core.BlobReference) -> core.BlobReference:
        p = 2 if self.clip_norm_type == self.L2_NORM else 1
        total = net.LpNorm(blob, named_after(net, blob, f"_l{p}_norm"), p=p)
        return net.Pow(total, exponent=0.5) if p == 2 else total
