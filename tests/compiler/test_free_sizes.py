"""One plan over sequences of sizes gives what the reference engine does, and the bits of a plan for each size."""

import os

import numpy as np
import pytest

from netbuilder import graph as g
from netbuilder.compiler import Memory, compile_plan
from netbuilder.graph.sizes import Formulas
from netbuilder.graph.sources import tabulate
from tests.support.engines import guarded, run

SEEDS = range(int(os.environ.get("NETBUILDER_TEST_SIZES", "1")))
EDGES = [2, 3, 7, 15, 16, 17, 31, 32, 33, 64, 67, 129]


def _with_gradients(loss, inputs, **others):
    floats = [x for x in inputs if x.dtype.kind == "f"]
    found = zip(floats, g.gradients([loss], None, floats), strict=True)
    return {"loss": loss, **others, **{f"d{x.primitive.name}": g.dense(dx, x) for x, dx in found}}


def _softmax(x):
    powers = g.exp(x - g.stop_gradient(x.max(-1, keepdims=True)))
    return powers / powers.sum(-1, keepdims=True)


def perceptron(b, t):
    inputs = x, w, bias, v = [
        g.placeholder(*each) for each in (("x", (b * t, 70)), ("w", (130, 70)), ("b", (130,)), ("v", (5, 130)))
    ]
    y = _softmax(g.relu(x @ w.T + bias) @ v.T)
    return inputs, _with_gradients(g.log(y[:, 0]).mean(), inputs, y=y)


def transformer(b, t):
    ids = g.placeholder("ids", (b, t), np.int32)
    words, places, w = (g.placeholder(*each) for each in (("words", (9, 32)), ("places", (200, 32)), ("w", (96, 32))))
    x = g.gather(words, ids) + places[:t] + g.sin(g.arange(t, np.float32)[:, None] * g.constant(np.ones(32, "f")))
    x = (x - x.mean(-1, keepdims=True)) * g.uniform(x.shape, g.random_key(1))
    q, k, v = g.split((x @ w.T * 0.2).reshape(b, t, 6, 16).transpose(0, 2, 1, 3), [2, 2, 2], 1)
    y = g.attention(q, k, v, causal=True).transpose(0, 2, 1, 3).reshape(b, t, 32)
    inputs = [ids, words, places, w]
    return inputs, _with_gradients((y[:, :-1] * x[:, 1:]).mean() * (t + 1) ** -0.5, inputs, y=y)


def classifier(b, t):
    inputs, results = transformer(b, t)
    inputs.append(v := g.placeholder("v", (32, 32)))
    y = g.relu(results["y"] @ v)[:, -1]
    return inputs, _with_gradients((y * y).mean(), inputs, y=y)


def recurrent(b, t):
    inputs = x, w, u = [g.placeholder(*each) for each in (("x", (b, t, 3)), ("w", (3, 20)), ("u", (20, 20)))]
    (last,), (all_steps,) = g.scan(
        lambda h, row: [g.tanh(row @ w + h @ u * 0.1)] * 2, [g.full((b, 20), 0)], [x.transpose(1, 0, 2)], reverse=True
    )
    return inputs, _with_gradients(last.mean() + (all_steps * all_steps).mean(), inputs, y=all_steps)


def _every_third_back(count):
    return np.arange(count)[::-3] // 2


