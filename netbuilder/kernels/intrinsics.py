"""What numba code needs beyond Python: raw pointers, atomics, calls by address and the floating-point mode.

Addresses are int64. Each intrinsic's parameters are numba types while it is compiled, and values when it runs.
"""

from __future__ import annotations

import platform
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import extending, types

intrinsic: Callable[..., Callable[..., Any]] = extending.intrinsic  # Callers leave the first parameter out.

_I32, _I64 = ir.IntType(32), ir.IntType(64)
_IS_X86 = platform.machine().lower() in ("x86_64", "amd64")
_IS_ARM = platform.machine().lower() in ("aarch64", "arm64")

# The bits of the mode that treat denormal numbers as zero: computing with them is a hundred times slower.
FLUSH_DENORMALS = 0x8040 if _IS_X86 else 1 << 24


def _word(builder: Any, address: Any) -> Any:
    return builder.inttoptr(address, _I64.as_pointer())


def _assembly(builder: Any, text: str, constraints: str, result: Any, *arguments: Any) -> Any:
    return builder.asm(ir.FunctionType(result, [x.type for x in arguments]), text, constraints, arguments, True)


@intrinsic
def pointer(_: Any, address: Any, element: Any) -> Any:
    """`address` as an array of the NumPy scalar type `element`."""
    kind = types.CPointer(element.dtype)
    return kind(types.int64, element), lambda c, b, s, a: b.inttoptr(a[0], c.get_value_type(kind))


@intrinsic
def call(_: Any, function: Any, first: Any, second: Any, third: Any, fourth: Any) -> Any:
    """Call a C function that takes up to four integers or pointers."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.call(builder.inttoptr(values[0], ir.FunctionType(_I64, [_I64] * 4).as_pointer()), values[1:])

    return types.int64(*[types.int64] * 5), emit


@intrinsic
def observe(_: Any, address: Any) -> Any:
    """Read a word, and with it all that its writer wrote before."""
    return types.int64(types.int64), lambda c, b, s, a: b.load_atomic(_word(b, a[0]), "acquire", 8, typ=_I64)


@intrinsic
def publish(_: Any, address: Any, value: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        builder.store_atomic(values[1], _word(builder, values[0]), "release", 8)

    return types.void(types.int64, types.int64), emit


@intrinsic
def exchange(_: Any, address: Any, value: Any) -> Any:
    signature = types.int64(types.int64, types.int64)
    return signature, lambda c, b, s, a: b.atomic_rmw("xchg", _word(b, a[0]), a[1], "acq_rel")


@intrinsic
def swap_if(_: Any, address: Any, expected: Any, value: Any) -> Any:
    """Write `value` if the word is `expected`, and say whether it was."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.extract_value(builder.cmpxchg(_word(builder, values[0]), *values[1:], "acq_rel", "acquire"), 1)

    return types.boolean(*[types.int64] * 3), emit


@intrinsic
def pause(_: Any) -> Any:
    """Tell the core that this thread is only waiting."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        _assembly(builder, "pause" if _IS_X86 else "isb" if _IS_ARM else "", "", ir.VoidType())

    return types.void(), emit


@intrinsic
def float_mode(_: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        if _IS_X86:
            slot = builder.alloca(_I32)
            _assembly(builder, "stmxcsr ($0)", "r,~{memory}", ir.VoidType(), slot)
            return builder.zext(builder.load(slot), _I64)
        return _assembly(builder, "mrs $0, fpcr", "=r", _I64) if _IS_ARM else _I64(0)

    return types.int64(), emit


@intrinsic
def set_float_mode(_: Any, mode: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        if _IS_X86:
            slot = builder.alloca(_I32)
            builder.store(builder.trunc(values[0], _I32), slot)
            _assembly(builder, "ldmxcsr ($0)", "r,~{memory}", ir.VoidType(), slot)
        elif _IS_ARM:
            _assembly(builder, "msr fpcr, $0", "r,~{memory}", ir.VoidType(), values[0])

    return types.void(types.int64), emit
