"""The element-wise functions, on vectors. Those that nets spend time in are polynomials; the rest call libm."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence

import numpy as np

from netbuilder.kernels.builder import Builder, Variable
from netbuilder.kernels.values import F16, F32, I32, I64, U16, U32, U64, Value

LIBM = ["exp", "expm1", "log", "log1p", "tanh", "erf", "pow", "fmod", "cbrt"]
LIBM += ["sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh"]
_LN2_HIGH, _LN2_LOW = 0.693359375, math.log(2) - 0.693359375  # The first is short, so its multiples are exact.
_ROUNDER = 1.5 * 2**23  # Adding it leaves the nearest integer in the low bits.
# Fitted for the least relative error: (exp(r) - 1 - r) / r**2, and tanh(x) / x and erf(x) / x as fractions in x**2.
_EXP_SERIES = (0.5, 0.16666576, 0.041666467, 0.008363217, 0.0013933484)
_TANH = (
    (1.0, 0.1341586, 0.0035370789, 2.129939e-05, 1.433303e-08),
    (1.0, 0.46749187, 0.026034493, 0.0003353773, 8.1718906e-07),
)
_ERF = (
    (1.1283792, 0.1891604, 0.052601814, 0.0037165768, 0.00028456422, 2.07041e-06),
    (1.0, 0.50097203, 0.11361012, 0.014871051, 0.0011520605, 3.8284415e-05),
)


def _libm(name: str, *xs: Value) -> Value:
    k, dtype, lanes = xs[0].k, xs[0].dtype, xs[0].lanes
    name += "f" if dtype == F32 else ""
    if lanes == 1:
        return k.call(name, xs, dtype)
    spilled = [k.array(lanes, dtype) for _ in xs]
    for place, x in zip(spilled, xs, strict=True):
        place.store(x)
    with k.loop(0, lanes) as lane:
        (spilled[0] + lane).store(k.call(name, [(place + lane).load() for place in spilled], dtype))
    return spilled[0].load(lanes)


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """Horner's rule; the constant term comes first."""
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total.fma(x, coefficient)
    return total


def _split_exponential(x: Value) -> tuple[Value, Value, Value]:
    """The whole n, as an integer and as a float, and the small p for which exp(x) = 2**n * (1 + p)."""
    shifted = x.fma(1 / math.log(2), _ROUNDER)
    n = shifted - _ROUNDER
    r = n.fma(-_LN2_LOW, n.fma(-_LN2_HIGH, x))
    return shifted.bits(I32) - int(np.float32(_ROUNDER).view(I32)), n, (r * r).fma(_polynomial(r, _EXP_SERIES), r)


def _power_of_two(n: Value) -> Value:
    return ((n + 127) << 23).bits(F32)


def _is_avx512(x: Value) -> bool:
    return (x.dtype, x.lanes) == (F32, 16) and "+avx512f" in x.k.target.features


def _exp(x: Value) -> Value:
    n, whole, p = _split_exponential(x.max(-110.0).min(90.0))
    if _is_avx512(x):
        arguments = [p + 1, whole, x, "i16 -1", "i32 4"]  # All lanes, rounded as usual.
        return x.k.call("llvm.x86.avx512.mask.scalef.ps.512", arguments, F32, 16)
    half = n >> 1  # In two factors, so that the ends of the range round to zero and to infinity.
    return (p + 1) * _power_of_two(half) * _power_of_two(n - half)


def _expm1_of_moderate(x: Value) -> Value:
    n, _, p = _split_exponential(x)
    scale = _power_of_two(n)
    return scale.fma(p, scale - 1)


def _expm1(x: Value) -> Value:
    return (x > 20).select(_exp(x), _expm1_of_moderate(x.max(-20.0).min(20.0)))


def _saturating(x: Value, fraction: Sequence[Sequence[float]], limit: float) -> Value:
    """An odd function that rises to 1. Its `fraction` has passed 1 at `limit`, so from there on it is exact."""
    x = x.max(-limit).min(limit)
    above, below = (_polynomial(x * x, coefficients) for coefficients in fraction)
    return (x * above / below).max(-1.0).min(1.0)


