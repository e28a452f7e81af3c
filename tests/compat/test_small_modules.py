"""The small modules that old scripts import, and those that are left out."""

import argparse
import importlib
import pickle
import time

import numpy as np
import pytest

import netbuilder
from netbuilder import ModelHelper, cnn, compat, core, dyndep, experiment_util, timeout_guard, workspace
from netbuilder.models import shufflenet
from netbuilder.proto import caffe2_pb2
from tests.support.training import run_python
from tests.support.workspaces import feed, fresh_workspace  # noqa: F401

pytestmark = pytest.mark.usefixtures("reference_engine")


def test_a_gathered_module_keeps_its_name():
    assert b"netbuilder.cnn" in pickle.dumps(cnn.CNNModelHelper)
    from netbuilder import _import_c_extension as extension

    assert extension is workspace.C


def test_a_module_that_is_left_out_says_what_to_use():
    with pytest.raises(ImportError, match=r"does not offer Caffe2's schema.*ModelHelper"):
        from netbuilder import schema  # noqa: F401
    for name in compat._LEFT_OUT:
        with pytest.raises(netbuilder.NetBuilderError, match="does not offer"):
            importlib.import_module(name)
    with pytest.raises(ModuleNotFoundError, match="No module named"):
        importlib.import_module("netbuilder.nonsense")


def test_what_only_chose_engines_or_libraries_passes():
    dyndep.InitOpsLibrary("@/caffe2/caffe2/distributed:file_store_handler_ops")
    core.SetEnginePref({caffe2_pb2.CPU: {"Conv": ["NNPACK"]}}, {})
    feed(x=np.float32([-1, 2]))
    net = core.Net("timed")
    net.Relu("x", "y")
    workspace.C.create_net(net.Proto())
    assert workspace.C.benchmark_net(net.Name(), 1, 2, False)[0] > 0
    assert workspace.C.fetch_blob("y").tolist() == [0, 2]


def test_a_schema_counts_outputs():
    counts = [workspace.C.OpSchema.get(name).CalculateOutput(3) for name in ("Sum", "Concat", "Save", "AddGradient")]
    assert counts == [1, 2, 0, 2]


def test_the_guard_ends_only_a_block_that_is_late():
    with pytest.raises(KeyError), timeout_guard.CompleteInTimeOrDie(0.2):
        raise KeyError
    time.sleep(0.3)  # A guard that outlived its block would interrupt the tests here.
    script = """
import signal, time
from netbuilder import timeout_guard
signal.signal(signal.SIGINT, signal.default_int_handler)
with timeout_guard.CompleteInTimeOrDie(0.1):
    time.sleep(600)
"""
    result = run_python(script)
    assert result.returncode and "not done after 0.1 s" in result.stderr and "KeyboardInterrupt" in result.stderr


def test_a_trainers_log(tmp_path, monkeypatch):
    class Dashboard(experiment_util.ExternalLogger, list):
        set_runtime_args = log = list.append

    monkeypatch.chdir(tmp_path)
    dashboard = Dashboard()
    log = experiment_util.ModelTrainerLog("run", argparse.Namespace(rate=0.1), [dashboard])
    log.log(10, 1, {"loss": 2.0, "accuracy": 0.5})
    log.log(30, 2, {"loss": 1.0, "accuracy": 0.75})
    comment, header, _, last = (tmp_path / log.filename).read_text().splitlines()
    row = dict(zip(header.split(","), last.split(","), strict=True))
    assert (comment, row["input_count"], row["accuracy"]) == ("# Namespace(rate=0.1)", "20", "0.75")
    assert (dashboard[0]["rate"], dashboard[2]["cumulative_input_count"]) == (0.1, 30)


def test_shufflenet_has_caffe2s_parameters():
    model = ModelHelper()
    logits = shufflenet.create_shufflenet(model, "data", 3, 10, no_loss=True)
    shapes, _ = workspace.InferShapesAndTypes([model.param_init_net, model.net], {"data": [1, 3, 224, 224]})
    assert list(shapes[logits]) == [1, 10]
    assert (len(model.params), sum(np.prod(shapes[param]) for param in model.params)) == (222, 1_269_848)
