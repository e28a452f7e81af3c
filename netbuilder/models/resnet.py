"""Residual nets, with the blob names and shapes of Caffe2's, so that its weights fit them."""

from __future__ import annotations

from typing import Any

from netbuilder import brew
from netbuilder.brew.layer import Blob
from netbuilder.errors import ModelError
from netbuilder.model_helper import ModelHelper

__all__ = ["RESNEXT_BLOCK_CONFIG", "ResNetBuilder", "create_resnet50", "create_resnet_32x32", "create_resnext"]

RESNEXT_BLOCK_CONFIG = {
    18: (2, 2, 2, 2),
    34: (3, 4, 6, 3),
    50: (3, 4, 6, 3),
    101: (3, 4, 23, 3),
    152: (3, 8, 36, 3),
    200: (3, 24, 36, 3),
}
"""The number of blocks in each of the four stages, by depth."""

_MSRA: Any = ("MSRAFill", {})


class ResNetBuilder:
    """Stacks residual blocks on `prev_blob`, which is always the latest output."""

    def __init__(
        self,
        model: ModelHelper,
        prev_blob: Blob,
        no_bias: bool,
        is_test: bool,
        bn_epsilon: float = 1e-5,
        bn_momentum: float = 0.9,
    ) -> None:
        self.model, self.prev_blob = model, prev_blob
        self.no_bias, self.is_test = no_bias, is_test
        self.bn_epsilon, self.bn_momentum = bn_epsilon, bn_momentum
        self.comp_count = 0
        self.comp_idx = 0

    def add_conv(
        self, in_filters: int, out_filters: int, kernel: int, stride: int = 1, group: int = 1, pad: int = 0
    ) -> Blob:
        """The next convolution of the current block."""
        self.comp_idx += 1
        self.prev_blob = self._conv(
            self.prev_blob, self._name("conv"), in_filters, out_filters, kernel, stride=stride, group=group, pad=pad
        )
        return self.prev_blob

    def add_relu(self) -> Blob:
        """A ReLU, in place."""
        self.prev_blob = brew.relu(self.model, self.prev_blob, self.prev_blob)
        return self.prev_blob

    def add_spatial_bn(self, num_filters: int) -> Blob:
        """Batch normalization of the last convolution."""
        self.prev_blob = self._normalize(self.prev_blob, self._name("spatbn"), num_filters)
        return self.prev_blob

    def add_bottleneck(
        self,
        input_filters: int,
        base_filters: int,
        output_filters: int,
        stride: int = 1,
        group: int = 1,
        spatial_batch_norm: bool = True,
    ) -> int:
        """A block of 1x1, 3x3 and 1x1 convolutions. Returns `output_filters`."""
        shortcut, self.comp_idx = self.prev_blob, 0
        self._unit(input_filters, base_filters, 1, spatial_batch_norm)
        self.add_relu()
        self._unit(base_filters, base_filters, 3, spatial_batch_norm, stride=stride, group=group)
        self.add_relu()
        self._unit(base_filters, output_filters, 1, spatial_batch_norm)
        if output_filters != input_filters or stride != 1:
            shortcut = self._project(shortcut, input_filters, output_filters, stride, spatial_batch_norm)
        self._join(shortcut)
        return output_filters

    def add_simple_block(
        self, input_filters: int, num_filters: int, down_sampling: bool = False, spatial_batch_norm: bool = True
    ) -> None:
        """A block of two 3x3 convolutions."""
        shortcut, self.comp_idx, stride = self.prev_blob, 0, 2 if down_sampling else 1
        self._unit(input_filters, num_filters, 3, spatial_batch_norm, stride=stride)
        self.add_relu()
        self._unit(num_filters, num_filters, 3, spatial_batch_norm)
        if num_filters != input_filters or down_sampling:
            settings = {"epsilon": 1e-3, "momentum": None}  # Caffe2's, here alone.
            shortcut = self._project(shortcut, input_filters, num_filters, stride, spatial_batch_norm, **settings)
        self._join(shortcut)

    def _unit(self, dim_in: int, dim_out: int, kernel: int, normalized: bool, stride: int = 1, group: int = 1) -> None:
        self.add_conv(dim_in, dim_out, kernel, stride, group, pad=kernel // 2)
        if normalized:
            self.add_spatial_bn(dim_out)

    def _project(self, blob: Blob, dim_in: int, dim_out: int, stride: int, normalized: bool, **settings: Any) -> Blob:
        name = f"shortcut_projection_{self.comp_count}"
        projected = self._conv(blob, name, dim_in, dim_out, 1, stride=stride)
        return self._normalize(projected, name + "_spatbn", dim_out, **settings) if normalized else projected

    def _join(self, shortcut: Blob) -> None:
        self.prev_blob = brew.sum(self.model, [shortcut, self.prev_blob], self._name("sum"))
        self.add_relu()
        self.comp_idx += 1
        self.comp_count += 1

    def _conv(self, blob: Blob, name: str, dim_in: int, dim_out: int, kernel: int, **settings: Any) -> Blob:
        return brew.conv(self.model, blob, name, dim_in, dim_out, kernel, _MSRA, no_bias=self.no_bias, **settings)

    def _normalize(self, blob: Blob, name: str, channels: int, **settings: Any) -> Blob:
        settings = {"epsilon": self.bn_epsilon, "momentum": self.bn_momentum, **settings}
        return brew.spatial_bn(self.model, blob, name, channels, is_test=self.is_test, **settings)

    def _name(self, kind: str) -> str:
        return f"comp_{self.comp_count}_{kind}_{self.comp_idx}"


def create_resnet_32x32(
    model: ModelHelper, data: Blob, num_input_channels: int, num_groups: int, num_labels: int, is_test: bool = False
) -> Blob:
    """A net for 32x32 images: three stages of `2 * num_groups` simple blocks. Returns the probabilities."""
    stem = brew.conv(model, data, "conv1", num_input_channels, 16, 3, stride=1)
    stem = brew.spatial_bn(model, stem, "conv1_spatbn", 16, epsilon=1e-3, is_test=is_test)
    builder, channels = ResNetBuilder(model, brew.relu(model, stem, "relu1"), no_bias=False, is_test=is_test), 16
    for width in (16, 32, 64):
        for _ in range(2 * num_groups):
            builder.add_simple_block(channels, width, down_sampling=width != channels)
            channels = width
    pooled = brew.average_pool(model, builder.prev_blob, "final_avg", kernel=8, stride=1)
    return brew.softmax(model, brew.fc(model, pooled, "last_out", channels, num_labels), "softmax")


def create_resnext(
    model: ModelHelper,
    data: Blob,
    num_input_channels: int,
    num_labels: int,
    num_layers: int,
    num_groups: int,
    num_width_per_group: int,
    label: Blob | None = None,
    is_test: bool = False,
    no_loss: bool = False,
    no_bias: bool = True,
    conv1_kernel: int = 7,
    conv1_stride: int = 2,
    final_avg_kernel: int = 7,
    log: Any = None,
    bn_epsilon: float = 1e-5,
    bn_momentum: float = 0.9,
) -> Any:
    """A ResNeXt. Returns the logits with `no_loss`, else (softmax, loss) with a `label`, else the softmax.

    As in Caffe2, `bn_epsilon` and `bn_momentum` are the first normalization's alone, and the last pooling is global, so
    that `final_avg_kernel` changes nothing. Nothing is written to `log`.
    """
    if num_layers not in RESNEXT_BLOCK_CONFIG:
        raise ModelError(f"num_layers must be one of {list(RESNEXT_BLOCK_CONFIG)}, not {num_layers!r}.")
    builder = ResNetBuilder(model, data, no_bias, is_test)
    stem = builder._conv(data, "conv1", num_input_channels, 64, conv1_kernel, stride=conv1_stride, pad=3)
    stem = builder._normalize(stem, "conv1_spatbn_relu", 64, epsilon=bn_epsilon, momentum=bn_momentum)
    builder.prev_blob = brew.max_pool(model, brew.relu(model, stem, stem), "pool1", kernel=3, stride=2, pad=1)
    channels, first_width = 64, 64 if num_layers < 50 else 256
    for stage, blocks in enumerate(RESNEXT_BLOCK_CONFIG[num_layers]):
        inner, outer = num_groups * num_width_per_group * 2**stage, first_width * 2**stage
        for block in range(blocks):
            channels = builder.add_bottleneck(channels, inner, outer, 2 if stage and not block else 1, num_groups)
    pooled = brew.average_pool(model, builder.prev_blob, "final_avg", global_pooling=True)
    logits = brew.fc(model, pooled, f"last_out_L{num_labels}", channels, num_labels)
    if no_loss:
        return logits
    if label is None:
        return brew.softmax(model, logits, "softmax")
    return model.net.SoftmaxWithLoss([logits, label], ["softmax", "loss"])


def create_resnet50(
    model: ModelHelper,
    data: Blob,
    num_input_channels: int,
    num_labels: int,
    label: Blob | None = None,
    is_test: bool = False,
    no_loss: bool = False,
    no_bias: bool = False,
    conv1_kernel: int = 7,
    conv1_stride: int = 2,
    final_avg_kernel: int = 7,
) -> Any:
    """ResNet-50: `create_resnext` with 50 layers and one group of width 64."""
    options = label, is_test, no_loss, no_bias, conv1_kernel, conv1_stride, final_avg_kernel
    return create_resnext(model, data, num_input_channels, num_labels, 50, 1, 64, *options)
