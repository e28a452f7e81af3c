"""Default arguments, registration, and the helpers that Caffe2 has not or cannot run."""

import inspect

import numpy as np
import pytest

from netbuilder import ModelHelper, NetBuilderError, NetBuilderWarning, brew, utils
from tests.support.workspaces import run


def test_helpers_show_their_signatures():
    assert list(inspect.signature(brew.conv).parameters)[3:6] == ["dim_in", "dim_out", "kernel"]


def test_the_call_beats_the_inner_scope_beats_the_outer_beats_the_model():
    def probe(model, first=0, second=0, third=0, fourth=0):
        return first, second, third, fourth

    brew.Register(probe)
    model = ModelHelper(arg_scope={"first": 1, "second": 1, "third": 1, "fourth": 1})
    with brew.arg_scope(brew.probe, first=2, second=2, third=2):
        with brew.arg_scope([brew.probe], first=3, second=3) as saved:
            assert brew.probe(model, 4) == brew.probe(model=model, first=4) == (4, 3, 2, 1)
        assert brew.probe(model) == (2, 2, 2, 1)
    with brew.arg_scope(saved):
        assert brew.probe(model) == (3, 3, 2, 1)
    assert brew.probe(model) == (1, 1, 1, 1)
    with pytest.raises(AttributeError, match="exists already"):
        brew.Register(probe)


def test_a_misspelt_argument_warns_and_engine_hints_do_not():
    model = ModelHelper()
    with pytest.warns(NetBuilderWarning, match="Did you mean 'stride'") as caught:
        brew.conv(model, "x", "y", 1, 1, 3, strid=2, use_cudnn=True, engine="CUDNN", ws_nbytes_limit=8)
    assert [warning.filename for warning in caught] == [__file__]


def test_accuracy_keeps_top_k():
    model = ModelHelper()
    assert brew.accuracy(model, ["scores", "label"], "accuracy", top_k=2) == "accuracy"
    assert utils.ArgsToDict(model.Proto().op[0].arg) == {"top_k": 2}


@pytest.mark.usefixtures("reference_engine")
def test_embedding_looks_up_rows_and_bags():
    model = ModelHelper()
    brew.embedding(model, "ids", "rows", 5, 2)
    brew.embedding(model, "ids", "bags", 5, 2, lengths="lengths", mode="mean")
    blobs = run(model, ids=np.array([4, 0, 2], np.int32), lengths=np.array([2, 1], np.int32))
    np.testing.assert_array_equal(blobs["rows"], blobs["rows_w"][[4, 0, 2]])
    np.testing.assert_allclose(blobs["bags"], [blobs["bags_w"][[4, 0]].mean(0), blobs["bags_w"][2]], rtol=1e-6)


@pytest.mark.usefixtures("reference_engine")
def test_low_rank_and_split_layers():
    model, x = ModelHelper(), np.random.default_rng(0).standard_normal((2, 4, 1, 1), np.float32)
    brew.fc_decomp(model, "x", "low", 4, 3, rank_approx=2)
    brew.group_conv_deprecated(model, "x", "split", 4, 6, 1, group=2)
    brew.moments_with_running_stats(model, "x", "moments", 4)
    blobs, flat = run(model, x=x), x.reshape(2, 4)
    np.testing.assert_allclose(blobs["low"], flat @ blobs["low_v"] @ blobs["low_u"].T, atol=1e-5)
    np.testing.assert_allclose(
        blobs["split"][:, 3:, 0, 0], flat[:, 2:] @ blobs["split_gconv_1_w"][..., 0, 0].T, atol=1e-5
    )
    np.testing.assert_allclose(blobs["moments_sv"], flat.var(0), atol=1e-5)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda model: brew.fc("x", "y", 3, 4, 5), "first argument of brew.fc"),
        (lambda model: brew.dropout(model, "x", "y"), "is_test"),
        (lambda model: brew.conv(model, "x", "y", 3, 4, 3, group=2), "'y', 4 and 3, do not divide into 2"),
        (lambda model: brew.conv(model, "x", "y", 3, 4, [3, 3, 3]), "conv_nd"),
        (lambda model: brew.conv(model, "x", "y", 3, 4, 3, order="CHWN"), "'NCHW' or 'NHWC'"),
        (lambda model: brew.embedding(model, "x", "y", 3, 4, mode="max"), "mode"),
        (lambda model: brew.maxpool, "Did you mean 'max_pool'"),
        (lambda model: brew.video_input(model, "reader", ["x", "label"]), "feed the arrays"),
    ],
)
def test_mistakes_are_named_and_record_nothing(mistake, message):
    model = ModelHelper()
    with pytest.raises(NetBuilderError, match=message):
        mistake(model)
    assert not model.Proto().op and not model.params


@pytest.mark.parametrize(
    ("ask", "hint"),
    [
        (lambda model: model.net.SiLU, "Did you mean 'Swish'"),
        (lambda model: brew.silu, "Use graph.silu or net.Swish"),
        (lambda model: brew.Dense, "Did you mean 'linear'"),
        (lambda model: model.MSELoss, "Use brew.mse"),
        (lambda model: model.input("x", [1]).detach, "StopGradient"),
    ],
)
def test_a_hint_knows_the_names_of_pytorch_and_keras(ask, hint):
    with pytest.raises(AttributeError, match=hint):
        ask(ModelHelper("hints"))


def test_an_older_programs_helper_replaces_a_newer_one_of_ours(monkeypatch):
    def mse(model):
        return "its own"

    monkeypatch.setitem(brew.registry._HELPERS, "mse", brew.mse)
    monkeypatch.setattr(brew, "mse", brew.mse)
    brew.Register(mse)
    assert brew.mse(ModelHelper("older")) == "its own"


def test_the_summary_lists_layers_with_their_shapes():
    model = ModelHelper("listed")
    with brew.arg_scope([brew.linear], bias=False):
        hidden = brew.linear(model, model.input("x", [None, "time", 3]), "hidden", 4)
    model.net.Flatten(hidden[:, 1:], hidden)
    rows = [" ".join(line.split()) for line in model.summary(layers=True).splitlines()]
    assert rows[3].startswith("hidden FC float32 (batch, time, 4) 12 ")
    assert " index float32 (batch, time - 1, 4) " in rows[4]
