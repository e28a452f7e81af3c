"""`data_parallel_model` against real Caffe2's recorded results, and against one device with all the rows."""

import numpy as np
import pytest

from netbuilder import ModelHelper, NetBuilderError, brew, core, optimizer, workspace
from netbuilder import data_parallel_model as parallel
from tests.support.operator_cases import records
from tests.support.parallel_cases import CASES, build, drawn, train
from tests.support.workspaces import feed, fresh_workspace  # noqa: F401

pytestmark = [pytest.mark.usefixtures("reference_engine"), pytest.mark.filterwarnings("error")]
RECORDED = records.read("data_parallel")


def assert_matches(values, title):
    expected = RECORDED[title]["values"]
    assert values.keys() == expected.keys()
    for name in expected:
        np.testing.assert_allclose(values[name], expected[name], rtol=2e-4, atol=2e-5, err_msg=name)


@pytest.mark.parametrize("title", CASES)
def test_ten_steps_match_caffe2(title):
    model = build("netbuilder", **CASES[title])
    assert_matches(train("netbuilder", model), title)
    kept, caffe2s = set(map(str, parallel.GetCheckpointParams(model))), set(RECORDED[title]["checkpoint"])
    assert kept >= caffe2s | {f"cpu_{model._devices[0]}/fc_w"}
    assert kept == caffe2s or CASES[title]["shared_model"]  # There Caffe2 forgets the weights.


def test_ten_compiled_steps_match_caffe2(monkeypatch):
    monkeypatch.delenv("NETBUILDER_ENGINE")
    assert_matches(train("netbuilder", build("netbuilder", devices=[0, 1])), "two devices")


def embedding_after_three_steps(devices, shared_model=False):
    def forward(model, loss_scale):
        table = model.param_init_net.GivenTensorFill([], "table", shape=[6, 2], values=drawn("table", 6, 2))
        model.params.append(table)
        return [model.Gather([table, "ids"], "rows").Sqr([], "squares").SumElements([], "loss")]

    workspace.ResetWorkspace()
    model = ModelHelper("sparse")
    settings = {"optimizer_builder_fun": lambda model: optimizer.build_adagrad(model, 0.1), "devices": devices}
    parallel.Parallelize_CPU(model, lambda model: None, forward, shared_model=shared_model, **settings)
    parts = np.split(np.int32([0, 2, 2, 5]), len(devices))
    feed(**{f"cpu_{device}/ids": ids for device, ids in zip(devices, parts, strict=True)})
    parallel.RunInitNet(model)
    parallel.RunNet(model, 3)
    return [workspace.FetchBlob(param) for param in model.params]


def test_sparse_gradients_of_two_devices_act_as_those_of_one():
    (expected,) = embedding_after_three_steps([0])
    assert not np.allclose(expected, drawn("table", 6, 2))
    np.testing.assert_allclose(embedding_after_three_steps([0, 1]), [expected] * 2, rtol=1e-6)
    np.testing.assert_allclose(embedding_after_three_steps([0, 1], shared_model=True), [expected], rtol=1e-6)


def test_a_loaded_checkpoint_reaches_every_device():
    model = build("netbuilder", devices=[0, 1])
    train("netbuilder", model)
    loaded = {str(blob): workspace.FetchBlob(blob) + 1 for blob in parallel.GetCheckpointParams(model)}
    feed(**loaded)
    parallel.FinalizeAfterCheckpoint(model)
    for name in ("fc_w", "fc_w_momentum", "norm_rm"):
        np.testing.assert_array_equal(workspace.FetchBlob(f"cpu_1/{name}"), loaded[f"cpu_0/{name}"])


def test_a_loaded_blob_may_be_named_by_any_device_but_not_by_none():
    model = build("netbuilder", devices=[0, 1])
    train("netbuilder", model)
    feed(**{"cpu_0/fc_w": (loaded := workspace.FetchBlob("cpu_0/fc_w") + 1)})
    with pytest.raises(NetBuilderError, match="'cpu_0/fc_w', not 'fc_w'"):
        parallel.FinalizeAfterCheckpoint(model, ["fc_w"])
    parallel.FinalizeAfterCheckpoint(model, ["cpu_1/fc_w", "optimizer_iteration"])
    np.testing.assert_array_equal(workspace.FetchBlob("cpu_1/fc_w"), loaded)


def test_a_test_model_from_another_net_and_its_predictor():
    plain = ModelHelper("plain")
    brew.fc(plain, "x", "y", 2, 1)

    def forward(model, loss_scale):
        model.net.AppendNet(parallel.ConvertNetForDevice(plain.net))

    model = ModelHelper("test", init_params=False)
    parallel.Parallelize_CPU(model, lambda model: None, forward, devices=[0, 1])
    sync = core.Net("sync")
    parallel.AddBlobSync(model, ["y_w", "y_b", "x"], sync)
    feed(**{"cpu_0/y_w": np.float32([[1, 2]]), "cpu_0/y_b": np.float32([3]), "cpu_0/x": np.float32([[1, 1]])})
    workspace.RunNetOnce(sync)
    workspace.RunNetOnce(model.net)
    assert workspace.FetchBlob("cpu_1/y") == 6

    net, parameters = parallel.ExtractPredictorNet(model, ["x"], ["y"], core.DeviceOption(0))
    feed(x=np.float32([[2, 0]]))
    workspace.RunNetOnce(net)
    assert (workspace.FetchBlob("y"), parameters) == (5, ["cpu_0/y_w", "cpu_0/y_b"])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"devices": []}, "one or more different devices"),
        ({"devices": [0, 0]}, "one or more different devices"),
        ({"rendezvous": {"num_shards": 2}}, "netbuilder.distributed"),
        ({"param_update_builder_fun": print}, "not both"),
    ],
)
def test_what_cannot_be_honoured_is_refused(settings, message):
    with pytest.raises(NetBuilderError, match=message):
        build("netbuilder", **settings)
