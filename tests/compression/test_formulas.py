"""Each overrider against a plain NumPy statement of its formula, at ties, zeros and saturation."""

import math
from fractions import Fraction

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from netbuilder import compression as c
from tests.support.compression import Probe

pytestmark = pytest.mark.usefixtures("reference_engine")

RNG = np.random.default_rng(0)
# Multiples of 1/32 are full of equal magnitudes, and of halves at every scale that is tested.
TIES = (RNG.integers(-40, 41, (6, 10)) / 32).astype(np.float32)
SMOOTH = RNG.normal(size=(6, 10)).astype(np.float32)
EXTREMES = np.float32([0, -0.0, 1e-38, -1e-42, 1e6, -1e6, 1.5, -1.5, 0.75, 3, 127.5, -128.5] * 5).reshape(6, 10)
ZEROS = np.zeros((6, 10), np.float32)
SEED = RNG.normal(size=(6, 10)).astype(np.float32)
inputs = pytest.mark.parametrize("x", [TIES, SMOOTH, EXTREMES, ZEROS], ids=["ties", "smooth", "extremes", "zeros"])


def top(scores, count):
    order = sorted(range(scores.size), key=lambda i: (-scores.flat[i], i))
    return np.isin(np.arange(scores.size), order[:count]).reshape(scores.shape)


def share(density, size):
    return math.ceil(Fraction(str(density)) * size)


def levels(x, width, point):
    return np.round(x.astype(np.float64) * 2.0 ** (width - point))


def fixed(x, width, point):
    return np.clip(levels(x, width, point), -(2 ** (width - 1)), 2 ** (width - 1) - 1) / 2.0 ** (width - point)


def small_float(x, width, k, bias):
    x, greatest = x.astype(np.float64), (2 - 2.0**-k) * 2.0 ** (2 ** (width - k) - 1 - bias)
    e = np.floor(np.log2(np.where(x == 0, 1, abs(x))))
    magnitude = np.clip(2 ** (e - k) * np.round(abs(x) * 2 ** (k - e)), 2.0**-bias, greatest)
    return np.where(abs(x) <= 2.0 ** (-bias - 1), 0, np.sign(x) * magnitude)


def ternary(x, axis=None):
    signs = np.sign(x) * (abs(x) > 0.7 * abs(x).mean(axis, keepdims=True))
    return signs, (x * signs).sum(axis, keepdims=True) / np.maximum(abs(signs).sum(axis, keepdims=True), 1)


def int8(x):
    step = abs(x).max(1, keepdims=True) / np.float32(127)
    step[step == 0] = 1
    return step * np.clip(np.round(x / step), -127, 127)


def check(probe, y, dx):
    assert_array_equal(probe.y, np.float32(y))
    assert_array_equal(probe.gradients(SEED)["w"], dx)


@inputs
@pytest.mark.parametrize("density", [0, 0.1, 0.35, 0.7, 1])
def test_magnitude(x, density):
    probe = Probe(c.MagnitudePruner(density), x)
    check(probe, x, SEED)
    mask = top(abs(x), share(density, x.size))
    check(probe.update(), mask * x, mask * SEED)


@pytest.mark.parametrize("density", [0.01, 0.07, 0.1, 0.29, 0.3, 0.55, 0.57])
def test_a_decimal_density_is_not_rounded_up_by_its_binary_form(density):
    assert np.count_nonzero(Probe(c.MagnitudePruner(density), np.ones(100)).update().y) == round(density * 100)


@inputs
@pytest.mark.parametrize(("n", "m"), [(2, 4), (1, 5), (0, 2), (3, 3), (4, 16)])
def test_n_of_m(x, n, m):
    mask = np.array([np.concatenate([top(abs(row[i : i + m]), n) for i in range(0, 10, m)]) for row in x])
    check(Probe(c.NMPruner(n, m), x).update(), mask * x, mask * SEED)


