"""The names of PyTorch and Keras, with what does their work here. Errors and the manual both read this table."""

from __future__ import annotations

from collections.abc import Collection

from netbuilder.errors import did_you_mean

COUNTERPARTS: dict[str, dict[str, str]] = {
    "Layers": {
        "Linear Dense": "brew.linear FC",
        "Conv2d": "brew.conv Conv",
        "Conv1d Conv3d": "brew.conv_nd Conv",
        "ConvTranspose2d Conv2DTranspose": "brew.conv_transpose ConvTranspose",
        "DepthwiseConv2D": "brew.group_conv",
        "Embedding EmbeddingBag": "brew.embedding",
        "MultiheadAttention": "brew.attention",
        "scaled_dot_product_attention": "graph.attention",
        "LSTM Bidirectional": "brew.lstm",
        "GRU": "brew.gru",
        "MaxPool1d MaxPool2d MaxPooling2D AdaptiveMaxPool2d GlobalMaxPooling2D": "brew.max_pool MaxPool",
        "AvgPool1d AvgPool2d AveragePooling2D": "brew.average_pool AveragePool",
        "AdaptiveAvgPool2d GlobalAveragePooling2D": "blob.mean ReduceMean",
        "Upsample UpSampling2D interpolate": "ResizeNearest UpsampleBilinear",
        "BatchNorm1d BatchNorm2d BatchNormalization batch_norm": "brew.spatial_bn SpatialBN",
        "LayerNorm LayerNormalization": "brew.layer_norm LayerNorm",
        "GroupNorm GroupNormalization": "brew.spatial_gn GroupNorm",
        "InstanceNorm2d": "brew.instance_norm InstanceNorm",
        "RMSNorm RMSNormalization": "brew.rms_norm RMSNorm",
        "Dropout": "brew.dropout Dropout",
    },
    "Activations": {
        "ReLU": "graph.relu Relu",
        "ReLU6": "ReluN",
        "LeakyReLU": "graph.leaky_relu LeakyRelu",
        "SiLU swish": "graph.silu Swish",
        "GELU": "graph.gelu Gelu",
        "ELU": "Elu",
        "SELU": "Selu",
        "Sigmoid": "graph.sigmoid Sigmoid",
        "Softplus": "graph.softplus Softplus",
        "Softmax": "graph.softmax Softmax",
        "LogSoftmax": "graph.log_softmax",
    },
    "Losses": {
        "CrossEntropyLoss NLLLoss CategoricalCrossentropy SparseCategoricalCrossentropy": "brew.cross_entropy",
        "BCEWithLogitsLoss BCELoss BinaryCrossentropy": "brew.binary_cross_entropy",
        "MSELoss MeanSquaredError": "brew.mse",
        "HuberLoss SmoothL1Loss Huber": "brew.huber",
    },
    "Tensors": {
        "view": "blob.reshape Reshape",
        "permute": "blob.transpose Transpose",
        "unsqueeze": "graph.expand_dims ExpandDims",
        "cat Concatenate": "graph.concatenate Concat",
        "chunk": "graph.split Split",
        "clamp": "graph.clip Clip",
        "masked_fill": "graph.where Where",
        "eq": "graph.equal EQ",
        "detach": "graph.stop_gradient StopGradient",
        "to float long": "blob.astype Cast",
        "size": "blob.shape",
        "randn_like": "GaussianFill",
        "rand_like": "UniformFill",
        "grad GradientTape": "brew.gradient",
    },
    "Optimizers": {
        "SGD": "optimizer.SgdOptimizer",
        "Adam": "optimizer.AdamOptimizer",
        "AdamW": "optimizer.AdamWOptimizer",
        "RMSprop": "optimizer.RmsPropOptimizer",
        "Adagrad": "optimizer.AdagradOptimizer",
        "Muon": "optimizer.MuonOptimizer",
    },
}
"""By topic. A key lists their names, and a value ours. One of ours without a dot is an operator."""


def _plain(name: str) -> str:
    return name.lower().replace("_", "")


def counterparts(name: str) -> list[str]:
    rows = (row for topic in COUNTERPARTS.values() for row in topic.items())
    return next((ours.split() for theirs, ours in rows if _plain(name) in _plain(theirs).split()), [])


def name_hint(name: str, known: Collection[str]) -> str:
    """`did_you_mean`, but a name of PyTorch or Keras gets its counterpart: SiLU is spelt like Selu, and is Swish."""
    if not (ours := counterparts(name)):
        return did_you_mean(name, known)
    if at_hand := [short for each in ours if (short := each.rpartition(".")[2]) in known]:
        return f" Did you mean {at_hand[0]!r}?"
    return f" Use {' or '.join(each if '.' in each else f'net.{each}' for each in ours)}."
