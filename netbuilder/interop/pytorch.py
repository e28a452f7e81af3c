"""PyTorch modules in, and trained parameters back out. torch is imported only when one of these is called."""

from __future__ import annotations

import contextvars
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from netbuilder import execution as ex
from netbuilder.compression.folding import merged_parameters
from netbuilder.compression.subject import Subject
from netbuilder.errors import ArgumentError, ModelError, NetBuilderError, NetBuilderWarning, ShapeError, require
from netbuilder.interop import tags as tagging
from netbuilder.interop.recording import record_nodes, record_weights
from netbuilder.interop.sequences import unroll_sequences
from netbuilder.interop.source import OWN_DOMAIN, Source
from netbuilder.model_helper import ModelHelper
from netbuilder.optimizer import Frozen
from netbuilder.training import TrainedNet

Result = TypeVar("Result")

_TOLERANCE = 2e-3  # Of an output's largest value. Rounding stays far below it, and a missed branch far above.


def from_torch(
    module: Any,
    examples: Mapping[str, Any],
    outputs: str | Sequence[str] | None = None,
    tags: tagging.Choices | None = None,
) -> ModelHelper:
    """A model that computes and trains as a PyTorch module does, from a copy of its parameters.

    Its parameters are `module.named_parameters()`, tagged by the kinds of their layers; one that needs no gradient is
    `Frozen`. The contexts that are open around the call apply. Dropout and batch norm follow the module's present mode
    in `fit`, and are off in `predict`.

    Args:
        examples: The arguments of `forward` by name. Each tensor or array is an input, whose sizes are free wherever
            the module allows. Other values, such as `use_cache=False`, are settled now.
        outputs: If the module returns a dict, the keys to keep; else names for its results, in order. By default they
            are all of its keys, or "output", or "output_0" and so on.
        tags: Other tags for some parameters, by name or glob. None makes one a constant.

        model = from_torch(module, {"x": torch.randn(2, 16)}, outputs=["logits"], tags={"head.*": "HEAD"})
    """
    torch = _torch_for(module)
    require("onnxscript", "torch")
    from netbuilder.interop import torch_tracing

    if not isinstance(examples, Mapping) or not examples:
        raise ArgumentError('examples maps the arguments of forward to tensors, as in {"x": torch.randn(2, 16)}.')
    examples = {name: torch.tensor(x) if isinstance(x, np.ndarray) else x for name, x in examples.items()}
    weights, found = _weights(module), _tags(module)
    if nested := [name for name, x in examples.items() if not torch.is_tensor(x) and torch_tracing.tensors_in(x)]:
        raise ArgumentError(f"{nested[0]!r} holds several tensors. Wrap the module in one that takes each by name.")
    with torch_tracing.evaluating(module), torch.enable_grad(), torch.random.fork_rng(devices=[]):
        state = torch.get_rng_state()
        result = module(**{name: x.clone() if torch.is_tensor(x) else x for name, x in examples.items()})
        is_random = not torch.equal(state, torch.get_rng_state())
    chosen = torch_tracing.chosen_outputs(result, [outputs] if isinstance(outputs, str) else outputs)
    expected = {name: torch_tracing.tensors_in(result)[key] for name, key in chosen.items()}
    if taken := sorted(chosen.keys() & {*examples, *weights}):
        raise ArgumentError(f"The output {taken[0]!r} is named like an input or a parameter. Rename it in outputs=.")
    _require_plain_gradients(list(expected.values()))

    source = torch_tracing.trace(module, examples, chosen)
    unroll_sequences(source)
    _tidy(source)
    read = source.readers()
    source.weights = {name: x for name, x in {**weights, **source.weights}.items() if name in found or name in read}
    source.require_supported(allowed=[node.kind for node in source.nodes if node.kind.startswith(OWN_DOMAIN + ".")])
    if not is_random:
        _unseen(_require_same_results, source, examples, expected)

    own = {id(x): name for name, x in module.named_parameters()}
    aliases = {name: own[id(x)] for name, x in module.named_parameters(remove_duplicate=False)}
    model = record_weights(source, tagging.retagged(source, found, tags, aliases))
    for name, parameter in module.named_parameters():
        if not parameter.requires_grad and (info := model.get_param_info(name)):
            info.optimizer, info.choice = Frozen(), None
    record_nodes(model, source, declares=_unseen(_has_shapes, source))
    return model


def to_torch(trainer: TrainedNet, module: Any) -> None:
    """Write the parameters and running statistics that `trainer.predict` uses into `module`, by their names.

    Overriders of parameters are applied: adapters are merged, and pruned weights are zeros. Parameters that only the
    trainer has, such as those of a head that was added, are left out.
    """
    torch = _torch_for(module)
    if not isinstance(trainer, TrainedNet):
        raise ArgumentError(f"to_torch takes a Trainer or a loaded net first, not a {type(trainer).__name__}.")
    operators, arrays = trainer.forward_net()
    values = merged_parameters(operators, {**arrays, **trainer.get_params(evaluation=True)})
    blobs = {name for op in operators for name in (*op.input, *op.output)}
    if missing := [name for name, _ in module.named_parameters() if name not in values and name not in blobs]:
        raise ModelError(f"The trainer has no parameter {missing[0]!r}. Pass the module that from_torch was given.")
    targets = {name: x for name, x in (*module.named_parameters(), *module.named_buffers()) if name in values}
    for name, target in targets.items():
        if values[name].shape != tuple(target.shape):
            raise ShapeError(
                f"{name!r} is {values[name].shape} in the trainer, but {tuple(target.shape)} in the module."
            )
    if lost := [link.name for link in Subject(trainer).links if link.kind == "activation"]:
        message = f"{lost[0]} overrides an activation, which the module cannot hold, so it will predict otherwise."
        warnings.warn(message, NetBuilderWarning, stacklevel=2)
    with torch.no_grad():
        for name, target in targets.items():
            target.copy_(torch.tensor(values[name]))


