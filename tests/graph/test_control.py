"""Branches and loops against the same computation unrolled in Python, and against finite differences."""

import numpy as np
import pytest

from netbuilder import graph as g
from netbuilder.errors import ShapeError
from netbuilder.graph import control
from netbuilder.graph.recurrence import Scan
from netbuilder.graph.reductions import MatMul
from netbuilder.graph.tensor import toposort
from tests.support.control_cases import CASES, PLAIN, build, random_case, stacked_layers


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.__name__)
def test_values_match_plain_python(case):
    _, outputs, feeds = build(case)
    _, expected, _ = build(case, PLAIN)
    for got, want in zip(g.evaluate(outputs, feeds), g.evaluate(expected, feeds), strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-10, atol=1e-12)


def assert_gradients_match_differences(case):
    inputs, outputs, feeds = build(case)
    rng = np.random.default_rng(1)
    loss = sum((y * rng.normal(size=y.shape)).sum() for y in outputs if y.dtype.kind == "f")
    found = g.gradients([loss], None, list(inputs.values()))
    arrays = g.evaluate([g.dense(dx, x) for dx, x in zip(found, inputs.values(), strict=True)], feeds)
    for name, gradient in zip(inputs, arrays, strict=True):
        direction = rng.normal(size=gradient.shape)
        up, down = (g.evaluate([loss], {**feeds, name: feeds[name] + step * direction})[0] for step in (1e-6, -1e-6))
        assert (gradient * direction).sum() == pytest.approx((up - down) / 2e-6, rel=1e-5, abs=1e-7), name


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.__name__)
def test_gradients_match_finite_differences(case):
    assert_gradients_match_differences(case)


@pytest.mark.parametrize("seed", [*range(25), 30, 47, 200])
def test_random_programs_match_plain_python(seed):
    def values_and_gradients(control):
        inputs, outputs, feeds = build(random_case(seed), control)
        found = g.gradients(outputs, outputs, list(inputs.values()))
        return g.evaluate([*outputs, *map(g.dense, found, inputs.values())], feeds)

    np.testing.assert_allclose(values_and_gradients(g), values_and_gradients(PLAIN), 1e-9, 1e-11)


@pytest.mark.parametrize("checkpoints", [1, 2, 3])
def test_a_loop_longer_than_its_checkpoints_has_the_right_gradient(monkeypatch, checkpoints):
    monkeypatch.setattr(control, "_MOST_CHECKPOINTS", checkpoints)
    assert_gradients_match_differences(next(case for case in CASES if case.__name__ == "counted_loop"))


def test_what_does_not_run_cannot_fail_or_spoil_a_gradient():
    x = g.placeholder("x", (), np.float64)

    def root():
        return [g.sqrt(g.check(x, x >= 0, "{value} is negative"))]

    (branched,) = g.cond(x > -5, root, lambda: [3 * x])
    (looped,) = g.while_loop(lambda y: y > 0, lambda y: [y - root()[0]], [x])
    outputs = [branched, looped, *g.gradients([branched, looped], None, [x])]
    assert g.evaluate(outputs, {"x": -7.0}) == [-21, -7, 4]
    with pytest.raises(g.CheckError, match=r"-1\.0 is negative"):
        g.evaluate(outputs, {"x": -1.0})


def test_only_the_recurrent_products_stay_in_the_loops():
    inputs, outputs, _ = build(stacked_layers)
    found = g.gradients(outputs, None, list(inputs.values()))
    loops = [node.primitive for node in toposort([*outputs, *found]) if isinstance(node.primitive, Scan)]
    assert [sum(isinstance(x.primitive, MatMul) for x in loop.body.nodes) for loop in loops] == [1, 1, 1, 1]


def test_a_loop_equals_its_second_expansion():
    first, second = (
        [node.primitive for node in toposort(build(stacked_layers)[1]) if isinstance(node.primitive, Scan)]
        for _ in range(2)
    )
    assert first == second
    assert first[0] != first[1]


def test_an_empty_sequence_leaves_the_state():
    (final,), (outputs,) = g.scan(lambda h, x: [h + x, h], [g.full((2,), 5)], [g.full((0, 2), 1)])
    assert outputs.shape == (0, 2)
    assert g.evaluate([final])[0].tolist() == [5, 5]


def test_a_second_derivative_goes_through_time():
    x = g.placeholder("x", (3,), np.float64)
    (looped,), _ = g.scan(lambda h, row: [g.tanh(h * row)], [x[0]], [x])
    unrolled = g.tanh(g.tanh(g.tanh(x[0] * x[0]) * x[1]) * x[2])
    second = [g.gradients(g.gradients([y], None, [x]), None, [x])[0] for y in (looped, unrolled)]
    np.testing.assert_allclose(*g.evaluate(second, {"x": np.array([0.9, -1.1, 0.7])}))


def test_shapes_that_do_not_fit_are_named():
    x = g.placeholder("x", (3,))
    with pytest.raises(ShapeError, match="single boolean"):
        g.cond(x > 0, lambda: [x], lambda: [x])
    with pytest.raises(ShapeError, match=r"\(3,\).*\(2,\)"):
        g.cond(x[0] > 0, lambda: [x], lambda: [x[1:]])
    with pytest.raises(ShapeError, match=r"\(3,\).*\(2,\)"):
        g.while_loop(lambda y: y[0] > 0, lambda y: [y[1:]], [x])
    with pytest.raises(ShapeError, match=r"\(3,\).*\(\)"):
        g.scan(lambda h, row: [row], [x], [x])
    with pytest.raises(ShapeError, match="one length"):
        g.scan(lambda a, b: [], [], [x, x[1:]])
