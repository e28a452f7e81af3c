"""Cases for the gradient operators that can be recorded by hand. Inputs that stand for outputs are true ones."""

from __future__ import annotations

import numpy as np

from tests.support.operator_cases.case import Case, f32, i32, i64, real, unit

X = f32([[1, 3, -2], [0.5, -1, 4]])
OTHER = f32([[2, 1, -3], [1, -4, 0.5]])
IMAGE = X.reshape(1, 1, 2, 3)
MEAN, DEVIATION = X.mean(1, keepdims=True), np.sqrt(X.var(1, keepdims=True) + np.float32(1e-5))

GRADIENTS = [
    *[Case(f"{name}Gradient", real(2, 3), real(2, 3)) for name in ("Relu", "Sigmoid", "Tanh", "Abs", "Gelu")],
    Case("SoftmaxGradient", unit(2, 3, 2), real(2, 3, 2)),
    Case("SoftmaxGradient", unit(2, 3, 2), real(2, 3, 2), axis=2),
    Case("SwishGradient", X, X / (1 + np.exp(-X.astype(float)).round(6)).astype(np.float32), real(2, 3)),
    Case("AveragedLossGradient", real(4), real()),
    Case("SumElementsGradient", X, real(), average=True),
    Case("LpNormGradient", X, real(1), p=1),
    Case("IntegralImageGradient", IMAGE, real(1, 1, 3, 4), differs="outputs"),
    *[Case(f"ReduceFront{kind}Gradient", real(3), X, i32([2, 1, 2])) for kind in ("Sum", "Mean")],
    *[Case(f"ReduceBack{kind}Gradient", real(2), X) for kind in ("Sum", "Mean")],
    Case("ReduceBackMeanGradient", real(2), i64([2, 3])),
    Case("ReduceFrontMaxGradient", real(3), X, X.max(0)),
    Case("ReduceBackMaxGradient", real(2), X, X.max(1)),
    *[
        Case(f"Reduce{kind}Gradient", real(2, 1), X, getattr(X, kind.lower())(1, keepdims=True), axes=[1])
        for kind in ("Sum", "Mean", "Max", "Min")
    ],
    *[
        Case(f"{name}Gradient", real(1, 1, 4, 6), IMAGE, height_scale=2.0, width_scale=2.0)
        for name in ("ResizeNearest", "UpsampleBilinear")
    ],
    Case("MaxPoolGradient", IMAGE, f32([[[[3, 4]]]]), real(1, 1, 1, 2), kernel=2),
    Case("AveragePoolGradient", IMAGE, f32([[[[0.875, 1]]]]), real(1, 1, 1, 2), kernel=2),
    Case("MaxGradient", np.maximum(X, OTHER), real(2, 3), X, OTHER, outputs=2),
    Case("MinGradient", np.minimum(X, OTHER), real(2, 3), X, OTHER, outputs=2),
    *[Case(f"{name}Gradient", real(2, 3), X, real(3), outputs=2) for name in ("Add", "Sub", "Mul")],
    Case("MulGradient", real(2, 3), X, real(2), broadcast=1, axis=0, outputs=2),
    Case("DivGradient", real(2, 3), X, OTHER, X / OTHER, outputs=2),
    Case("SigmoidCrossEntropyWithLogitsGradient", real(2), X, unit(2, 3)),
    *[Case(f"{name}Gradient", X, OTHER, real(2), outputs=2) for name in ("DotProduct", "SquaredL2Distance")],
    Case("LabelCrossEntropyGradient", unit(2, 3), i32([2, 0]), real(2)),
    Case("PairWiseLossGradient", real(4), f32([0, 1, 1, 2]), real(1)),
    Case("LayerNormGradient", real(2, 3), (X - MEAN) / DEVIATION, MEAN, DEVIATION, X),
    Case("FCGradient", real(2, 3, 4), real(5, 4), real(2, 3, 5), axis=2, outputs=3),
    Case("ConvGradient", real(2, 2, 3, 3), real(3, 2, 2, 2), real(2, 3, 2, 2), kernel=2, outputs=3),
    Case("ConvGradient", real(1, 2, 3, 3), real(3, 2, 2, 2), real(1, 3, 2, 2), kernel=2, no_bias=1, outputs=2),
]

FAMILIES = {"gradients": GRADIENTS}
