"""One copy of a model for each device, in the name scopes `gpu_0/`, `gpu_1/`, ..., trained as one.

The copies run one after another, each on all cores, so more devices are no faster here. For new code, build the model
once, and use `netbuilder.distributed` for more machines.
"""

from __future__ import annotations

import contextlib
import copy
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NoReturn

from netbuilder import core, model_helper, scope, workspace
from netbuilder.core import BlobReference, GradientSlice
from netbuilder.core.cloning import rename_blobs
from netbuilder.core.net import Net
from netbuilder.errors import ModelError, NotOfferedError
from netbuilder.proto import arguments_of, caffe2_pb2
from netbuilder.proto.caffe2_pb2 import DeviceOption, OperatorDef
from netbuilder.proto.devices import require_cpu

Model = Any
"""A `ModelHelper`. Scripts read the attributes that `Parallelize` adds to it, such as `_device_prefix`."""
Builder = Callable[..., Any]

_ELSEWHERE = "For several processes or machines, use netbuilder.distributed."


def Parallelize(
    model_helper_obj: Model,
    input_builder_fun: Builder,
    forward_pass_builder_fun: Builder,
    param_update_builder_fun: Builder | None = None,
    optimizer_builder_fun: Builder | None = None,
    post_sync_builder_fun: Builder | None = None,
    pre_grad_net_transformer_fun: Builder | None = None,
    net_transformer_fun: Builder | None = None,
    devices: Iterable[int] | None = None,
    rendezvous: dict[str, Any] | None = None,
    net_type: str = "dag",
    broadcast_computed_params: bool = True,
    optimize_gradient_memory: bool = False,
    dynamic_memory_management: bool = False,
    blobs_to_keep: Iterable[str] | None = None,
    use_nccl: bool = False,
    max_concurrent_distributed_ops: int = 16,
    cpu_device: bool = False,
    ideep: bool = False,
    num_threads_per_device: int = 4,
    shared_model: bool = False,
    combine_spatial_bn: bool = False,
    barrier_net_timeout_sec: float = 300,
) -> None:
    """Record a copy of the model for each device, the sums of their gradients, and their updates.

    Args:
        input_builder_fun: `f(model)` records a device's input. Create a shared reader before this call.
        forward_pass_builder_fun: `f(model, loss_scale)` records a device's layers, and returns the list of its losses,
            which it should scale by `loss_scale`: one over the number of devices.
        param_update_builder_fun: `f(model)` records one device's updates by hand.
        optimizer_builder_fun: Or `f(model)` calls a `build_*` once for all. With neither, the model is one for tests.
        post_sync_builder_fun: `f(model)` adds to a device's init net, after all devices got the first one's values.
        pre_grad_net_transformer_fun: `f(model)` may edit the nets before the gradients are recorded.
        net_transformer_fun: `f(model, device count, prefix, device type)` may edit them after that.
        devices: Their numbers; by default only 0. They are GPUs unless `cpu_device` or `ideep` is set.
        rendezvous: Must be None, or be of one shard.
        broadcast_computed_params: Copy the first device's running statistics to the others at each step.
        shared_model: All devices read the first one's parameters, and only those exist.
        combine_spatial_bn: Normalize by the statistics of all devices' rows together.

    The other arguments chose threads, links and memory in Caffe2, and change nothing.
    """
    model, update = model_helper_obj, param_update_builder_fun or optimizer_builder_fun
    if rendezvous is not None and rendezvous["num_shards"] > 1:
        raise NotOfferedError(f"Parallelize works in one process, so it takes no rendezvous. {_ELSEWHERE}")
    if param_update_builder_fun and optimizer_builder_fun:
        raise ModelError("Give Parallelize either param_update_builder_fun or optimizer_builder_fun, not both.")
    _place(model, "ideep" if ideep else "cpu" if cpu_device else "gpu", devices, shared_model)
    model.net.Proto().type, model.net.Proto().num_workers = net_type, len(model._devices) * num_threads_per_device

    starts = []
    for device in model._devices:
        with _on(model, device):
            starts.append(len(model.net.Proto().op))
            input_builder_fun(model)
            model._losses_by_gpu[device] = forward_pass_builder_fun(model, 1 / len(model._devices))
    model.Validate()
    model._computed_param_names = _group(model, model.GetComputedParams(""))
    model._param_names = _group(model, model.params) + model._computed_param_names
    if combine_spatial_bn and len(starts) > 1:
        _normalize_together(model.net, starts)
    if pre_grad_net_transformer_fun:
        pre_grad_net_transformer_fun(model)
    if update:
        _record_gradients(model)
    if net_transformer_fun:
        net_transformer_fun(model, len(model._devices), model._device_prefix, model._device_type)
    if update:
        _broadcast(model, model.net, model._computed_param_names if broadcast_computed_params else ())
        _add_up_gradients(model)
    if shared_model:
        _share_parameters(model)
    if not update:
        return

    if optimizer_builder_fun:
        model._optimizer = optimizer_builder_fun(model)
    _on_each(model, param_update_builder_fun)
    _broadcast(model, model.param_init_net, _group(model, _initialized(model)))
    _on_each(model, post_sync_builder_fun)


