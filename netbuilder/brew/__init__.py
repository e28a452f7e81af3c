"""Helpers that add a layer to a model: they create and tag its parameters, and record its operator."""

from collections.abc import Callable
from typing import Any

from netbuilder.brew import left_out  # noqa: F401
from netbuilder.brew.basic import (
    accuracy,
    add_weight_decay,
    arg_min,
    batch_mat_mul,
    concat,
    db_input,
    depth_concat,
    dropout,
    fused_8bit_rowwise_quantized_to_float,
    image_input,
    iter,
    mat_mul,
    prelu,
    reduce_sum,
    relu,
    softmax,
    sparse_lengths_sum_4bit_rowwise_sparse,
    sub,
    sum,
    tanh,
    transpose,
)
from netbuilder.brew.control import cond, loop
from netbuilder.brew.convolution import (
    average_pool,
    conv,
    conv_nd,
    conv_transpose,
    group_conv,
    group_conv_deprecated,
    max_pool,
    max_pool_with_index,
)
from netbuilder.brew.dense import elementwise_linear, embedding, fc, fc_decomp, linear, packed_fc
from netbuilder.brew.losses import binary_cross_entropy, cross_entropy, gradient, huber, mse
from netbuilder.brew.normalization import (
    instance_norm,
    layer_norm,
    lrn,
    moments_with_running_stats,
    rms_norm,
    spatial_bn,
    spatial_gn,
)
from netbuilder.brew.registry import Register, arg_scope, find_helper, get_current_scope, has_helper
from netbuilder.brew.sequences import attention, gru, lstm

__all__ = [
    "Register",
    "accuracy",
    "add_weight_decay",
    "arg_min",
    "arg_scope",
    "attention",
    "average_pool",
    "batch_mat_mul",
    "binary_cross_entropy",
    "concat",
    "cond",
    "conv",
    "conv_nd",
    "conv_transpose",
    "cross_entropy",
    "db_input",
    "depth_concat",
    "dropout",
    "elementwise_linear",
    "embedding",
    "fc",
    "fc_decomp",
    "fused_8bit_rowwise_quantized_to_float",
    "get_current_scope",
    "gradient",
    "group_conv",
    "group_conv_deprecated",
    "gru",
    "has_helper",
    "huber",
    "image_input",
    "instance_norm",
    "iter",
    "layer_norm",
    "linear",
    "loop",
    "lrn",
    "lstm",
    "mat_mul",
    "max_pool",
    "max_pool_with_index",
    "moments_with_running_stats",
    "mse",
    "packed_fc",
    "prelu",
    "reduce_sum",
    "relu",
    "rms_norm",
    "softmax",
    "sparse_lengths_sum_4bit_rowwise_sparse",
    "spatial_bn",
    "spatial_gn",
    "sub",
    "sum",
    "tanh",
    "transpose",
]


def __getattr__(name: str) -> Callable[..., Any]:
    """The helpers that `Register` added."""
    return find_helper(name)
