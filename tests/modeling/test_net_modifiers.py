"""The net modifiers and memonger, against NumPy."""

import numpy as np
import pytest

from netbuilder import NetBuilderError, Trainer, core, memonger, optimizer, workspace
from netbuilder.modeling.compute_histogram_for_blobs import ComputeHistogramForBlobs
from netbuilder.modeling.compute_norm_for_blobs import ComputeNormForBlobs
from netbuilder.modeling.compute_statistics_for_blobs import ComputeStatisticsForBlobs
from netbuilder.modeling.get_entry_from_blobs import GetEntryFromBlobs
from netbuilder.modeling.gradient_clipping import GradientClipping
from tests.support.training import assert_close, classifier, classifier_trainer, points

pytestmark = pytest.mark.usefixtures("reference_engine")

W = np.array([[-0.5, 0, 0.25], [0.6, 1, 2]], np.float32)


@pytest.mark.parametrize(
    ("probe", "name", "expected"),
    [
        (ComputeNormForBlobs(["w"], 10), "w_l2_norm", [(W**2).sum()]),
        (ComputeNormForBlobs(["w"], 0, p=1, compute_averaged_norm=True), "w_averaged_l1_norm", [abs(W).mean()]),
        (ComputeNormForBlobs(["w"], 0, row_index=0), "w_row_0_l2_norm", [(W[0] ** 2).sum()]),
        (ComputeStatisticsForBlobs(["w"], 0), "w_summary", [W.min(), W.max(), W.mean(), W.std(ddof=1)]),
        (ComputeHistogramForBlobs(["w"], 0, 4), "w_curr_normalized_hist", np.array([1, 1, 1, 1, 0, 2]) / 6),
        (ComputeHistogramForBlobs("w", 0, 1, accumulate=True), "w_acc_normalized_hist", np.array([1, 3, 2]) / 6),
        (GetEntryFromBlobs(["w"], 0, 1, 2), "w_1_2", W[1:, 2:]),
        (GetEntryFromBlobs(["w"], 0, 1, -1), "w_1_all", W[1:]),
    ],
)
def test_a_probe_measures_a_blob(probe, name, expected):
    net, space = core.Net("probed"), workspace.Workspace()
    with pytest.raises(NetBuilderError, match="'w' is not defined"):
        probe(net)
    net.GivenTensorFill([], "w", shape=W.shape, values=W)
    probe(net)
    space.run(net)
    np.testing.assert_allclose(space.fetch_blob(name), expected, rtol=1e-6)


def l1(x):
    return abs(x).sum()


@pytest.mark.parametrize(
    ("clipping", "clipped"),
    [
        (GradientClipping("by_value", clip_min=-0.01, clip_max=0.02), lambda x, _: x.clip(-0.01, 0.02)),
        (GradientClipping("by_norm"), lambda x, _: x * min(1, 0.1 / np.linalg.norm(x))),
        (GradientClipping("by_norm", "l1_norm", 0.01, True, True), lambda x, w: x * min(1, 0.01 * l1(w) / l1(x))),
    ],
)
def test_a_trainer_updates_from_the_clipped_gradients(clipping, clipped):
    plain, model = classifier_trainer(), classifier()
    before, gradients = plain.get_params(), plain.gradients(points())
    model.AddGradientOperators(["loss"])
    clipping.blobs_to_exclude = ["fc1_b"]
    clipping(model.net, grad_map=model.param_to_grad)
    optimizer.build_sgd(model, 1.0)
    trainer = Trainer(model, "loss", seed=0)
    trainer.step(points())
    steps = {name: x if name == "fc1_b" else clipped(x, before[name]) for name, x in gradients.items()}
    assert_close(trainer.get_params(), {name: before[name] - step for name, step in steps.items()})


def test_memonger_returns_equal_copies():
    net = classifier().net
    for proto in (
        memonger.share_grad_blobs(net, ["loss"], set(), ""),
        memonger.optimize_inference_for_dag(net, ["data"]),
        memonger.optimize_inference_fast(net.Proto(), ["data"]),
        memonger.release_blobs_when_used(net.Proto(), set()),
        memonger.optimize_interference(net.Proto(), ["data"]).net,
    ):
        assert proto == net.Proto()
        assert proto is not net.Proto()
