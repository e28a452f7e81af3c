import itertools

import numpy as np

from netbuilder.compiler import arena
from netbuilder.runtime.tape import Address, Buffer, Call, Row


def test_buffers_that_live_together_never_overlap():
    rng = np.random.default_rng(0)
    spans = {Buffer(int(rng.integers(0, 9000))): tuple(sorted(rng.integers(0, 60, 2))) for _ in range(200)}
    offsets, total = arena.pack(spans)
    for a, b in itertools.combinations(spans, 2):
        if spans[a][0] <= spans[b][1] and spans[b][0] <= spans[a][1]:
            assert offsets[a] + a.nbytes <= offsets[b] or offsets[b] + b.nbytes <= offsets[a]
    assert max(offsets[buffer] + buffer.nbytes for buffer in spans) <= total < sum(buffer.nbytes for buffer in spans)


def test_what_enters_a_loop_lives_to_its_end():
    outer, inner = Buffer(8), Buffer(8)
    rows = [Row(Call(None, {"x": Address(buffer)})) for buffer in (outer, outer, inner, inner)]
    rows[3].on_signal = rows[1]
    assert arena.lifetimes([], rows) == {outer: (0, 3), inner: (2, 3)}
