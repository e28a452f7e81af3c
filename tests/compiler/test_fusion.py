import itertools

import numpy as np
import pytest

from netbuilder import graph as g
from netbuilder.compiler import Memory, compile_plan
from netbuilder.kernels.gemm import Gemm
from tests.support.engines import assert_engines_agree, placeholders


def random_feeds(**shapes):
    rng = np.random.default_rng(0)
    return {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}


def stores_after_products(results, feeds):
    """How many arrays each product's epilogue writes."""
    memory = Memory()
    for name, array in feeds.items():
        memory.put(name, array)
    rows = compile_plan(results, memory, threads=1, engine="jit").prepare().tape.rows
    epilogues = (row.call.arguments["epilogue"] for row in rows if isinstance(row.call.kernel, Gemm))
    return [len(epilogue.kernel.chain.stores) for epilogue in epilogues]


def test_an_activation_stores_its_slope_rather_than_its_parts():
    feeds = random_feeds(x=(20, 9), w=(9, 33), v=(33, 33))
    x, w, v = placeholders(feeds)
    h = x @ w
    gate = g.sigmoid(h)
    results = {"dh": ((h * gate) @ v) * (gate + h * gate * (1 - gate))}
    assert stores_after_products(results, feeds) == [2, 1]
    assert_engines_agree(results, feeds)


def test_state_that_is_computed_early_is_still_written_after_its_last_reader():
    feeds = random_feeds(x=(20, 9), w=(9, 33), v=(33, 33), state=(20, 33))
    x, w, v, state = placeholders(feeds)
    h = x @ w
    a, b = g.tanh(h), g.sigmoid(h)
    slope = a * b + h
    assert_engines_agree({"y": ((a * b) @ v) * slope + state, "state": slope}, feeds, steps=2)


def test_a_reduction_of_a_reshaped_product_stores_no_summand():
    feeds = random_feeds(x=(24, 9), w=(9, 32))
    x, w = placeholders(feeds)
    y = (x @ w).reshape(4, 6, 32)
    assert stores_after_products({"rows": (y * y).sum(2), "columns": (y + 1).sum((0, 1))}, feeds) == [1]


@pytest.mark.parametrize("shape", [(4, 6, 32), (24, 4, 8), (8, 6, 16), (2, 1, 384)])
def test_every_reduction_of_a_reshaped_product(shape):
    feeds = random_feeds(x=(24, 9), w=(9, 32))
    x, w = placeholders(feeds)
    y = (x @ w).reshape(shape)
    for axes in (axes for count in (1, 2, 3) for axes in itertools.combinations(range(3), count)):
        assert_engines_agree([(y * y).sum(axes)], feeds, threads=())
