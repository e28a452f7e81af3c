"""Recurrent layers against results recorded from Caffe2, and against finite differences where it has none."""

import gzip
import json

import numpy as np
import pytest

from netbuilder import ModelHelper, Trainer, brew, gru_cell, recurrent, rnn_cell, workspace
from netbuilder.errors import NetBuilderError
from netbuilder.model_helper import ExtractPredictorNet
from netbuilder.optimizer import SgdOptimizer
from netbuilder.proto.caffe2_pb2 import NetDef
from tests.support import recurrent_cases
from tests.support.nested_nets import assert_gradients_match_differences, doubled_in_python
from tests.support.workspaces import feed, fresh_workspace  # noqa: F401

pytestmark = pytest.mark.usefixtures("reference_engine")

RECORDED = json.loads(gzip.decompress(recurrent_cases.RECORDED.read_bytes()))
RNG = np.random.default_rng(0)


def assert_matches_caffe2(case):
    found, expected = recurrent_cases.run("netbuilder", case), RECORDED[case]
    assert (found["params"], found["constants"]) == (expected["params"], expected["constants"])
    assert found["arrays"].keys() == expected["arrays"].keys()
    for name, values in expected["arrays"].items():
        # Caffe2 gives the gradient of a two-dimensional first state a third axis.
        np.testing.assert_allclose(np.ravel(found["arrays"][name]), np.ravel(values), 1e-3, 2e-5, err_msg=name)
        assert name.startswith("d ") or np.shape(found["arrays"][name]) == np.shape(values)


@pytest.mark.parametrize("case", recurrent_cases.CASES)
def test_names_values_and_gradients_match_caffe2(case):
    assert_matches_caffe2(case)


@pytest.mark.parametrize("place", [1, 6, 15])
def test_they_match_in_compiled_code(monkeypatch, place):
    monkeypatch.delenv("NETBUILDER_ENGINE")
    assert_matches_caffe2(recurrent_cases.CASES[place])


def test_a_net_that_caffe2_wrote_runs():
    pytest.importorskip("google.protobuf")
    *inputs, (_, expected) = RECORDED["file"]["arrays"].items()
    feed(**{name: np.array(values, np.float32) for name, values in inputs})
    workspace.RunNetOnce(NetDef.FromString(bytes.fromhex(RECORDED["file"]["net"])))
    np.testing.assert_allclose(workspace.FetchBlob("y"), expected, 1e-4)


def test_a_predictor_net_may_rename_what_the_steps_read():
    model = ModelHelper("m")
    hidden, *_ = rnn_cell.LSTM(model, "x", "lengths", None, 2, 3)
    net, _ = ExtractPredictorNet(model.net.Proto(), ["x", "lengths"], [hidden], renames={"lengths": "n", hidden: "y"})
    workspace.RunNetOnce(model.param_init_net)
    feed(x=np.ones((2, 2, 2), np.float32), n=np.array([2, 0]))
    workspace.RunNetOnce(net)
    assert workspace.FetchBlob("y").any((0, 2)).tolist() == [True, False]


def sequence_loss(model, outputs):
    """Feeds all that the model reads as float64, and returns a loss on all `outputs` and the blobs to check."""
    loss = model.net.Sum([model.net.SumSqrElements(blob) for blob in outputs], "loss")
    workspace.RunNetOnce(model.param_init_net)
    feed(**{str(name): RNG.normal(size=workspace.FetchBlob(name).shape) / 2 for name in model.params})
    feed(x=RNG.normal(size=(4, 3, 2)), lengths=np.array([4, 1, 3]))
    return loss, ["x", *map(str, model.params)]


@pytest.mark.parametrize(
    ("layer", "options"), [(rnn_cell.BasicRNN, {"activation": "tanh"}), (gru_cell.GRU, {}), (rnn_cell.LSTM, {})]
)
def test_gradients_flow_from_all_outputs_of_stacked_layers(layer, options):
    model = ModelHelper("m")
    outputs = layer(model, "x", "lengths", None, 2, [3, 2], return_last_layer_only=False, forward_only=True, **options)
    assert_gradients_match_differences(model.net, *sequence_loss(model, outputs))


def test_gradients_through_residual_layers():
    model = ModelHelper("m")
    cell = rnn_cell.MultiRNNCell([rnn_cell.LSTMCell(2, 2) for _ in range(3)], residual_output_layers=[1, 2])
    output, _ = cell.apply_over_sequence(model, "x", "lengths")
    assert_gradients_match_differences(model.net, *sequence_loss(model, [output]))


class CellWithPython(rnn_cell.LSTMCell):
    def apply_override(self, model, input_t, *rest):
        return super().apply_override(model, doubled_in_python(model.net, input_t), *rest)


def test_a_step_may_hold_a_python_operator():
    model = ModelHelper("m")
    _, outputs = CellWithPython(2, 3).apply_over_sequence(model, "x", "lengths")
    assert_gradients_match_differences(model.net, *sequence_loss(model, outputs))


def summing_net(model, add_to_step):
    """The running sums of `add_to_step(step model, x[t])`."""
    step = ModelHelper("step", param_model=model)
    step.net.Add([add_to_step(step, "row"), "before"], "after")
    first = model.net.ConstantFill([], "first", shape=[8], value=0.0)
    return recurrent.recurrent_net(model.net, step.net, [("row", "x")], [("before", first)], {"before": "after"})


