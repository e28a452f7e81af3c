"""What a model knows of its parameters."""

import copy
import pickle

import numpy as np
import pytest
from netbuilder.cnn import CNNModelHelper

from netbuilder import ModelHelper, NetBuilderError, UseOptimizer, brew, core, workspace
from netbuilder.model_helper import ExtractPredictorNet
from netbuilder.modeling.initializers import Initializer, PseudoFP16Initializer
from netbuilder.modeling.parameter_sharing import ParameterSharing
from netbuilder.optimizer import AdamOptimizer, Frozen


def small_net(model, is_test):
    hidden = brew.spatial_bn(model, brew.fc(model, "x", "fc", 3, 2), "bn", 2, is_test=is_test)
    return brew.softmax(model, hidden, "y")


def test_a_test_net_reads_the_parameters_of_a_training_net(reference_engine):
    trained, test = ModelHelper("train"), ModelHelper("test", init_params=False)
    small_net(trained, False), small_net(test, True)
    assert not test.InitProto().op and test.GetAllParams() == trained.GetAllParams()
    workspace.ResetWorkspace()
    workspace.FeedBlob("x", np.eye(3, dtype=np.float32))
    for net in (trained.param_init_net, test.net):
        workspace.RunNetOnce(net)
    exponentials = np.exp(workspace.FetchBlob("fc_w").T)
    np.testing.assert_allclose(workspace.FetchBlob("y"), exponentials / exponentials.sum(1, keepdims=True), atol=1e-4)


def test_a_param_model_shares_parameters_and_fills():
    first = ModelHelper("first")
    brew.fc(first, "x", "fc", 3, 2)
    second = ModelHelper("second", param_model=first)
    brew.fc(second, brew.fc(second, "x", "fc", 3, 2), "head", 2, 1)
    assert first.params == ["fc_w", "fc_b", "head_w", "head_b"] == [op.output[0] for op in first.InitProto().op]


def test_scopes_share_parameters():
    model = ModelHelper()
    with core.NameScope("top"), ParameterSharing({"b": "a", "c": "b"}):
        for name in "abcd":
            with core.NameScope(name), core.NameScope("inner"):
                assert brew.fc(model, "x", "fc", 2, 2) == f"top/{name}/inner/fc"
    assert model.weights == ["top/a/inner/fc_w", "top/d/inner/fc_w"]
    assert model.GetParams("top/d") == ["top/d/inner/fc_w", "top/d/inner/fc_b"]
    with pytest.raises(NetBuilderError, match="cycle"), ParameterSharing({"a": "b", "b": "a"}), core.NameScope("a"):
        brew.fc(model, "x", "fc", 2, 2)


def test_summary_names_each_optimizer_and_the_line_that_chose_it():
    model = ModelHelper()
    with UseOptimizer({"WEIGHT": AdamOptimizer(0.5), "NORM": Frozen()}, location="train.py:12"):
        small_net(model, False)
    assert [" ".join(line.split()) for line in model.summary().splitlines()[2:]] == [
        "fc_w (2, 3) WEIGHT AdamOptimizer(0.5) train.py:12 (WEIGHT)",
        "fc_b (2,) BIAS (fallback)",
        "bn_s (2,) WEIGHT, NORM Frozen() train.py:12 (NORM)",
        "bn_b (2,) BIAS, NORM Frozen() train.py:12 (NORM)",
        "bn_rm (2,) COMPUTED_PARAM (computed)",
        "bn_riv (2,) COMPUTED_PARAM (computed)",
        "16 values, of which 8 are trained",
    ]


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_model_can_be_copied(duplicate):
    model = ModelHelper()
    with UseOptimizer(AdamOptimizer()):
        small_net(model, False)
    twin = duplicate(model)
    assert twin.summary() == model.summary() and twin.Proto() == model.Proto()
    brew.fc(twin, "y", "more", 2, 2)
    assert len(twin.params) == len(model.params) + 2


def test_joining_and_splitting_the_nets():
    model, other = ModelHelper(), ModelHelper()
    small_net(model, False)
    other.ConstructInitTrainNetfromNet(model.GetCompleteNet())
    assert list(other.Proto().op) == list(model.Proto().op)
    assert [op.output[0] for op in other.InitProto().op] == model.GetAllParams()


def test_extracting_a_predictor():
    model = ModelHelper()
    model.net.Cast("raw", "x", to=core.DataType.FLOAT)
    model.net.LabelCrossEntropy([small_net(model, True), "label"], "loss")
    net, parameters = ExtractPredictorNet(model.Proto(), ["x"], ["y"], renames={"x": "image"})
    assert [op.type for op in net.Proto().op] == ["FC", "SpatialBN", "Softmax"]
    assert parameters == model.GetAllParams() and net.external_inputs[0] == "image"
    small_net(training := ModelHelper(), False)
    with pytest.raises(NetBuilderError, match="is_test=0"):
        ExtractPredictorNet(training.Proto(), ["x"], ["y"])


def test_the_cnn_helper_calls_brew_in_its_order():
    model = CNNModelHelper("NHWC")
    model.MaxPool(model.Conv("x", "conv", 3, 4, 5, weight_init=model.MSRAInit), "pool", kernel=2)
    assert model.get_param_info("conv_w").shape == [4, 5, 5, 3] and model.InitProto().op[0].type == "MSRAFill"


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda model: brew.fc(model, "x", "fc", 3, 5), r"'fc_w' was created at .*\[2, 3\].*\[5, 3\]"),
        (lambda model: brew.fc(model, "x", "half", 2.5, 5), "shape of 'half_w'"),
        (lambda model: brew.fc(model, "x", "new", 3, 5, weight_init="XavierFill"), "A fill is"),
        (lambda model: brew.fc(model, "x", "new", 3, 5, weight_init=("XavierFil", {})), "Did you mean 'XavierFill'"),
        (lambda model: brew.fc(model, "x", "new", 3, 5, WeightInitializer=PseudoFP16Initializer), "float16"),
        (lambda model: model.create_param("p", [1], Initializer), "needs an initializer"),
        (lambda model: model.AddParameter("p"), "BlobReference"),
        (lambda model: (model.AddParameter(model.params[0]), model.AddGradientOperators(["fc"])), "Duplicate.*fc_w"),
        (lambda model: model.AddGradientOperators(["fcc"]), "Did you mean 'fc'"),
        (lambda model: [model.AddGradientOperators(["fc"]) for _ in range(2)], "twice"),
        (lambda model: model.GetOptimizationParamInfo(), "AddGradientOperators first"),
        (lambda model: model.Rellu, "Did you mean 'Relu'"),
        (lambda model: ModelHelper(allow_not_known_ops=False).FC, "brew helper"),
    ],
)
def test_mistakes_are_named(mistake, message):
    model = ModelHelper()
    brew.fc(model, "x", "fc", 3, 2)
    with pytest.raises(NetBuilderError, match=message):
        mistake(model)
