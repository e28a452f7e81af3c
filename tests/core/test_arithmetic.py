"""Arithmetic on blobs has NumPy's meaning, knows its shapes, and lets no slip pass."""

import operator
import pickle

import numpy as np
import pytest

import netbuilder
from netbuilder import ModelHelper, NetBuilderError, Trainer, brew, core
from netbuilder import graph as g
from netbuilder.optimizer import SgdOptimizer
from tests.support.blobs import declared, run

pytestmark = pytest.mark.usefixtures("reference_engine")

RANDOM = np.random.default_rng(0)
ARRAYS = {
    "x": RANDOM.normal(size=(3, 4, 5)).astype(np.float32),
    "n": RANDOM.integers(1, 5, (3, 4), np.int32),
    "m": RANDOM.random((3, 4)) < 0.5,
}
EXPRESSIONS = """
(x * m[..., None]).sum(1) / (m.sum(1, keepdims=True) + 1)
n / 2 + n * 0.5 - n // 3 + 7 % n + (1 - m) + 2**n + n**2 + n.mean() + m.mean(0)
(m + (n > 2)) * (n <= 3) | ~m & (2.5 < n) ^ (n >= np.arange(4))
np.arange(5.0) * x - np.float64(2) ** x + abs(-x) ** 1.5 + [1, 2, 3, 4, 5]
x @ np.ones(5) + np.arange(4) @ x @ x[0, 0] @ np.ones((3, 4)) + (n @ n.T)[:, :1]
x[:, ::-2, None, -1].transpose().reshape(-1) + x.transpose(2, 0, 1).max((0, 2)).min() + x.prod()
x[..., n]
x[[2, 0], :, [[-1], [1]]]
x[1, :, n[0]]
x[None, :, n - 1, 2]
x.reshape(x.shape[0] * x.shape[1], -1)[: n.shape[0] + 1] / x.shape[1] + x.shape[0]
sum([x, x]).astype("int64").astype(bool)
g.where(m[..., None], g.tanh(x), 0.5) + g.concatenate([x[:, 1:], g.maximum(x[:, :1], 0)], axis=1)
g.stack(g.split(x, [2, 2, 1], 2)[:2]) + g.arange(x.shape[1])[:, None] + g.equal(n, 2)[..., None]
g.einsum("bti,bsi,ij->bj", x, x, np.eye(5))
""".strip().splitlines()


class NumPy:
    def __getattr__(self, name):
        return getattr(np, name)

    def split(self, x, sizes, axis):
        return np.split(x, np.cumsum(sizes)[:-1], axis)


@pytest.mark.parametrize("expression", EXPRESSIONS)
def test_an_expression_gives_what_numpy_gives(expression):
    model, blobs = declared(ARRAYS, ["batch", "time"] * ("np.ones" not in expression and "(4)" not in expression))
    y = eval(expression, {"np": np, "g": g}, dict(zip(ARRAYS, blobs, strict=True)))
    want = eval(expression, {"np": np, "g": NumPy()}, ARRAYS)
    (got,) = run(model, ARRAYS, y)
    assert (got.shape, got.dtype.kind, y.dtype) == (want.shape, want.dtype.kind, got.dtype)
    assert tuple(eval(str(size), {"batch": 3, "time": 4}) for size in y.shape) == want.shape
    np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("seed", range(20))
def test_a_random_expression_gives_what_numpy_gives(seed):
    random = np.random.default_rng(seed)
    arrays = {"a": random.normal(size=(3, 3)), "b": random.integers(1, 4, 3), "c": random.random((3, 1)) < 0.5}
    model, blobs = declared(arrays)
    pairs = list(zip(blobs, arrays.values(), strict=True))
    binary = [operator.add, operator.mul, operator.lt, operator.ge, lambda a, b: a / (b * 2 + 0.25)]
    unary = [lambda a: a[::-1], lambda a: a.sum(-1, keepdims=True), lambda a: 1 - a, lambda a: a.transpose()]
    for _ in range(12):
        first, second = (pairs[place] for place in random.integers(len(pairs), size=2))
        join, change = random.choice(binary), random.choice(unary)
        pairs.append(tuple(change(join(a, b)) for a, b in zip(first, second, strict=True)))
    for got, (blob, want) in zip(run(model, arrays, *(blob for blob, _ in pairs)), pairs, strict=True):
        assert (blob.shape, got.dtype.kind) == (want.shape, want.dtype.kind)
        np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize(
    "equation",
    [
        "ij,jk",
        "ii",
        "iji->ji",
        "bij,bjk->bki",
        "...ij,...j->...i",
        "i,j,k->ikj",
        "ij,ij->",
        "ijk,kl,lj->i",
        "j...->...",
    ],
)
def test_einsum(equation):
    sizes = {"b": (2,), "i": (3,), "j": (4,), "k": (5,), "l": (2,)}
    terms = equation.split("->")[0].replace("...", ".").split(",")
    shapes = [sum((sizes.get(x, [(2, 1), (3,)][place % 2]) for x in term), ()) for place, term in enumerate(terms)]
    arrays = [RANDOM.normal(size=shape) for shape in shapes]
    (got,) = g.evaluate([g.einsum(equation, *map(g.constant, arrays))])
    np.testing.assert_allclose(got, np.einsum(equation, *arrays))


