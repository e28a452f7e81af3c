"""Overriders on parameters that a nested net reads."""

import gc
import weakref

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import netbuilder
from netbuilder import ModelHelper, UseOverrider, brew, core, rnn_cell
from netbuilder import compression as c
from netbuilder.optimizer import SgdOptimizer
from tests.support.compression import blobs, classifier, mlp

pytestmark = pytest.mark.usefixtures("reference_engine")

SEQUENCES = blobs(12, (4, 3))
RECURRENT = "lstm/gates_t_w"


def lstm(model):
    lengths = model.net.ConstantFill(model.net.ReduceBackSum("data", "rows", num_reduce_dim=2), "n", value=4, dtype=2)
    _, last, _, _ = rnn_cell.LSTM(
        model, model.net.Transpose("data", "steps", axes=[1, 0, 2]), lengths, None, 3, 5, "lstm"
    )
    return brew.fc(model, model.net.Squeeze(last, "last", dims=[0]), "fc", 5, 3)


def branch(model):
    then = ModelHelper("then", param_model=model)
    hidden = brew.fc(model, "data", "hidden", 12, 3)
    brew.fc(then, hidden, "inner", 3, 3)
    then.net.Copy("inner", hidden)
    always = model.net.ConstantFill([], "always", shape=[1], value=True, dtype=core.DataType.BOOL)
    brew.cond(model, always, [hidden], then)
    return hidden


@pytest.mark.parametrize("build", [lstm, branch])
def test_the_export_holds_results_and_no_state(build, tmp_path):
    trainer = classifier(build, {"WEIGHT": [c.FilterPruner(0.7), c.MagnitudePruner(0.5), c.Int8Quantizer()]})
    trainer.step(SEQUENCES)
    c.update(trainer)
    report = c.export(trainer, tmp_path / "net", "softmax")
    assert not [name for name in report.arrays if name.endswith(("_w", "_mask", "_settings"))]
    inputs = {"data": SEQUENCES["data"]}
    assert_allclose(netbuilder.load(tmp_path / "net").predict(inputs), trainer.predict(inputs, "softmax"), atol=1e-6)


def test_a_recurrent_weight_s_gradient_is_overridden():
    plain = classifier(lstm, {}).gradients(SEQUENCES)[RECURRENT]
    rounded = classifier(lstm, {"GRADIENT": c.FixedPointQuantizer(16, 6)}).gradients(SEQUENCES)[RECURRENT]
    assert_array_equal(rounded, np.round(plain * 1024) / 1024)


def test_a_recurrent_weight_s_penalty_counts_once():
    penalized = classifier(lstm, {"WEIGHT": c.MixedQuantizer([c.FixedPointQuantizer(8, 8)], reg_factor=0.5)})
    weight, plain = penalized.get_params()[RECURRENT], classifier(lstm, {}).gradients(SEQUENCES)[RECURRENT]
    assert_allclose(
        penalized.gradients(SEQUENCES)[RECURRENT] - plain, 0.5 * np.sign(weight - np.round(weight)), atol=1e-6
    )


def test_a_model_that_shares_parameters_keeps_its_penalties():
    def gradients(param_model):
        model = ModelHelper("net", param_model=param_model)
        mixed = c.MixedQuantizer([c.FixedPointQuantizer(8, 8)], reg_factor=0.5)
        with UseOverrider({"WEIGHT": mixed, "ACTIVATION": c.SlimmingPruner(0.5, 0.25)}):
            logits = brew.spatial_bn(model, brew.fc(model, "data", "fc", 12, 3), "norm", 3)
        model.net.SoftmaxWithLoss([logits, "label"], ["softmax", "loss"])
        trainer = netbuilder.Trainer(model, "loss", optimizer=SgdOptimizer(0.1), seed=0)
        trainer.set_params({"fc_w": np.linspace(-2, 2, 36).reshape(3, 12)})
        return trainer.gradients(SEQUENCES)

    alone, sharing = gradients(None), gradients(ModelHelper("base"))
    for name, gradient in alone.items():
        assert_array_equal(sharing[name], gradient, err_msg=name)


def normalised_branch(model):
    then, hidden = ModelHelper("then", param_model=model), brew.fc(model, "data", "hidden", 12, 3)
    then.net.Copy(brew.spatial_bn(then, hidden, "norm", 3), hidden)
    brew.cond(model, model.net.Const(True), [hidden], then)
    return hidden


def penalised_loop(model):
    body = ModelHelper("body")
    body.add_penalty(body.net.SumElements("data", "total"))
    brew.loop(model, model.net.Const(False), ["data"], body)


class NormalisedCell(rnn_cell.BasicRNNCell):
    def _apply(self, model, input_t, *arguments, **options):
        brew.spatial_bn(model, model.net.Squeeze(input_t, "rows", dims=[0]), "norm", 3)
        return super()._apply(model, input_t, *arguments, **options)


def normalised_steps(model):
    NormalisedCell(3, 3, 0.0, False, activation="tanh", name="cell").apply_over_sequence(model, "data")


@pytest.mark.parametrize("build", [normalised_branch, penalised_loop, normalised_steps])
def test_a_penalty_that_cannot_reach_the_loss_is_refused(build):
    with pytest.raises(netbuilder.NetBuilderError, match=r"The penalty '.*' is inside the nested net"):
        classifier(build, {"ACTIVATION": c.SlimmingPruner(0.5)})


def test_slimming_without_its_penalty_works_in_a_branch():
    trainer = classifier(normalised_branch, {"ACTIVATION": c.SlimmingPruner(0.5, weight=0)})
    assert trainer.gradients(SEQUENCES)["norm_s"].all()


def test_an_activation_in_a_nested_net_cannot_be_measured():
    with pytest.raises(netbuilder.NetBuilderError, match="inner/DynamicFixedPointQuantizer is inside a nested net"):
        c.update(classifier(branch, {"ACTIVATION": c.DynamicFixedPointQuantizer()}), data=SEQUENCES)


def test_a_dropped_model_is_freed():
    model = ModelHelper("net")
    with UseOverrider({"WEIGHT": c.FilterPruner(0.5), "ACTIVATION": c.Int8Quantizer(), "GRADIENT": c.Int8Quantizer()}):
        mlp(model)
    references = [weakref.ref(each) for each in (model, model.net, model.get_param_info("fc1_w"))]
    del model
    for _ in range(3):
        gc.collect()
    assert not any(reference() for reference in references)