def convolutional(b, t):
    inputs = x, w, v = [
        g.placeholder(*each) for each in (("x", (2, b, t, 3)), ("w", (3, 3, 3, 8)), ("v", (1, 2, 8, 4)))
    ]
    hidden = g.max_pool(g.tanh(g.conv(x, w, pads=1)), (2, 2), 2, 1)
    y = g.average_pool(g.conv(hidden - hidden.mean((0, 1, 2)), v, pads=1), (2, 2), 1, 1)
    y = g.gather(y, tabulate(_every_third_back, [t], ((t + 2) // 3,), np.int64), 2)
    return inputs, _with_gradients((y * y).mean(), inputs, y=y)


def bags(b, t):
    ids, lengths = g.placeholder("ids", (t,), np.int32), g.placeholder("lengths", (b,), np.int32)
    table = g.placeholder("table", (9, 20))
    y = g.segment_sum(g.gather(table, ids), lengths)
    merged = g.merge_rows(g.gradients([(y * y).sum()], None, [table])[0])
    (updated,) = g.update_rows([table], merged.indices, [merged.values], lambda row, step: [row - step / t])
    return [ids, lengths, table], {"y": y, "updated": updated, "order": g.argsort(ids), "sums": g.cumsum(y, 0)}


def sums(b, t):
    x = g.placeholder("x", (b, t, t))
    totals = {f"sum{axes}": g.exp(x).sum(axes) for axes in ((0,), (1,), (2,), (0, 1), (0, 2), (0, 1, 2))}
    return [x], {**totals, "odd": x[:, ::2, 1:].sum(), "shape": g.constant(x.shape), "joined": g.concatenate([x, x], 1)}


def single_row(b, t):
    inputs = x, w = g.placeholder("x", (1, b * t)), g.placeholder("w", (b, t))
    y = _softmax(x - x.mean()) * (w.T - w.T.mean()).reshape(1, -1)
    return inputs, _with_gradients((y * y).sum(), inputs, y=y)


def with_any_rows(b, t):
    inputs = x, w, v = [g.placeholder(*each) for each in (("x", (b * t, 70)), ("w", (130, 70)), ("v", (b, t, 130)))]
    y = g.relu(x @ w.T).reshape(b, t, 130) * v
    return inputs, _with_gradients(y.sum(), inputs, y=y, rows=y.sum(1))


def random_net(seed):
    def net(b, t):
        rng, inputs = np.random.default_rng(seed), []

        def pick(options):
            return options[rng.integers(len(options))]

        def new(*shape):
            inputs.append(g.placeholder(f"x{len(inputs)}", shape))
            return inputs[-1]

        def step(x):
            axis, width = int(rng.integers(x.ndim)), pick([3, 16, 20, t])
            options = [
                lambda: pick([g.tanh, g.sin, g.relu])(x) * x.shape[axis] ** -0.5,
                lambda: x * new(*(pick([size, size, 1]) for size in x.shape)),
                lambda: x + g.moveaxis(g.cos(g.moveaxis(x, axis, -1) * 0 + g.arange(x.shape[axis], "f")), -1, axis),
                lambda: x.transpose(rng.permutation(x.ndim).tolist()),
                lambda: x.reshape(pick([(x.shape[axis], -1), (-1, x.shape[axis]), x.shape[::-1]])),
                lambda: x - x.mean(rng.permutation(x.ndim)[: pick([1, 2])].tolist(), keepdims=True) * 0.7,
                lambda: _softmax(x),
                lambda: g.slice_axis(x, axis, *pick([(None, None, -1), (None, None, 2), (-2, None), (None, 2)])),
                lambda: g.concatenate([x, x * x], axis),
                lambda: g.pad(x, [(int(a == axis), 0) for a in range(x.ndim)]),
                lambda: g.gather(x, g.arange(t) % x.shape[axis], axis),
                lambda: g.cumsum(x, axis) / x.shape[axis],
                lambda: x @ new(x.shape[-1], width) / x.shape[-1],
                lambda: x @ new(width, x.shape[-1]).T / x.shape[-1],
            ]
            return pick(options)()

        values = [new(*pick([(b, t), (b, t, 5), (t, 16, b), (b, t, 32)]))]
        for _ in range(7):
            values.append(step(pick(values[-2:])))
        return inputs, _with_gradients(g.tanh(values[-1]).mean() + pick(values).mean(), inputs, y=pick(values))

    return net


class Elastic:
    """A net at any sizes, with as many plans as that takes."""

    def __init__(self, net, threads, steady=()):
        self.net, self.threads, self.steady, self.memory, self.plans = net, threads, steady, Memory(), {}

    def run(self, values, feeds):
        for name, array in feeds.items():
            self.memory.put(name, array)
        free = {name: n for name, n in zip("bt", values, strict=True) if n > 1}
        plans = self.plans.setdefault(tuple(min(n, 2) for n in values), [])
        plan = next((plan for plan in plans if plan.resize(tuple(free.values()))), None)
        if plan is None:
            sizes = g.FreeSizes(free)
            results = self.net(*(sizes[name] if name in free else n for name, n in zip("bt", values, strict=True)))[1]
            plans.append(plan := compile_plan(results, self.memory, self.threads, self.steady, "jit", sizes))
            assert plan.resize(tuple(free.values())) and not sizes.pins
        plan.prepare()._arena.space[...] = 0xFF  # What an earlier step left there must not be read.
        plan.run()
        return {name: self.memory[name] for name in plan.results}


def _feeds(inputs):
    draws = {x: np.random.default_rng(place).uniform(-1, 1, x.shape) for place, x in enumerate(inputs)}
    return {
        x.primitive.name: (draw if x.dtype.kind == "f" else 9 * abs(draw)).astype(x.dtype) for x, draw in draws.items()
    }


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("net", [perceptron, transformer, classifier, recurrent, convolutional, bags, sums, single_row])
def test_one_plan_over_random_sizes(net, seed):
    assert _plans_over_random_sizes(net, seed) <= 4


@pytest.mark.parametrize("seed", SEEDS)
def test_tiles_of_keys_over_random_sizes(small_tiles, seed):
    def net(b, t):
        inputs, results = transformer(b, t)
        return inputs, _with_gradients(g.tanh(results["y"]).mean(), inputs)

    assert _plans_over_random_sizes(net, seed) <= 5


@pytest.mark.parametrize("seed", sorted({14, *SEEDS}))
def test_a_random_graph_over_random_sizes(seed):
    _plans_over_random_sizes(random_net(seed), seed)


@pytest.mark.parametrize(
    ("net", "schedule"),
    [
        (perceptron, [(7, 17), (1, 17), (1, 3), (3, 1), (7, 17)]),
        (transformer, [(3, 17), (1, 17), (1, 2), (3, 7)]),
        (recurrent, [(3, 7), (3, 1), (2, 1), (1, 3), (3, 7)]),
        (with_any_rows, [(7, 17), (0, 17), (0, 3), (3, 0), (1, 7), (7, 1), (0, 1), (2, 3)]),
    ],
)
def test_sizes_of_0_and_1_between_others(net, schedule):
    _plans_over(net, schedule, 0)


def test_a_layer_whose_images_keep_their_size_keeps_its_rows():
    elastic, counts = Elastic(convolutional, 2), []
    for values in (schedule := [(6, 8), (7, 9), (6, 9), (8, 9)]):  # Pooling gives the first three one size.
        elastic.run(values, _feeds(convolutional(*values)[0]))
        counts.append(len(elastic.plans[2, 2][-1].prepare()._late._known))
    first, *later = np.diff([0, *counts])
    assert 0 < max(later[:2]) < later[2] <= first
    _plans_over(convolutional, schedule, 0)


@pytest.mark.parametrize(("net", "rows", "most"), [(perceptron, 2, 300), (single_row, 2, 4200)])
def test_both_sides_of_each_edge_of_a_plans_range(net, rows, most):
    elastic, schedule, length = Elastic(net, 2), [], 2
    while length < most:
        elastic.run((rows, length), _feeds(net(rows, length)[0]))
        holds = Formulas(next(plan for plan in elastic.plans[2, 2] if plan.values == (rows, length)).sizes)
        length = next((n for n in range(length, most) if holds((rows, n)) is None), most)
        schedule += [(rows, length), (rows, length - 1)]
    assert 4 <= len(schedule) <= 12
    _plans_over(net, schedule, 0)


def _plans_over_random_sizes(net, seed):
    rng = np.random.default_rng(seed)
    return _plans_over(net, [(int(rng.choice(EDGES[:8])), int(rng.choice(EDGES))) for _ in range(5)], seed)


def _plans_over(net, schedule, seed):
    roomy, tight = Elastic(net, 2, steady=("w", "v") * (seed % 2)), Elastic(net, 3, steady=("w", "v") * (1 - seed % 2))
    for values in schedule:
        inputs, results = net(*values)
        feeds = _feeds(inputs)
        expected, fixed, first = (
            run(results, feeds, "reference"),
            run(results, feeds, threads=2),
            roomy.run(values, feeds),
        )
        with guarded(exactly=True):
            second = tight.run(values, feeds)
        for name, want in expected.items():
            np.testing.assert_allclose(
                second[name], want, rtol=0, atol=2e-4 * abs(want).max(initial=0) + 1e-7, err_msg=name
            )
            assert first[name].tobytes() == fixed[name].tobytes(), (name, values)
    return sum(map(len, roomy.plans.values()))
