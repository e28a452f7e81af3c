"""`build_*` and `record_training`: which parameter gets which update, and what is left untouched."""

import numpy as np
import pytest

from netbuilder import ModelHelper, NetBuilderError, NetBuilderWarning, UseOptimizer, brew, core, optimizer, workspace
from netbuilder.optimizer import AdagradOptimizer, AdamOptimizer, Frozen, SgdOptimizer
from netbuilder.optimizer.program import record_training
from tests.support.updates import train

pytestmark = pytest.mark.usefixtures("reference_engine")


def two_layers(first=None):
    model = ModelHelper("two")
    with UseOptimizer(first or {}):
        hidden = brew.fc(model, "x", "a", 3, 4)
    model.net.SumSqrElements(brew.fc(model, hidden, "b", 4, 2), "loss")
    return model


def one_step(model, injection=None):
    """Each parameter's change in one run."""
    workspace.ResetWorkspace()
    workspace.FeedBlob("x", np.arange(6, dtype=np.float32).reshape(2, 3))
    workspace.RunNetOnce(model.param_init_net)
    if injection is not None:
        optimizer.set_lr_injection(injection)
    before = {str(param): workspace.FetchBlob(param) for param in model.params}
    workspace.RunNetOnce(model.net)
    return {name: workspace.FetchBlob(name) - value for name, value in before.items()}


def assert_descends(model, rates, injection=None):
    changes = one_step(model, injection)
    for name, rate in rates.items():
        np.testing.assert_allclose(changes[name], -rate * workspace.FetchBlob(name + "_grad"), rtol=1e-4, atol=1e-6)


def test_the_norm_limit_and_injection_reach_every_optimizer():
    shared = SgdOptimizer(0.5)
    model = two_layers(shared)
    model.AddGradientOperators(["loss"])
    assert not any(op.role == core.Role.UPDATE for op in model.net.Proto().op)
    optimizer.build_sgd(model, 0.1, max_gradient_norm=0.01, allow_lr_injection=True)
    changes = one_step(model, injection=3)
    gradients = {name: workspace.FetchBlob(name + "_grad") for name in changes}
    ratio = 0.01 / np.sqrt(sum((gradient**2).sum() for gradient in gradients.values()))
    for name, rate in {"a_w": 0.5, "a_b": 0.5, "b_w": 0.1, "b_b": 0.1}.items():
        np.testing.assert_allclose(changes[name], -3 * rate * ratio * gradients[name], atol=1e-7)

    unclipped = record_training(two_layers(shared), "loss", shared)
    assert "Mul" not in [op.type for op in unclipped.net.Proto().op]


@pytest.mark.parametrize("name", sorted(optimizer.OPTIMIZERS))
def test_an_injected_zero_stops_any_optimizer(name):
    model = two_layers(optimizer.OPTIMIZERS[name]())
    model.AddGradientOperators(["loss"])
    optimizer.build_sgd(model, 0.1, allow_lr_injection=True)
    assert not any(change.any() for change in one_step(model, injection=0).values())


def test_frozen_parameters_have_no_gradient():
    model = two_layers({"WEIGHT": Frozen()})
    gradients = model.AddGradientOperators(["loss"])
    optimizer.add_weight_decay(model, 0.1)
    optimizer.build_adam(model, 0.1)
    assert "a_w" not in gradients and "x" in gradients
    assert {name for name, change in one_step(model).items() if change.any()} == {"a_b", "b_w", "b_b"}
    assert not workspace.HasBlob("a_w_grad")


@pytest.mark.parametrize("add", [optimizer.add_weight_decay, brew.add_weight_decay])
def test_weight_decay_reaches_weights_alone(add):
    model = two_layers()
    model.net.Scale("loss", "nothing", scale=0.0)
    model.AddGradientOperators(["nothing"])
    add(model, 0.5)
    optimizer.build_sgd(model, 1.0)
    changes = one_step(model)
    np.testing.assert_allclose(changes["a_w"], -workspace.FetchBlob("a_w"), rtol=1e-6)
    assert changes["a_w"].any() and not changes["a_b"].any()


