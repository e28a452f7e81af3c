"""From the same weights, each helper and loss gives PyTorch's values and gradients, to any order."""

import numpy as np
import pytest

from netbuilder import ModelHelper, NetBuilderError, brew, workspace
from netbuilder import graph as g
from netbuilder.ops import operator
from tests.support.blobs import declared, run

torch = pytest.importorskip("torch")
F = torch.nn.functional

pytestmark = pytest.mark.usefixtures("reference_engine")

RANDOM = np.random.default_rng(0)
X, MEMORY = RANDOM.normal(size=(3, 5, 8)), RANDOM.normal(size=(3, 4, 6))
LENGTHS = np.int32([5, 0, 2])


def assert_twins(arrays, ours, theirs, order=0):
    """Compares the result, or its derivative of some order by "x", and the gradients of that by all floats."""
    model, blobs = declared(arrays, ["batch"])
    y = ours(model, *blobs)
    for _ in range(order):
        y = brew.gradient(model, g.sin(y), blobs[0])
    gradients = model.AddGradientOperators([g.sin(y).sum()])
    (got,) = run(model, arrays, y)
    given = {str(name): torch.tensor(workspace.FetchBlob(name)) for name in [*arrays, *model.params]}
    floats = {name: x.requires_grad_() for name, x in given.items() if x.is_floating_point()}
    want = theirs(given)
    for _ in range(order):
        (want,) = torch.autograd.grad(want.sin().sum(), given["x"], create_graph=True)
    np.testing.assert_allclose(got, want.detach(), rtol=1e-6, atol=1e-7)
    want.sin().sum().backward()
    for name, x in floats.items():
        np.testing.assert_allclose(workspace.FetchBlob(gradients[name]), x.grad, rtol=1e-6, atol=1e-7, err_msg=name)


def linear(p, x, name):
    return F.linear(x, p[name + "_w"], p.get(name + "_b"))


@pytest.mark.parametrize("order", range(4))
def test_linear_layers_norms_and_activations(order):
    def ours(model, x):
        h = brew.rms_norm(model, g.gelu(brew.linear(model, x, "a", 4)), "norm", 0.1)
        h = g.silu(brew.linear(model, g.softmax(h) + g.log_softmax(h, 1), "b", 3, bias=False))
        return g.logsumexp(g.softplus(h) * g.leaky_relu(h - 0.1) + g.relu(h))

    def theirs(p):
        h = F.rms_norm(F.gelu(linear(p, p["x"], "a")), [4], p["norm_scale"], float(np.float32(0.1)))
        h = F.silu(linear(p, h.softmax(-1) + h.log_softmax(1), "b"))
        return (F.softplus(h) * F.leaky_relu(h - 0.1) + h.relu()).logsumexp(-1)

    assert_twins({"x": X}, ours, theirs, order)


def rope(x):
    half = x.shape[-1] // 2
    turns = 1j * torch.arange(x.shape[2])[:, None] * 1e4 ** -(torch.arange(half, dtype=x.dtype) / half)
    turned = torch.complex(x[..., :half], x[..., half:]) * turns.exp()
    return torch.cat([turned.real, turned.imag], -1)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"causal": True, "rope": True, "bias": False, "order": 2},
        {"kv_heads": 1, "mask": True, "causal": True},
        {"memory": True, "mask": True, "rope": True},
        {"memory": True, "causal": True, "kv_heads": 1},
    ],
)
def test_attention(options):
    options, arrays = dict(options), {"x": X}
    order = options.pop("order", 0)
    if options.pop("memory", False):
        arrays["memory"] = MEMORY
    keys = arrays.get("memory", X).shape[1]
    if options.pop("mask", False):
        arrays["mask"] = np.arange(keys)[::-1] < LENGTHS[:, None]

    def ours(model, x, *others):
        return brew.attention(model, x, "a", 2, **{str(blob): blob for blob in others}, **options)

    def theirs(p):
        sources = {"q": p["x"], "k": p.get("memory", p["x"]), "v": p.get("memory", p["x"])}
        q, k, v = (linear(p, x, "a_" + part).unflatten(-1, (-1, 4)).transpose(1, 2) for part, x in sources.items())
        q, k = (rope(q), rope(k)) if options.get("rope") else (q, k)
        seen = torch.ones(3, 1, 5, keys, dtype=bool).tril(0 if options.get("causal") else keys)
        seen = seen & p["mask"][:, None, None] if "mask" in p else seen
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            heads = F.scaled_dot_product_attention(q, k, v, seen, enable_gqa=True)
        return linear(p, heads.transpose(1, 2).flatten(2), "a_out")

    assert_twins(arrays, ours, theirs, order)


