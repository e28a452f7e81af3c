"""The distributions of the operators that draw."""

from __future__ import annotations

import math

import numpy as np
import pytest

from netbuilder import core, execution
from netbuilder import graph as g
from tests.support.operator_cases.case import seed_for
from tests.support.operators import apply, case_of, forward_and_backward

pytestmark = pytest.mark.usefixtures("reference_engine")
FILTERS = [50, 200, 2, 2]


@pytest.mark.parametrize(
    ("operator", "arguments", "mean", "deviation", "bound"),
    [
        ("UniformFill", {"min": -1.0, "max": 3.0}, 1, 4 / math.sqrt(12), 2),
        ("UniformIntFill", {"min": -1, "max": 3}, 1, math.sqrt(2), 2),
        ("GaussianFill", {"mean": 2.0, "std": 0.5}, 2, 0.5, math.inf),
        ("XavierFill", {}, 0, math.sqrt(1 / 800), math.sqrt(3 / 800)),
        ("MSRAFill", {}, 0, math.sqrt(2 / 200), math.inf),
    ],
)
def test_fills_have_caffe2s_moments(operator, arguments, mean, deviation, bound):
    values = apply(operator, shape=FILTERS, **arguments).astype(np.float64)
    assert values.mean() == pytest.approx(mean, abs=0.04 * deviation)
    assert values.std() == pytest.approx(deviation, rel=0.03)
    assert abs(values - mean).max() <= bound * (1 + 1e-6)


def test_uniform_integers_reach_every_residue_of_a_wide_range():
    assert len(set(apply("UniformIntFill", shape=[2000], min=-(2**31), max=2**31 - 1) % 16)) == 16


def test_unique_fill_draws_each_allowed_number_once():
    drawn = apply("UniqueUniformFill", [4], [3, 5, 5, 99], min=2, max=7, input_as_shape=1)
    assert sorted(drawn) == [2, 4, 6, 7]


def test_samples_follow_their_weights():
    single = apply("WeightedSample", np.tile(np.float32([0, 1, 0, 3, 0]), (9000, 1)))
    many = apply("WeightedMultiSampling", [0.0, 1.0, 1.0, 4.0, 4.0], num_samples=9000)
    for drawn in (single, many):
        assert set(drawn.ravel()) == {1, 3}
        assert (drawn == 3).mean() == pytest.approx(0.75, abs=0.04)


def test_dropout_scales_what_it_keeps_and_its_gradient_uses_the_same_mask():
    result = forward_and_backward(case_of("Dropout", np.ones((100, 100), np.float32), ratio=0.2, is_test=0, outputs=2))
    y, mask = result.outputs
    assert mask.mean() == pytest.approx(0.8, abs=0.03)
    np.testing.assert_allclose(y, mask * 1.25)
    np.testing.assert_allclose(result.gradients[0], y * seed_for(y.shape, 0))


def dropped(rows, **mode):
    steps = execution.instructions_of([core.CreateOperator("Dropout", "x", ["y", "mask"], is_test=0)])
    return g.static_value(execution.expand(steps, {"x": g.full((rows, 20), 1)}, execution.Mode(**mode))["y"])


def test_dropout_does_not_depend_on_how_the_batch_is_shared_out():
    np.testing.assert_array_equal(dropped(8, key=1)[5:], dropped(3, key=1, first_row=5))
    assert (dropped(8, key=1) != dropped(8, key=2)).any()


def test_dropout_is_off_outside_training():
    assert (dropped(8, training=False) == 1).all()
