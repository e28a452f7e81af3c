"""Random graphs of the forms that are fused by rows. Sizes are equal, so a mixed-up axis still has the right shape."""

import os

import numpy as np
import pytest

from netbuilder import graph as g
from tests.support.engines import assert_engines_agree, placeholders

SEEDS = range(int(os.environ.get("NETBUILDER_TEST_ROWS", "3")))


def softmax(x):
    powers = g.exp(x - g.stop_gradient(x.max(-1, keepdims=True)))
    return powers / powers.sum(-1, keepdims=True)


def random_step(rng, x, other, mask):
    steps = [
        lambda: softmax(x) @ other,
        lambda: softmax(g.where(mask, x @ other.T / 4, -1e9)) @ other,
        lambda: softmax(x @ other / 4 + g.where(mask.T, 0.0, -1e9)).T @ x,
        lambda: other @ softmax(x @ other.T / 4),
        lambda: x @ other / 4,
        lambda: x - other.mean(-1, keepdims=True),
        lambda: x + other.mean(-1, keepdims=True).T,
        lambda: x - other.mean((0, 1, 2)),
        lambda: x / g.sqrt((x * x).mean((2, 3), keepdims=True) + 1),
        lambda: softmax(x.reshape(-1, x.shape[-1])).reshape(x.shape) * 4,
        lambda: g.tanh(x * other),
        lambda: x.T + other,
        lambda: x.transpose(1, 0, 2, 3),
        lambda: g.where(mask, x, other),
    ]
    return steps[rng.integers(len(steps))]()


@pytest.mark.parametrize("seed", SEEDS)
def test_values_and_gradients(seed):
    rng = np.random.default_rng(seed)
    size = int(rng.choice([2, 17, 40]))
    feeds = {name: rng.standard_normal((2, 2, size, size), np.float32) for name in "ab"}
    first, last = np.sort(rng.integers(0, size + 1, (2, 2, 1, size, 1)), axis=0)
    feeds["mask"] = (np.arange(size) >= first) & (np.arange(size) < last)
    *values, mask = placeholders(feeds)
    for _ in range(4):
        values.append(random_step(rng, values[-1], values[rng.integers(len(values))], mask))
    slopes = g.gradients([g.tanh(values[-1]).sum()], None, values[:2])
    results = [values[-1], values[rng.integers(2, len(values))], *(x for x in slopes if x is not None)]
    assert_engines_agree(results, feeds, threads=(2,), tolerance=2e-4)
