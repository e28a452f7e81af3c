"""Checkers name a gradient for every output of an operator, and feed only those that Caffe2 reads."""

import numpy as np
import pytest

from netbuilder import core, workspace
from netbuilder.ops.derived import MAIN_OUTPUT
from tests.support.operator_cases import CASES
from tests.support.operator_cases.case import seed_for
from tests.support.workspaces import feed, fresh_workspace  # noqa: F401

pytestmark = pytest.mark.usefixtures("reference_engine")
LONGEST = {case.operator: case for case in sorted(CASES, key=lambda case: len(case.output_names))}


def gradient(case, named, fed):
    workspace.ResetWorkspace()
    feed(**dict(zip(case.input_names, case.inputs(), strict=True)))
    op = core.CreateOperator(case.operator, case.input_names, case.output_names, random_seed=1, **case.arguments)
    workspace.RunOperatorOnce(op)
    seeds = [f"seed{place}" if place in named else None for place in range(len(op.output))]
    backward, gradients = core.GradientRegistry.GetGradientForOp(op, seeds)
    feed(**{seeds[fed]: seed_for(workspace.FetchBlob(op.output[fed]).shape, fed)})
    workspace.RunOperatorsOnce(backward)
    first = next(filter(None, gradients))
    return workspace.FetchBlob(first.values if isinstance(first, core.GradientSlice) else first)


@pytest.mark.parametrize(("name", "main"), MAIN_OUTPUT.items())
def test_side_outputs_need_no_gradient(name, main):
    case = LONGEST[name]
    assert len(case.output_names) > 1
    np.testing.assert_array_equal(gradient(case, range(5), main), gradient(case, [main], main))


@pytest.mark.parametrize(("name", "fed"), [("Split", 0), ("Moments", 0), ("SoftmaxWithLoss", 0)])
def test_a_gradient_that_caffe2_reads_is_still_needed(name, fed):
    with pytest.raises(RuntimeError, match="seed1"):
        gradient(LONGEST[name], range(5), fed)
