"""Every primitive's gradient against central differences, in float64."""

import numpy as np
import pytest

from netbuilder import graph as g
from netbuilder.graph.elementwise import FUNCTIONS
from netbuilder.graph.tensor import Primitive, toposort

IDS = g.constant([2, 0, 2, -1, 3])
LENGTHS = g.constant([2, 0, 1, 1])


def second_order(first):
    """The gradients of `first`, as a function: differentiating it reaches the primitives that only gradients use."""

    def function(*inputs):
        y = first(*inputs)
        return g.concatenate([dx.reshape(-1) for dx in g.gradients([y * y], None, inputs)])

    return function


CASES = {
    "broadcast": (lambda a, b: a * b + b, [(3, 1, 4), (5, 1)]),
    "scalar": (lambda a, b: a / (b + 2), [(3, 2), ()]),
    "views": (lambda x: x.transpose(2, 0, 1).reshape(4, 6)[1::2, ::-2], [(2, 3, 4)]),
    "index": (lambda x: x[1, None, ..., -1], [(2, 3, 4)]),
    "pad": (lambda x: g.pad(x, [(1, 0), (2, 3)], fill=5), [(2, 3)]),
    "concatenate": (lambda a, b: g.concatenate([a, b, a], axis=1), [(2, 3), (2, 1)]),
    "where": (lambda a, b: g.where(a > b, a * a, b), [(7,), (7,)]),
    "clip": (lambda x: g.clip(x, 0.3, 0.6), [(9,)]),
    "mod": (lambda a, b: (a * 5) % b, [(9,), (9,)]),
    "powers": (lambda x: x**3 + x**-0.5 + x**1.7 + 2**x, [(5,)]),
    "sum": (lambda x: x.sum((0, 2)), [(2, 3, 4)]),
    "mean": (lambda x: x.mean(1, keepdims=True), [(2, 3)]),
    "max": (lambda x: x.max(1) + x.min(), [(4, 5)]),
    "prod": (lambda x: x.prod(0), [(3, 4)]),
    "matmul": (lambda a, b: a @ b, [(3, 4), (4, 5)]),
    "stacked matmul": (lambda a, b: a @ b.T, [(2, 1, 3, 4), (3, 5, 4)]),
    "matmul by a matrix": (lambda a, b: a @ b, [(2, 3, 4), (4, 5)]),
    "conv": (lambda x, w: g.conv(x, w, (2, 1), [(1, 0), (2, 1)], (1, 2), groups=2), [(2, 5, 6, 4), (3, 2, 2, 6)]),
    "conv 1-D": (lambda x, w: g.conv(x, w, 3, 2), [(2, 7, 3), (2, 3, 2)]),
    "conv 3-D": (lambda x, w: g.conv(x, w, 1, 1), [(1, 2, 3, 2, 2), (2, 2, 2, 2, 1)]),
    "conv transpose": (lambda x, w: g.conv_transpose(x, w, (6, 5), 2, 1), [(2, 3, 3, 4), (3, 3, 2, 4)]),
    "conv gradients": (second_order(lambda x, w: g.conv(x, w, 2, 1)), [(1, 4, 4, 2), (3, 3, 2, 2)]),
    "max pool": (lambda x: g.max_pool(x, (3, 2), 2, 1), [(2, 5, 6, 2)]),
    "average pool": (lambda x: g.average_pool(x, (3, 2), (1, 2), 1), [(2, 5, 6, 2)]),
    "max pool gradient": (second_order(lambda x: g.max_pool(x, (3, 2), 2, 1) ** 2), [(2, 5, 6, 2)]),
    "average pool gradient": (second_order(lambda x: g.average_pool(x, (3, 2), (1, 2), 1) ** 2), [(2, 5, 6, 2)]),
    "gather": (lambda x: g.gather(x, IDS) + g.gather(x * x, IDS), [(4, 3)]),
    "gather on an axis": (lambda x: g.gather(x, IDS.reshape(5, 1), axis=1), [(2, 4, 3)]),
    "sparse and dense": (lambda x: g.gather(x, IDS).sum() * x, [(4, 3)]),
    "segment sum": (lambda x, w: g.segment_sum(g.gather(x, IDS) * w, LENGTHS), [(4, 3), (5, 1)]),
    "merge rows": (lambda x: g.merge_rows(g.Rows(IDS, x), average=True).values, [(5, 2)]),
    "sort": (lambda x: g.sort(x, 0, descending=True), [(5, 3)]),
    "cumsum": (lambda x: g.cumsum(x, 0), [(5, 3)]),
    "check": (lambda x: g.gather(g.check(x, x > 0, "positive"), IDS), [(4,)]),
}
for mode in ("add", "set", "maximum", "minimum"):
    CASES[f"scatter {mode}"] = (lambda x, rows, mode=mode: g.scatter(x, IDS, rows, mode), [(4, 3), (5, 3)])
