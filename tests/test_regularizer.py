"""`UseRegularizer` on a model. The regularizers' own numbers are checked in optimizer/test_against_caffe2.py."""

import numpy as np
import pytest

from netbuilder import ModelHelper, NetBuilderError, UseOptimizer, UseRegularizer, brew, core, optimizer
from netbuilder import regularizer as r
from netbuilder.modeling.initializers import Initializer
from tests.support.workspaces import run

pytestmark = pytest.mark.usefixtures("reference_engine")


def test_penalties_join_the_gradient_and_leave_the_loss_alone():
    model = ModelHelper()
    with UseRegularizer({"DEFAULT": r.L2Norm(0.25), "BIAS": None}):
        brew.fc(model, "x", "y", 2, 1, ("ConstantFill", {"value": 3.0}), ("ConstantFill", {"value": 1.0}))
        brew.fc(model, "x", "unused", 2, 1)
        with UseOptimizer(optimizer.Frozen()):
            frozen = model.create_param("frozen", [1], Initializer("ConstantFill", value=2.0))
    model.AddGradientOperators([model.net.SumElements(model.net.Add(["y", frozen], "sum"), "loss")])
    blobs = run(model, x=np.array([[1, 2]], np.float32))
    assert set(model.param_to_grad) == {"y_w", "y_b"}
    np.testing.assert_allclose(blobs["y_w_grad"], [[1 + 1.5, 2 + 1.5]])
    assert (blobs["y_b_grad"], blobs["loss"]) == (1, 12)


@pytest.mark.parametrize(("make", "untouched"), [(optimizer.SgdOptimizer, 2.0), (optimizer.LambOptimizer, 0.5)])
def test_a_projection_follows_the_update_over_the_rows_that_it_may_move(make, untouched):
    model = ModelHelper()
    with UseRegularizer({"EMBEDDING": r.BoundedGradientProjection(ub=0.5)}):
        rows = brew.embedding(model, "ids", "table", 3, 1, weight_init=("ConstantFill", {"value": 2.0}))
    model.AddGradientOperators([model.net.SumElements(rows, "loss")])
    optimizer.build(model, make(0.1))
    np.testing.assert_allclose(run(model, ids=np.array([1], np.int32))["table_w"].ravel(), [untouched, 0.5, untouched])


def test_max_norm_limits_the_rows_of_a_dense_parameter():
    model = ModelHelper()
    with UseRegularizer({"WEIGHT": r.MaxNorm(1.0)}):
        brew.fc(model, "x", "y", 2, 2, ("GivenTensorFill", {"values": [3.0, 4.0, 0.3, 0.4]}))
    model.AddGradientOperators(["y"])
    optimizer.build_sgd(model, 0.1)
    np.testing.assert_allclose(run(model, x=np.zeros((1, 2), np.float32))["y_w"], [[0.6, 0.8], [0.3, 0.4]], rtol=1e-6)


@pytest.mark.parametrize("regularizer", [r.GroupL1Norm(0.1, [1, 1]), r.LpNorm(0.1), r.L0ApproxNorm(0.1)], ids=repr)
def test_a_group_at_zero_has_no_gradient(regularizer):
    model = ModelHelper()
    param = model.create_param("w", [2, 2], Initializer("GivenTensorFill", values=[0.0, 1.0, 0.0, 2.0]))
    model.AddGradientOperators([regularizer(model.net, model.param_init_net, param, by="on_loss")])
    gradient = run(model)["w_grad"]
    assert np.isfinite(gradient).all() and not gradient[:, 0].any()


@pytest.mark.parametrize(
    "make",
    [
        lambda: r.L1Norm(-1),
        lambda: r.L1NormTrimmed(0.1, 0),
        lambda: r.SparseLpNorm(3, 0.1),
        lambda: r.BoundedGradientProjection(1, 0),
        lambda: r.L2Norm(1)(core.Net("a"), core.Net("b"), core.BlobReference("w")),
        lambda: UseRegularizer(r.L2Norm),
        lambda: UseRegularizer(1e-4),
    ],
)
def test_bad_settings_are_refused(make):
    with pytest.raises(NetBuilderError):
        make()