def _log(x: Value) -> Value:
    """With x = 2**n * m and m near 1, log(m) = 2 atanh((m - 1) / (m + 1))."""
    root_half = int(np.float32(math.sqrt(0.5)).view(I32))
    offset = x.bits(I32) - root_half
    n, m = (offset >> 23).to(F32), ((offset & 0x7FFFFF) + root_half).bits(F32)
    s = (m - 1) / (m + 1)
    result = n.fma(_LN2_HIGH, s.fma(_polynomial(s * s, [2 / odd for odd in (1, 3, 5, 7, 9)]), n * _LN2_LOW))
    special = x.eq(0).select(x.like(-math.inf), (x < 0).select(math.nan, x))
    return ((x > 0) & (x < math.inf)).select(result, special)


def _log1p(x: Value) -> Value:
    rounded = x + 1
    return (rounded.eq(1) | x.eq(math.inf)).select(x, _log(rounded) * (x / (rounded - 1)))


def _sqrt(x: Value) -> Value:
    """AVX-512's square root takes 20 cycles and bounds Adam's update; refining its estimate takes 4, within an ulp."""
    if not _is_avx512(x):
        return x.intrinsic("sqrt")
    estimate = x.k.call("llvm.x86.avx512.rsqrt14.ps.512", [x, x, "i16 -1"], F32, 16)
    root, half = x * estimate, estimate * 0.5
    root = (-root).fma(half, 0.5).fma(root, root)
    table = x.k.constant(0x00100100, I32, 16)  # A digit for each class of x: zero and +inf are their own roots.
    return x.k.call("llvm.x86.avx512.mask.fixupimm.ps.512", [root, x, table, "i32 0", "i16 -1", "i32 4"], F32, 16)


_FLOAT32: dict[str, Callable[..., Value]] = {
    "exp": _exp,
    "expm1": _expm1,
    "log": _log,
    "log1p": _log1p,
    "tanh": lambda x: _saturating(x, _TANH, 10.0),
    "erf": lambda x: _saturating(x, _ERF, 4.5),
}


def _transcendental(name: str, *xs: Value) -> Value:
    if name not in _FLOAT32 or xs[0].dtype != F32:
        return _libm(name, *xs)
    with xs[0].k.holding_constants():
        return _FLOAT32[name](*xs)


def _divide(a: Value, b: Value) -> Value:
    if a.dtype.kind == "f":
        return a / b
    # The CPU traps on a zero divisor, and on the least integer over -1.
    negates = b.eq(-1) & (a.dtype.kind == "i")
    quotient = a / (b.eq(0) | negates).select(1, b)
    return b.eq(0).select(0, negates.select(-a, quotient))


def _fmod(a: Value, b: Value) -> Value:
    return _libm("fmod", a, b) if a.dtype.kind == "f" else b.eq(0).select(0, a - _divide(a, b) * b)


def _binade(x: Value) -> Value:
    integer, fraction_bits = (I32, 23) if x.dtype == F32 else (I64, 52)
    size = x.intrinsic("fabs")
    return x.eq(x).select((size.bits(integer) & -(1 << fraction_bits)).bits(x.dtype), size)


def _mix(key: Value, value: Value) -> Value:
    z = key.to(U64) + (value.to(U64) + 1) * 0x9E3779B97F4A7C15
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        z = (z ^ (z >> shift)) * factor
    return (z ^ (z >> 31)).to(I64)


def _draw(key: Value, position: Value) -> Value:
    z = position.to(U32)
    for half in (key, key >> 32):
        z = z ^ half.to(U32)
        for shift, factor in ((16, 0x7FEB352D), (15, 0x846CA68B)):
            z = (z ^ (z >> shift)) * factor
    return (z >> 8).to(I32).to(F32) * 2.0**-24


def widen_half(bits: Value) -> Value:
    """The float32 for the bits of a float16. Not every CPU has an instruction for it."""
    wide = bits.to(U32)
    size = wide & 0x7FFF
    normal = (size << 13) + (size >= 0x7C00).select(size.like(224 << 23), 112 << 23)
    magnitude = (size < 0x400).select((size.to(I32).to(F32) * 2.0**-24).bits(U32), normal)
    return (magnitude | (wide & 0x8000) << 16).bits(F32)