@inputs
@pytest.mark.parametrize("alpha", [-2, 0, 0.5])
def test_mean_and_deviation(x, alpha):
    mask = abs(x) > abs(x).mean() + alpha * abs(x).std()
    check(Probe(c.MeanStdPruner(alpha), x).update(), mask * x, mask * SEED)


def test_a_magnitude_at_the_threshold_is_pruned():
    assert_array_equal(Probe(c.MeanStdPruner(0), [1, -2, 3]).update().y, [0, 0, 3])


def test_surgery_has_hysteresis_and_lets_weights_return():
    probe, mask = Probe(c.SurgeryPruner(0.1, on_factor=1.3, off_factor=0.7), SMOOTH), np.ones((6, 10), bool)
    returned = 0
    for x in (SMOOTH, TIES, ZEROS, EXTREMES, SMOOTH[::-1]):
        t, before = abs(x).mean() + 0.1 * abs(x).std(), mask
        mask = np.where(abs(x) > 1.3 * t, True, np.where(abs(x) <= 0.7 * t, False, mask))
        check(probe.set(x).update(), mask * x, SEED)
        returned += (mask & ~before).sum()
    assert returned


@inputs
def test_filters(x):
    mask = top(abs(x).sum(1, np.float64), 3)[:, None]
    check(Probe(c.FilterPruner(0.4), x).update(), mask * x, mask * SEED)


@inputs
@pytest.mark.parametrize(("width", "point"), [(8, 8), (4, 1), (3, -1), (2, 4), (1, 1), (24, 2)])
def test_fixed_point(x, width, point):
    inside = fixed(x, width, point) * 2.0 ** (width - point) == levels(x, width, point)
    check(Probe(c.FixedPointQuantizer(width, point), x), fixed(x, width, point), inside * SEED)


@inputs
@pytest.mark.parametrize(("width", "rate"), [(4, 0), (4, 0.1), (8, 0.2), (2, 0.5), (3, 1)])
def test_dynamic_fixed_point(x, width, rate):
    def clipped(point):
        return fixed(x, width, point) * 2.0 ** (width - point) != levels(x, width, point)

    point = min([p for p in range(-width, width + 1) if clipped(p).mean() <= rate], default=width)
    probe = Probe(c.DynamicFixedPointQuantizer(width, rate), x)
    check(probe, x, SEED)
    check(probe.update(), fixed(x, width, point), ~clipped(point) * SEED)
    assert probe.state["point"] == point


@inputs
@pytest.mark.parametrize(("width", "k", "bias"), [(4, 2, 3), (3, 1, 1), (2, 2, 0), (7, 3, 7), (10, 2, 126)])
def test_small_floats(x, width, k, bias):
    quantizer = c.FloatingPointQuantizer(width=width, mantissa_width=k, exponent_bias=bias)
    check(Probe(quantizer, x), small_float(x, width, k, bias), SEED)


@inputs
def test_shift(x):
    check(Probe(c.ShiftQuantizer(2, exponent_bias=2), x), small_float(x, 2, 0, 2), SEED)


def test_shift_by_hand():
    x = [0.125, 0.126, 0.375, 0.74, 0.75, -1.5, 3, 1e9]
    assert_array_equal(Probe(c.ShiftQuantizer(2, exponent_bias=2), x).y, [0, 0.25, 0.5, 0.5, 1, -2, 2, 2])


@pytest.mark.parametrize("x", [TIES, SMOOTH, EXTREMES, np.full((6, 10), 4, np.float32)])
@pytest.mark.parametrize("rate", [0, 0.1, 0.4])
def test_an_update_finds_the_exponent_bias(x, rate):
    least = min(e for e in range(-30, 30) if (abs(x) > 2.0 ** (e + 1)).mean() <= rate)
    probe = Probe(c.FloatingPointQuantizer(width=5, mantissa_width=2, overflow_rate=rate), x)
    check(probe, x, SEED)
    check(probe.update(), small_float(x, 5, 2, 7 - least), SEED)


