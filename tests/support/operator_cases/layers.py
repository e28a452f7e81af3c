"""Cases for products, convolutions, pools, normalizations and image operators."""

from __future__ import annotations

from tests.support.operator_cases.case import Case, f32, positive, real

ORDERS = ("NCHW", "NHWC")


def image(order: str, batch: int, channels: int, *sizes: int):
    """An image, or a filter, in the given order."""
    return real(batch, channels, *sizes) if order == "NCHW" else real(batch, *sizes, channels)


LINEAR = [
    Case("FC", real(3, 4), real(2, 4), real(2)),
    Case("FC", real(0, 4), real(2, 4), real(2)),
    Case("FC", real(3, 2, 2), real(2, 4), real(2)),
    Case("FC", real(2, 3, 4), real(2, 4), real(2), axis=2),
    Case("FC", real(2, 3, 4), real(2, 4), real(2), axis=-1),
    Case("FC", real(4), real(2, 4), real(2), axis=0),
    Case("FC", real(3, 4), real(2, 2, 2), real(2)),
    Case("FC", real(3, 4), real(2, 3, 4), real(6), axis_w=2),
    Case("FCTransposed", real(3, 4), real(4, 2), real(2)),
    Case("FCTransposed", real(2, 3, 4), real(2, 2, 3), real(3), axis=2, axis_w=2),
    *[
        Case("MatMul", real(*(4, 3) if a else (3, 4)), real(*(2, 4) if b else (4, 2)), trans_a=a, trans_b=b)
        for a in (0, 1)
        for b in (0, 1)
    ],
    Case("MatMul", real(2, 3, 4), real(2, 2, 3), axis_a=2, axis_b=2),
    Case("MatMul", real(3, 2, 2), real(4, 2)),
    *[
        Case("BatchMatMul", real(2, *(4, 3) if a else (3, 4)), real(2, *(2, 4) if b else (4, 2)), trans_a=a, trans_b=b)
        for a in (0, 1)
        for b in (0, 1)
    ],
    Case("BatchMatMul", real(2, 2, 3, 4), real(2, 2, 4, 1)),
    Case("BatchMatMul", real(3, 4), real(4, 2)),
    Case("BatchMatMul", real(0, 3, 4), real(0, 4, 2)),
    Case("BatchMatMul", real(2, 3, 4), real(4, 2), broadcast=1),
    Case("BatchMatMul", real(2, 1, 3, 4), real(3, 4, 2), broadcast=1),
    Case("BatchMatMul", real(4), real(2, 4, 3), broadcast=1),
    Case("BatchMatMul", real(2, 3, 4), real(4), broadcast=1),
    Case("BatchMatMul", real(4), real(4), broadcast=1),
    *[
        Case(name, real(*shape), real(*shape))
        for name in ("DotProduct", "CosineSimilarity", "L1Distance", "SquaredL2Distance")
        for shape in ((3, 4), (3,), (2, 2, 3))
        if (name, shape) != ("CosineSimilarity", (3,))
    ],
    Case("SquaredL2Distance", real(), real()),
    Case("CosineSimilarity", f32([[0, 0], [1, 2]]), f32([[1, 1], [2, 1]]), smooth=False),
    Case("DotProductWithPadding", real(2, 3), real(2, 5), pad_value=0.5),
    Case("DotProductWithPadding", real(2, 5), real(2, 3)),
    Case("DotProductWithPadding", real(2, 2), real(2, 6), replicate=True),
]

WINDOWS = [
    {"kernel": 3},
    {"kernel": 3, "stride": 2, "pad": 1},
    {"kernel": 2, "stride": 2},
    {"kernel_h": 2, "kernel_w": 3, "stride_h": 2, "stride_w": 1, "pad_t": 1, "pad_l": 0, "pad_b": 0, "pad_r": 2},
    {"kernels": [3, 2], "strides": [1, 2], "pads": [2, 1, 0, 1]},
    {"kernel": 3, "stride": 2, "legacy_pad": 1},
    {"kernel": 2, "stride": 2, "legacy_pad": 2},
    {"kernel": 3, "stride": 2, "legacy_pad": 2},
]


def kernel_of(window: dict) -> list[int]:
    return window.get("kernels") or [window.get("kernel", window.get(name)) for name in ("kernel_h", "kernel_w")]