def Parallelize_GPU(*args: Any, **kwargs: Any) -> None:
    """`Parallelize` in the scopes `gpu_0/`, ... It needs NETBUILDER_GPU_ON_CPU=1."""
    Parallelize(*args, **{**kwargs, "cpu_device": False})


def Parallelize_CPU(*args: Any, **kwargs: Any) -> None:
    """`Parallelize` in the scopes `cpu_0/`, ..."""
    Parallelize(*args, **{**kwargs, "cpu_device": True})


def Parallelize_iDeep(*args: Any, **kwargs: Any) -> None:
    """`Parallelize` in the scopes `ideep_0/`, ..."""
    Parallelize(*args, **{**kwargs, "ideep": True})


def _place(model: Model, prefix: str, devices: Iterable[int] | None, shared: bool) -> None:
    if not isinstance(model, model_helper.ModelHelper):
        raise ModelError(f"The first argument of Parallelize is a ModelHelper, and not {model!r:.60}.")
    numbers = [0] if devices is None else list(devices)
    if not numbers or len(set(numbers)) < len(numbers):
        raise ModelError(f"Parallelize needs one or more different devices, such as [0], and not {numbers}.")
    if scope.CurrentNameScope():
        raise ModelError(f"Call Parallelize outside the name scope {scope.CurrentNameScope()!r}: it opens its own.")
    kind = {"cpu": caffe2_pb2.CPU, "gpu": workspace.GpuDeviceType, "ideep": caffe2_pb2.IDEEP}[prefix]
    require_cpu(core.DeviceOption(kind))
    vars(model).update(_devices=numbers, _device_prefix=prefix, _device_type=kind, _shared_model=shared)
    vars(model).update(_rendezvous=None, _optimizer=None, _losses_by_gpu={}, _device_grouped_blobs={}, _grad_names=[])


def _scope_of(model: Model, device: int) -> str:
    return f"{model._device_prefix}_{device}/"


def _scopes(model: Model) -> tuple[str, ...]:
    return tuple(_scope_of(model, device) for device in model.GetDevices())


def _first_scope(model: Model) -> str:
    return _scope_of(model, model.GetDevices()[0])


@contextlib.contextmanager
def _on(model: Model, device: int) -> Iterator[None]:
    with core.DeviceScope(core.DeviceOption(model._device_type, device)), core.NameScope(_scope_of(model, device)[:-1]):
        yield


def _on_each(model: Model, builder: Builder | None) -> None:
    for device in model._devices:
        with _on(model, device):
            if builder:
                builder(model)


def stripBlobName(param: Any) -> str:
    """A blob's name without its device: `a/w` for `gpu_0/a/w`."""
    if isinstance(param, GradientSlice):
        return f"{stripBlobName(param.indices)}:{stripBlobName(param.values)}"
    return str(param).split("/", 1)[-1]


def _group(model: Model, blobs: Iterable[Any]) -> list[str]:
    """Enter the blobs that lie in a device's scope in `_device_grouped_blobs`, and return their stripped names."""
    devices = {_scope_of(model, device): device for device in model._devices}
    names: dict[str, None] = {}
    for blob in blobs:
        own_scope = "".join(str(blob.values if isinstance(blob, GradientSlice) else blob).partition("/")[:2])
        if own_scope in devices:
            names[name := stripBlobName(blob)] = None
            reference = BlobReference(blob) if isinstance(blob, str) else blob
            model._device_grouped_blobs.setdefault(name, {})[devices[own_scope]] = reference
    return list(names)


def _broadcast(model: Model, net: Net, names: Iterable[str]) -> None:
    """Record a copy of each blob from the first device that has it to the others."""
    for name in names:
        (_, source), *others = model._device_grouped_blobs[name].items()
        for device, blob in others:
            net.Copy(source, blob, device_option=core.DeviceOption(model._device_type, device))


def _initialized(model: Model) -> list[str]:
    """The tensors that the init net writes in devices' scopes. Readers and queues stay each device's own."""
    scopes = _scopes(model)
    fills = (op for op in model.param_init_net.Proto().op if op.type not in ("CreateDB", "CreateBlobsQueue"))
    return [name for name in dict.fromkeys(name for op in fills for name in op.output) if name.startswith(scopes)]


