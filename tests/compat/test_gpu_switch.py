"""NETBUILDER_GPU_ON_CPU lets the CPU stand in for GPUs."""

import numpy as np
import pytest

from netbuilder import ModelHelper, NetBuilderError, core, muji, optimizer, workspace
from netbuilder import data_parallel_model as parallel
from netbuilder.proto import caffe2_pb2
from tests.support.operator_cases import records
from tests.support.parallel_cases import build, train
from tests.support.workspaces import feed, fresh_workspace  # noqa: F401

pytestmark = pytest.mark.usefixtures("reference_engine")


def test_one_switch_runs_gpu_options_on_the_cpu(monkeypatch):
    net = core.Net("gpus")
    with core.DeviceScope(muji.OnGPU(1)):
        net.CopyCPUToGPU("b", "b_gpu")
    reduced = muji.Allreduce(net, ["a", "b_gpu"])
    feed(a=np.float32([1]), b=np.float32([2]))
    calls = [
        lambda: workspace.RunNetOnce(net),
        lambda: workspace.FeedBlob("c", np.ones(1), muji.OnGPU(0)),
        ModelHelper().RunAllOnGPU,
    ]
    for call in calls:
        with pytest.raises(RuntimeError, match="NETBUILDER_GPU_ON_CPU=1"):
            call()
    assert workspace.NumGpuDevices() == 0
    monkeypatch.setenv("NETBUILDER_GPU_ON_CPU", "1")
    for call in calls:
        call()
    assert {str(blob): workspace.FetchBlob(blob).item() for blob in reduced} == {"a_reduced": 3, "b_gpu_reduced": 3}
    assert workspace.NumGpuDevices() == 1
    with pytest.raises(RuntimeError, match="OPENCL"):
        workspace.FeedBlob("c", np.ones(1), core.DeviceOption(caffe2_pb2.OPENCL))


def test_gpus_need_the_switch_and_then_give_the_same_numbers(monkeypatch):
    with pytest.raises(NetBuilderError, match="NETBUILDER_GPU_ON_CPU=1"):
        build("netbuilder", devices=[0, 1], cpu_device=False)
    monkeypatch.setenv("NETBUILDER_GPU_ON_CPU", "1")
    optimizer.reset_optimizer_instance_count()
    model = build("netbuilder", devices=[0, 1], cpu_device=False)
    values = train("netbuilder", model)
    for name, expected in records.read("data_parallel")["two devices"]["values"].items():
        np.testing.assert_allclose(values[name.replace("cpu", "gpu")], expected, rtol=2e-4, atol=2e-5)
    assert parallel.GetLearningRateBlobNames(model) == ["SgdOptimizer_0_lr_gpu0", "SgdOptimizer_0_lr_gpu1"]
    assert workspace.FetchBlob("SgdOptimizer_0_lr_gpu1") == pytest.approx(0.025)
