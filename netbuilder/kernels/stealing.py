"""Balances long kernels among cores of unequal speed: a share that is done takes units from the ends of the others.

Such a row has one unit for each share, and the argument "units" counts the real ones. The argument "claims" points to
a cache line for each share, whose first word holds the range of units left. Every range is empty between runs.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from netbuilder.kernels.builder import Builder, Variable
from netbuilder.kernels.values import BOOL, I64, Value

CLAIM_BYTES = 128  # Cores fetch lines in pairs.
_END_SHIFT = 32


@contextlib.contextmanager
def claimed_units(k: Builder) -> Iterator[Value]:
    """Loop over the units that this share wins. Who does a unit must not change the result."""
    units, shares = k.integers("units shares")
    claims, pitch = k.pointer("claims", I64), CLAIM_BYTES // I64.itemsize
    own = (units * k.begin / shares) | (units * k.end / shares << _END_SHIFT)
    k.do(f"store atomic {own}, {claims + k.begin * pitch} monotonic, align 8")
    turn = Variable(k.constant(0))
    with k.repeat(lambda: turn.get() < shares):
        claim, is_own = claims + (k.begin + turn.get()) % shares * pitch, turn.get().eq(0)
        word = k.value(f"load atomic i64, {claim} monotonic, align 8", I64)
        first, end = word & ((1 << _END_SHIFT) - 1), word >> _END_SHIFT
        turn.set(turn.get() + first.eq(end).to(I64))
        with k.when(first < end):
            rest = word + is_own.select(1, -1 << _END_SHIFT)
            outcome = k.emit(f"cmpxchg {claim}, {word}, {rest} monotonic monotonic")
            with k.when(k.value(f"extractvalue {{i64, i1}} {outcome}, 1", BOOL)):
                yield is_own.select(first, end - 1)
