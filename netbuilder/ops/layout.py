"""Caffe2's two orders of image axes. The primitives keep channels last, and transposes cost nothing."""

from __future__ import annotations

from typing import Literal

from netbuilder import graph as g
from netbuilder.graph import Tensor
from netbuilder.ops.checks import require_rank, sized

Order = Literal["NCHW", "NHWC", "nchw", "nhwc"]

# brew hands its scope's `order` to every operator that it records, also where no axis is a channel.
BREW_ARGUMENTS = ("order",)


def channel_axis(x: Tensor, order: Order) -> int:
    require_rank(x, "An input with channels", 2)
    return 1 if order.upper() == "NCHW" else x.ndim - 1


def to_channels_last(x: Tensor, order: Order) -> Tensor:
    return g.moveaxis(x, channel_axis(x, order), -1)


def from_channels_last(x: Tensor, order: Order) -> Tensor:
    return g.moveaxis(x, -1, channel_axis(x, order))


def per_channel(values: Tensor, what: str, x: Tensor, order: Order) -> Tensor:
    """One value for each channel of `x`, shaped to broadcast against it."""
    axis = channel_axis(x, order)
    return sized(values, f"{what}, with one value for each channel,", x.shape[axis], *(1,) * (x.ndim - 1 - axis))
