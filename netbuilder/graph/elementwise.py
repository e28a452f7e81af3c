"""The map primitive: each element-wise function with its NumPy definition and its derivative."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from netbuilder.errors import ShapeError
from netbuilder.graph.sources import constant, element_type
from netbuilder.graph.tensor import Primitive, Tensor
from netbuilder.graph.views import broadcast_shapes, broadcast_to

if TYPE_CHECKING:
    from numpy.typing import DTypeLike

Operand = Tensor | float | np.generic | np.ndarray
BOOL = np.dtype(bool)


@dataclass(frozen=True)
class Function:
    """An element-wise function; calling it on tensors and numbers broadcasts them and records a `Map`."""

    name: str
    reference: Callable[..., Any]
    derivative: Callable[..., Any] | None  # (dy, y, *inputs) -> a gradient for each input
    kinds: str = "f"
    is_test: bool = False

    def __call__(self, *operands: Operand) -> Tensor:
        inputs = unify(self.name, operands)
        if inputs[0].dtype.kind not in self.kinds:
            raise ShapeError(f"{self.name} is not defined for {inputs[0].dtype}. Cast the input first.")
        return apply(self.name, inputs, BOOL if self.is_test else inputs[0].dtype)


FUNCTIONS: dict[str, Function] = {}


@dataclass(frozen=True)
class Map(Primitive):
    """Applies a function to inputs of one shape."""

    function: str

    def evaluate(self, node: Tensor, /, *arrays: Any) -> np.ndarray:
        if self.function == "cast":
            return _cast(arrays[0], node.dtype)
        return FUNCTIONS[self.function].reference(*arrays)

    def gradient(self, node: Tensor, dy: Tensor, /) -> Sequence[Tensor | None]:
        if self.function == "cast":
            return [cast(dy, node.inputs[0].dtype)]
        derivative = FUNCTIONS[self.function].derivative
        if derivative is None:
            return [None] * len(node.inputs)
        result = derivative(dy, node, *node.inputs)
        return [result] if isinstance(result, Tensor) else result


_map_of = functools.cache(Map)


def define(
    name: str,
    reference: Callable[..., Any],
    derivative: Callable[..., Any] | None = None,
    kinds: str = "f",
    is_test: bool = False,
) -> Function:
    FUNCTIONS[name] = Function(name, reference, derivative, kinds, is_test)
    return FUNCTIONS[name]


def apply(function: str, inputs: Sequence[Tensor], dtype: np.dtype) -> Tensor:
    shape = broadcast_shapes(*[x.shape for x in inputs])
    return Tensor(_map_of(function), [x if x.shape is shape else broadcast_to(x, shape) for x in inputs], shape, dtype)


def unify(name: str, operands: Sequence[Operand]) -> list[Tensor]:
    """Tensors of one type. Numbers and arrays take the type of the tensors beside them."""
    types = {x.dtype for x in operands if isinstance(x, Tensor)}
    if len(types) > 1:
        raise ShapeError(f"{name} cannot mix {' and '.join(sorted(map(str, types)))}. Cast one of them.")
    dtype = types.pop() if types else np.result_type(*(constant(x).dtype for x in operands))  # type: ignore[arg-type]
    for x in operands:
        if dtype.kind != "f" and isinstance(x, float | np.floating) and not float(x).is_integer():
            raise ShapeError(f"{name} cannot mix {dtype} and the fraction {x}. Cast the tensor to a float type.")
    return [x if isinstance(x, Tensor) else constant(x, dtype) for x in operands]


def _cast(x: np.ndarray, dtype: np.dtype) -> np.ndarray:
    if x.dtype.kind != "f" or dtype.kind in "fb":
        return x.astype(dtype)
    limits = np.iinfo(np.int64 if dtype.itemsize == 8 else np.int32)
    wide = np.nan_to_num(x.astype(np.float64))
    inside = np.maximum(wide, limits.min).astype(limits.dtype)
    return np.where(wide >= limits.max, limits.dtype.type(limits.max), inside).astype(dtype)


def _divide(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


def _pow_derivative(dy: Tensor, y: Tensor, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    return where(equal(b, 0), 0, dy * b * _pow(a, b - 1)), where(equal(a, 0), 0, dy * y * log(a))


NUMBERS, ANY = "fiu", "fiub"

add = define("add", np.add, lambda dy, y, a, b: (dy, dy), NUMBERS)
subtract = define("subtract", np.subtract, lambda dy, y, a, b: (dy, -dy), NUMBERS)
multiply = define("multiply", np.multiply, lambda dy, y, a, b: (dy * b, dy * a), NUMBERS)
divide = define("divide", _divide, lambda dy, y, a, b: (dy / b, -(dy / b) * y), NUMBERS)
fmod = define("fmod", np.fmod, lambda dy, y, a, b: (dy, -dy * trunc(a / b)), NUMBERS)
_pow = define("pow", np.power, _pow_derivative)
negative = define("negative", np.negative, lambda dy, y, x: -dy, NUMBERS)
absolute = define("absolute", np.abs, lambda dy, y, x: dy * sign(x), NUMBERS)
sign: Function = define("sign", np.sign, None, NUMBERS)
# These three keep a NaN, which is how divergence shows.
maximum = define("maximum", np.maximum, lambda dy, y, a, b: (where(a < b, 0, dy), where(a < b, dy, 0)), ANY)
minimum = define("minimum", np.minimum, lambda dy, y, a, b: (where(a > b, 0, dy), where(a > b, dy, 0)), ANY)
relu = define("relu", lambda x: np.maximum(x, 0), lambda dy, y, x: where(y > 0, dy, y), NUMBERS)

sqrt = define("sqrt", np.sqrt, lambda dy, y, x: dy * 0.5 / y)
cbrt = define("cbrt", np.cbrt, lambda dy, y, x: dy / (3 * y * y))
exp = define("exp", np.exp, lambda dy, y, x: dy * y)
expm1 = define("expm1", np.expm1, lambda dy, y, x: dy * (y + 1))
log = define("log", np.log, lambda dy, y, x: dy / x)
log1p = define("log1p", np.log1p, lambda dy, y, x: dy / (x + 1))
tanh = define("tanh", np.tanh, lambda dy, y, x: dy * (1 - y * y))
sigmoid = define("sigmoid", lambda x: 1 / (1 + np.exp(-x)), lambda dy, y, x: dy * y * (1 - y))
erf = define("erf", np.vectorize(math.erf, [float]), lambda dy, y, x: dy * (2 / math.sqrt(math.pi)) * exp(-x * x))
sin = define("sin", np.sin, lambda dy, y, x: dy * cos(x))
cos: Function = define("cos", np.cos, lambda dy, y, x: -dy * sin(x))
tan = define("tan", np.tan, lambda dy, y, x: dy * (1 + y * y))
asin = define("asin", np.arcsin, lambda dy, y, x: dy / sqrt(1 - x * x))
acos = define("acos", np.arccos, lambda dy, y, x: -dy / sqrt(1 - x * x))
atan = define("atan", np.arctan, lambda dy, y, x: dy / (1 + x * x))
sinh = define("sinh", np.sinh, lambda dy, y, x: dy * cosh(x))
cosh: Function = define("cosh", np.cosh, lambda dy, y, x: dy * sinh(x))

floor = define("floor", np.floor)
ceil = define("ceil", np.ceil)
trunc: Function = define("trunc", np.trunc)
rint = define("rint", np.rint)
# It is exact, which 2 ** floor(log2(x)) is not.
binade = define("binade", lambda x: np.where(np.isfinite(x) & (x != 0), np.ldexp(0.5, np.frexp(x)[1]), np.abs(x)))

less = define("less", np.less, None, ANY, is_test=True)
less_equal = define("less_equal", np.less_equal, None, ANY, is_test=True)
equal = define("equal", np.equal, None, ANY, is_test=True)
not_equal = define("not_equal", np.not_equal, None, ANY, is_test=True)
bitwise_and = define("bitwise_and", np.bitwise_and, None, "iub")
bitwise_or = define("bitwise_or", np.bitwise_or, None, "iub")
bitwise_xor = define("bitwise_xor", np.bitwise_xor, None, "iub")
bitwise_not = define("bitwise_not", np.invert, None, "iub")

define("where", np.where, lambda dy, y, test, a, b: (None, where(test, dy, 0), where(test, 0, dy)))

# What `help` and the manual say of each.
for _name, _meaning in {
    "add": "a + b.",
    "subtract": "a - b.",
    "multiply": "a * b.",
    "divide": "a / b. Between integers it truncates, and by zero gives zero; the `/` of blobs gives floats.",
    "fmod": "The remainder of a / b, with the sign of a.",
    "negative": "-x.",
    "absolute": "The magnitude of x.",
    "sign": "-1, 0 or 1.",
    "maximum": "The greater of a and b, or NaN if one is. On a tie, a gets the gradient.",
    "minimum": "The lesser of a and b, or NaN if one is. On a tie, a gets the gradient.",
    "relu": "max(x, 0).",
    "sqrt": "The square root.",
    "cbrt": "The cube root.",
    "exp": "e ** x.",
    "expm1": "exp(x) - 1, which stays exact near zero.",
    "log": "The natural logarithm.",
    "log1p": "log(1 + x), which stays exact near zero.",
    "sigmoid": "1 / (1 + exp(-x)).",
    "erf": "Gauss's error function.",
    **{name: f"The {word}, of radians." for name, word in (("sin", "sine"), ("cos", "cosine"), ("tan", "tangent"))},
    **{"a" + name: f"The inverse of `{name}`, in radians." for name in ("sin", "cos", "tan")},
    **{name + "h": f"The hyperbolic form of `{name}`." for name in ("sin", "cos", "tan")},
    "floor": "x rounded down. Like the other roundings, it passes no gradient on.",
    "ceil": "x rounded up.",
    "trunc": "x rounded towards zero.",
    "rint": "x rounded to the nearest whole number. Halves go to the even one.",
    "binade": "The greatest power of two that is not above abs(x).",
    "less": "Whether a < b.",
    "less_equal": "Whether a <= b.",
    "equal": "Whether a equals b. Write this for values, because `==` compares the names of blobs.",
    "not_equal": "Whether a differs from b, as in the padding mask `not_equal(tokens, 0)`.",
    "bitwise_and": "a & b, of booleans or integers.",
    "bitwise_or": "a | b, of booleans or integers.",
    "bitwise_xor": "a ^ b, of booleans or integers.",
    "bitwise_not": "~x, of booleans or integers.",
}.items():
    vars(FUNCTIONS[_name])["__doc__"] = _meaning


def where(test: Tensor, then: Operand, otherwise: Operand) -> Tensor:
    """`then` where the booleans `test` hold, and `otherwise` elsewhere. All three broadcast."""
    if test.dtype != BOOL:
        raise ShapeError(f"a condition must be boolean, not {test.dtype}")
    branches = unify("where", (then, otherwise))
    return apply("where", [test, *branches], branches[0].dtype)


def cast(x: Tensor, dtype: DTypeLike) -> Tensor:
    """Convert the elements. A float becomes an integer by truncation, saturating at 32 or 64 bits; NaN becomes 0."""
    target = element_type(dtype)
    return x if x.dtype == target else apply("cast", [x], target)


def power(base: Operand, exponent: Operand) -> Tensor:
    """base ** exponent; small whole exponents and 0.5 become multiplications and a square root."""
    if isinstance(base, Tensor) and isinstance(exponent, int | float):
        if exponent in (1, 2, 3, 4):
            return base if exponent == 1 else power(base, exponent - 1) * base
        if exponent == 0.5:
            return sqrt(base)
        if exponent in (-0.5, -1, -2) and base.dtype.kind == "f":
            return 1 / power(base, -exponent)
    return _pow(base, exponent)


def mod(a: Operand, b: Operand) -> Tensor:
    """The remainder with the sign of the divisor, as in Python."""
    a, b = unify("mod", (a, b))
    rest = fmod(a, b)
    return where(not_equal(rest, 0) & ((rest < 0) ^ (b < 0)), rest + b, rest)


def floor_divide(a: Operand, b: Operand) -> Tensor:
    """a / b, rounded down."""
    a, b = unify("floor_divide", (a, b))
    return floor(a / b) if a.dtype.kind == "f" else (a - mod(a, b)) / b


def clip(x: Tensor, low: Operand, high: Operand) -> Tensor:
    """`x` limited to [low, high]. The gradient passes where it was not changed."""
    return minimum(maximum(x, low), high)


def isnan(x: Tensor) -> Tensor:
    """Whether x is NaN."""
    return not_equal(x, x)


def isfinite(x: Tensor) -> Tensor:
    """Whether x is neither infinite nor NaN."""
    return absolute(x) < math.inf if x.dtype.kind == "f" else equal(x, x)
