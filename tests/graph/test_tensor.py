"""Tensors against NumPy, whose manners they follow."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from netbuilder import graph as g
from netbuilder.errors import ShapeError

quickly = settings(max_examples=100, deadline=None, derandomize=True, database=None)


@quickly
@given(st.data(), arrays.array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=5))
def test_indexing_is_numpys(data, shape):
    array = np.arange(np.prod(shape, dtype=int)).reshape(shape)
    key = data.draw(arrays.basic_indices(shape, allow_newaxis=True))
    np.testing.assert_array_equal(g.static_value(g.constant(array)[key]), array[key], strict=True)


@quickly
@given(st.integers(-50, 50), st.integers(-7, 7).filter(bool))
def test_integer_division(a, b):
    x = g.constant(a)
    assert g.evaluate([x // b, x % b, x / b]) == [a // b, a % b, int(a / b)]


def test_picking_and_ordering():
    array = np.random.default_rng(0).integers(0, 4, (3, 5, 2)).astype(np.float32)
    x, picks = g.constant(array), np.array([[4, 0], [1, 1]])
    got = g.evaluate([g.gather(x, g.constant(picks), 1), g.argmax(x, 1), g.argmin(x, 0), g.sort(x, 1, True)])
    want = [array.take(picks, 1), array.argmax(1), array.argmin(0), -np.sort(-array, 1)]
    for a, b in zip(got, want, strict=True):
        np.testing.assert_array_equal(a, b)


def test_convolution_is_a_sum_over_windows():
    rng = np.random.default_rng(0)
    x, w = rng.standard_normal((2, 7, 6, 3)), rng.standard_normal((3, 2, 3, 4))
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(x, [(0, 0), (1, 2), (0, 1), (0, 0)]), (3, 3), (1, 2))
    want = np.einsum("nhwcij,ijcm->nhwm", windows[:, ::2, :, :, :, ::2], w)
    got = g.conv(g.constant(x), g.constant(w), (2, 1), [(1, 2), (0, 1)], (1, 2))
    np.testing.assert_allclose(g.static_value(got), want)


def test_random_numbers_depend_only_on_key_and_position():
    key = g.random_key(1, 2)
    whole, tail, other = g.evaluate([g.uniform([100], key), g.uniform([6, 10], key, 40), g.uniform([100], key + 1)])
    np.testing.assert_array_equal(whole[40:], tail.ravel())
    assert not (whole == other).any()


def test_random_numbers_are_spread_and_unrelated():
    count = 200_000
    steps = g.evaluate([g.uniform([count], g.random_key(0, step)) for step in range(3)])
    correlations = np.corrcoef([*steps, np.roll(steps[0], 1), np.roll(steps[0], 256)]) - np.eye(5)
    assert np.abs(correlations).max() < 4 / np.sqrt(count)
    assert np.abs(np.histogram(steps[0], 20, (0, 1))[0] / (count / 20) - 1).max() < 0.04
    normal = g.static_value(g.normal([count], g.random_key(0)))
    np.testing.assert_allclose([normal.mean(), normal.std(), (normal**4).mean() / 3], [0, 1, 1], atol=0.02)


X = g.placeholder("x", (2, 3))


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: X + X.T, "do not broadcast"),
        (lambda: X @ X, "inner sizes 3 and 2"),
        (lambda: X + X.astype(np.float64), "cannot mix float32 and float64"),
        (lambda: X.astype(np.int32) * 0.5, "the fraction 0.5"),
        (lambda: X.reshape(4, -1), "cannot reshape"),
        (lambda: X.sum(2), "axis 2 does not exist"),
        (lambda: X[2], "not an index"),
        (lambda: X[:0].max(), "has no max"),
        (lambda: g.gather(X, X), "must be integers"),
        (lambda: g.concatenate([X, X.T]), "cannot concatenate"),
        (lambda: g.embed(X, (2, 4), (0, 2), (1, 1)), "does not fit"),
        (lambda: g.max_pool(X[None], (3,)), "does not fit"),
        (lambda: bool(X), "where"),
    ],
)
def test_mistakes_are_explained(mistake, message):
    with pytest.raises(ShapeError, match=message):
        mistake()
