"""Cases for fills, element-wise functions, activations and arithmetic."""

from __future__ import annotations

import numpy as np

from tests.support.operator_cases.case import TIED, Case, f32, flags, i32, i64, positive, real, texts, unit

FLOAT, INT32, BOOL, UINT8, INT8, UINT16, INT16, INT64, FLOAT16, DOUBLE = 1, 2, 5, 6, 7, 8, 9, 10, 12, 13
EXTREMES = f32([-np.inf, -100, -20, -1e-6, 0, 1e-8, 20, 100, np.inf])
TRUTHS = flags([[0, 0, 1], [1, 0, 1]])

FILLS = [
    Case("ConstantFill"),
    Case("ConstantFill", shape=[2, 3]),
    Case("ConstantFill", shape=[2, 0], value=1.5),
    Case("ConstantFill", shape=[2], value=1),
    Case("ConstantFill", shape=[2], value=True),
    Case("ConstantFill", shape=[2], value=2**40),
    *[Case("ConstantFill", shape=[2], value=3, dtype=dtype) for dtype in (INT32, UINT8, INT8, UINT16, INT16, INT64)],
    Case("ConstantFill", shape=[2], value=1, dtype=BOOL),
    Case("ConstantFill", shape=[2], value=0.25, dtype=DOUBLE),
    Case("ConstantFill", shape=[2], dtype=INT32),
    Case("ConstantFill", real(2, 3), value=2.0),
    Case("ConstantFill", i32([1, 2]), value=2.0, extra_shape=[3]),
    Case("ConstantFill", i64([1, 2]), value=2.0, input_as_shape=1),
    Case("ConstantFill", i64([1, 2]), value=2.0, input_as_shape=1, extra_shape=[2]),
    Case("ConstantFill", real(2, 3), f32([7])),
    Case("ConstantFill", real(2, 3), i64([7]), dtype=INT64),
    Case("Float16ConstantFill", shape=[2], value=1.5),
    Case("DiagonalFill", shape=[3, 3], value=2.0),
    Case("DiagonalFill", shape=[2, 4], value=2, dtype=INT32),
    Case("DiagonalFill", shape=[4, 2], value=2),
    Case("DiagonalFill", shape=[2, 2, 2], value=1.0),
    Case("DiagonalFill", real(2, 3), value=1.0),
    Case("RangeFill", shape=[2, 3]),
    Case("RangeFill", real(4)),
    Case("GivenTensorFill", shape=[2, 2], values=[1.0, 2.5, 3.0, 4.0]),
    Case("GivenTensorFill", shape=[], values=[1.5]),
    Case("GivenTensorFill", real(2), values=[1.0, 2.0]),
    Case("GivenTensorFill", shape=[2], values=[1, 2], dtype=INT32),
    Case("GivenTensorFill", shape=[2], values=[1.0, 2.0], dtype=DOUBLE),
    Case("GivenTensorDoubleFill", shape=[2], values=[1.0, 2.5]),
    Case("GivenTensorIntFill", shape=[2, 1], values=[1, -2]),
    Case("GivenTensorIntFill", i64([1, 2]), values=[1, -2], input_as_shape=1),
    Case("GivenTensorInt16Fill", shape=[2], values=[1, -2]),
    Case("GivenTensorInt64Fill", shape=[2], values=[1, 2**40]),
    Case("GivenTensorBoolFill", shape=[2], values=[1, 0]),
    Case("GivenTensorStringFill", shape=[2], values=["a", "bc"]),
    Case("GivenTensorByteStringToUInt8Fill", shape=[3], values=["abc"]),
    Case("Range", i32(4)),
    Case("Range", i64(2), i64(5)),
    Case("Range", i32(7), i32(1), i32(-2)),
    Case("Range", i32(5), i32(2)),
    Case("Range", f32(0.5), f32(2), f32(0.4), smooth=False),
    Case("UniformFill", shape=[2, 3], min=-1.0, max=2.0, random=True),
    Case("UniformFill", i64([2, 3]), f32(-1), f32(1), input_as_shape=1, random=True),
    Case("UniformFill", real(2), extra_shape=[3], random=True),
    Case("Float16UniformFill", shape=[2, 3], min=-1.0, max=2.0, random=True),
    Case("UniformIntFill", shape=[5], min=2, max=4, random=True),
    Case("UniformIntFill", i64([2, 3]), i32(1), i32(5), input_as_shape=1, random=True),
    Case("UniformIntFill", i64([2, 3]), i32(5), i32(1), input_as_shape=1),
    Case("UniqueUniformFill", shape=[5], min=2, max=14, random=True),
    Case("UniqueUniformFill", i64([3]), i64([2, 3]), min=2, max=14, dtype=INT64, input_as_shape=1, random=True),
    Case("GaussianFill", shape=[2, 3], mean=1.0, std=0.5, random=True),
    Case("XavierFill", shape=[2, 3], random=True),
    Case("MSRAFill", shape=[2, 3, 1, 1], random=True),
]