def narrow_half(x: Value) -> Value:
    """The bits of the float16 nearest to a float32."""
    size = x.intrinsic("fabs")
    bits = size.bits(U32)
    normal = (bits - (112 << 23) + 0xFFF + (bits >> 13 & 1)) >> 13
    subnormal = (size + 0.5).bits(U32) - (126 << 23)
    finite = (size < 2.0**-14).select(subnormal, normal.min(0x7C00))
    return (x.eq(x).select(finite, 0x7E00) | x.bits(U32) >> 16 & 0x8000).to(U16)


def _cast(x: Value, dtype: np.dtype) -> Value:
    if x.dtype.kind != "f" or dtype.kind in "fb":
        return x.to(dtype)
    wide = I64 if dtype.itemsize == 8 else I32
    bound = 2.0 ** (8 * wide.itemsize - 1)
    inside = (x < bound).select(x.max(-bound), 0).to(wide)
    return (x >= bound).select(np.iinfo(wide).max, inside).to(dtype)


_FUNCTIONS: dict[str, Callable[..., Value]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": _divide,
    "fmod": _fmod,
    "negative": operator.neg,
    "absolute": lambda x: x.intrinsic("fabs") if x.dtype.kind == "f" else (x < 0).select(-x, x),
    "sign": lambda x: (x > 0).select(1, (x < 0).select(-1, x)),
    "maximum": lambda a, b: b.eq(b).select(a.max(b), b),
    "minimum": lambda a, b: b.eq(b).select(a.min(b), b),
    "relu": lambda x: x.max(0),
    "sigmoid": lambda x: 1 / (_transcendental("exp", -x) + 1),
    "sqrt": _sqrt,
    "binade": _binade,
    "less": operator.lt,
    "less_equal": operator.le,
    "equal": Value.eq,
    "not_equal": Value.ne,
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    "bitwise_not": operator.invert,
    "where": Value.select,
    "mix": _mix,
    "draw": _draw,
}


def register_type(dtype: np.dtype) -> np.dtype:
    """float16 is computed as float32, and rounded after each step."""
    return F32 if dtype == F16 else dtype


def apply(function: str, inputs: Sequence[Value], dtype: np.dtype) -> Value:
    """The function of the graph's `Map` primitive of that name."""
    lanes = max(x.lanes for x in inputs)
    inputs = [x.splat(lanes) for x in inputs]
    if function == "cast":
        result = _cast(inputs[0], register_type(dtype))
    elif function in ("floor", "ceil", "trunc", "rint"):
        result = inputs[0].intrinsic(function)
    elif function in _FUNCTIONS:
        result = _FUNCTIONS[function](*inputs)
    else:
        result = _transcendental(function, *inputs)
    return widen_half(narrow_half(result)) if dtype == F16 else result


def neutral(kind: str, dtype: np.dtype) -> float:
    """What a sum, prod, max or min starts from."""
    if kind in ("sum", "prod"):
        return int(kind == "prod")
    if dtype.kind in "fb":
        low, high = (-math.inf, math.inf) if dtype.kind == "f" else (0, 1)
    else:
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    return low if kind == "max" else high


def combine(kind: str, a: Value, b: Value) -> Value:
    return _FUNCTIONS[{"sum": "add", "prod": "multiply", "max": "maximum", "min": "minimum"}[kind]](a, b)


class Accumulator:
    """A running sum, prod, max or min, kept lane by lane."""

    def __init__(self, k: Builder, kind: str, dtype: np.dtype, lanes: int) -> None:
        self._kind = kind
        self._neutral = k.constant(neutral(kind, dtype), register_type(dtype), lanes)
        self._total = Variable(self._neutral)

    def add(self, x: Value, mask: Value | None) -> None:
        x = self._neutral.like(x)
        self._total.set(combine(self._kind, self._total.get(), x if mask is None else mask.select(x, self._neutral)))

    def by_lane(self) -> Value:
        return self._total.get()

    def result(self) -> Value:
        total = self.by_lane()
        while total.lanes > 1:
            half = total.lanes // 2
            total = combine(self._kind, total.shuffle(range(half)), total.shuffle(range(half, 2 * half)))
        return total
