"""Runs one operator, and its gradient, the way a user's script does."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from netbuilder import core, workspace
from netbuilder.graph import NoGradientError
from netbuilder.ops import lookup
from tests.support.operator_cases.case import Case, seed_for


class Result(NamedTuple):
    outputs: list[np.ndarray]
    gradients: list[np.ndarray | None]
    sparse: list[bool]


def _record(case: Case, inputs: Sequence[np.ndarray]) -> core.Net:
    workspace.ResetWorkspace(workspace.RootFolder())
    for name, value in zip(case.input_names, inputs, strict=True):
        workspace.FeedBlob(name, value)
    net = core.Net("case")
    net.Proto().op.extend([core.CreateOperator(case.operator, case.input_names, case.output_names, **case.arguments)])
    return net


def forward(case: Case, inputs: Sequence[np.ndarray] | None = None) -> list[np.ndarray]:
    workspace.RunNetOnce(_record(case, case.inputs() if inputs is None else inputs))
    return [workspace.FetchBlob(name) for name in case.output_names]


def apply(operator: str, *inputs: Any, **options: Any) -> Any:
    """The output of an operator, or the list of them if `outputs` is given. Lists of floats become float32."""
    outputs = forward(case_of(operator, *inputs, **options))
    return outputs if "outputs" in options else outputs[0]


def case_of(operator: str, *inputs: Any, **options: Any) -> Case:
    arrays = [np.asarray(x) for x in inputs]
    arrays = [
        a.astype(np.float32) if a.dtype == float and a is not x else a for a, x in zip(arrays, inputs, strict=True)
    ]
    return Case(operator, *arrays, **options)


def differentiable_inputs(case: Case, count: int) -> list[int]:
    try:
        return lookup(case.operator).differentiable_inputs(count, case.arguments)
    except NoGradientError:
        return []


def _dense(gradient: Any, like: np.ndarray) -> np.ndarray | None:
    if not isinstance(gradient, core.GradientSlice):
        return None if gradient is None else workspace.FetchBlob(gradient)
    total = np.zeros_like(like)
    np.add.at(total, workspace.FetchBlob(gradient.indices), workspace.FetchBlob(gradient.values))
    return total


def forward_and_backward(
    case: Case, inputs: Sequence[np.ndarray] | None = None, like: Sequence[np.ndarray] | None = None
) -> Result:
    """Outputs and gradients from one net. `like` are outputs of the right shapes, which saves a forward run."""
    inputs = case.inputs() if inputs is None else inputs
    like = forward(case, inputs) if like is None else like
    wanted = differentiable_inputs(case, len(inputs))
    net, found = _record(case, inputs), {}
    if like and like[case.seeded[0]].dtype.kind == "f" and any(inputs[i].dtype.kind == "f" for i in wanted):
        for i in case.seeded:
            workspace.FeedBlob(f"seed{i}", seed_for(like[i].shape, i).astype(like[i].dtype))
        found = net.AddGradientOperators({case.output_names[i]: f"seed{i}" for i in case.seeded})
    workspace.RunNetOnce(net)
    gradients = [found.get(name) if i in wanted else None for i, name in enumerate(case.input_names)]
    return Result(
        [workspace.FetchBlob(name) for name in case.output_names],
        [_dense(gradient, x) for gradient, x in zip(gradients, inputs, strict=True)],
        [isinstance(gradient, core.GradientSlice) for gradient in gradients],
    )


def assert_same(actual: np.ndarray, expected: np.ndarray, what: str = "") -> None:
    """The same shape and type, and the same values up to float32 rounding."""
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), what
    if expected.dtype.kind == "f":
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5, err_msg=what)
    else:
        np.testing.assert_array_equal(actual, expected, err_msg=what)
