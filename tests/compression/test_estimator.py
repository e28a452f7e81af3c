"""The estimator against counts made by hand."""

import numpy as np
import pytest

from netbuilder import ModelHelper, UseOverrider, brew, workspace
from netbuilder import compression as c
from tests.support.compression import blobs, classifier, mlp

pytestmark = pytest.mark.usefixtures("reference_engine")

IMAGES = blobs(3, (2, 6, 6))


def small(model):
    x = brew.max_pool(model, brew.conv(model, "data", "conv", 2, 8, 3), "pool", kernel=2, stride=2)
    with UseOverrider({"WEIGHT": None, "ACTIVATION": None}, warn_unused=False):
        return brew.fc(model, brew.relu(model, x, "relu"), "fc", 32, 3)


def updated(build, entries):
    trainer = classifier(build, entries)
    c.update(trainer)
    return trainer


def test_a_dense_net():
    estimate = c.estimate(classifier(small, {}), IMAGES)
    assert estimate.layers == {
        "conv": c.Cost(152, 152, 152, 144 * 16, 144 * 16, (72 + 128) * 32, 152 * 32),
        "fc": c.Cost(99, 99, 99, 96, 96, (32 + 3) * 32, 99 * 32),
    }
    assert estimate.to_dict()["total"]["parameters"] == 251
    assert str(estimate).splitlines()[-1].split() == [
        "total",
        "251",
        "251",
        "1.000",
        "2,400",
        "2,400",
        "7,520",
        "8,032",
    ]


def test_a_model_that_has_not_run():
    workspace.ResetWorkspace()
    model = ModelHelper("net")
    small(model)
    assert c.estimate(model, {"data": IMAGES["data"]}).total.multiply_adds == 2400


def test_pruned_channels_and_widths_carry_to_the_next_layer():
    entries = {
        "WEIGHT": [c.FilterPruner(0.25), c.FixedPointQuantizer(20, 1)],
        "ACTIVATION": c.FixedPointQuantizer(6, 3),
    }
    assert c.estimate(updated(small, entries), IMAGES).layers == {
        "conv": c.Cost(152, 38, 38, 36 * 16, 36 * 16, 72 * 32 + 32 * 6, 36 * 20 + 2 * 32),
        "fc": c.Cost(99, 27, 27, 24, 24, 8 * 6 + 3 * 32, 27 * 32),
    }


@pytest.mark.parametrize(("density", "index_bits"), [(0.5, 144), (1 / 18, 8 * (2 + 5))])
def test_sparse_weights_pay_for_their_places(density, index_bits):
    trainer = classifier(small, {"WEIGHT": c.MagnitudePruner(density)})
    trainer.set_params({"conv_w": np.tile(np.arange(1, 19), 8).reshape(8, 2, 3, 3)})
    c.update(trainer)
    cost, nonzeros = c.estimate(trainer, {"data": IMAGES["data"]}).layers["conv"], round(144 * density)
    assert (cost.multiply_adds, cost.dense_multiply_adds) == (nonzeros * 16, 144 * 16)
    assert cost.stored_bits == (nonzeros + 8) * 32 + index_bits


def test_a_low_rank_layer_costs_its_factors():
    cost = c.estimate(updated(mlp, {"WEIGHT": c.LowRank(2)}), blobs(), "relu1").total
    assert (cost.parameters, cost.kept, cost.multiply_adds) == (208, 2 * (12 + 16) + 16, 2 * (12 + 16))
