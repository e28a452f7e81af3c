"""ShuffleNet V2 (Ma et al., 2018) for images of 224 by 224, with the blob names and shapes of Caffe2's."""

from __future__ import annotations

from typing import Any

from netbuilder import brew
from netbuilder.brew.layer import Blob
from netbuilder.errors import ModelError
from netbuilder.model_helper import ModelHelper

__all__ = ["OUTPUT_CHANNELS", "create_shufflenet"]

OUTPUT_CHANNELS = {
    "0.5x": (24, 48, 96, 192, 1024),
    "1.0x": (24, 116, 232, 464, 1024),
    "1.5x": (24, 176, 352, 704, 1024),
    "2.0x": (24, 244, 488, 976, 2048),
}
"""Of the five stages, by width."""

_REPEATS = {2: 3, 3: 7, 4: 3}
_MSRA: Any = ("MSRAFill", {})


def create_shufflenet(
    model: ModelHelper,
    data: Blob,
    num_input_channels: int,
    num_labels: int,
    label: Blob | None = None,
    is_test: bool = False,
    no_loss: bool = False,
    *,
    width: str = "1.0x",
) -> Any:
    """Returns the logits with `no_loss`, `(softmax, loss)` with a `label`, and else the softmax."""
    if width not in OUTPUT_CHANNELS:
        raise ModelError(f"width is one of {', '.join(OUTPUT_CHANNELS)}, not {width!r}.")
    channels = dict(enumerate(OUTPUT_CHANNELS[width], 1))

    def normalized(x: Blob, name: str, wide_in: int, wide_out: int, **window: Any) -> Blob:
        x = brew.conv(model, x, name, wide_in, wide_out, weight_init=_MSRA, **window)
        return brew.spatial_bn(model, x, x + "_bn", wide_out, epsilon=1e-5, is_test=is_test)

    def pointwise(x: Blob, name: str, wide_in: int, wide_out: int) -> Blob:
        x = normalized(x, name, wide_in, wide_out, kernel=1)
        return brew.relu(model, x, x)

    def depthwise(x: Blob, name: str, wide: int, stride: int) -> Blob:
        return normalized(x, name, wide, wide, kernel=3, stride=stride, group=wide, pad=1)

    def unit(left: Blob, right: Blob, name: str, wide_in: int, half: int, stride: int) -> Blob:
        right = pointwise(right, name + "_right_conv1", wide_in, half)
        right = pointwise(depthwise(right, name + "_right_dwconv", half, stride), name + "_right_conv2", half, half)
        return model.net.ChannelShuffle(
            brew.concat(model, [right, left], name + "_concat"), name + "_ch_shuffle", group=2
        )

    x: Blob = brew.conv(
        model, data, "stage1_conv", num_input_channels, channels[1], weight_init=_MSRA, kernel=3, stride=2
    )
    x = brew.max_pool(model, x, "stage1_pool", kernel=3, stride=2)
    for stage, repeats in _REPEATS.items():
        name, before, half = f"stage{stage}_stride2", channels[stage - 1], channels[stage] // 2
        left = pointwise(depthwise(x, name + "left_dwconv", before, 2), name + "_left_conv1", before, half)
        x = unit(left, x, name, before, half, 2)
        for repeat in range(1, repeats + 1):
            name = f"stage{stage}_stride1_repeat{repeat}"
            left, right = model.net.Split(x, [name + "_left", name + "_right"])
            x = unit(left, right, name, half, half, 1)
    x = model.net.AveragePool(brew.conv(model, x, "conv5", channels[4], channels[5], kernel=1), "avg_pool", kernel=7)
    logits = brew.fc(model, x, f"last_out_L{num_labels}", channels[5], num_labels)
    if no_loss:
        return logits
    if label is None:
        return brew.softmax(model, logits, "softmax")
    return model.net.SoftmaxWithLoss([logits, label], ["softmax", "loss"])