def test_parameters_that_share_a_gradient_are_each_updated_by_it():
    model = ModelHelper("shared")
    for name in "pq":
        model.AddParameter(model.param_init_net.ConstantFill([], name, shape=[2]))
    model.AddGradientOperators([model.net.SumElements(model.net.Sum(["p", "q"], "sum"), "loss")])
    optimizer.build_sgd(model, 0.1, momentum=0.5, nesterov=False)
    np.testing.assert_allclose(list(one_step(model).values()), np.full((2, 2), -0.1))


def test_build_reaches_beyond_the_current_name_scope():
    model = ModelHelper("halves")
    with core.NameScope("left"):
        hidden = brew.fc(model, core.BlobReference("x"), "fc", 3, 3)
    model.AddGradientOperators([model.net.SumSqrElements(brew.fc(model, hidden, "fc", 3, 3), "loss")])
    with core.NameScope("left"):
        optimizer.build_sgd(model, 0.1)
    assert_descends(model, dict.fromkeys(["left/fc_w", "left/fc_b", "fc_w", "fc_b"], 0.1))
    with pytest.warns(NetBuilderWarning, match="left/fc_w.*twice"):
        optimizer.build_sgd(model, 0.1)


def test_edits_between_the_gradients_and_build_are_honoured():
    model = two_layers()
    model.AddGradientOperators(["loss"])
    assert model.get_param_info("b_b").grad == "b_b_grad"
    del model.param_to_grad["a_w"]
    model.param_to_grad["a_b"] = model.net.Scale("a_b_grad", "doubled", scale=2.0)
    model.get_param_info("b_w").grad = model.net.Scale("b_w_grad", "tripled", scale=3.0)
    model.GetOptimizationParamInfo()[-1].optimizer = SgdOptimizer(0.5)
    assert record_training(model, "loss", SgdOptimizer()).param_to_grad == {
        "a_b": "doubled",
        "b_w": "tripled",
        "b_b": "b_b_grad",
    }
    optimizer.build_sgd(model, 0.1)
    assert_descends(model, {"a_w": 0, "a_b": 0.2, "b_w": 0.3, "b_b": 0.5})


@pytest.mark.parametrize("by_context", [False, True])
def test_an_optimizer_leaves_a_norm_limit_with_its_model(by_context):
    shared, clipped = SgdOptimizer(0.1), two_layers()
    clipped.AddGradientOperators(["loss"])
    optimizer.build(clipped, shared, max_gradient_norm=1e-3)
    assert shared._lr_multiplier == "norm_clipped_grad_update/norm_ratio"
    model = two_layers(shared if by_context else None)
    model.AddGradientOperators(["loss"])
    optimizer.build(model, SgdOptimizer(0.1) if by_context else shared)
    assert_descends(model, dict.fromkeys(["a_w", "a_b", "b_w", "b_b"], 0.1))


def test_a_multiplier_of_ones_own_joins_the_injection():
    model, halved = two_layers(), SgdOptimizer(0.1)
    halved.add_lr_multiplier(model.param_init_net.Const(0.5, "half"))
    model.AddGradientOperators(["loss"])
    optimizer.build(model, halved, allow_lr_injection=True)
    assert_descends(model, dict.fromkeys(["a_w", "a_b", "b_w", "b_b"], 0.15), injection=3)


def test_recording_on_a_copy_changes_neither_model_nor_optimizers():
    adam, fallback = AdamOptimizer(), SgdOptimizer(0.1, momentum=0.9)
    model = two_layers({"WEIGHT": adam, "BIAS": Frozen()})
    before = str(model.Proto()), str(model.InitProto()), model.summary(), dict(optimizer._optimizer_instance_count)
    with core.NameScope("elsewhere"):
        first, second = (record_training(model, "loss", fallback) for _ in range(2))
    assert before == (str(model.Proto()), str(model.InitProto()), model.summary(), optimizer._optimizer_instance_count)
    assert adam.get_auxiliary_parameters() == ([], []) and not model.param_to_grad
    assert str(first.net.Proto()) == str(second.net.Proto())
    assert first.optimizers == {"a_w": adam, "b_w": fallback, "b_b": fallback}
    assert first.slots == {
        "a_w": ["a_w_first_moment", "a_w_second_moment"],
        "b_w": ["b_w_momentum"],
        "b_b": ["b_b_momentum"],
    }


