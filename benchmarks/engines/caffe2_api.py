"""netbuilder and real Caffe2. One piece of code builds the model for both: only the imported package differs."""

from __future__ import annotations

from importlib import import_module
from typing import Any

from benchmarks import layers, sequence_layers, transformer_layers
from benchmarks.engines import Engine, Interpreter, UnsupportedError
from benchmarks.workloads import ADAGRAD_EPSILON, MOMENTUM, WEIGHT_DECAY, Workload

# The real values are fed afterwards, so the cheapest fill will do.
_ZEROS: tuple[str, dict] = ("ConstantFill", {})


class Recorder(Interpreter):
    """Records a workload's training net in `model`."""

    def __init__(self, package: str, workload: Workload, merge_ids: bool) -> None:
        if workload.optimizer == "adamw" and package != "netbuilder":
            raise UnsupportedError("has no AdamW")
        self.package = package
        self.brew = import_module(f"{package}.brew")
        self.model = import_module(f"{package}.model_helper").ModelHelper("benchmark")
        self.logits = self.apply(workload.layers, "data")
        label = self.model.net.FlattenToVec("label", "labels") if workload.inputs["label"].shape else "label"
        _, self.loss = self.model.net.SoftmaxWithLoss([self.logits, label], ["softmax", "loss"])
        for param in self.model.params:
            if not workload.trains(str(param)):
                self.model.get_param_info(param).optimizer = import_module(f"{package}.optimizer").Frozen()
        self.model.AddGradientOperators([self.loss])
        self._add_updates(workload, merge_ids)

    def _add_updates(self, workload: Workload, merge_ids: bool) -> None:
        optimizer = import_module(f"{self.package}.optimizer")
        if workload.optimizer == "adam":
            optimizer.build_adam(self.model, workload.rate)
        elif workload.optimizer == "adamw":
            optimizer.build(self.model, optimizer.AdamWOptimizer(workload.rate, weight_decay=WEIGHT_DECAY))
        elif workload.optimizer == "momentum":
            optimizer.build_sgd(self.model, workload.rate, momentum=MOMENTUM, nesterov=False)
        else:
            merge = "sum" if merge_ids else None
            optimizer.build_adagrad(self.model, workload.rate, epsilon=ADAGRAD_EPSILON, sparse_dedup_aggregator=merge)

    def _parameter(self, name: str, *shape: int, tag: str | None = None) -> Any:
        zeros = import_module(f"{self.package}.modeling.initializers").Initializer("ConstantFill")
        return self.model.create_param(name, list(shape), zeros, tag)

    def dense(self, layer: layers.Dense, x: Any) -> Any:
        return self.brew.fc(self.model, x, layer.name, layer.inputs, layer.units, weight_init=_ZEROS)

    def conv(self, layer: layers.Conv, x: Any) -> Any:
        options = {"stride": layer.stride, "pad": layer.pad, "no_bias": not layer.bias, "weight_init": _ZEROS}
        options["group"] = layer.groups
        return self.brew.conv(self.model, x, layer.name, layer.inputs, layer.channels, layer.kernel, **options)

    def batch_norm(self, layer: layers.BatchNorm, x: Any) -> Any:
        return self.brew.spatial_bn(self.model, x, layer.name, layer.channels, is_test=False)

    def relu(self, layer: layers.Relu, x: Any) -> Any:
        return self.brew.relu(self.model, x, x)

    def relu6(self, layer: layers.Relu6, x: Any) -> Any:
        return self.model.net.Clip(x, layer.name, min=0.0, max=6.0)

    def overlapping_max_pool(self, layer: layers.OverlappingMaxPool, x: Any) -> Any:
        return self.brew.max_pool(self.model, x, layer.name, kernel=3, stride=2, pad=1)

    def tanh(self, layer: layers.Tanh, x: Any) -> Any:
        return self.brew.tanh(self.model, x, x)

    def max_pool(self, layer: layers.MaxPool, x: Any) -> Any:
        return self.brew.max_pool(self.model, x, layer.name, kernel=2, stride=2)

    def global_average_pool(self, layer: layers.GlobalAveragePool, x: Any) -> Any:
        return self.brew.average_pool(self.model, x, layer.name, global_pooling=True)

    def residual(self, layer: layers.Residual, x: Any) -> Any:
        return self.brew.sum(self.model, [self.apply(layer.body, x), self.apply(layer.shortcut, x)], layer.name)

    def embedding_bags(self, layer: layers.EmbeddingBags, x: Any) -> Any:
        sums = []
        for index in range(layer.tables):
            table = self._parameter(f"{layer.name}{index}", layer.rows, layer.width)
            sums.append(self.model.net.SparseLengthsSum([table, f"ids{index}", "lengths"], f"bag{index}"))
        return self.brew.concat(self.model, sums, layer.name)

    def embedding(self, layer: sequence_layers.Embedding, x: Any) -> Any:
        model, table = self.model, self._parameter(f"{layer.name}_w", layer.tokens, layer.width)
        if layer.is_cut:
            return self._embedding_of_any_length(layer, x, table)
        # A dense gradient makes Adam's formula PyTorch's. Real Caffe2 has one only for a vector of ids.
        flat = model.net.Gather([table, model.net.FlattenToVec(x)], dense_gradient=True)
        rows, _ = model.net.Reshape(flat, 2, shape=[-1, layer.length, layer.width])
        if not layer.has_positions:
            return rows
        return model.net.Add([rows, self._parameter("positions", layer.length, layer.width)])

    def _embedding_of_any_length(self, layer: sequence_layers.Embedding, x: Any, table: Any) -> Any:
        if self.package != "netbuilder":
            raise UnsupportedError("the lengths are declared in netbuilder's way")
        tokens = self.model.input(x, ["batch", "time"], "int32")
        rows = self.model.net.Gather([table, tokens], dense_gradient=True)
        if not layer.has_positions:
            return rows
        return rows + self._parameter("positions", layer.length, layer.width)[: tokens.shape[1]]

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
            raise UnsupportedError("the block is recorded with netbuilder's brew")
        return import_module("benchmarks.operator_blocks").add_block(
            self.model, x, layer.name, layer.units, layer.heads
        )

    def patches(self, layer: transformer_layers.Patches, x: Any) -> Any:
        net, units = self.model.net, layer.conv.channels
        tokens, _ = net.Reshape(net.Transpose(self.conv(layer.conv, x), axes=[0, 2, 3, 1]), 2, shape=[0, -1, units])
        blank = net.ConstantFill(net.Slice(tokens, starts=[0, 0, 0], ends=[-1, 1, -1]), value=0.0)
        joined, _ = net.Concat([net.Add([blank, self._parameter("first", 1, 1, units)]), tokens], 2, axis=1)
        return net.Add([joined, self._parameter("positions", layer.length, units)])

    def first_token(self, layer: transformer_layers.FirstToken, x: Any) -> Any:
        return self.model.net.Slice(x, layer.name, starts=[0, 0, 0], ends=[-1, 1, -1])

    def encoder_block(self, layer: transformer_layers.EncoderBlock, x: Any) -> Any:
        """Attention is spelt out in Caffe2's operators, and an adapter is added to its weight."""
        net, units, size = self.model.net, layer.units, layer.units // layer.heads

        def linear(x: Any, part: str, inputs: int = units, outputs: int = units) -> Any:
            name = f"{layer.name}_{part}"
            weight = self._parameter(f"{name}_w", outputs, inputs, tag="WEIGHT")
            if layer.rank and part in transformer_layers.ADAPTED:
                a = self._parameter(f"{name}_lora_a", layer.rank, inputs)
                change = net.MatMul([self._parameter(f"{name}_lora_b", outputs, layer.rank), a])
                weight = net.Add([weight, net.Scale(change, scale=transformer_layers.ADAPTER_SCALE)])
            read = [x, weight, self._parameter(f"{name}_b", outputs)]
            if self.package != "netbuilder":
                return net.FC(read, name, axis=2)
            # As a helper does, so that overriders of inputs see it.
            return import_module("netbuilder.brew.layer").record(self.model, "FC", read, name, axis=2)[0]

        def attend(x: Any) -> Any:
            heads = (net.Reshape(linear(x, part), 2, shape=[0, 0, layer.heads, size])[0] for part in "qkv")
            q, k, v = (net.Transpose(part, axes=[0, 2, 1, 3]) for part in heads)
            scores = net.Scale(net.BatchMatMul([q, k], trans_b=True), scale=size**-0.5)
            attended = net.BatchMatMul([net.Softmax(scores, f"{layer.name}_weights", axis=3), v])
            return linear(net.Reshape(net.Transpose(attended, axes=[0, 2, 1, 3]), 2, shape=[0, 0, -1])[0], "out")

        def perceive(x: Any) -> Any:
            return linear(net.Gelu(linear(x, "up", outputs=4 * units)), "down", inputs=4 * units)

        for part, norm in zip((attend, perceive), layer.children(), strict=True):
            if layer.normalizes_inputs:
                x = net.Add([x, part(self.layer_norm(norm, x))])
            else:
                x = self.layer_norm(norm, net.Add([x, part(x)]))
        return x

    def rms_norm(self, layer: transformer_layers.RmsNorm, x: Any) -> Any:
        return self.brew.rms_norm(self.model, x, layer.name, transformer_layers.RMS_EPSILON, dim_in=layer.units)

    def llama_block(self, layer: transformer_layers.LlamaBlock, x: Any) -> Any:
        def linear(x: Any, part: str, inputs: int, units: int) -> Any:
            return self.brew.linear(self.model, x, f"{layer.name}_{part}", units, bias=False, dim_in=inputs)

        first, second = layer.children()
        options = {"causal": True, "rope": True, "dim_in": layer.units}
        x = x + self.brew.attention(
            self.model, self.rms_norm(first, x), f"{layer.name}_attention", layer.heads, **options
        )
        normalized = self.rms_norm(second, x)
        gate, up = (linear(normalized, part, layer.units, layer.hidden) for part in ("gate", "up"))
        return x + linear(import_module("netbuilder.graph").silu(gate) * up, "down", layer.hidden, layer.units)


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
        if workload.cuts:
            self.batches = [{name: x.copy() for name, x in batch.items()} for batch in self.batches]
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
        if self.workload.cuts:
            self.trainer.fit(self.batches, epochs=epochs, progress=False)
        else:
            self.trainer.fit(self.data, batch_size=self.workload.batch, epochs=epochs, shuffle=False, progress=False)

    def predict(self) -> Any:
        return self.trainer.predict(self.row, self.net.logits)

    def predict_batch(self) -> Any:
        return self.trainer.predict(self.batches[0], self.net.logits)

    def predict_each(self) -> Any:
        for batch in self.batches:
            logits = self.trainer.predict(batch, self.net.logits)
        return logits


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