CONVOLUTION = [
    case
    for order in ORDERS
    for case in (
        *[
            Case("Conv", image(order, 2, 2, 5, 4), image(order, 3, 2, *kernel_of(w)), real(3), order=order, **w)
            for w in WINDOWS
        ],
        Case("Conv", image(order, 1, 2, 5, 5), image(order, 2, 2, 2, 2), kernel=2, dilation=2, order=order),
        Case("Conv", image(order, 1, 2, 5, 5), image(order, 2, 2, 2, 2), kernel=2, dilations=[1, 3], order=order),
        Case("Conv", image(order, 1, 4, 3, 3), image(order, 6, 2, 2, 2), real(6), kernel=2, group=2, order=order),
        Case("Conv", image(order, 1, 3, 3, 3), image(order, 3, 1, 3, 3), kernel=3, pad=1, group=3, order=order),
        Case("Conv", image(order, 2, 3, 2, 2), image(order, 2, 3, 1, 1), real(2), kernel=1, order=order),
        Case("Conv", image(order, 0, 2, 3, 3), image(order, 2, 2, 2, 2), real(2), kernel=2, order=order),
        Case("Conv", image(order, 2, 2, 5), image(order, 3, 2, 2), real(3), kernels=[2], order=order),
        Case("Conv2D", image(order, 1, 2, 3, 3), image(order, 2, 2, 2, 2), real(2), kernel=2, order=order),
        Case("ConvRelu", image(order, 1, 2, 3, 3), image(order, 2, 2, 2, 2), real(2), kernel=2, order=order),
        Case(
            "Conv1D",
            image(order, 2, 2, 7),
            image(order, 3, 2, 3),
            real(3),
            kernels=[3],
            strides=[2],
            pads=[1, 2],
            dilations=[2],
            order=order,
        ),
        Case(
            "Conv3D",
            image(order, 1, 2, 3, 4, 3),
            image(order, 2, 2, 2, 3, 1),
            real(2),
            kernels=[2, 3, 1],
            strides=[1, 2, 2],
            pads=[1, 0, 0, 0, 1, 0],
            order=order,
            differs="gradients" if order == "NHWC" else "",
        ),
        *[
            Case(
                "ConvTranspose", image(order, 2, 2, 3, 2), image(order, 2, 3, *kernel_of(w)), real(3), order=order, **w
            )
            for w in (
                *WINDOWS[:5],
                {"kernel": 3, "stride": 2, "pad": 1, "adj": 1},
                {"kernel": 2, "stride": 3, "adj_h": 2, "adj_w": 0},
                {"kernels": [2, 2], "strides": [2, 2], "adjs": [0, 1]},
                {"kernel": 3, "stride": 2, "legacy_pad": 1},
                {"kernel": 3, "stride": 2, "legacy_pad": 2},
            )
        ],
        Case("ConvTranspose", image(order, 1, 2, 2, 2), image(order, 2, 1, 2, 2), kernel=2, no_bias=1, order=order),
        Case(
            "ConvTranspose", image(order, 1, 4, 2, 2), image(order, 4, 3, 2, 2), real(6), kernel=2, group=2, order=order
        ),
        Case("ConvTranspose", image(order, 0, 2, 2, 2), image(order, 2, 1, 2, 2), real(1), kernel=2, order=order),
        Case("Im2Col", image(order, 2, 2, 4, 3), kernel=2, order=order),
        Case("Im2Col", image(order, 1, 2, 5, 5), kernel_h=2, kernel_w=3, stride=2, pad=1, dilation=2, order=order),
        Case("Col2Im", image(order, 2, 8, 3, 2), image(order, 2, 2, 4, 3), kernel=2, order=order),
        Case("Col2Im", image(order, 1, 9, 2, 2), image(order, 1, 1, 4, 3), kernel=3, stride=2, pad=1, order=order),
    )
] + [
    Case("Conv", real(1, 2, 3, 3), real(2, 2, 2, 2), real(2), kernel=2, no_gradient_to_input=1),
    Case("LC", real(2, 2, 3, 3), real(2, 2, 3, 2, 2, 2), real(2, 2, 3), kernel=2),
    Case("LC", real(2, 3, 3, 2), real(2, 2, 3, 2, 2, 2), real(2, 2, 3), kernel=2, order="NHWC"),
    Case("LC2D", real(1, 2, 3, 3), real(2, 2, 1, 2, 2, 2), kernel=2, stride=2, pad=1),
    Case("LC1D", real(2, 2, 4), real(3, 3, 2, 2), real(3, 3), kernels=[2]),
    Case("LC3D", real(1, 1, 2, 3, 2), real(1, 2, 1, 2, 1, 2, 2, 2), real(1, 2, 1, 2), kernels=[2, 2, 2]),
]