@inputs
@pytest.mark.parametrize("per_channel", [False, True])
def test_ternary(x, per_channel):
    axis = 1 if per_channel else None
    signs, level = ternary(x, axis)
    probe = Probe(c.TernaryQuantizer(base=2, per_channel=per_channel), x)
    assert_allclose(probe.y, level * signs, rtol=1e-6)
    assert_allclose(probe.update().state["scale"], level.ravel() / 4, rtol=1e-6)
    gradients = probe.gradients(SEED)
    assert_array_equal(gradients["w"], SEED)
    assert_allclose(gradients["w_ternary_quantizer_scale"], 4 * (SEED * signs).sum(axis), rtol=1e-5, atol=1e-6)
    assert_allclose(probe.set(2 * x).update().y, level * signs, rtol=1e-6)  # The scale is trained from here on.


@inputs
def test_int8(x):
    check(Probe(c.Int8Quantizer(), x), int8(x), SEED)


def test_int8_rounds_halves_to_even():
    assert_array_equal(Probe(c.Int8Quantizer(), [[127, 0.5, 1.5, -2.5]]).y, [[127, 0, 2, -2]])


@pytest.mark.parametrize(
    "quantizer",
    [c.FixedPointQuantizer(4, 4, stochastic=True), c.ShiftQuantizer(2, exponent_bias=0, stochastic=True)],
    ids=["fixed", "shift"],
)
def test_stochastic_rounding_is_unbiased(quantizer):
    rounded = Probe(quantizer, np.zeros(20_000), key="GRADIENT").gradients(1.25)["w"]
    assert set(rounded) == {1, 2}
    assert rounded.mean() == pytest.approx(1.25, abs=0.01)
    assert set(Probe(quantizer, np.full(100, 1.25)).y) == {1}  # Prediction rounds to the nearest.


@inputs
@pytest.mark.parametrize("count_zero", [True, False])
def test_incremental(x, count_zero):
    probe = Probe(c.IncrementalQuantizer(c.ShiftQuantizer(3, 4, should_update=False), 0.3, count_zero), x)
    check(probe, x, SEED)
    counted = x.size if count_zero else np.count_nonzero(x)
    for interval, reached in [(0.3, 0.3), (0.1, 0.3), (0.8, 0.8)]:
        mask = top(abs(x), share(reached, counted))
        check(probe.update(interval=interval), np.where(mask, small_float(x, 3, 0, 4), x), ~mask * SEED)


def test_incrementally_quantized_weights_stay_frozen_under_momentum():
    probe, batch = Probe(c.IncrementalQuantizer(c.FixedPointQuantizer(8, 3)), SMOOTH), {"seed": SEED[None]}
    probe.trainer.step(batch)
    before, mask = probe.update().y, probe.state["mask"] > 0
    probe.trainer.step(batch)
    assert_array_equal(probe.y == before, mask)


@inputs
def test_mixed(x):
    probe = Probe(c.MixedQuantizer([c.FixedPointQuantizer(3, 2), c.Int8Quantizer()], reg_factor=0.5), x)
    coarse = fixed(x, 3, 2)
    assert_array_equal(probe.y, x)
    assert_allclose(probe.gradients(0)["w"], 0.5 * np.sign(x - coarse))
    first = top(-abs(x - coarse).sum(1), 3)
    assert_array_equal(probe.update().y, np.where(first[:, None], coarse, x))
    second = top(np.where(first, -np.inf, -abs(x - int8(x)).sum(1, np.float64)), 2)
    assert_array_equal(probe.update().y, np.where(first[:, None], coarse, np.where(second[:, None], int8(x), x)))
    assert_array_equal(probe.state["labels"].ravel(), first + 2 * second)