@pytest.mark.parametrize("cell", ["lstm", "gru"])
@pytest.mark.parametrize(
    ("layers", "bidirectional", "ragged", "order"), [(1, False, False, 2), (2, True, True, 0), (1, True, True, 1)]
)
def test_recurrent_layers(cell, layers, bidirectional, ragged, order):
    def ours(model, x, lengths):
        options = {"layers": layers, "bidirectional": bidirectional, "lengths": lengths if ragged else None}
        return getattr(brew, cell)(model, x, "r", 3, **options)

    def theirs(p):
        module = getattr(torch.nn, cell.upper())(8, 3, layers, bidirectional=bidirectional).double()
        weights = {name: p["r_" + name] for name, _ in module.named_parameters()}
        assert list(p)[2:] == ["r_" + name for name in weights]
        rows = [x[:length] for x, length in zip(p["x"], LENGTHS if ragged else [5] * 3, strict=True)]
        empty = torch.zeros(0, 3 + 3 * bidirectional).double()
        outputs = [torch.func.functional_call(module, weights, row)[0] if len(row) else empty for row in rows]
        return torch.stack([F.pad(y, (0, 0, 0, 5 - len(y))) for y in outputs])

    assert_twins({"x": X, "lengths": LENGTHS}, ours, theirs, order)


LABELS, SHARES = RANDOM.integers(0, 3, (3, 5)), RANDOM.dirichlet(np.ones(8), (3, 5))


@pytest.mark.parametrize("order", [0, 2])
@pytest.mark.parametrize(
    ("name", "target", "options", "twin"),
    [
        ("mse", SHARES, {}, F.mse_loss),
        ("huber", SHARES, {"delta": 0.5}, lambda x, y: F.huber_loss(x, y, delta=0.5)),
        ("binary_cross_entropy", SHARES, {}, F.binary_cross_entropy_with_logits),
        ("cross_entropy", SHARES, {}, lambda x, y: F.cross_entropy(x.mT, y.mT)),
        ("cross_entropy", LABELS, {}, lambda x, y: F.cross_entropy(x.mT, y)),
        ("cross_entropy", np.where(LABELS, LABELS, -100), {"ignore": -100}, lambda x, y: F.cross_entropy(x.mT, y)),
        (
            "cross_entropy",
            LABELS,
            {"ignore": 0, "label_smoothing": 0.25},
            lambda x, y: F.cross_entropy(x.mT, y, ignore_index=0, label_smoothing=0.25),
        ),
    ],
)
def test_losses(name, target, options, twin, order):
    def ours(model, x, y):
        return getattr(brew, name)(model, x, y, "loss", **options)

    assert_twins({"x": X, "y": target}, ours, lambda p: twin(p["x"], p["y"]), order)


