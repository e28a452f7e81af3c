"""How an input that nobody declared is fed follows from what its operators declare."""

import numpy as np
import pytest

from netbuilder import ModelHelper, Trainer, brew
from netbuilder import graph as g
from netbuilder.errors import ArgumentError
from netbuilder.ops import Use, operator
from netbuilder.training import TrainedNet
from tests.support.training import assert_close, bags, plain_sgd, rows_of

pytestmark = pytest.mark.usefixtures("reference_engine")

LARGE = 2**40 + np.arange(6).reshape(3, 2)


@pytest.mark.parametrize(
    "move",
    [
        lambda net: net.BatchGather(["x", net.GivenTensorIntFill([], "both", shape=[2], values=[0, 1])], "moved"),
        lambda net: net.ResizeLike(["x", "x"], "moved"),
        lambda net: net.EnsureCPUOutput("x", "moved"),
        lambda net: net.DepthConcat(["x"], ["moved", "sizes"])[0],
    ],
)
def test_large_integers_pass_through_operators_that_only_move_them(move):
    net = ModelHelper("moves").net
    net.Cast(move(net), "y", to="int64")
    np.testing.assert_array_equal(TrainedNet(net.Proto().op, {}).predict({"x": LARGE}, "y"), LARGE)


@operator("PoolOwnBags", bags=(0,), uses=Use.FLOATS)
def pool_own_bags(members, lengths):
    return g.segment_sum(members, lengths)


def test_an_operator_of_ones_own_declares_its_bags_and_types():
    model = ModelHelper("own")
    logits = brew.fc(model, model.net.PoolOwnBags(["members", "lengths"], "pooled"), "logits", 2, 3)
    model.net.SoftmaxWithLoss([logits, "label"], ["softmax", "loss"])
    data = bags([2, 0, 3, 1])
    data["members"] = np.stack([data.pop("ids"), np.arange(6)], 1)
    fitted, stepped = (Trainer(model, "loss", optimizer=plain_sgd(), seed=0) for _ in range(2))
    fitted.fit(data, batch_size=2, epochs=1, shuffle=False)
    for rows, members in ((slice(2), slice(2)), (slice(2, 4), slice(2, 6))):
        stepped.step(rows_of(data, rows) | {"members": np.float32(data["members"][members])})
    assert_close(fitted.get_params(), stepped.get_params())
    with pytest.raises(ArgumentError, match="must be called lengths"):
        operator("NoLengths", bags=(0,))(lambda members, sizes: members)


def test_what_is_tiled_by_lengths_has_one_row_for_each_sample():
    net = ModelHelper("tiles").net
    net.LengthsSum([net.LengthsTile(["x", "lengths"], "tiled"), "lengths"], "y")
    data = {"x": np.arange(4.0)[:, None], "lengths": np.array([2, 0, 3, 1])}
    result = TrainedNet(net.Proto().op, {}).predict(data, "y", batch_size=2)
    np.testing.assert_array_equal(result, data["x"] * data["lengths"][:, None])