def _torch_for(module: Any) -> Any:
    torch = require("torch", "torch")
    if not isinstance(module, torch.nn.Module):
        raise ArgumentError(f"The module must be a torch.nn.Module, not a {type(module).__name__}.")
    return torch


def _weights(module: Any) -> dict[str, np.ndarray]:
    """Views of its parameters and buffers."""
    weights = {}
    for name, x in (*module.named_parameters(), *module.named_buffers()):
        if x.device.type != "cpu" or x.is_complex() or (x.is_floating_point() and x.element_size() < 4):
            raise ModelError(f"{name!r} is {x.dtype} on {x.device}. Pass module.float().cpu(), with real parameters.")
        weights[name] = x.detach().numpy()
    return weights


def _tags(module: Any) -> dict[str, tagging.Tags]:
    """By the kind of layer that holds each. Libraries write norms of their own, so for these the class's name tells."""
    nn, found = require("torch.nn", "torch"), dict[int, tagging.Tags]()
    for layer in module.modules():
        kinds = [kind.__name__ for kind in type(layer).__mro__]
        is_norm = any(kind.endswith(("Norm", "Norm1d", "Norm2d", "Norm3d")) for kind in kinds)
        is_norm = is_norm and not isinstance(layer, nn.Linear | nn.modules.conv._ConvNd)
        for name, x in layer.named_parameters(recurse=False):
            is_bias = "bias" in name or name == "beta"
            if isinstance(layer, nn.Embedding | nn.EmbeddingBag):
                found[id(x)] = tagging.TABLE
            elif is_norm:
                found.setdefault(id(x), tagging.SHIFT if is_bias else tagging.SCALE)
            else:
                found.setdefault(id(x), tagging.BIAS if is_bias else tagging.WEIGHT)
        for name, x in layer.named_buffers(recurse=False):
            if name in ("running_mean", "running_var"):
                found[id(x)] = tagging.COMPUTED
    return {name: found[id(x)] for name, x in (*module.named_parameters(), *module.named_buffers()) if id(x) in found}


def _require_plain_gradients(outputs: Sequence[Any]) -> None:
    """The exporter sees only the forward half of an `autograd.Function`, whose gradient may be something else."""
    custom = require("torch.autograd.function", "torch").BackwardCFunction
    pending, seen = [x.grad_fn for x in outputs], set()
    while pending:
        if (step := pending.pop()) is None or step in seen:
            continue
        if isinstance(step, custom):
            raise ModelError(
                f"The module has a gradient of its own, {type(step).__name__}, which the exporter cannot see. "
                "Write it with plain operations, as in x + (x.round() - x).detach()."
            )
        seen.add(step)
        pending += [earlier for earlier, _ in step.next_functions]


def _tidy(source: Source) -> None:
    """Merge equal constants, and drop what no output needs. The exporter's own optimizer would merge parameters too."""
    first: dict[Any, str] = {}
    same: dict[str, str] = {}
    for node in source.nodes:
        node.inputs = [same.get(name, name) for name in node.inputs]
        if node.kind == "Constant" and (value := node.attributes.get("value")) is not None:
            same[node.outputs[0]] = first.setdefault((value.dtype, value.shape, value.tobytes()), node.outputs[0])
    needed, kept = set(source.outputs), []
    for node in reversed(source.nodes):
        if not node.outputs or not needed.isdisjoint(node.outputs):
            kept.append(node)
            needed.update(filter(None, node.inputs))
    source.nodes = kept[::-1]


def _unseen(function: Callable[..., Result], *arguments: Any) -> Result:
    """Call a function that records a net, out of sight of the user's contexts."""
    return contextvars.Context().run(function, *arguments)


def _has_shapes(source: Source) -> bool:
    """Whether the outputs' shapes follow from the free sizes. Not if only a few values fit, as before a flattening."""
    model = record_weights(source, {})
    try:
        record_nodes(model, source, declares=True)
        return all(blob.shape is not None for blob in model.net.external_outputs)
    except NetBuilderError:
        return False


def _require_same_results(source: Source, examples: Mapping[str, Any], expected: Mapping[str, Any]) -> None:
    """The trace is of one mode, so it cannot show where a module does something else in eval mode. The examples can."""
    model = ModelHelper("check")
    record_nodes(model, source)
    values = {**source.weights, **{name: examples[name].detach().numpy() for name in source.inputs}}
    for instruction in ex.instructions_of(model.net.Proto().op):
        values.update(ex.evaluate(instruction, values))
    for name, tensor in expected.items():
        got, want = values[name].astype(np.float64), tensor.detach().numpy().astype(np.float64)
        bound = _TOLERANCE * abs(want[np.isfinite(want)]).max(initial=1e-30)
        if not (got.shape == want.shape and np.allclose(got, want, 0, bound, equal_nan=True)):
            raise ModelError(
                f"{source.label} gives another {name!r} in eval mode than its trace does. If its forward looks at "
                "self.training, call eval() on it first, and then train() on its dropout and batch norm layers."
            )
