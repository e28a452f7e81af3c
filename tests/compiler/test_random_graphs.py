"""Seeded random graphs, with their gradients and with inputs overwritten, agree on both engines."""

import os

import numpy as np
import pytest

from netbuilder import graph as g
from tests.support.engines import assert_engines_agree

SIZES = [1, 1, 2, 3, 5, 7, 17, 19, 33]
SEEDS = range(int(os.environ.get("NETBUILDER_TEST_GRAPHS", "40")))


class RandomGraph:
    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.feeds, self.inputs, self.values = {}, [], []
        self.values.append(self.new_input([self.pick(SIZES) for _ in range(self.rng.integers(1, 4))]))

    def pick(self, options):
        return options[self.rng.integers(len(options))]

    def new_input(self, shape):
        name = f"x{len(self.feeds)}"
        self.feeds[name] = self.rng.uniform(-1, 1, shape)
        self.inputs.append(g.placeholder(name, shape, np.float64))
        return self.inputs[-1]

    def partner(self, x):
        """A tensor that broadcasts to `x`: an old one if there is one."""
        old = [
            y
            for y in self.values + self.inputs
            if all(a in (1, b) for a, b in zip(y.shape[::-1], x.shape[::-1], strict=False))
        ]
        old = [y for y in old if y.ndim <= x.ndim]
        if self.rng.random() < 0.7:
            return self.pick(old)
        return self.new_input([size if self.rng.random() < 0.7 else 1 for size in x.shape])

    def step(self, x):
        axis, size = int(self.rng.integers(x.ndim)), self.pick(SIZES)
        ids = g.constant(self.rng.integers(0, x.shape[axis], size))
        options = [
            lambda: self.pick([g.tanh, g.sigmoid, g.negative, g.sin])(x),
            lambda: x * self.partner(x),
            lambda: x + self.partner(x),
            lambda: self.partner(x) - x * 0.5,
            lambda: x.transpose(self.rng.permutation(x.ndim).tolist()),
            lambda: x.reshape(self.pick([(-1,), (x.shape[axis], -1), (-1, 1, x.shape[axis]), x.shape[::-1]])),
            lambda: x.mean(axis, keepdims=x.ndim == 1 or self.rng.random() < 0.5),
            lambda: x - x.mean(self.rng.permutation(x.ndim)[:2].tolist(), keepdims=True) * 0.7,
            lambda: g.slice_axis(x, axis, None, None, self.pick([2, -1, -3])),
            lambda: g.concatenate([x, g.broadcast_to(self.partner(x), x.shape)], axis),
            lambda: g.pad(x, [(int(a == axis), 0) for a in range(x.ndim)]),
            lambda: g.gather(x, ids, axis),
            lambda: g.cumsum(x, axis) * 0.1,
            lambda: g.check(x, x < 1e9, "never"),
        ]
        if x.ndim > 1:
            options += [
                lambda: x @ self.new_input([x.shape[-1], size]),
                lambda: x @ self.new_input([size, x.shape[-1]]).T,
            ]
            options += [lambda: x.T @ x * 0.1]
        return self.pick(options)()

    def grow(self, steps):
        while len(self.values) < steps:
            y = self.step(self.pick(self.values[-3:]))
            if y.size < 20_000:
                self.values.append(y)


@pytest.mark.parametrize("seed", SEEDS)
def test_random_graph(seed):
    graph = RandomGraph(seed)
    graph.grow(12)
    loss = g.tanh(graph.values[-1]).mean() + graph.pick(graph.values).mean()
    results = {"loss": loss, "seen": graph.pick(graph.values), "also": graph.pick(graph.values)}
    for name, x, dx in zip(graph.feeds, graph.inputs, g.gradients([loss], None, graph.inputs), strict=True):
        same_shape = [y for y in graph.values + graph.inputs if y.shape == x.shape]
        results[name] = graph.pick([x - 0.1 * g.dense(dx, x)] * 2 + [graph.pick(same_shape)])
    assert_engines_agree(results, graph.feeds, threads=(3,), steps=2, tolerance=1e-9)
