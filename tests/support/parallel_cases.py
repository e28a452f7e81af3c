"""Ten steps of data-parallel training, written so that real Caffe2 runs them too.

To record its results, run this with a Python that has PyTorch 1.10.2: python -m tests.support.parallel_cases
"""

import importlib
import zlib

import numpy as np

from tests.support.operator_cases import records

CASES = {
    "one device": {"devices": [0]},
    "two devices": {"devices": [0, 1]},
    "three devices, own statistics": {"devices": [1, 3, 4], "broadcast_computed_params": False},
    "updates by hand": {"devices": [0, 1], "by_hand": True},
    "shared model": {"devices": [0, 1], "shared_model": True},
    "combined statistics": {"devices": [0, 1], "shared_model": True, "combine_spatial_bn": True},
    "combined statistics, own parameters": {"devices": [0, 1], "combine_spatial_bn": True},
}


def drawn(name, *shape):
    return np.random.RandomState(zlib.crc32(name.encode())).uniform(-1, 1, shape).astype(np.float32)


def build(package, by_hand=False, **settings):
    names = "brew", "data_parallel_model", "model_helper", "optimizer"
    brew, parallel, model_helper, optimizer = (importlib.import_module(f"{package}.{name}") for name in names)

    def forward(model, loss_scale):
        def given(name, *shape):  # The devices start apart, so that the first one's values must be copied.
            return "GivenTensorFill", {"values": drawn(name + str(len(model.params)), *shape)}

        x = brew.conv(model, "data", "conv", 2, 3, 3, no_bias=True, weight_init=given("conv", 3, 2, 3, 3))
        x = brew.spatial_bn(model, x, "norm", 3, is_test=False)
        x = brew.fc(model, brew.relu(model, x, x), "fc", 12, 3, weight_init=given("fc", 3, 12))
        _, loss = model.SoftmaxWithLoss([x, "label"], ["softmax", "loss"])
        return [model.Scale(loss, "scaled", scale=loss_scale)]

    def optimize(model):
        optimizer.add_weight_decay(model, 0.01)
        return optimizer.build_sgd(model, 0.1, momentum=0.9, policy="step", stepsize=4, gamma=0.5)

    def update(model):
        rate = model.LearningRate(brew.iter(model, "iteration"), "rate", base_lr=-0.1, policy="fixed")
        one = model.param_init_net.ConstantFill([], "one", shape=[1], value=1.0)
        for param in model.GetParams():
            model.WeightedSum([param, one, model.param_to_grad[param], rate], param)

    model = model_helper.ModelHelper("parallel")
    updates = {"param_update_builder_fun": update} if by_hand else {"optimizer_builder_fun": optimize}
    parallel.Parallelize(model, lambda model: None, forward, **{"cpu_device": True, **updates, **settings})
    return model


def train(package, model):
    """The losses of ten steps, and then all parameters, statistics and the first device's gradients."""
    workspace = importlib.import_module(f"{package}.workspace")
    scopes = [f"{model._device_prefix}_{device}/" for device in model._devices]
    workspace.RunNetOnce(model.param_init_net)
    losses = []
    for step in range(10):
        for place, scope in enumerate(scopes):
            workspace.FeedBlob(scope + "data", drawn(f"data {step} {place}", 5, 2, 4, 4))
            workspace.FeedBlob(scope + "label", ((np.arange(5) + step + place) % 3).astype(np.int32))
        if not step:
            workspace.CreateNet(model.net)
        workspace.RunNet(model.net)
        losses.append([workspace.FetchBlob(scope + "loss") for scope in scopes])
    names = [*map(str, model.GetAllParams("")), scopes[0] + "fc_b_grad"]
    return {"losses": np.array(losses), **{name: workspace.FetchBlob(name) for name in names}}


if __name__ == "__main__":
    from caffe2.python import data_parallel_model, workspace

    results = {}
    for title, case in CASES.items():
        workspace.ResetWorkspace()
        model = build("caffe2.python", **case)
        results[title] = {
            "values": train("caffe2.python", model),
            "checkpoint": sorted(map(str, data_parallel_model.GetCheckpointParams(model))),
        }
    records.write("data_parallel", results)