POOLING = [
    case
    for order in ORDERS
    for name in ("MaxPool", "AveragePool")
    for case in (
        *[Case(name, image(order, 2, 2, 5, 4), order=order, **window) for window in WINDOWS],
        Case(name, image(order, 1, 2, 6, 5), kernel=3, stride=2, legacy_pad=3, order=order),
        Case(name, image(order, 1, 2, 6, 5), kernel=3, stride=2, pad=1, legacy_pad=3, order=order),
        Case(name, image(order, 1, 1, 5, 3), kernel=2, stride=2, pad=1, legacy_pad=3, order=order),
        Case(name, image(order, 2, 2, 3, 2), global_pooling=True, order=order),
        Case(name, image(order, 2, 2, 3, 2, 2), global_pooling=True, order=order),
        Case(name, image(order, 2, 2, 3, 3), kernel=3, order=order),
        Case(name, image(order, 0, 2, 4, 4), kernel=2, order=order),
        Case(name + "1D", image(order, 2, 2, 6), kernels=[3], strides=[2], pads=[1, 1], order=order),
        Case(name + "2D", image(order, 1, 2, 3, 3), kernel=2, order=order),
        Case(name + "3D", image(order, 1, 2, 3, 4, 3), kernels=[2, 3, 2], strides=[1, 2, 1], pads=[1] * 6, order=order),
    )
] + [
    case
    for order in ORDERS
    for case in (
        Case("AveragePool", image(order, 1, 2, 4, 4), kernel=3, stride=2, pad=1, count_include_pad=True, order=order),
        Case("LpPool", image(order, 1, 2, 4, 4), kernel=2, stride=2, order=order),
        Case("LpPool", image(order, 1, 2, 4, 4), kernel=3, pad=1, p=3.0, order=order),
    )
]
POOLING.append(Case("MaxPool", f32([[[[-1, -2], [-3, -4]]]]), kernel=2, stride=2, pad=1))

RUNNING = {"outputs": 5, "in_place": {1: 3, 2: 4}, "is_test": 0}


def statistics(channels: int):
    return real(channels), real(channels), real(channels), positive(channels)


NORMALIZATION = [
    case
    for order in ORDERS
    for case in (
        Case("SpatialBN", image(order, 3, 2, 2, 3), *statistics(2), order=order, **RUNNING),
        Case("SpatialBN", image(order, 3, 2, 4), *statistics(2), order=order, epsilon=0.1, momentum=0.5, **RUNNING),
        Case("SpatialBN", image(order, 2, 2, 2, 1, 2), *statistics(2), order=order, **RUNNING),
        Case("SpatialBN", image(order, 0, 2, 2, 2), *statistics(2), order=order, **RUNNING),
        Case(
            "SpatialBN",
            image(order, 2, 3, 2, 2),
            *statistics(3),
            order=order,
            is_test=1,
            epsilon=0.01,
            differs="gradients",
        ),
        Case("InstanceNorm", image(order, 2, 3, 2, 3), real(3), real(3), order=order),
        Case("InstanceNorm", image(order, 2, 3, 2, 3), real(3), real(3), order=order, epsilon=0.1, outputs=3),
        Case("GroupNorm", image(order, 2, 4, 2, 2), real(4), real(4), group=2, order=order, outputs=3),
        Case("GroupNorm", image(order, 2, 6, 3), real(6), real(6), group=3, epsilon=0.1, order=order, outputs=3),
        Case("GroupNorm", image(order, 0, 4, 2, 2), real(4), real(4), group=2, order=order, outputs=3),
        Case("GroupNorm", image(order, 1, 32, 2, 1), real(32), real(32), order=order, is_test=1),
        Case("LRN", image(order, 2, 5, 2, 2), size=3, alpha=0.5, beta=0.75, order=order, outputs=2),
        Case("LRN", image(order, 1, 3, 2, 1), size=5, alpha=0.1, beta=0.5, bias=2.0, order=order),
        Case("AffineChannel", image(order, 2, 3, 2, 2), real(3), real(3), order=order),
        Case("AffineChannel", image(order, 2, 3, 2), real(3), real(3), order=order, is_learnable=True),
        Case("BatchMoments", image(order, 2, 3, 2, 2), order=order, outputs=2, seeded=(0, 1)),
        Case("ChannelStats", image(order, 2, 3, 2, 2), order=order, outputs=2),
    )
] + [
    Case("SpatialBN", real(4, 3), *statistics(3), **RUNNING),
    Case("ChannelBackpropStats", real(2, 3, 2, 2), real(3), positive(3), real(2, 3, 2, 2), outputs=2),
    *[Case("LayerNorm", real(2, 3, 4), axis=axis, outputs=3) for axis in (0, 1, 2, -1)],
    Case("LayerNorm", real(0, 4), outputs=3),
    Case("LayerNorm", real(2, 3, 4), real(4), real(4), axis=2, epsilon=0.1, elementwise_affine=True, outputs=3),
    Case("LayerNorm", real(2, 3, 2), real(3, 2), real(3, 2), elementwise_affine=True, outputs=3),
    Case("RMSNorm", real(3, 4), real(4), real(4), outputs=2),
    Case("RMSNorm", real(2, 3, 4), real(4), real(4), axis=2, eps=0.1, outputs=2),
    Case("RMSNorm", real(2, 3, 2), real(3, 2), real(3, 2), outputs=2),
    *[Case(name, real(2, 3, 2), **axis) for name in ("Normalize", "NormalizeL1") for axis in ({}, {"axis": 1})],
    Case("Normalize", f32([[0, 0], [3, 4]]), smooth=False),
    Case("NormalizeL1", f32([[0, 0], [3, -4]]), smooth=False, differs="outputs"),
]

