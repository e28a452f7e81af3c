"""netbuilder and real Caffe2. One piece of code builds the model for both: only the imported package differs."""

from __future__ import annotations

from importlib import import_module
from typing import Any

from benchmarks import layers, sequence_layers
from benchmarks.engines import Engine, Interpreter, UnsupportedError
from benchmarks.workloads import ADAGRAD_EPSILON, MOMENTUM, Workload

# The real values are fed afterwards, so the cheapest fill will do.
_ZEROS: tuple[str, dict] = ("ConstantFill", {})


class Recorder(Interpreter):
    """Records a workload's training net in `model`."""

    def __init__(self, package: str, workload: Workload, merge_ids: bool) -> None:
        self.package = package
        self.brew = import_module(f"{package}.brew")
        self.model = import_module(f"{package}.model_helper").ModelHelper("benchmark")
        self.logits = self.apply(workload.layers, "data")
        label = self.model.net.FlattenToVec("label", "labels") if workload.inputs["label"].shape else "label"
        _, self.loss = self.model.net.SoftmaxWithLoss([self.logits, label], ["softmax", "loss"])
        self.model.AddGradientOperators([self.loss])
        self._add_updates(workload, merge_ids)

    def _add_updates(self, workload: Workload, merge_ids: bool) -> None:
        optimizer = import_module(f"{self.package}.optimizer")
        if workload.optimizer == "adam":
            optimizer.build_adam(self.model, workload.rate)
        elif workload.optimizer == "momentum":
            optimizer.build_sgd(self.model, workload.rate, momentum=MOMENTUM, nesterov=False)
        else:
            merge = "sum" if merge_ids else None
            optimizer.build_adagrad(self.model, workload.rate, epsilon=ADAGRAD_EPSILON, sparse_dedup_aggregator=merge)

    def dense(self, layer: layers.Dense, x: Any) -> Any:
        return self.brew.fc(self.model, x, layer.name, layer.inputs, layer.units, weight_init=_ZEROS)

    def conv(self, layer: layers.Conv, x: Any) -> Any:
        options = {"stride": layer.stride, "pad": layer.pad, "no_bias": not layer.bias, "weight_init": _ZEROS}
        return self.brew.conv(self.model, x, layer.name, layer.inputs, layer.channels, layer.kernel, **options)

    def batch_norm(self, layer: layers.BatchNorm, x: Any) -> Any:
        return self.brew.spatial_bn(self.model, x, layer.name, layer.channels, is_test=False)

    def relu(self, layer: layers.Relu, x: Any) -> Any:
        return self.brew.relu(self.model, x, x)

    def tanh(self, layer: layers.Tanh, x: Any) -> Any:
        return self.brew.tanh(self.model, x, x)

    def max_pool(self, layer: layers.MaxPool, x: Any) -> Any:
        return self.brew.max_pool(self.model, x, layer.name, kernel=2, stride=2)

    def global_average_pool(self, layer: layers.GlobalAveragePool, x: Any) -> Any:
        return self.brew.average_pool(self.model, x, layer.name, global_pooling=True)

    def residual(self, layer: layers.Residual, x: Any) -> Any:
        return self.brew.sum(self.model, [self.apply(layer.body, x), self.apply(layer.shortcut, x)], layer.name)

    def embedding_bags(self, layer: layers.EmbeddingBags, x: Any) -> Any:
        zeros = import_module(f"{self.package}.modeling.initializers").Initializer("ConstantFill")
        sums = []
        for index in range(layer.tables):
            table = self.model.create_param(f"{layer.name}{index}", [layer.rows, layer.width], zeros)
            sums.append(self.model.net.SparseLengthsSum([table, f"ids{index}", "lengths"], f"bag{index}"))
        return self.brew.concat(self.model, sums, layer.name)

    def embedding(self, layer: sequence_layers.Embedding, x: Any) -> Any:
        model, zeros = self.model, import_module(f"{self.package}.modeling.initializers").Initializer("ConstantFill")
        table = model.create_param(f"{layer.name}_w", [layer.tokens, layer.width], zeros)
        # A dense gradient makes Adam's formula PyTorch's. Real Caffe2 has one only for a vector of ids.
        flat = model.net.Gather([table, model.net.FlattenToVec(x)], dense_gradient=True)
        rows, _ = model.net.Reshape(flat, 2, shape=[-1, layer.length, layer.width])
        if not layer.has_positions:
            return rows
        return model.net.Add([rows, model.create_param("positions", [layer.length, layer.width], zeros)])

    def lstm(self, layer: sequence_layers.Lstm, x: Any) -> Any:
        net, add_lstm = self.model.net, import_module(f"{self.package}.rnn_cell").LSTM
        states = [net.ConstantFill([], "zeros", shape=[layer.units], value=0.0)] * (2 * layer.depth)
        steps, widths = net.Transpose(x, axes=[1, 0, 2]), [layer.units] * layer.depth
        hidden = add_lstm(self.model, steps, None, states, layer.inputs, widths, scope=layer.name)[0]
        return net.Transpose(hidden, axes=[1, 0, 2])

    def token_logits(self, layer: sequence_layers.TokenLogits, x: Any) -> Any:
        rows, _ = self.model.net.Reshape(x, 2, shape=[-1, layer.inputs])
        return self.brew.fc(self.model, rows, layer.name, layer.inputs, layer.units, weight_init=_ZEROS)

    def layer_norm(self, layer: sequence_layers.LayerNorm, x: Any) -> Any:
        return self.brew.layer_norm(self.model, x, layer.name, layer.units, axis=2)[0]

    def transformer_block(self, layer: sequence_layers.TransformerBlock, x: Any) -> Any:
        if self.package != "netbuilder":
            raise UnsupportedError("the block is that of netbuilder's example")
        return import_module("examples.transformer").add_block(self.model, x, layer.name, layer.units, layer.heads)


