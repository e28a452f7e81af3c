"""Every gradient against central differences in float64, along a random direction for each input."""

from __future__ import annotations

import numpy as np
import pytest

from tests.support.operator_cases import CASES
from tests.support.operator_cases.case import seed_for
from tests.support.operators import differentiable_inputs, forward, forward_and_backward

pytestmark = pytest.mark.usefixtures("reference_engine")
STEP = 1e-6


def has_a_slope(case):
    inputs = case.inputs()
    places = differentiable_inputs(case, len(inputs))
    to_integers = case.operator == "Cast" and case.arguments["to"] != 13
    floats = any(inputs[i].dtype.kind == "f" and inputs[i].size for i in places)
    return case.smooth and case.output_names and floats and not case.random and not to_integers


@pytest.mark.parametrize("case", list(filter(has_a_slope, CASES)), ids=lambda case: case.id)
def test_gradient_is_the_slope(case):
    inputs = [x.astype(np.float64) if x.dtype.kind == "f" else x for x in case.inputs()]

    def objective(place, change):
        outputs = forward(case, [x + change if i == place else x for i, x in enumerate(inputs)])
        return sum((outputs[i] * seed_for(outputs[i].shape, i)).sum() for i in case.seeded)

    gradients = {i: each for i, each in enumerate(forward_and_backward(case, inputs).gradients) if each is not None}
    assert gradients
    for place, gradient in gradients.items():
        if inputs[place].dtype.kind == "f":
            direction = np.random.default_rng(place).normal(size=gradient.shape)
            slope = (objective(place, STEP * direction) - objective(place, -STEP * direction)) / (2 * STEP)
            assert gradient.dtype == np.float64
            assert (gradient * direction).sum() == pytest.approx(slope, rel=1e-6, abs=1e-6), f"input {place}"
