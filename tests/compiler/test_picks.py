"""Nets that go on with one place of an axis. Sizes are often equal, so a mixed-up axis still has the right shape."""

import os

import numpy as np
import pytest

from netbuilder import graph as g
from tests.support.engines import assert_engines_agree, placeholders, rows_of, run

SEEDS = range(int(os.environ.get("NETBUILDER_TEST_PICKS", "6")))
BATCH, LENGTH, UNITS, HEADS = 3, 20, 32, 2


def normalized(x):
    centred = x - x.mean(-1, keepdims=True)
    return centred / g.sqrt((centred * centred).mean(-1, keepdims=True) + 1)


def block(activation):
    rng = np.random.default_rng(0)
    shapes = {"x": (BATCH, LENGTH, UNITS), **dict.fromkeys(["q", "k", "v", "up", "down"], (UNITS, UNITS))}
    feeds = {name: rng.standard_normal(shape, np.float32) / 4 for name, shape in shapes.items()}
    x, *weights = placeholders(feeds)
    q, k, v = ((x @ w).reshape(BATCH, LENGTH, HEADS, -1).transpose(0, 2, 1, 3) for w in weights[:3])
    hidden = normalized(x + g.attention(q, k, v, causal=True).transpose(0, 2, 1, 3).reshape(x.shape))
    return hidden + activation(hidden @ weights[3]) @ weights[4], [x, *weights], feeds


def with_gradients(y, leaves):
    return {"y": y, **{f"d{i}": x for i, x in enumerate(g.gradients([(y * y).sum()], None, leaves)) if x is not None}}


def products_of_all_tokens(results, feeds):
    return sum(row.flops == 2 * BATCH * LENGTH * UNITS * UNITS for row in rows_of(results, feeds))


@pytest.mark.parametrize(("place", "activation"), [(0, g.relu), (-1, g.silu)])
def test_only_keys_and_values_are_computed_for_every_token(place, activation):
    hidden, leaves, feeds = block(activation)
    results = with_gradients(hidden[:, place], leaves)
    assert products_of_all_tokens(results, feeds) == 2 * 3
    assert_engines_agree(results, feeds, threads=(2,))


def test_what_is_also_read_whole_is_computed_whole_and_once():
    hidden, _, feeds = block(g.relu)
    assert products_of_all_tokens({"first": hidden[:, 0], "all": hidden}, feeds) == 5
    assert products_of_all_tokens({"ends": hidden[:, 0] + hidden[:, -1]}, feeds) == 5


def test_a_nan_in_a_row_that_is_not_read_reaches_no_gradient():
    feeds = {"x": np.ones((2, 3, 16), np.float32), "w": np.full((16, 16), 0.01, np.float32)}
    results = with_gradients((placeholders(feeds)[0] @ (w := placeholders(feeds)[1]))[:, 0], [w])
    clean = run(results, feeds)
    feeds["x"][:, 1] = np.nan
    np.testing.assert_array_equal(run(results, feeds)["d0"], clean["d0"])


def random_step(rng, x, other, w):
    size, axis = x.shape[0], int(rng.integers(3))
    steps = [
        lambda: x @ w / 4,
        lambda: w @ x / 4,
        lambda: x @ other.T / 4,
        lambda: g.relu(x @ w) + other,
        lambda: g.tanh(x) * other,
        lambda: x / (other * other + 1),
        lambda: g.where(other > 0, x, other),
        lambda: g.where(g.relu(other).T > 0, x, g.relu(other)),
        lambda: x - other.mean(axis, keepdims=True),
        lambda: x * x.max(axis, keepdims=True),
        lambda: x.transpose(rng.permutation(3)),
        lambda: (x.reshape(size, -1).T @ w).reshape(x.shape) / 4,
        lambda: g.flip(x, axis),
        lambda: g.concatenate([g.slice_axis(x, axis, 1, None), g.slice_axis(other, axis, 0, 1)], axis),
        lambda: g.pad(g.slice_axis(x, axis, 1, None), [(0, int(a == axis)) for a in range(3)], rng.integers(2)),
        lambda: x + g.slice_axis(other, axis, -1, None),
        lambda: normalized(x),
    ]
    return steps[rng.integers(len(steps))]()


@pytest.mark.parametrize("seed", SEEDS)
def test_values_and_gradients_of_random_graphs(seed):
    rng = np.random.default_rng(seed)
    size = int(rng.choice([2, 5, 17]))
    feeds = {name: rng.standard_normal((size,) * ndim, np.float32) for name, ndim in (("w", 2), ("a", 3), ("b", 3))}
    w, *values = leaves = placeholders(feeds)
    for _ in range(5):
        values.append(random_step(rng, values[-1], values[rng.integers(len(values))], w))
    picked = (values[-1] @ w)[(slice(None),) * int(rng.integers(2)) + (int(rng.integers(size)),)]
    assert_engines_agree(with_gradients(picked, leaves), feeds, threads=(), tolerance=2e-4)