def _record_gradients(model: Model) -> None:
    seeds: dict[BlobReference, BlobReference] = {}
    for device, losses in model._losses_by_gpu.items():
        if not (isinstance(losses, list | tuple) and all(isinstance(loss, BlobReference) for loss in losses)):
            raise ModelError(f"forward_pass_builder_fun must return a list of losses, such as [loss], not {losses!r}.")
        with _on(model, device), core.role(core.Role.BACKWARD):
            seeds |= {loss: model.net.ConstantFill(loss, loss + "_grad", value=1.0) for loss in losses}
    model.AddGradientOperators(seeds)
    model._grad_names = _group(model, model.param_to_grad.values())


def _add_up_gradients(model: Model) -> None:
    """Give each device the sum of all devices' gradients of each parameter."""
    for name in model._param_names:
        params = model._device_grouped_blobs[name]
        gradients = [model.param_to_grad[param] for param in params.values() if param in model.param_to_grad]
        if not gradients or len(model._devices) == 1:
            continue
        if len(gradients) < len(model._devices):
            raise ModelError(f"Only some devices have a gradient of {name!r}. Build the same model on each.")
        sparse = isinstance(gradients[0], GradientSlice)
        for place, (device, param) in enumerate(params.items()):
            with _on(model, device), core.role(core.Role.GRADIENT_EDIT):
                if sparse:
                    # Under new names, since the indices are an input that the next step reads again.
                    parts = [BlobReference(blob) for column in zip(*gradients, strict=True) for blob in column]
                    joined = model.net.ConcatGradientSlices(parts, [param + "_index_concat", param + "_val_concat"])
                    model.param_to_grad[param] = GradientSlice(*joined)
                elif place == 0:
                    model.net.Sum(gradients, gradients[0])
                elif not model._shared_model:
                    model.net.Copy(gradients[0], gradients[place])


def _share_parameters(model: Model) -> None:
    """Let all devices read the first one's trainable parameters, and drop the others."""
    groups = (list(model._device_grouped_blobs[name].values()) for name in _group(model, model.params))
    to_first = {str(param): str(first) for first, *others in groups for param in others}
    for net in (model.param_init_net, model.net):
        kept = [copy.copy(op) for op in net.Proto().op if to_first.keys().isdisjoint(op.output)]
        for op in kept:
            rename_blobs(op, to_first)
        del net.Proto().op[:]
        net.Proto().external_input[:] = dict.fromkeys(to_first.get(x, x) for x in net.Proto().external_input)
        net.extend_ops(kept)
    for listed in (model.params, model.weights, model.biases):
        listed[:] = [param for param in listed if param not in to_first]
    model.param_to_grad = {param: grad for param, grad in model.param_to_grad.items() if param not in to_first}
    for name in _group(model, model.params):
        first = next(iter(model._device_grouped_blobs[name].items()))
        model._device_grouped_blobs[name] = dict([first])


def _normalize_together(net: Net, starts: Sequence[int]) -> None:
    """Put one SpatialBN over all rows in the place of each device's own. `starts` are where their operators begin."""
    operators = [copy.copy(op) for op in net.Proto().op]
    del net.Proto().op[starts[0] :]
    pending = [iter(operators[start:end]) for start, end in itertools.pairwise([*starts, len(operators)])]
    while True:
        norms = [norm for each in pending if (norm := _append_up_to_norm(net, each))]
        if not norms:
            return
        if len(norms) < len(pending):
            raise ModelError("combine_spatial_bn needs the same number of SpatialBN operators on each device.")
        with core.DeviceScope(norms[0].device_option):
            _record_joint_norm(net, norms)


def _append_up_to_norm(net: Net, operators: Iterator[OperatorDef]) -> OperatorDef | None:
    for op in operators:
        if op.type == "SpatialBN" and not arguments_of(op).get("is_test"):
            return op
        net.extend_ops([op])
    return None


def _record_joint_norm(net: Net, norms: Sequence[OperatorDef]) -> None:
    first, name = norms[0], norms[0].output[0] + "_combined"
    images, scales, biases = zip(*(op.input[:3] for op in norms), strict=True)
    joined, sizes = net.Concat(images, [name + "_input", name + "_sizes"], axis=0)
    # The devices' parameters are equal. Their mean gives each an equal share of the gradient, as in Caffe2.
    inputs = [joined, net.Mean(scales, name + "_scale"), net.Mean(biases, name + "_bias"), *first.input[3:]]
    net.SpatialBN(inputs, [name, *first.output[1:]], arg=first.arg)
    net.Split([name, sizes], [op.output[0] for op in norms], axis=0)
    for op in norms[1:]:
        for source, target in zip(first.output[1:], op.output[1:], strict=True):
            net.Copy(source, target, device_option=op.device_option)


def CreateNet(model: Model, overwrite: bool = False) -> None:
    workspace.CreateNet(model.net, overwrite=overwrite)


def RunInitNet(model: Model) -> None:
    """Fill the parameters, and create the net."""
    workspace.RunNetOnce(model.param_init_net)
    CreateNet(model)


