"""Scalars, vectors and pointers in a kernel being written. Each operation on them appends one LLVM instruction."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from netbuilder.kernels.builder import Builder

BOOL, F16, F32, F64 = map(np.dtype, ("bool", "f2", "f4", "f8"))
U8, U16, I32, U32, I64, U64 = map(np.dtype, ("u1", "u2", "i4", "u4", "i8", "u8"))

_ARITHMETIC = {  # For floats, signed and unsigned integers.
    "+": ("fadd", "add", "add"),
    "-": ("fsub", "sub", "sub"),
    "*": ("fmul", "mul", "mul"),
    "/": ("fdiv", "sdiv", "udiv"),
    "%": ("frem", "srem", "urem"),
    "&": ("", "and", "and"),
    "|": ("", "or", "or"),
    "^": ("", "xor", "xor"),
    "<<": ("", "shl", "shl"),
    ">>": ("", "ashr", "lshr"),
}
_COMPARISONS = {
    "<": ("fcmp olt", "icmp slt", "icmp ult"),
    "<=": ("fcmp ole", "icmp sle", "icmp ule"),
    "==": ("fcmp oeq", "icmp eq", "icmp eq"),
    "!=": ("fcmp une", "icmp ne", "icmp ne"),
}


def llvm_type(dtype: np.dtype, lanes: int = 1) -> str:
    if dtype.kind == "f":
        element = {2: "half", 4: "float", 8: "double"}[dtype.itemsize]
    else:
        element = "i1" if dtype.kind == "b" else f"i{8 * dtype.itemsize}"
    return element if lanes == 1 else f"<{lanes} x {element}>"


def literal(number: Any, dtype: np.dtype) -> str:
    if dtype.kind == "f":
        return "0x" + struct.pack(">d", float(dtype.type(number))).hex().upper()
    return str(int(number))


class Value:
    """A number, or a vector of `lanes` numbers. A scalar or a Python number beside a vector is repeated to fit."""

    __slots__ = ("dtype", "k", "lanes", "name")

    def __init__(self, k: Builder, name: str, dtype: np.dtype, lanes: int = 1) -> None:
        self.k, self.name, self.dtype, self.lanes = k, name, dtype, lanes

    @property
    def type(self) -> str:
        return llvm_type(self.dtype, self.lanes)

    @property
    def suffix(self) -> str:
        """How the names of LLVM's intrinsics spell this type."""
        element = f"f{8 * self.dtype.itemsize}" if self.dtype.kind == "f" else llvm_type(self.dtype)
        return element if self.lanes == 1 else f"v{self.lanes}{element}"

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def __bool__(self) -> bool:
        raise TypeError("a kernel's value is not known yet: use Builder.when or Value.select")

    def like(self, other: Value | float) -> Value:
        """`other`, with this value's type and lanes."""
        if isinstance(other, Value):
            return other.splat(self.lanes)
        return self.k.constant(other, self.dtype, self.lanes)

    def splat(self, lanes: int) -> Value:
        if self.lanes >= lanes:
            return self
        first = self.k.value(f"insertelement {llvm_type(self.dtype, lanes)} poison, {self}, i32 0", self.dtype, lanes)
        return first.shuffle([0] * lanes)

    def shuffle(self, picks: Sequence[int], other: Value | None = None) -> Value:
        """The lanes `picks` of this vector followed by `other`."""
        if len(picks) == 1:
            return self.k.value(f"extractelement {self}, i32 {picks[0]}", self.dtype)
        order = self.k.vector(picks, I32)
        return self.k.value(
            f"shufflevector {self}, {self if other is None else other}, {order}", self.dtype, len(picks)
        )

    def select(self, then: Value | float, otherwise: Value | float) -> Value:
        """For a boolean: `then` where it holds, else `otherwise`."""
        values = [x for x in (then, otherwise) if isinstance(x, Value)] or [self.k.constant(0, I64)]
        model = values[0].splat(max(x.lanes for x in (self, *values)))
        a, b = model.like(then), model.like(otherwise)
        return self.k.value(f"select {self}, {a}, {b}", model.dtype, model.lanes)

    def bits(self, dtype: np.dtype) -> Value:
        """The same bits, as another type of the same size."""
        return self._convert("bitcast", dtype)

    def as_word(self) -> Value:
        """For booleans: an int64 whose low bits are the lanes."""
        return self.k.value(f"zext i{self.lanes} {self.k.emit(f'bitcast {self} to i{self.lanes}')} to i64", I64)

    def to(self, dtype: np.dtype) -> Value:
        """Convert as C does; a float must be in the range of the integer type."""
        source, wider = self.dtype, dtype.itemsize > self.dtype.itemsize
        sign = "s" if source.kind == "i" else "u"
        if source == dtype:
            return self
        if dtype.kind == "b":
            return self.ne(0)
        if dtype.kind == "f":
            return self._convert(("fpext" if wider else "fptrunc") if source.kind == "f" else f"{sign}itofp", dtype)
        if source.kind == "f":
            return self._convert("fptosi", dtype)
        if wider or source.kind == "b":
            return self._convert("sext" if sign == "s" else "zext", dtype)
        return self._convert("trunc" if dtype.itemsize < source.itemsize else "bitcast", dtype)

    def _convert(self, instruction: str, dtype: np.dtype) -> Value:
        return self.k.value(f"{instruction} {self} to {llvm_type(dtype, self.lanes)}", dtype, self.lanes)

    def intrinsic(self, name: str, *others: Value | float) -> Value:
        """Call llvm.NAME on values of this type."""
        first = self.splat(max(x.lanes for x in (self, *others) if isinstance(x, Value)))
        arguments = [first, *map(first.like, others)]
        return self.k.call(f"llvm.{name}.{first.suffix}", arguments, first.dtype, first.lanes)

    def fma(self, factor: Value | float, addend: Value | float) -> Value:
        """self * factor + addend: one instruction where the CPU has it."""
        return self.intrinsic("fmuladd", factor, addend)

    def min(self, other: Value | float) -> Value:
        """The lesser; `self` if either is NaN."""
        return (self > other).select(other, self)

    def max(self, other: Value | float) -> Value:
        """The greater; `self` if either is NaN."""
        return (self < other).select(other, self)

    def _binary(self, symbol: str, other: Value | float, swap: bool = False) -> Value:
        a = self.splat(other.lanes) if isinstance(other, Value) else self
        b = a.like(other)
        if a.dtype != b.dtype:
            raise TypeError(f"{a.dtype} {symbol} {b.dtype}")
        a, b = (b, a) if swap else (a, b)
        instruction = (_ARITHMETIC.get(symbol) or _COMPARISONS[symbol])[{"f": 0, "i": 1}.get(a.dtype.kind, 2)]
        return self.k.value(f"{instruction} {a}, {b.name}", BOOL if symbol in _COMPARISONS else a.dtype, a.lanes)

    def eq(self, other: Value | float) -> Value:
        return self._binary("==", other)

    def ne(self, other: Value | float) -> Value:
        return self._binary("!=", other)

    def __lt__(self, other: Value | float) -> Value:
        return self._binary("<", other)

    def __le__(self, other: Value | float) -> Value:
        return self._binary("<=", other)

    def __gt__(self, other: Value | float) -> Value:
        return self._binary("<", other, swap=True)

    def __ge__(self, other: Value | float) -> Value:
        return self._binary("<=", other, swap=True)

    def __add__(self, other: Value | float) -> Value:
        return self._binary("+", other)

    def __sub__(self, other: Value | float) -> Value:
        return self._binary("-", other)

    def __rsub__(self, other: float) -> Value:
        return self._binary("-", other, swap=True)

    def __mul__(self, other: Value | float) -> Value:
        return self._binary("*", other)

    def __truediv__(self, other: Value | float) -> Value:
        """Division; that of integers truncates."""
        return self._binary("/", other)

    def __rtruediv__(self, other: float) -> Value:
        return self._binary("/", other, swap=True)

    def __mod__(self, other: Value | float) -> Value:
        return self._binary("%", other)

    def __and__(self, other: Value | int) -> Value:
        return self._binary("&", other)

    def __or__(self, other: Value | int) -> Value:
        return self._binary("|", other)

    def __xor__(self, other: Value | int) -> Value:
        return self._binary("^", other)

    def __lshift__(self, other: Value | int) -> Value:
        return self._binary("<<", other)

    def __rshift__(self, other: Value | int) -> Value:
        return self._binary(">>", other)

    def __invert__(self) -> Value:
        return self ^ (1 if self.dtype == BOOL else -1)

    def __neg__(self) -> Value:
        return self.k.value(f"fneg {self}", self.dtype, self.lanes) if self.dtype.kind == "f" else 0 - self

    __radd__, __rmul__ = __add__, __mul__