MATH = [
    *[
        Case(name, real(2, 3))
        for name in ("Abs", "Atan", "Cbrt", "Ceil", "Cos", "Cosh", "Cube", "Erf", "Exp", "Floor", "Negative")
    ],
    *[Case(name, real(2, 3)) for name in ("Reciprocal", "Sign", "Sin", "Sinh", "Sqr")],
    *[Case(name, unit(2, 3)) for name in ("Acos", "Asin", "Log", "Log1p", "Logit", "Rsqrt", "Sqrt", "Tan")],
    *[Case(name, i32([-2, 0, 3])) for name in ("Cube", "Negative", "Sign")],
    *[Case(name, f32([-1, 0, 1]), smooth=False) for name in ("Abs", "Sign")],
    Case("Exp", f32([-np.inf, -200, 0]), smooth=False),
    Case("Exp", real(0, 3)),
    Case("Logit", f32([0, 0.01, 0.3, 0.99, 1]), eps=0.05),
    Case("Clip", real(3, 3), min=-0.5, max=1.0),
    Case("Clip", real(3, 3), min=-0.5),
    Case("Clip", real(3, 3), max=0.5),
    Case("Clip", f32([-1, 0, 0.5, 1, 2]), min=0.0, max=1.0, smooth=False),
    Case("Scale", real(2, 3)),
    Case("Scale", real(2, 3), scale=-0.25),
    Case("ScaleBlobs", real(2), real(1, 3), outputs=2, scale=3.0),
    Case("IsNaN", f32([1, np.nan, np.inf])),
    Case("ReplaceNaN", f32([1, np.nan, np.inf]), smooth=False),
    Case("ReplaceNaN", f32([1, np.nan]), value=2.0, smooth=False),
    Case("Not", TRUTHS),
    Case("Mod", i32([-7, -3, 0, 7]), divisor=3),
    Case("Mod", i64([-7, -3, 0, 7]), divisor=-3),
    Case("Mod", i64([-7, -3, 0, 7]), divisor=3, sign_follow_divisor=True),
    Case("Mod", i32([-7, -3, 0, 7]), divisor=-3, sign_follow_divisor=True),
    *[Case("Cast", f32([0, 1.7, 2.2, 100]), to=to) for to in (INT32, BOOL, UINT8, INT8, UINT16, INT16, INT64)],
    Case("Cast", f32([-1.7, -0.2]), to=INT32),
    Case("Cast", real(3), to=DOUBLE, from_type=FLOAT),
    Case("Cast", np.array([0, 7, 255], np.uint8), to=FLOAT),
    Case("Cast", TRUTHS, to=FLOAT),
    Case("Cast", i64([1, -2]), to="float"),
    Case("FloatToHalf", real(4), smooth=False),
    Case("HalfToFloat", np.array([0.5, -3], np.float16), smooth=False),
    Case("StumpFunc", real(6), threshold=0.2, low_value=-1.0, high_value=3.0),
    Case("Bucketize", f32([[-1, 0.1], [1, 2.5], [3, 9]]), boundaries=[0.1, 1.0, 2.6]),
    Case("IsMemberOf", i32([1, 2, 3, 4]), value=[2, 4, 9]),
    Case("IsMemberOf", i64([1, 2]), value=[2], dtype=INT64),
    Case("BatchBoxCox", positive(3, 3), f32([0, 0.5, 2]), f32([0.1, 0, 1])),
    Case("PiecewiseLinearTransform", real(6, 1), bounds=[-1.0, 0.0, 1.0], slopes=[1.0, 2.0], intercepts=[0.0, 0.5]),
    Case("PiecewiseLinearTransform", real(5, 2), f32([-1, 0, 1, 0, 1, 1.5]), real(4), real(4)),
    Case("PiecewiseLinearTransform", unit(4, 2), f32([0.2, 0.5, 0.8]), real(2), real(2), binary=True),
]