IMAGES = [
    case
    for order in ORDERS
    for case in (
        *[
            Case("PadImage", image(order, 1, 2, 3, 4), mode=mode, pad_t=1, pad_l=2, pad_b=2, pad_r=0, order=order)
            for mode in ("constant", "reflect", "edge")
        ],
        Case("PadImage", image(order, 2, 1, 2, 2), pad=1, value=0.5, order=order),
        Case("PadImage", image(order, 1, 1, 3, 3), pads=[-1, 0, 1, -1], order=order),
        Case("ResizeNearest", image(order, 1, 2, 2, 3), height_scale=2.0, width_scale=2.0, order=order),
        Case("ResizeNearest", image(order, 1, 2, 4, 3), height_scale=0.6, width_scale=1.7, order=order),
        Case("ChannelShuffle", image(order, 2, 6, 1, 2), group=2, order=order),
    )
] + [
    Case("ResizeNearest", real(1, 1, 2, 3), f32([1.5, 2])),
    Case("ResizeNearest3D", real(1, 2, 2, 2, 2), temporal_scale=1.0, height_scale=2.0, width_scale=2.0),
    Case("UpsampleBilinear", real(1, 2, 2, 3), height_scale=2.0, width_scale=2.0),
    Case("UpsampleBilinear", real(2, 1, 1, 3), height_scale=1.5, width_scale=1.7),
    Case("UpsampleBilinear", real(1, 1, 2, 2), f32([1.5, 2])),
    *[Case(name, real(*shape)) for name in ("NCHW2NHWC", "NHWC2NCHW") for shape in ((2, 3, 1, 2), (2, 3, 2))],
    Case("SpaceToBatch", real(2, 2, 4, 2), block_size=2),
    Case("SpaceToBatch", real(1, 1, 4, 1), block_size=3, pad=1),
    Case("SpaceToBatch", real(1, 1, 3, 2), pad_t=1),
    Case("BatchToSpace", real(8, 2, 2, 1), block_size=2),
    Case("BatchToSpace", real(4, 1, 2, 3), block_size=2, pad=1),
    Case("IntegralImage", real(1, 2, 2, 3), differs="gradients"),
    Case("NormalizePlanarYUV", real(2, 3, 1, 2), real(1, 3), positive(1, 3)),
]

# Caffe2 runs these only on a GPU.
UNRECORDED = [
    Case("MaxPoolWithIndex", image(order, 2, 2, 4, 5), kernel=3, stride=2, pad=1, order=order, outputs=2)
    for order in ORDERS
] + [Case(name, real(2, 3)) for name in ("CopyCPUToGPU", "CopyGPUToCPU")]

FAMILIES = {
    "linear": LINEAR,
    "convolution": CONVOLUTION,
    "pooling": POOLING,
    "normalization": NORMALIZATION,
    "images": IMAGES,
}