@pytest.mark.parametrize("order", [1, 2])
def test_derivatives_through_images_and_indices(order):
    image, weight = RANDOM.normal(size=(2, 2, 5, 5)), RANDOM.normal(size=(3, 2, 2, 2))

    def ours(model, x):
        h = g.tanh(model.net.Conv([x, model.net.Const(weight, dtype=np.float64)], "conv", kernel=2))
        h = brew.max_pool(model, h, "max", kernel=3, stride=2, pad=1) * model.net.AveragePool(h, kernel=2, stride=2)
        return g.cumsum(g.sort(model.net.LayerNorm(h, 1, axis=2, epsilon=0.5)))[:, [0, 0, 2]].max(1)

    def theirs(p):
        h = F.conv2d(p["x"], torch.tensor(weight)).tanh()
        h = F.max_pool2d(h, 3, 2, 1) * F.avg_pool2d(h, 2)
        # Written out, since the third derivative of PyTorch's layer_norm differs from that of its formula.
        h = (h - h.mean((2, 3), keepdim=True)) / (h.var((2, 3), correction=0, keepdim=True) + 0.5).sqrt()
        return h.sort(-1)[0].cumsum(-1)[:, [0, 0, 2]].amax(1)

    assert_twins({"x": image}, ours, theirs, order)


@operator("Looped")
def looped(x, w):
    def step(count, h):
        return count + 1, *g.cond(count < 1, lambda: [g.tanh(h * w)], lambda: [g.sin(h) * w])

    return g.while_loop(lambda count, h: count < 3, step, [g.constant(0), x])[1]


def test_derivatives_through_branches_and_loops():
    def theirs(p):
        w = p["w"].flip(1)
        return ((p["x"] * w).tanh().sin() * w).sin() * w

    arrays = {"x": X[:, 0, :3], "w": X[:, 1, :3]}
    assert_twins(arrays, lambda model, x, w: model.Looped([x, w[:, ::-1]]), theirs, order=1)


def test_a_gradient_sees_the_dropout_of_its_forward_pass():
    model, (x,) = declared({"x": X})
    y = brew.dropout(model, x, "y", is_test=False)
    values, slopes = run(model, {"x": X}, y, brew.gradient(model, y, x))
    assert (slopes == 0).any()
    np.testing.assert_allclose(slopes * X, values)


def test_a_loss_on_a_backward_pass_has_the_gradients_of_one_on_brew_gradient():
    def gradients(derive):
        model = ModelHelper("slopes")
        u = brew.fc(model, brew.tanh(model, brew.fc(model, "x", "hidden", 8, 4), "hidden"), "u", 4, 1)
        loss = ((derive(model, u) - 1) ** 2).mean()
        model.param_init_net.set_rand_seed(0)
        found = model.AddGradientOperators([loss])
        names = ["hidden_w", "hidden_b", "u_w"]
        return dict(zip(names, run(model, {"x": np.float32(X[0])}, *map(found.get, names)), strict=True))

    want = gradients(lambda model, u: brew.gradient(model, u, "x"))
    got = gradients(lambda model, u: model.net.AddGradientOperators([u])["x"])
    assert want["u_w"].any()
    for name, gradient in want.items():
        np.testing.assert_allclose(got[name], gradient, atol=1e-6)


@operator("SlopeOfInputs")
def slope_of_inputs(y, x):
    return g.gradients([y], None, [x])[0]


@pytest.mark.parametrize(
    ("ask", "message"),
    [
        (lambda model, x, n: brew.gradient(model, x * 2, x + 1), "not computed from"),
        (lambda model, x, n: brew.gradient(model, g.stop_gradient(x) * 2, x), "pass no gradient"),
        (lambda model, x, n: brew.gradient(model, (x > 0) * 2.0, x), "pass no gradient"),
        (lambda model, x, n: brew.gradient(model, n * 2.0, n), "needs floats"),
        (lambda model, x, n: brew.gradient(model, model.net.Python(print, print)(x, "y"), x), "runs in Python"),
        (lambda model, x, n: run(model, {"x": X, "n": LABELS}, model.SlopeOfInputs([x * x, x])), "brew.gradient|has 0"),
        (lambda model, x, n: run(model, {"x": X, "n": LABELS + 6}, brew.cross_entropy(model, x, n)), "label 8"),
    ],
)
def test_no_silent_zeros(ask, message):
    model, blobs = declared({"x": X, "n": LABELS})
    with pytest.raises(NetBuilderError, match=message):
        ask(model, *blobs)