def RunNet(model: Model, num_iterations: int) -> None:
    workspace.RunNet(model.net, num_iterations)


def GetCheckpointParams(model: Model) -> set[BlobReference]:
    """What a checkpoint needs: the first device's parameters, statistics and slots, and the counters of steps."""
    first = _first_scope(model)
    counters = (op.output[0] for op in model.net.Proto().op if op.type in ("Iter", "AtomicIter"))
    names = [name for name in _initialized(model) if name.startswith(first)]
    names += [name for name in counters if not name.startswith(model._device_prefix + "_")]
    return set(map(BlobReference, names))


def FinalizeAfterCheckpoint(model: Model, blobs: Iterable[Any] | None = None, cpu_mode: bool = False) -> None:
    """Copy loaded blobs from the first device to the others; by default, all that the init net fills."""
    scopes, net = _scopes(model), Net("checkpoint_sync_net")
    loaded = [str(blob) for blob in (_initialized(model) if blobs is None else blobs)]
    for name in loaded:
        if not name.startswith(scopes) and not workspace.HasBlob(name):  # All devices share the counter of steps.
            raise ModelError(f"FinalizeAfterCheckpoint takes names with a device: {scopes[0] + name!r}, not {name!r}.")
    names = list(dict.fromkeys(stripBlobName(name) for name in loaded if name.startswith(scopes)))
    _group_everywhere(model, [name for name in names if name not in model._device_grouped_blobs])
    _broadcast(model, net, names)
    workspace.RunNetOnce(net)


def _group_everywhere(model: Model, names: Iterable[str]) -> list[str]:
    return _group(model, [_scope_of(model, device) + name for name in names for device in model.GetDevices()])


def AddBlobSync(model: Model, blobs: Iterable[str], net: Net | None = None) -> None:
    """Record a copy of blobs from the first device to the others. They are named without a device."""
    names = [str(blob) for blob in blobs]
    if scoped := [name for name in names if name.startswith(_first_scope(model))]:
        raise ModelError(f"AddBlobSync takes names without a device: {stripBlobName(scoped[0])!r}, not {scoped[0]!r}.")
    _broadcast(model, model.net if net is None else net, _group_everywhere(model, names))


def GetLearningRateBlobNames(model: Model) -> list[str]:
    """The blobs of the rates, the fallback optimizer's first."""
    names = [op.output[0] for op in model.net.Proto().op if op.type == "LearningRate"]
    stem = model._optimizer.get_cpu_blob_name("lr").removesuffix("cpu") if model._optimizer is not None else ""
    return sorted(names, key=lambda name: not name.startswith(stem))


def ExtractPredictorNet(
    model: Model, inputs: Iterable[Any], outputs: Iterable[Any], device: DeviceOption | None
) -> tuple[Net, list[Any]]:
    """The first device's forward net and the blobs that it needs. `inputs` and `outputs` lose their device's scope."""
    reads, writes = ({_first_scope(model) + str(blob): str(blob) for blob in blobs} for blobs in (inputs, outputs))
    return model_helper.ExtractPredictorNet(model.net.Proto(), [*reads], [*writes], device, reads | writes)


def ConvertNetForDevice(net: Net, device: DeviceOption | None = None) -> Net:
    """A copy of a net with all blobs in the scope of a device, by default the current one. It suits `AppendNet`."""
    device = device or scope.CurrentDeviceScope()
    if device is None:
        raise ModelError("ConvertNetForDevice needs a device. Call it inside a builder function, or pass one.")
    kinds = {caffe2_pb2.CPU: "cpu", caffe2_pb2.IDEEP: "ideep"}
    prefix = f"{kinds.get(device.device_type, 'gpu')}_{device.device_id}/"
    twin = net.Clone(net.Name(), {name: prefix + name for name in net.UsedBlobNames()})
    for op in twin.Proto().op:
        op.device_option.MergeFrom(device)
    return twin


def OptimizeGradientMemory(model: Model, input_shapes: Any, excluded_blobs: Any, recycle_activations: bool) -> None:
    """Changes nothing: the compiler plans memory."""


def AddDistributedBlobSync(model: Model, blobs: Any) -> None:
    """Changes nothing, as in Caffe2 on one machine."""


def Synchronize(model: Model, timeout_sec: float = 300) -> None:
    """Changes nothing, as in Caffe2 on one machine."""


def Parallelize_BMUF(*args: Any, **kwargs: Any) -> NoReturn:
    """Raises: block-wise updates are not offered."""
    raise NotOfferedError(f"data_parallel_model has no block-wise updates (BMUF). Use Parallelize. {_ELSEWHERE}")


Parallelize_CPU_BMUF = Parallelize_GPU_BMUF = RunWarmup = Parallelize_BMUF
