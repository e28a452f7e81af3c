"""Concatenations that are written in place, the gradients of splits, and steady matrices that are packed once."""

import numpy as np
import pytest

from netbuilder import graph as g
from netbuilder.compiler import Memory, compile_plan
from netbuilder.graph.tensor import toposort
from netbuilder.graph.views import Embed
from tests.support.engines import assert_engines_agree, guarded, placeholders, rows_of

RNG = np.random.default_rng(0)


def normal(*shape):
    return RNG.normal(size=shape).astype(np.float32)


@pytest.mark.parametrize(
    ("keys", "is_joined"),
    [
        ([np.s_[:, 4:], np.s_[:, :4]], True),
        ([np.s_[:, 1:2], np.s_[:, 3:5], np.s_[:]], True),
        ([np.s_[:, :4], np.s_[:, 3:]], False),
        ([np.s_[:2], np.s_[:, 3:]], False),
        ([np.s_[:, ::2], np.s_[:, 1::2]], False),
    ],
)
def test_the_gradients_of_slices_add_up(keys, is_joined):
    x, expected = g.placeholder("x", (3, 6)), np.zeros((3, 6), np.float32)
    seeds = [normal(*x[key].shape) for key in keys]
    for key, seed in zip(keys, seeds, strict=True):
        expected[key] += seed
    (gradient,) = g.gradients([x[key] for key in keys], list(map(g.constant, seeds)), [x])
    np.testing.assert_allclose(g.evaluate([gradient])[0], expected, 1e-6)
    assert any(isinstance(node.primitive, Embed) for node in toposort([gradient])) != is_joined


def test_parts_are_written_in_their_places():
    feeds = {"x": normal(5, 20), "w": normal(20, 20), "state": normal(5, 40)}
    x, w, state = placeholders(feeds)
    shared = g.tanh(x)
    joined = g.concatenate([x * 2, g.relu(x @ w), shared, shared], 1)
    turned = g.concatenate([(x + 1).reshape(5, 2, 10), x.reshape(5, 2, 10)], 1).transpose(1, 0, 2).reshape(4, 50)
    swapped = g.concatenate([state[:, 20:] + x, state[:, :20] * 2], 1)
    assert_engines_agree({"joined": joined, "turned": turned, "state": swapped, "sum": state.sum()}, feeds, steps=2)


@pytest.mark.usefixtures("vector_width")
@pytest.mark.parametrize(("rows", "depth", "columns"), [(1, 7, 5), (33, 40, 100), (3, 1100, 600), (50, 3, 1)])
@pytest.mark.parametrize("order", ["C", "F"])
def test_a_steady_matrix_is_packed_again_on_refresh(rows, depth, columns, order):
    x, memory = normal(rows, depth), Memory()
    with guarded():
        memory.put("x", x)
        memory.borrow("w", w := np.array(normal(depth, columns), order=order))
        product = g.placeholder("x", x.shape) @ g.placeholder("w", w.shape)
        plan = compile_plan({"y": g.relu(product)}, memory, threads=3, steady=["w"], engine="jit")
        for _ in range(2):
            plan.run()
            np.testing.assert_allclose(memory["y"], np.maximum(x @ w, 0), atol=1e-3)
            w *= -2
            plan.refresh()


def test_a_padded_result_is_written_in_its_place():
    feeds = {"x": np.random.default_rng(0).standard_normal((3, 5, 20), np.float32)}
    (x,) = placeholders(feeds)
    widths = [(0, 0), (1, 2), (3, 0)]
    results = {"y": g.pad(g.softmax(x), widths, 7), "z": g.concatenate([g.pad(x * 2, widths), g.pad(x, widths)])}
    assert_engines_agree(results, feeds)
    assert sum(row.traffic for row in rows_of({"y": g.pad(x * 2, widths)}, feeds)) < 4 * (x.size + 3 * 8 * 23) + 64