@pytest.mark.parametrize("on_host", [False, True])
def test_each_step_draws_its_own_mask_and_the_gradient_sees_it(on_host):
    def drop(step, row):
        return brew.dropout(step, doubled_in_python(step.net, row) if on_host else row, "kept", ratio=0.5, is_test=0)

    model = ModelHelper("m")
    sums, last = summing_net(model, drop)
    model.net.AddGradientOperators([last])
    feed(x=np.ones((5, 4, 8), np.float32))
    workspace.CreateNet(model.net)
    seen = set()
    for _ in range(2):
        workspace.RunNet(model.net)
        kept = np.diff(workspace.FetchBlob(sums), axis=0, prepend=0)
        np.testing.assert_array_equal(workspace.FetchBlob("x_grad"), kept)
        seen.update(mask.tobytes() for mask in kept)
    assert len(seen) == 10


def test_a_step_updates_an_outer_blob():
    def count(step, row):
        step.net.Add(["visits", step.net.Const(1)], "visits")
        return row

    model = ModelHelper("m")
    summing_net(model, count)
    feed(x=np.ones((5, 4, 8), np.float32), visits=np.array(10))
    workspace.RunNetOnce(model.net)
    assert workspace.FetchBlob("visits") == 15


def test_the_length_and_the_batch_may_change_and_a_clone_may_rename():
    model = ModelHelper("m")
    sums, last = summing_net(model, lambda step, row: row)
    clone = model.net.Clone("clone", {"x": "y", "row": "other_row", "timestep": "t"})
    for shape in [(3, 2, 8), (0, 2, 8), (6, 1, 8)]:
        feed(y=np.ones(shape, np.float32))
        workspace.RunNetOnce(clone)
        assert workspace.FetchBlob(sums).shape == shape
        np.testing.assert_array_equal(workspace.FetchBlob(last), np.full((1, *shape[1:]), shape[0]))


def test_a_trainer_trains_layers_with_dropout_and_predicts_without():
    model = ModelHelper("m")
    cells = [rnn_cell.DropoutCell(rnn_cell.LSTMCell(width, 8), 0.2, is_test=False) for width in (1, 8)]
    steps = model.net.Transpose("x", axes=[1, 0, 2])
    _, states = rnn_cell.MultiRNNCell(cells).apply_over_sequence(model, steps, "lengths")
    logits = brew.fc(model, model.net.Squeeze(states[5], dims=[0]), "logits", 8, 2)
    _, loss = model.net.SoftmaxWithLoss([logits, "label"], ["softmax", "loss"])
    x, lengths = RNG.choice([-2.0, 2.0], (64, 4, 1)).astype(np.float32), RNG.integers(1, 5, 64)
    data = {"x": x, "lengths": lengths, "label": (x[np.arange(64), lengths - 1, 0] > 0).astype(np.int32)}
    trainer = Trainer(model, loss, optimizer=SgdOptimizer(0.3, momentum=0.9), seed=0)
    trainer.fit(data, batch_size=32, epochs=15)
    before = trainer.predict(data, "softmax")
    assert (before.argmax(1) == data["label"]).mean() > 0.9
    weights = trainer.get_params()
    trainer.step(data)
    trainer.set_params(weights)
    np.testing.assert_array_equal(trainer.predict(data, "softmax"), before)


def test_parameters_are_set_gate_by_gate():
    model = ModelHelper("m")
    *_, params = rnn_cell.LSTM(model, "x", None, None, 2, 3, "s", return_params=True)
    workspace.RunNetOnce(model.param_init_net)
    names = rnn_cell.GetLSTMParamNames()
    values = {name: np.full((3, 2), i) for i, name in enumerate(names["weights"])}
    rnn_cell.InitFromLSTMParams(params, {"input": {**values, **dict.fromkeys(names["biases"], np.ones(3))}})
    assert workspace.FetchBlob("s/i2h_w")[:, 0].tolist() == [0, 0, 0, 1, 1, 1, 2, 2, 2, 3, 3, 3]


@pytest.mark.parametrize(
    ("feeds", "message"),
    [
        ({"h": np.zeros((1, 5, 3), np.float32)}, "first state 'h'"),
        ({"lengths": np.ones(2, np.int32)}, "lengths"),
        ({"lengths": np.ones(3, np.float32)}, "integers"),
        ({"h": np.zeros(4, np.float32)}, "test_layers.py"),
    ],
)
def test_inputs_that_do_not_fit_are_named(feeds, message):
    model = ModelHelper("m")
    gru_cell.GRU(model, "x", "lengths", ["h"], 2, 3)
    workspace.RunNetOnce(model.param_init_net)
    feed(**{"x": np.ones((4, 3, 2), np.float32), "h": np.zeros(3, np.float32), "lengths": np.ones(3, int), **feeds})
    with pytest.raises(NetBuilderError, match=message):
        workspace.RunNetOnce(model.net)


def test_a_wrong_number_of_first_states_is_refused():
    with pytest.raises(NetBuilderError, match="4 state"):
        rnn_cell.LSTM(ModelHelper("m"), "x", None, ["h", "c"], 2, [3, 3])
