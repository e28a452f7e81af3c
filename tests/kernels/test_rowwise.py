import numpy as np
import pytest

from netbuilder import graph as g
from tests.support.engines import assert_engines_agree, assert_same_bits, kernels_of, placeholders


def random_feeds(shape, dtype=np.float32):
    rng = np.random.default_rng(0)
    shapes = {"x": shape, "residual": shape, "dy": shape, "scale": shape[-1:], "positions": shape[-2:]}
    return {name: rng.standard_normal(size).astype(dtype) for name, size in shapes.items()}


def layer_norm(x, scale, axes=-1):
    centred = x - x.mean(axes, keepdims=True)
    return centred / g.sqrt((centred * centred).mean(axes, keepdims=True) + 1e-2) * scale


def cross_entropy(x, scale):
    shifted = x * scale - g.stop_gradient((x * scale).max(-1, keepdims=True))
    logs = shifted - g.log(g.exp(shifted).sum(-1, keepdims=True))
    return g.where(g.constant(np.arange(x.shape[-1]) == 1), -logs, 0)


def own_normalization(x, scale):
    spread = x.max(-1, keepdims=True) - x.min(-1, keepdims=True) + abs(x).mean(-1, keepdims=True)
    return g.tanh(x / spread) * scale


def forward_and_backward(function, feeds):
    x, residual, dy, scale, positions = placeholders(feeds)
    y = function(x + residual + positions, scale)
    return dict(zip(("y", "dx", "dscale"), [y, *g.gradients([y], [dy], [x, scale])], strict=True))


def test_ragged_rows(vector_width):
    for shape in [(3, 7, 5), (2, 67, 131), (2, 3, 1100)]:
        feeds = random_feeds(shape)
        assert_engines_agree(forward_and_backward(own_normalization, feeds), feeds, threads=(1, 3))


@pytest.mark.parametrize("function", [layer_norm, cross_entropy])
def test_the_usual_functions(function):
    feeds = random_feeds((2, 67, 131))
    assert_engines_agree(forward_and_backward(function, feeds), feeds, threads=(2,))


@pytest.mark.parametrize(("shape", "dtype"), [((1, 40), np.float32), ((9, 33), np.float64), ((9, 9000), np.float32)])
def test_one_row_doubles_and_long_rows(shape, dtype):
    feeds = random_feeds(shape, dtype)
    assert_engines_agree(forward_and_backward(layer_norm, feeds), feeds, threads=(2,))


@pytest.mark.parametrize("function", [layer_norm, cross_entropy, own_normalization])
def test_a_normalization_and_its_residual_sum_are_one_kernel(function):
    feeds = random_feeds((4, 10, 48))
    x, residual, _, scale, _ = placeholders(feeds)
    assert kernels_of({"y": function(x + residual, scale)}, feeds) == ["RowNest"]


def test_the_number_of_threads_changes_no_bit():
    feeds = random_feeds((5, 61, 70))
    assert_same_bits(forward_and_backward(layer_norm, feeds), feeds, threads=(1, 2, 5))


def test_statistics_of_other_rows_are_not_taken_for_a_row_s_own():
    feeds = random_feeds((24, 24))
    x = placeholders(feeds)[0]
    means, centred = x.mean(1, keepdims=True), x - x.mean(1, keepdims=True)
    results = [
        x - means.T,
        x - means[::-1],
        centred * centred.T,
        centred - centred.sum(0),
        centred / (means * means).sum(),
    ]
    for result in results:
        assert_engines_agree([result], feeds, threads=(2,))


def test_rows_of_several_axes_parts_of_a_concatenation_and_state():
    feeds = random_feeds((3, 6, 20))
    x, residual, _, scale, positions = placeholders(feeds)
    results = {
        "wide": layer_norm(x, positions, (1, 2)),
        "joined": g.concatenate([layer_norm(x.reshape(18, 20), scale).reshape(x.shape) * 2, residual], 1),
        "winners": g.argmax(x),
        "residual": layer_norm(residual, scale) + residual,
    }
    assert_engines_agree(results, feeds, steps=2)
