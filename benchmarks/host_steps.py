"""What Caffe2's tutorials do beside the arithmetic: summarize blobs, and read batches from a minidb.

Run it with ours, and with a Python that has real Caffe2:

    python -m benchmarks.host_steps netbuilder
    $CAFFE2_PYTHON -m benchmarks.host_steps caffe2.python
"""

from __future__ import annotations

import importlib
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

BATCH = 64
IMAGES = {
    "28x28 as bytes": ((1, 28, 28), bytes),
    "28x28 as uint8": ((1, 28, 28), np.uint8),
    "28x28 as float": ((1, 28, 28), np.float32),
    "3x32x32 as float": ((3, 32, 32), np.float32),
}


class Api:
    def __init__(self, package: str) -> None:
        self.package = package
        self.messages = importlib.import_module(package.partition(".")[0] + ".proto.caffe2_pb2")

    def __getattr__(self, module: str) -> Any:
        return importlib.import_module(f"{self.package}.{module}")


def lenet(api: Api, summarizes: bool) -> Any:
    brew, model = api.brew, api.model_helper.ModelHelper("lenet")
    with api.core.NameScope(f"lenet{int(summarizes)}"):
        x = model.param_init_net.UniformFill([], "data", shape=[BATCH, 1, 28, 28])
        label = model.param_init_net.UniformIntFill([], "label", shape=[BATCH], min=0, max=9)
        x = brew.conv(model, model.StopGradient(x, x), "conv1", 1, 20, 5)
        x = brew.max_pool(model, x, "pool1", kernel=2, stride=2)
        x = brew.max_pool(model, brew.conv(model, x, "conv2", 20, 50, 5), "pool2", kernel=2, stride=2)
        x = brew.fc(model, brew.relu(model, brew.fc(model, x, "fc3", 800, 500), "relu3"), "logits", 500, 10)
        _, loss = model.SoftmaxWithLoss([x, label], ["softmax", "loss"])
    model.AddGradientOperators([loss])
    api.optimizer.build_sgd(model, 0.01)
    for param in model.params if summarizes else ():
        model.Summarize(param, [], to_file=1)
        model.Summarize(model.param_to_grad[param], [], to_file=1)
    api.workspace.RunNetOnce(model.param_init_net)
    return model.net


def reader(api: Api, path: Path, shape: tuple[int, ...], kind: Any) -> Any:
    database = api.core.C.create_db("minidb", str(path), api.core.C.Mode.new)
    transaction = database.new_transaction()
    for number, pixels in enumerate(np.random.RandomState(0).randint(0, 256, (500, *shape), np.uint8)):
        raw = api.messages.TensorProto(dims=shape, data_type=api.core.DataType.BYTE, byte_data=pixels.tobytes())
        image = raw if kind is bytes else api.utils.NumpyArrayToCaffe2Tensor(pixels.astype(kind))
        label = api.utils.NumpyArrayToCaffe2Tensor(np.array(number % 10, np.int32))
        transaction.put(f"{number:08}", api.messages.TensorProtos(protos=[image, label]).SerializeToString())
    del transaction, database
    api.workspace.RunOperatorOnce(api.core.CreateOperator("CreateDB", [], path.name, db=str(path), db_type="minidb"))
    net = api.core.Net("reader")
    net.TensorProtosDBInput(path.name, [path.name + " images", path.name + " labels"], batch_size=BATCH)
    return net


def main(api: Api, folder: str) -> None:
    api.workspace.ResetWorkspace(folder)
    nets = {"LeNet step": lenet(api, False), "with 16 Summarize": lenet(api, True)}
    nets |= {f"batch of {title}": reader(api, Path(folder, title), *image) for title, image in IMAGES.items()}
    times: dict[str, list[float]] = {title: [] for title in nets}
    for net in nets.values():
        api.workspace.CreateNet(net)
        api.workspace.RunNet(net, 10)
    for _ in range(9):
        for title, net in nets.items():
            start = time.perf_counter()
            api.workspace.RunNet(net, 5)
            times[title].append((time.perf_counter() - start) / 5)
    for title, seconds in times.items():
        print(f"{title:<28}{statistics.median(seconds) * 1e3:8.2f} ms")
    api.workspace.ResetWorkspace()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Api(sys.argv[1]), scratch)