ACTIVATIONS = [
    *[
        Case(name, real(3, 4))
        for name in ("Relu", "ReluN", "LeakyRelu", "Elu", "Selu", "Gelu", "HardSigmoid", "Mish", "Sigmoid", "Softplus")
    ],
    *[Case(name, real(3, 4)) for name in ("Softsign", "Swish", "Tanh", "ThresholdedRelu", "Glu")],
    *[Case(name, f32([-1, 0, 1]), smooth=False) for name in ("Relu", "ReluN", "LeakyRelu", "Elu", "Selu", "Softplus")],
    *[Case(name, EXTREMES, smooth=False) for name in ("Relu", "Sigmoid", "Tanh", "HardSigmoid")],
    Case("Relu", real(0, 3)),
    Case("Relu", real()),
    Case("ReluN", real(3, 4), n=1.0),
    Case("LeakyRelu", real(3, 4), alpha=0.2),
    Case("Elu", real(3, 4), alpha=0.5),
    Case("Selu", real(3, 4), alpha=1.2, scale=1.5),
    Case("Gelu", real(3, 4), fast_gelu=True),
    Case("HardSigmoid", real(3, 4), alpha=0.6, beta=0.3),
    Case("ThresholdedRelu", real(3, 4), alpha=0.3),
    Case("Glu", real(2, 4, 3), dim=1),
    Case("PRelu", real(2, 3, 2, 2), unit(3)),
    Case("PRelu", real(2, 3, 2, 2), unit(1)),
    Case("PRelu", real(2, 2, 2, 3), unit(3), order="NHWC"),
    Case("PRelu", real(4, 3), unit(3)),
    Case("Softmax", real(3, 4)),
    Case("Softmax", real(0, 4)),
    *[Case("Softmax", real(2, 3, 2), axis=axis) for axis in (0, 1, 2, -1)],
    Case("Softmax", f32([[0, -np.inf, 1], [1e4, 1e4, -1e4]]), smooth=False),
    Case("Dropout", real(3, 4), is_test=1),
    Case("Dropout", real(3, 4), outputs=2, is_test=0, ratio=0.0),
    Case("Dropout", real(3, 4), outputs=2, is_test=0, ratio=0.3, random=True),
]

BROADCASTS = [
    ((2, 3), (2, 3), {}),
    ((2, 1, 3), (4, 1), {}),
    ((), (2,), {}),
    ((0, 3), (3,), {}),
    ((2, 3, 2), (3, 2), {"broadcast": 1}),
    ((2, 3, 2), (1,), {"broadcast": 1}),
    ((2, 3, 2), (3,), {"broadcast": 1, "axis": 1}),
    ((2, 3, 2), (2, 3), {"broadcast": 1, "axis": 0}),
    ((2, 3, 2, 2), (1, 2, 1), {"broadcast": 1, "axis": 1}),
    ((2, 3, 2, 2), (3,), {"broadcast": 1, "axis_str": "C"}),
    ((2, 2, 2, 3), (3,), {"broadcast": 1, "axis_str": "C", "order": "NHWC"}),
]