def test_the_softmax_family_takes_masks_and_large_values():
    x = g.constant([[1000, 1000, -np.inf], [-np.inf] * 3], np.float32)
    probabilities, logs, totals = g.evaluate([g.softmax(x), g.log_softmax(x), g.logsumexp(x)])
    np.testing.assert_allclose([probabilities, np.exp(logs)], [[[0.5, 0.5, 0], [0, 0, 0]]] * 2)
    np.testing.assert_allclose(totals, [1000 + np.log(2), -np.inf])


def test_shapes_follow_caffe2s_helpers_and_fill_in_dim_in():
    model = ModelHelper("images")
    x = brew.conv(model, model.input("x", [None, 3, "height", "width"]), "conv", dim_out=8, kernel=17)
    x = brew.spatial_bn(model, x, "norm")
    assert x.shape == ("batch", 8, "height - 16", "width - 16")
    x = brew.fc(model, brew.layer_norm(model, x.mean((2, 3)), "layer")[0], "y", dim_out=2, no_bias=True)
    assert (x.shape, x.dtype, model.params[-1].shape) == (("batch", 2), np.float32, (2, 8))


@pytest.mark.parametrize("rows", [2, 4, 8])
def test_a_short_table_of_positions_suits_a_free_length(rows):
    model = ModelHelper("positions")
    x = model.input("x", ["batch", "time", 2])
    assert (x + g.slice_axis(model.net.Const(np.ones((rows, 2))), 0, 0, x.shape[1])).shape == x.shape


@pytest.mark.parametrize(
    ("slip", "message"),
    [
        ("1 if x > 0 else 0", "graph.where"),
        ("sorted([x, x + 1])", "key=str"),
        ("x * (n != 0)", "graph.not_equal"),
        ("x[n == 0]", "graph.equal"),
        ("x[x > 0]", "graph.where"),
        ("x + ModelHelper('other').input('x', [1])", "other"),
        ("brew.linear(model, ModelHelper('other').input('z', [1]), 'y', 2)", "other"),
        ("x * 'n'", "GetBlobRef"),
        ("range(x.shape[0])", "batch is free"),
        ("x.shape[1] > 3", "time is free"),
        ("x.named('n')", "already"),
        ("g.gradients([x], None, [x])", "brew.gradient"),
        ("g.softmax(x, dim=1)", "axis"),
        ("model.input('x', [1])", "already"),
        ("model.input('y', [-1])", "whole number"),
        ("model.net.Relu('undeclared', 'y').shape", "model.input"),
        ("brew.linear(model, 'undeclared', 'y', 2)", "dim_in"),
        ("brew.linear(model, n * 1.0, 'y', 2)", "fixed number"),
        ("brew.fc(model, x, 'y', 3)", "dim_out="),
        ("brew.relu(model, x, 'y') - brew.tanh(model, x, 'y')", "overwritten"),
        ("x + n", r"<string>:1.*\(batch, time, 5\) and \(batch, time\)"),
        ("x[:, 0] + x[:, 0, 0]", r"<string>:1.*\(batch, 5\) and \(batch,\)"),
        ("brew.fc(model, x, 'y', 6, 2, axis=2)", "<string>:1.*made for 6"),
        ("brew.mse(model, x, x[..., :1], 'loss')", "<string>:1.*must have the shape"),
    ],
)
def test_a_slip_is_an_error_at_its_line(slip, message):
    model, (x, n, _) = declared(ARRAYS, ["batch", "time"])
    with pytest.raises(NetBuilderError, match=message):
        eval(slip, {**globals(), "model": model, "x": x, "n": n, "ModelHelper": ModelHelper})
    assert (x + 1).shape == x.shape


def test_a_blob_is_still_its_name():
    _, (x, _, _) = declared(ARRAYS)
    assert x and x + "_w" == "x_w" and "_" + x == "_x" and {x: 1}["x"] and not hasattr(core.BlobReference("x"), "shape")
    with pytest.raises(TypeError):
        list(x)


def test_expressions_train_through_parameters_and_load_again(tmp_path):
    model = ModelHelper("line")
    x, y = model.input("x", [None, 1]), model.input("y", [None])
    first, second = brew.linear(model, x, "shared", 1), brew.linear(model, 2 * x, "shared", 1)
    guess = (second - first + g.exp(model.params[1]) * np.float32([1])).named("guess")
    trainer = Trainer(model, ((guess[:, 0] - y) ** 2 * (y < 9)).mean(), optimizer=SgdOptimizer(0.1), seed=0)
    data = {"x": np.linspace(-1, 1, 16)[:, None], "y": np.linspace(-2, 4, 16)}
    trainer.fit(data, batch_size=16, epochs=80)
    trainer.save(tmp_path / "run")
    for net in (netbuilder.load(tmp_path / "run"), pickle.loads(pickle.dumps(trainer))):
        np.testing.assert_allclose(net.predict({"x": data["x"]}, "guess")[:, 0], data["y"], atol=0.05)
    with pytest.raises(NetBuilderError, match=r"'x' is declared with the shape \(batch, 1\)"):
        trainer.predict({"x": np.ones((2, 1, 1))}, "guess")
