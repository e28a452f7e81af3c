"""Large fills are computed in pieces."""

import tracemalloc

import numpy as np
import pytest

from netbuilder import core, execution
from netbuilder import graph as g
from netbuilder.graph.pieces import PIECE_ELEMENTS, Pieces


@pytest.mark.parametrize("start", [0, 5, PIECE_ELEMENTS + 1])
def test_pieces_have_the_bits_of_the_whole(start):
    noise = g.normal((1009, 67), g.random_key(1, 2))
    x = noise * noise + g.arange(67).astype(np.float32)
    flat = np.empty(x.size - start, np.float32)
    Pieces(x).write(flat, start)
    np.testing.assert_array_equal(flat, g.evaluate([x])[0].reshape(-1)[start:])


def test_a_fill_needs_little_more_memory_than_its_result():
    net = core.Net("fill")
    net.GaussianFill([], "table", shape=[2000, 2000], std=2.0)
    tracemalloc.start()
    try:
        table = execution.initial_values(net.Proto().op, seed=0)["table"]
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 1.5 * table.nbytes
    assert table.std() == pytest.approx(2, rel=0.01)