@pytest.mark.parametrize("x", [TIES, SMOOTH, ZEROS, abs(SMOOTH)], ids=["ties", "smooth", "zeros", "one side"])
@pytest.mark.parametrize("quantize_means", [False, True])
def test_recentralized(x, quantize_means):
    def expected(x, positive, means):
        mean = np.where(positive, *np.float32(means))
        return np.where(x == 0, 0, mean + np.float32(fixed(x - mean, 4, 2)))

    of_means = c.FixedPointQuantizer(3, 2) if quantize_means else None
    probe = Probe(c.RecentralizedQuantizer(c.FixedPointQuantizer(4, 2), of_means, reg=0.25), x)
    assert_array_equal(probe.y, expected(x, x > 0, [1, -1]))
    means = np.array([side.mean() if side.size else first for side, first in [(x[x > 0], 1), (x[x < 0], -1)]])
    means = fixed(means, 3, 2) if quantize_means else means
    assert_allclose(probe.update().y, expected(x, x > 0, means), atol=1e-6)
    assert_allclose(probe.gradients(0)["w"], 0.25 * np.sign(x - probe.y))
    assert_allclose(probe.set(x - 0.3).y, expected(x - 0.3, x > 0, means), atol=1e-6)  # The sides are stored.


@pytest.mark.parametrize("x", [SMOOTH, ZEROS, SMOOTH.reshape(6, 2, 5)])
def test_low_rank(x):
    def best(rank):
        u, s, vt = np.linalg.svd(x.reshape(6, 10), full_matrices=False)
        return ((u[:, :rank] * s[:rank]) @ vt[:rank]).reshape(x.shape)

    probe = Probe(c.LowRank(3), x)
    assert_array_equal(probe.y, x)
    assert_allclose(probe.update().y, best(3), atol=1e-5)
    left, right, gradients = probe.state["left"], probe.state["right"], probe.gradients(SEED.reshape(x.shape))
    assert_allclose(left.T @ left, right @ right.T, atol=1e-5)
    assert_allclose(gradients["w_low_rank_left"], SEED @ right.T, atol=1e-5)
    assert_allclose(gradients["w_low_rank_right"], left.T @ SEED, atol=1e-5)
    assert not gradients["w"].any()
    assert_allclose(probe.update(rank=1).y, best(1), atol=1e-5)


def test_a_chain_runs_and_updates_in_order():
    mask = top(abs(TIES), 20)
    assert_array_equal(
        Probe([c.MagnitudePruner(1 / 3), c.FixedPointQuantizer(2, 1)], TIES).update().y, fixed(mask * TIES, 2, 1)
    )
    coarse = fixed(TIES, 2, 1)
    reverse = Probe([c.FixedPointQuantizer(2, 1), c.MagnitudePruner(1 / 3)], TIES).update()
    assert_array_equal(reverse.y, top(abs(coarse), 20) * coarse)


def test_a_gradient_is_pruned_afresh_at_each_step():
    probe = Probe([c.MagnitudePruner(0.2), c.FixedPointQuantizer(4, 1)], SMOOTH, key="GRADIENT")
    assert_array_equal(probe.y, SMOOTH)
    for seed in (TIES, SEED):
        assert_array_equal(probe.gradients(seed)["w"], fixed(top(abs(seed), 12) * seed, 4, 1))


@pytest.mark.parametrize(
    "chain",
    [
        [c.MagnitudePruner(0.5), c.DynamicFixedPointQuantizer(4, 0.1)],
        [c.SurgeryPruner(0), c.FloatingPointQuantizer(width=4, mantissa_width=2)],
        [c.FilterPruner(0.5), c.IncrementalQuantizer(c.Int8Quantizer())],
        [c.RecentralizedQuantizer(c.ShiftQuantizer(2))],
        [c.MixedQuantizer([c.TernaryQuantizer(per_channel=True)])],
        [c.LowRank(2)],
    ],
    ids=lambda chain: type(chain[-1]).__name__,
)
def test_compiled_kernels_agree(chain, monkeypatch):
    def results():
        probe = Probe(chain, TIES).update()
        return [probe.y, *probe.gradients(SEED).values()]

    expected = results()
    monkeypatch.delenv("NETBUILDER_ENGINE")
    for actual, wanted in zip(results(), expected, strict=True):
        assert_allclose(actual, wanted, rtol=1e-6, atol=2e-6)