ARITHMETIC = [
    *[
        Case(name, real(*a), positive(*b), **arguments)
        for name in ("Add", "Sub", "Mul", "Div")
        for a, b, arguments in BROADCASTS
    ],
    *[Case(name, i32([7, -7, 7, -7]), i32([2, 2, -2, -2])) for name in ("Add", "Sub", "Mul", "Div")],
    Case("Div", i64([2**40 + 1, -5]), i64([3]), broadcast=1),
    *[Case(name, i32([[1, 2, 3], [3, 2, 1]]), i32([2, 2, 1])) for name in ("EQ", "NE", "LT", "LE", "GT", "GE")],
    *[Case(name, real(2, 3), real(2), broadcast=1, axis=0) for name in ("EQ", "NE", "LT", "LE", "GT", "GE")],
    Case("EQ", TRUTHS, flags([0, 1, 1])),
    *[Case(name, TRUTHS, flags([0, 1, 1])) for name in ("And", "Or", "Xor", "BitwiseAnd")],
    *[Case(name, TRUTHS, flags([0, 1]), broadcast=1, axis=0) for name in ("And", "Or", "Xor")],
    *[Case(name, i32([[5, -3, 12]]), i32([6, 7, 9])) for name in ("BitwiseAnd", "BitwiseOr", "BitwiseXor")],
    *[Case("Pow", positive(2, 3), exponent=exponent) for exponent in (0.0, 1.0, 2.0, 0.5, -1.0, 2.7)],
    Case("Pow", f32([-2, 0, 3]), exponent=2.0),
    Case("Pow", f32([-2, 0, 3]), exponent=3.0),
    Case("Pow", positive(2, 3), real(2, 3)),
    Case("Pow", positive(2, 3), real(3), broadcast=1),
    Case("Pow", positive(2, 3), real(2), broadcast=1, axis=0),
    *[Case(name, *[real(2, 3)] * count) for name in ("Sum", "Max", "Min", "Mean", "SumRelu") for count in (1, 3)],
    *[Case(name, f32([1, 2]), f32([1, 3]), f32([1, 2]), **TIED) for name in ("Max", "Min")],
    Case("Sum", i32([1, 2]), i32([3, 4])),
    Case("SumInt", i32([1, 2]), i32([3, 4])),
    Case("Where", TRUTHS, real(2, 3), real(2, 3)),
    Case("Where", flags([1, 0]), real(2, 3), real(2, 3), broadcast_on_rows=True),
    Case("Where", flags([1, 0]), i64([1, 2]), i64([3, 4])),
    Case("Conditional", flags([1, 0]), real(2, 3), real(2, 3)),
    Case("RowMul", real(3, 2), real(3)),
    Case("SquareRootDivide", real(3, 2), i32([4, 0, 2])),
    Case("SquareRootDivide", real(3, 2), positive(3)),
    Case("ElementwiseLinear", real(2, 3), real(3), real(3)),
    Case("ElementwiseLinear", real(2, 3, 2), real(6), real(6)),
    Case("ElementwiseLinear", real(2, 3, 2), real(2), real(2), axis=2),
    Case("SumReduceLike", real(2, 3, 2), real(3, 2)),
    Case("SumReduceLike", real(2, 3, 2), real(3), axis=1),
    Case("SumReduceLike", real(2, 3, 2), real(1)),
    Case("SumReduceLike", real(2, 3, 2, 2), real(1, 2, 1), axis=1),
]

WORDS = texts("netbuilder", "net", "", "builder")
STRINGS = [
    Case("StringPrefix", WORDS, length=4),
    Case("StringSuffix", WORDS, length=4),
    Case("StringStartsWith", WORDS, prefix="net"),
    Case("StringEndsWith", WORDS, suffix="der"),
    Case("StringEquals", WORDS, text="net"),
    Case("StringJoin", WORDS.reshape(2, 2)),
    Case("StringJoin", i32([[1, 2, 3], [4, 5, 6]]), delimiter="-", axis=1),
    Case("StringJoin", f32([1.5, 2])),
]

FAMILIES = {"fills": FILLS, "math": MATH, "activations": ACTIVATIONS, "arithmetic": ARITHMETIC, "strings": STRINGS}
