"""Initializers record the operator that first fills a parameter."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from netbuilder import core
from netbuilder.errors import ModelError
from netbuilder.modeling.parameter_info import ParameterInfo

__all__ = [
    "ExternalInitializer",
    "Initializer",
    "PseudoFP16Initializer",
    "ReversePseudoFP16Initializer",
    "update_initializer",
]

Fill = tuple[str, Mapping[str, Any]]
"""A fill operator and its arguments, such as `("GaussianFill", {"std": 0.01})`."""


class Initializer:
    """Fills a parameter by one operator: `Initializer("GaussianFill", std=0.01)`."""

    def __init__(self, operator_name: str | None = None, **kwargs: Any) -> None:
        self.operator_name = operator_name
        self.operator_kwargs = kwargs

    def update(self, operator_name: str, kwargs: Mapping[str, Any]) -> None:
        """Name the operator of an initializer that was made without one."""
        if self.operator_name is not None:
            raise ModelError(f"This initializer uses {self.operator_name} already. Make a new one for {operator_name}.")
        self.operator_name = operator_name
        self.operator_kwargs = dict(kwargs)

    def create_param(self, param_name: core.BlobReference, init_net: core.Net, shape: Sequence[int]) -> ParameterInfo:
        """Record the fill in `init_net`."""
        if self.operator_name is None:
            raise ModelError(
                f"The initializer of {str(param_name)!r} names no operator. Try Initializer('XavierFill')."
            )
        param = getattr(init_net, self.operator_name)([], param_name, **{**self.operator_kwargs, "shape": shape})
        return ParameterInfo(None, param, shape=shape)


class ExternalInitializer:
    """Fills nothing: the parameter is fed, loaded, or initialized by another model."""

    def create_param(self, param_name: core.BlobReference, init_net: core.Net, shape: Sequence[int]) -> ParameterInfo:
        """Only name the parameter."""
        if isinstance(param_name, core.BlobReference):
            return ParameterInfo(None, core.BlobReference(str(param_name), init_net), shape=shape)
        return ParameterInfo(None, core.ScopedBlobReference(param_name, init_net), shape=shape)


class PseudoFP16Initializer(Initializer):
    """Caffe2's half-precision parameters, which only its GPU operators could use. Refused when used."""

    def create_param(self, param_name: core.BlobReference, init_net: core.Net, shape: Sequence[int]) -> ParameterInfo:
        raise ModelError(
            f"{type(self).__name__} asks for {str(param_name)!r} in float16, which netbuilder does not train. "
            "Use Initializer; netbuilder.compression makes trained weights smaller."
        )


class ReversePseudoFP16Initializer(PseudoFP16Initializer):
    """Refused when used, like `PseudoFP16Initializer`."""


def update_initializer(
    initializer_class: type[Initializer] | None,
    operator_name_and_kwargs: Fill | None,
    default_operator_name_and_kwargs: Fill,
) -> Initializer:
    """An initializer from a helper's `WeightInitializer` and `weight_init` arguments, or from its default fill."""
    fill = operator_name_and_kwargs or default_operator_name_and_kwargs
    if not (isinstance(fill, tuple | list) and len(fill) == 2 and isinstance(fill[1], Mapping)):
        raise ModelError(f"A fill is an operator's name and its arguments, such as ('MSRAFill', {{}}), not {fill!r}.")
    return (initializer_class or Initializer)(fill[0], **fill[1])