def _with_flat_ids(arrays: layers.Arrays) -> layers.Arrays:
    """Caffe2 takes the ids of all bags in one vector, beside their lengths."""
    return {name: array.reshape(-1) if name.startswith("ids") else array for name, array in arrays.items()}


class _RecordedEngine(Engine):
    package = "netbuilder"

    def __init__(self, workload: Workload, threads: int, merge_ids: bool = False) -> None:
        super().__init__(workload, threads)
        self.version = getattr(import_module(self.package), "__version__", "")
        self.net = Recorder(self.package, workload, merge_ids)
        data = workload.data()
        self.data = _with_flat_ids(data)
        self.batches = [_with_flat_ids(batch) for batch in workload.batches(data)]
        self.row = _with_flat_ids({name: array[:1] for name, array in data.items() if name != "label"})

    def comparable(self) -> Engine | None:
        # Caffe2's default, which is timed, applies repeated ids one after another; PyTorch sums them first.
        return type(self)(self.workload, self.threads, merge_ids=True) if self.workload.is_sparse else None


class NetbuilderTrainer(_RecordedEngine):
    """Whole epochs by `Trainer.fit`."""

    def __init__(self, workload: Workload, threads: int, merge_ids: bool = False, strategy: Any = None) -> None:
        from netbuilder import Trainer

        super().__init__(workload, threads, merge_ids)
        self.trainer = Trainer(self.net.model, self.net.loss, seed=0, threads=threads, strategy=strategy)
        self.trainer.set_params(workload.parameters())

    def step(self, index: int) -> float:
        return self.trainer.step(self.batches[index])

    def train(self, epochs: int) -> None:
        self.trainer.fit(self.data, batch_size=self.workload.batch, epochs=epochs, shuffle=False, progress=False)

    def predict(self) -> object:
        return self.trainer.predict(self.row, self.net.logits)


class NetbuilderWorkspace(_RecordedEngine):
    """A Python loop of `FeedBlob` and `RunNet`."""

    def __init__(self, workload: Workload, threads: int, merge_ids: bool = False) -> None:
        super().__init__(workload, threads, merge_ids)
        self.workspace = workspace = import_module(f"{self.package}.workspace")
        workspace.ResetWorkspace()
        workspace.RunNetOnce(self.net.model.param_init_net)
        for name, array in {**workload.parameters(), **self.batches[0]}.items():
            workspace.FeedBlob(name, array)
        workspace.CreateNet(self.net.model.net)
        self.name = self.net.model.net.Name()

    def step(self, index: int) -> float:
        self._run(self.batches[index])
        return float(self.workspace.FetchBlob(self.net.loss))

    def train(self, epochs: int) -> None:
        for batch in self.batches * epochs:
            self._run(batch)

    def _run(self, batch: layers.Arrays) -> None:
        for name, array in batch.items():
            self.workspace.FeedBlob(name, array)
        self.workspace.RunNet(self.name)


class RealCaffe2(NetbuilderWorkspace):
    """The same loop in the Caffe2 that PyTorch 1.10 ships."""

    package = "caffe2.python"

    def __init__(self, workload: Workload, threads: int, merge_ids: bool = False) -> None:
        flags = [f"--caffe2_omp_num_threads={threads}", f"--caffe2_mkl_num_threads={threads}"]
        import_module("caffe2.python.workspace").GlobalInit(["caffe2", *flags])
        super().__init__(workload, threads, merge_ids)
        self.version = import_module("importlib.metadata").version("torch")
