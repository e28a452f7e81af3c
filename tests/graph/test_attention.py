import numpy as np
import pytest

from netbuilder import graph as g
from netbuilder.errors import ArgumentError, ShapeError
from tests.support.engines import placeholders


def heads(rng, queries=5, keys=7, key_heads=4):
    shapes = {"q": (2, 4, queries, 3), "k": (2, key_heads, keys, 3), "v": (2, key_heads, keys, 6)}
    return {name: rng.standard_normal(shape) for name, shape in {**shapes, "bias": (4, queries, keys)}.items()}


@pytest.mark.parametrize(("queries", "keys", "key_heads"), [(5, 5, 4), (2, 7, 2), (6, 4, 1)])
@pytest.mark.parametrize("causal", [False, True])
def test_values_and_two_orders_of_gradients_match_pytorch(queries, keys, key_heads, causal):
    torch = pytest.importorskip("torch")
    rng = np.random.default_rng(0)
    feeds, mask = heads(rng, queries, keys, key_heads), rng.random((2, 1, 1, keys)) < 0.7
    mask[1] = False
    q, k, v, bias = inputs = placeholders(feeds)
    y = g.attention(q, k, v, causal=causal, mask=g.constant(mask), bias=bias)
    first = g.gradients([(y * y).sum()], None, inputs)
    second = g.gradients([(first[0] * first[0]).sum()], None, inputs)

    q, k, v, bias = inputs = [torch.tensor(array, requires_grad=True) for array in feeds.values()]
    seen = torch.tensor(mask & np.tri(queries, keys, keys - queries if causal else keys, bool))
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        want = torch.nn.functional.scaled_dot_product_attention(q, k, v, bias.where(seen, -np.inf), enable_gqa=True)
    slopes = torch.autograd.grad((want * want).sum(), inputs, create_graph=True)
    curvatures = torch.autograd.grad((slopes[0] * slopes[0]).sum(), inputs)
    for got, expected in zip(g.evaluate([y, *first, *second], feeds), [want, *slopes, *curvatures], strict=True):
        assert np.isfinite(got).all()
        np.testing.assert_allclose(got, expected.detach().numpy(), atol=1e-10)


def test_dropout_and_softcap_act_on_the_weights():
    feeds = heads(np.random.default_rng(1), 40, 40)
    q, k, _, _ = placeholders(feeds)
    eye = g.broadcast_to(g.constant(np.eye(40)), (2, 4, 40, 40))
    weights, dropped = g.evaluate(
        [g.attention(q, k, eye, scale=2, softcap=3, dropout=share, key=g.random_key(0)) for share in (0, 0.25)], feeds
    )
    powers = np.exp(3 * np.tanh(2 * feeds["q"] @ feeds["k"].swapaxes(2, 3) / 3))
    np.testing.assert_allclose(weights, powers / powers.sum(-1, keepdims=True))
    np.testing.assert_allclose(dropped, np.where(dropped == 0, 0, weights / 0.75))
    assert (dropped == 0).mean() == pytest.approx(0.25, abs=0.02)


def test_no_keys_give_zeros():
    feeds = heads(np.random.default_rng(2), keys=0)
    np.testing.assert_array_equal(g.evaluate([g.attention(*placeholders(feeds)[:3])], feeds)[0], np.zeros((2, 4, 5, 6)))


def test_what_does_not_fit_is_named():
    q, k, v, bias = placeholders(heads(np.random.default_rng(3)))
    with pytest.raises(ShapeError, match="one row for each key"):
        g.attention(q, k, v[:, :, 1:])
    with pytest.raises(ShapeError, match="4 heads of queries"):
        g.attention(q, k[:, 1:], v[:, 1:])
    with pytest.raises(ShapeError, match=r"the bias \(4, 7, 5\)"):
        g.attention(q, k, v, bias=bias.T)
    with pytest.raises(ArgumentError, match="needs a key"):
        g.attention(q, k, v, dropout=0.1)