def test_a_finished_model_gets_nothing_more():
    model = two_layers()
    model.AddGradientOperators(["loss"])
    model.net.Clip("a_w_grad", "a_w_grad", max=1.0)
    optimizer.build_sgd(model, 0.1, max_gradient_norm=1)
    program = record_training(model, "loss")
    assert program.clips_rate and len(program.net.Proto().op) == len(model.Proto().op)
    assert [op.role for op in program.net.Proto().op if op.type == "Clip"] == [core.Role.GRADIENT_EDIT]
    with pytest.warns(NetBuilderWarning, match="optimizer changes nothing"):
        record_training(model, "loss", AdamOptimizer())


def test_a_copy_advances_a_counter_that_another_net_owns():
    owner = two_layers()
    owner.AddGradientOperators(["loss"])
    optimizer.build_sgd(owner, 0.1)
    sharer = ModelHelper("sharer", param_model=owner)
    sharer.net.SumSqrElements(brew.fc(sharer, "x", "a", 3, 4), "loss")
    types = [op.type for op in record_training(sharer, "loss", AdamOptimizer()).net.Proto().op]
    assert types.count("Iter") == 1 and types.index("Iter") < types.index("LearningRate")


def test_a_parameter_without_an_optimizer_is_named_with_its_line():
    message = rf"(?s)'a_b' \(tag BIAS, created at {__file__}:\d+\).*only WEIGHT \({__file__}:\d+\).*BIAS or DEFAULT"
    with pytest.raises(NetBuilderError, match=message):
        record_training(two_layers({"WEIGHT": AdamOptimizer()}), "loss")


def test_a_hand_written_update_is_refused_by_name():
    model = two_layers()
    model.AddGradientOperators(["loss"])
    model.net.WeightedSum(["a_w", "one", "a_w_grad", "lr"], "a_w")
    with pytest.raises(NetBuilderError, match=r"WeightedSum .* 'a_w' by hand"):
        record_training(model, "loss", AdamOptimizer())


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("shape", [(3,), (3, 1)])
def test_adagrad_decays_no_vector(shape, sparse):
    ones = np.ones(shape, np.float32)
    (after,) = train(AdagradOptimizer(0.1, 1.0, weight_decay=0.5), ones, [([0, 1, 2], ones) if sparse else ones])
    gradient = 1 if len(shape) == 1 else 1.5
    np.testing.assert_allclose(after, 1 - 0.1 * gradient / (gradient + 1), rtol=1e-6)


def test_adagrad_decays_the_weights_of_a_model_and_needs_to_know_shapes():
    model = two_layers()
    net = record_training(model, "loss", AdagradOptimizer(weight_decay=0.5)).net
    decayed = [op.input[0] for op in net.Proto().op if any(arg.name == "weight_decay" for arg in op.arg)]
    assert decayed == ["a_w", "b_w"]
    with pytest.raises(NetBuilderError, match="shape of 'unknown'"):
        AdagradOptimizer(weight_decay=0.5)(model.net, model.param_init_net, "unknown", "unknown_grad")


def test_freezing_one_parameter_leaves_the_gradients_of_pasted_operators():
    model, source = ModelHelper("pasted"), two_layers()
    model.net.Proto().op.extend(source.net.Proto().op)
    model.param_init_net.Proto().op.extend(source.param_init_net.Proto().op)
    for param in source.params:
        with UseOptimizer(Frozen() if param == "a_w" else {}):
            model.AddParameter(param)
    model.AddGradientOperators(["loss"])
    optimizer.build_sgd(model, 0.1)
    assert_descends(model, dict.fromkeys(["a_b", "b_w", "b_b"], 0.1))
    assert not workspace.HasBlob("a_w_grad")
