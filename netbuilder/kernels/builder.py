"""Writing a kernel: Python runs once, and what it does to `Value`s becomes the body of an LLVM function."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np

from netbuilder.kernels.target import Target
from netbuilder.kernels.values import F32, I32, I64, U8, Pointer, Value, literal, llvm_type

Held = TypeVar("Held", Value, Pointer)
ENTRY = "kernel"


@dataclass(frozen=True)
class Kernel:
    """A recipe for `int64 kernel(int64 *arguments, int64 begin, int64 end, char *scratch)`.

    The fields of a subclass select the code. Sizes, strides and numbers are arguments, so that a new shape compiles
    nothing. A call does the units of work in [begin, end); any split of them among threads gives the same bits.
    """

    def write(self, k: Builder) -> None:
        raise NotImplementedError


class Variable(Generic[Held]):
    """A value or pointer that changes. It ends up in a register."""

    def __init__(self, first: Held) -> None:
        self._first: Held = first
        self._type: str = first.type if isinstance(first, Value) else "ptr"
        self._slot: str = first.k.allocate(self._type)
        self.set(first)

    def get(self) -> Held:
        first = self._first
        name = first.k.emit(f"load {self._type}, ptr {self._slot}")
        if isinstance(first, Value):
            return Value(first.k, name, first.dtype, first.lanes)
        return Pointer(first.k, name, first.dtype)

    def set(self, value: Held) -> None:
        self._first.k.do(f"store {value}, ptr {self._slot}")


class Builder:
    """Collects the instructions and the named arguments of one kernel."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self.arguments: list[str] = []
        self.begin, self.end = Value(self, "%begin", I64), Value(self, "%end", I64)
        self.scratch = Pointer(self, "%scratch", U8)
        self._entry: list[str] = []
        self._body: list[str] = []
        self._declarations: dict[str, None] = {}
        self._count = 0
        self._held: dict[tuple[str, str, int], Value] = {}
        self._holds_constants = False

    def module(self) -> str:
        """The LLVM IR of all that was written."""
        bits = 8 * self.target.vector_bytes
        return "\n".join(
            [
                f"define i64 @{ENTRY}(ptr noalias readonly %arguments, i64 %begin, i64 %end, ptr %scratch) #0 {{",
                *self._entry,
                *self._body,
                "ret i64 0\n}",
                *self._declarations,
                f'attributes #0 = {{ nounwind "min-legal-vector-width"="{bits}" "prefer-vector-width"="{bits}" }}',
            ]
        )

    def _fresh(self) -> str:
        self._count += 1
        return f"v{self._count}"

    def do(self, instruction: str) -> None:
        self._body.append(instruction)

    def emit(self, instruction: str) -> str:
        name = "%" + self._fresh()
        self._body.append(f"{name} = {instruction}")
        return name

    def value(self, instruction: str, dtype: np.dtype, lanes: int = 1) -> Value:
        return Value(self, self.emit(instruction), dtype, lanes)

    def allocate(self, kind: str) -> str:
        name = "%" + self._fresh()
        self._entry.append(f"{name} = alloca {kind}")
        return name

    def array(self, count: int, dtype: np.dtype) -> Pointer:
        """A few elements on the stack."""
        return Pointer(self, self.allocate(f"[{count * dtype.itemsize} x i8], align 64"), dtype)

    def constant(self, number: float, dtype: np.dtype = I64, lanes: int = 1) -> Value:
        if lanes == 1:
            return Value(self, literal(number, dtype), dtype)
        if self._holds_constants and dtype in (F32, I32):
            return self._hold(self.constant(number, dtype), lanes)
        return self.vector([number] * lanes, dtype)

    @contextlib.contextmanager
    def holding_constants(self) -> Iterator[None]:
        """Inside, a repeated constant is made once, at the kernel's start, where LLVM cannot see its value.

        In jitted code, LLVM reaches each constant that it knows through an integer register. A polynomial runs out of
        those, and its loop becomes twice as long.
        """
        self._holds_constants = True
        yield
        self._holds_constants = False

    def _hold(self, x: Value, lanes: int) -> Value:
        if (key := (x.type, x.name, lanes)) not in self._held:
            body, self._body = self._body, self._entry
            hidden = self.value(f'call i32 asm "", "=r,0"({x.bits(I32)})', I32)
            self._held[key], self._body = hidden.bits(x.dtype).splat(lanes), body
        return self._held[key]

    def vector(self, numbers: Iterable[float], dtype: np.dtype) -> Value:
        numbers, element = list(numbers), llvm_type(dtype)
        if len(numbers) == 1:
            return self.constant(numbers[0], dtype)
        spelled = {number: f"{element} {literal(number, dtype)}" for number in set(numbers)}
        return Value(self, f"<{', '.join(map(spelled.__getitem__, numbers))}>", dtype, len(numbers))

    def integer(self, name: str) -> Value:
        """The int64 argument `name`."""
        if name not in self.arguments:
            self.arguments.append(name)
        return (Pointer(self, "%arguments", I64) + self.arguments.index(name)).load()

    def integers(self, names: str) -> list[Value]:
        return [self.integer(name) for name in names.split()]

    def offset(self, name: str, index: Sequence[Value]) -> Value:
        """Of `index`, by the strides in the arguments NAME.0, NAME.1, ..."""
        return sum((i * self.integer(f"{name}.{axis}") for axis, i in enumerate(index)), self.constant(0))

    def pointer(self, name: str, dtype: np.dtype) -> Pointer:
        """The address argument `name`."""
        return self.at(self.integer(name), dtype)

    def at(self, address: Value, dtype: np.dtype) -> Pointer:
        return Pointer(self, self.emit(f"inttoptr {address} to ptr"), dtype)

    def _signature(self, result: str, name: str, arguments: Sequence[object]) -> str:
        spelled = list(map(str, arguments))
        types = [text[: text.index(">") + 1] if text[0] == "<" else text.split()[0] for text in spelled]
        self._declarations[f"declare {result} @{name}({', '.join(types)})"] = None
        return f"call {result} @{name}({', '.join(spelled)})"

    def call(self, name: str, arguments: Sequence[object], dtype: np.dtype, lanes: int = 1) -> Value:
        """Call an LLVM intrinsic or a function of the C maths library."""
        return self.value(self._signature(llvm_type(dtype, lanes), name, arguments), dtype, lanes)

    def call_void(self, name: str, arguments: Sequence[object]) -> None:
        self.do(self._signature("void", name, arguments))

    def call_kernel(self, name: str, begin: Value, end: Value, scratch: Pointer) -> None:
        """Call the kernel that the argument `name` points to: its address, followed by its own arguments."""
        record = self.pointer(name, I64)
        self.emit(f"call i64 {self.at(record.load(), U8).name}({record + 1}, {begin}, {end}, {scratch})")

    def record(self, values: Sequence[Value]) -> Pointer:
        """Integers on the stack: pass them as the scratch memory of a called kernel, which reads them with `fields`."""
        start = self.array(len(values), I64)
        for position, value in enumerate(values):
            (start + position).store(value)
        return start

    def fields(self, count: int) -> list[Value]:
        return [(self.scratch.of(I64) + position).load() for position in range(count)]

    def signal(self) -> None:
        """Return at once, and make the tape jump or fail."""
        self.do("ret i64 1")
        self.do(f"{self._fresh()}:")

    def _branch(self, test: Value) -> str:
        """Go on in a block that runs if `test` holds; returns the label of the other way."""
        then, otherwise = self._fresh(), self._fresh()
        self.do(f"br {test}, label %{then}, label %{otherwise}\n{then}:")
        return otherwise

    @contextlib.contextmanager
    def when(self, test: Value) -> Iterator[None]:
        after = self._branch(test)
        yield
        self.do(f"br label %{after}\n{after}:")

    @contextlib.contextmanager
    def repeat(self, test: Callable[[], Value]) -> Iterator[None]:
        """while test(): ..."""
        top = self._fresh()
        self.do(f"br label %{top}\n{top}:")
        after = self._branch(test())
        yield
        self.do(f"br label %{top}\n{after}:")

    @contextlib.contextmanager
    def loop(self, start: Value | int, stop: Value | int, step: Value | int = 1) -> Iterator[Value]:
        """for index in range(start, stop, step), with a positive step."""
        counter = Variable(self.begin.like(start))
        with self.repeat(lambda: counter.get() < stop):
            index = counter.get()
            yield index
            counter.set(self.value(f"add nsw {index}, {index.like(step).name}", I64))

    def mask(self, count: Value, lanes: int) -> Value:
        """True in the first `count` lanes."""
        return self.vector(range(lanes), I32) < count.min(lanes).to(I32)

    def vectors(self, count: Value, lanes: int) -> Iterator[tuple[Value, Value | None]]:
        """Walk `count` elements: yields (position, None) in a loop over whole vectors, then (position, mask) once.

        Use it as a `for` loop, whose body is then written twice.
        """
        whole = count & -lanes
        with self.loop(0, whole, lanes) as position:
            yield position, None
        if lanes > 1:
            with self.when(whole < count):
                yield whole, self.mask(count - whole, lanes)


def unravel(flat: Value, sizes: Sequence[Value]) -> list[Value]:
    """The row-major index of position `flat`. The first size is not needed to find it."""
    index = []
    for size in reversed(sizes[1:]):
        index.append(flat % size)
        flat = flat / size
    return [flat, *reversed(index)]


def transposed(rows: Sequence[Value]) -> list[Value]:
    """Transpose a square of vectors, by swapping the off-diagonal quarters of ever larger squares."""
    lanes, vectors = len(rows), list(rows)
    span = 1
    while span < lanes:
        low = [lane + lanes - span if lane & span else lane for lane in range(lanes)]
        high = [lane + lanes if lane & span else lane + span for lane in range(lanes)]
        for first in range(lanes):
            if not first & span:
                a, b = vectors[first], vectors[first + span]
                vectors[first], vectors[first + span] = a.shuffle(low, b), a.shuffle(high, b)
        span *= 2
    return vectors