class Pointer:
    """An address of elements of one type. Offsets count elements. Booleans are bytes in memory."""

    __slots__ = ("dtype", "k", "name")

    def __init__(self, k: Builder, name: str, dtype: np.dtype) -> None:
        self.k, self.name, self.dtype = k, name, dtype

    def __str__(self) -> str:
        return f"ptr {self.name}"

    def __add__(self, offset: Value | int) -> Pointer:
        if isinstance(offset, int) and offset == 0:
            return self
        step = offset if isinstance(offset, Value) else f"i64 {offset}"
        return Pointer(self.k, self.k.emit(f"getelementptr {llvm_type(self._stored)}, {self}, {step}"), self.dtype)

    def pinned(self) -> Pointer:
        """The same address, in a register of its own: LLVM would else derive it again from its neighbours in a loop."""
        return Pointer(self.k, self.k.emit(f'call ptr asm "", "=r,0"({self})'), self.dtype)

    def of(self, dtype: np.dtype) -> Pointer:
        """The same address, for elements of another type."""
        return Pointer(self.k, self.name, dtype)

    @property
    def address(self) -> Value:
        return self.k.value(f"ptrtoint {self} to i64", I64)

    @property
    def _stored(self) -> np.dtype:
        return U8 if self.dtype == BOOL else self.dtype

    def load(self, lanes: int = 1, mask: Value | None = None, stride: Value | None = None) -> Value:
        """Read `lanes` elements, `stride` apart if that is given. Lanes outside `mask` touch nothing and are zero."""
        zero, align = self.k.constant(0, self._stored, lanes), self.dtype.itemsize
        if lanes == 1 or (mask is None and stride is None):
            return self.k.value(f"load {zero.type}, {self}, align {align}", zero.dtype, lanes).to(self.dtype)
        kind, place, enabled = self._masked(lanes, mask, stride)
        name = f"llvm.masked.{'load' if stride is None else 'gather'}.{zero.suffix}.{kind}"
        return self.k.call(name, [place, f"i32 {align}", enabled, zero], zero.dtype, lanes).to(self.dtype)

    def store(self, value: Value, mask: Value | None = None, stride: Value | None = None) -> None:
        """The counterpart of `load`."""
        if value.dtype != self.dtype:
            raise TypeError(f"storing {value.dtype} as {self.dtype}")
        value, align = value.to(self._stored), self.dtype.itemsize
        if value.lanes == 1 or (mask is None and stride is None):
            self.k.do(f"store {value}, {self}, align {align}")
            return
        kind, place, enabled = self._masked(value.lanes, mask, stride)
        name = f"llvm.masked.{'store' if stride is None else 'scatter'}.{value.suffix}.{kind}"
        self.k.call_void(name, [value, place, f"i32 {align}", enabled])

    def fill(self, value: Value) -> None:
        """Store a constant in a loop, which LLVM would else turn into a call of memset."""
        self.k.do(f"store volatile {value}, {self}, align {self.dtype.itemsize}")

    def _masked(self, lanes: int, mask: Value | None, stride: Value | None) -> tuple[str, str, Value]:
        enabled = self.k.constant(1, BOOL, lanes) if mask is None else mask
        if stride is None:
            return "p0", str(self), enabled
        addresses = self + self.k.vector(range(lanes), I64) * stride
        return f"v{lanes}p0", f"<{lanes} x ptr> {addresses.name}", enabled

    def prefetch(self, level: int = 1) -> None:
        """Ask for this line in the cache of the given level. Any address is safe."""
        self.k.call_void("llvm.prefetch.p0", [self, "i32 0", f"i32 {4 - level}", "i32 1"])