for name, function in FUNCTIONS.items():
    if function.derivative and name != "where":
        arity = function.derivative.__code__.co_argcount - 2
        CASES[name] = (function, [(11,)] * arity)
CASES["relu"] = (lambda x: g.relu(x - 0.5) + abs(x - 0.5), [(11,)])


@pytest.mark.parametrize("name", CASES)
def test_gradient_matches_finite_differences(name):
    function, shapes = CASES[name]
    rng = np.random.default_rng(0)
    feeds = {f"x{i}": rng.uniform(0.1, 0.9, shape) for i, shape in enumerate(shapes)}
    inputs = [g.placeholder(key, array.shape, np.float64) for key, array in feeds.items()]
    y = function(*inputs)
    seed = rng.standard_normal(y.shape)
    derived = g.evaluate(list(map(g.dense, g.gradients([y], [g.constant(seed)], inputs), inputs)), feeds)
    for (key, array), gradient in zip(feeds.items(), derived, strict=True):
        for _ in range(3):
            direction = rng.standard_normal(array.shape)
            ahead, behind = (g.evaluate([y], {**feeds, key: array + h * direction})[0] for h in (1e-6, -1e-6))
            measured = ((ahead - behind) * seed).sum() / 2e-6
            assert (gradient * direction).sum() == pytest.approx(measured, rel=1e-5, abs=1e-7)


def test_the_cases_reach_every_primitive_with_a_gradient():
    reached = set()
    for function, shapes in CASES.values():
        y = function(*(g.placeholder("x", shape, np.float64) for shape in shapes))
        reached |= {type(node.primitive) for node in toposort([y])}
    kinds, tested_apart = Primitive.__subclasses__(), ("autodiff", "control", "recurrence", "regions")
    for kind in kinds:
        kinds += kind.__subclasses__()
        if "gradient" in vars(kind) and kind.__module__.startswith("netbuilder.graph"):
            assert kind in reached or kind.__module__.endswith(tested_apart), kind


def gradient_at(function, value):
    x = g.placeholder("x", np.shape(value))
    return g.evaluate([g.dense(g.gradients([function(x)], None, [x])[0], x)], {"x": value})[0].tolist()


def test_a_product_with_zeros():
    assert gradient_at(lambda x: x.prod(1), [[0, 2, 3], [0, 0, 3]]) == [[6, 0, 0], [0, 0, 0]]


def test_tied_maxima_share_the_gradient():
    assert gradient_at(lambda x: x.max(), [1, 3, 3]) == [0, 0.5, 0.5]


def test_a_cast_passes_the_gradient_only_between_floats():
    assert gradient_at(lambda x: x.astype(np.float64) * 2 + x.astype(np.int32).astype(np.float64), [1.5]) == [2]


def test_gradients_can_be_stopped_or_replaced():
    assert gradient_at(lambda x: g.stop_gradient(x) * x, [3]) == [3]
    assert gradient_at(lambda x: g.straight_through(g.rint(x), x) * 2, [0.4]) == [2]


def test_identity_separates_two_uses_of_one_tensor():
    x = g.placeholder("x", ())
    a, b = g.identity(x), g.identity(x)
    assert g.evaluate(g.gradients([a * b * b], None, [a, b]), {"x": 3}) == [9, 18]


def test_a_gathered_table_gets_a_sparse_gradient():
    table = g.placeholder("table", (1000, 2))
    (rows,) = g.gradients([g.gather(table, IDS) + g.gather(table, IDS)], None, [table])
    assert isinstance(rows, g.Rows)
    assert rows.values.shape == (10, 2)


def test_a_missing_gradient_is_an_error_not_a_zero():
    table = g.placeholder("table", (4, 2))
    (updated,) = g.update_rows([table], IDS, [], lambda row: [row * 2])
    with pytest.raises(g.NoGradientError, match="UpdateRows"):
        g.gradients([updated], None, [table])
