"""Runs PyTorch's exporter on a module. It imports torch."""

from __future__ import annotations

import contextlib
import logging
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from netbuilder.errors import ArgumentError, ModelError, did_you_mean
from netbuilder.interop.source import OWN_DOMAIN, Input, Node, Source
from netbuilder.interop.torch_calls import OPSET, KeepTraining, node
from netbuilder.interop.torch_sizes import SizeConditions


def tensors_in(result: Any, name: str = "") -> dict[str, Tensor]:
    """The tensors that a module returned, by their keys or places. Other objects, such as a cache, are left out."""
    if isinstance(result, Tensor):
        return {name or "output": result}
    if isinstance(result, tuple) and hasattr(result, "_asdict"):
        result = result._asdict()
    if isinstance(result, Mapping):
        parts = {f"{name}_{key}" if name else str(key): each for key, each in result.items()}
    elif isinstance(result, list | tuple):
        parts = {f"{name or 'output'}_{place}": each for place, each in enumerate(result)}
    else:
        return {}
    return {key: x for stem, each in parts.items() for key, x in tensors_in(each, stem).items()}


def chosen_outputs(result: Any, wanted: Sequence[str] | None) -> dict[str, str]:
    """From the blob of each output to its key among `tensors_in(result)`. Names pick by key, or else go in order."""
    keys = list(tensors_in(result))
    if not keys:
        raise ModelError(f"The module returns a {type(result).__name__}, and no tensor. Wrap it in one that does.")
    if wanted is None or set(wanted) <= set(keys):
        return {name: name for name in wanted or keys}
    unknown = [name for name in wanted if name not in keys]
    has_keys = isinstance(result, Mapping) or hasattr(result, "_asdict")
    if len(wanted) > len(keys) or (has_keys and not len(unknown) == len(wanted) == len(keys)):
        hint = did_you_mean(unknown[0], keys)
        raise ArgumentError(f"outputs names {unknown[0]!r}, but the module returns {', '.join(keys)}.{hint}")
    return dict(zip(wanted, keys, strict=False))


@contextlib.contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    """In eval mode. Afterwards, each part has its own mode again."""
    modes = {part: part.training for part in module.modules()}
    try:
        for part in modes:
            part.training = False
        yield
    finally:
        for part, mode in modes.items():
            part.training = mode


def _in_both_modes(layer: nn.Module, args: Any, kwargs: Any, result: Any) -> Any:
    if not isinstance(result, Tensor):
        return None
    with evaluating(layer):
        other = layer.forward(*args, **kwargs)
    return node(f"{OWN_DOMAIN}::WhileTraining", [result, other], result.shape)


def _is_noise(layer: nn.Module) -> bool:
    """Whether it is a layer without state that looks at its mode, as stochastic depth does. ONNX has plain dropout."""
    is_bare = not [*layer.children(), *layer.parameters(), *layer.buffers()]
    code = getattr(layer.forward, "__code__", None)
    return is_bare and type(layer) is not nn.Dropout and code is not None and "training" in code.co_names


class _Traced(nn.Module):
    """Holds the module, so that the exporter finds its parameters, and calls it through `call`."""

    def __init__(self, module: nn.Module, call: Callable[[Sequence[Tensor]], list[Tensor]]) -> None:
        super().__init__()
        self.module, self.call = module, call

    def forward(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        return self.call(tensors)


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """The exporter's remarks are about its own workings, and nothing that the user could act on."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logger.setLevel(level)


def trace(module: nn.Module, examples: Mapping[str, Any], outputs: Mapping[str, str]) -> Source:
    """The module's graph, which reads its parameters and buffers under their own names, and has no copy of them."""
    tensors = {name: x.detach().clone() for name, x in examples.items() if isinstance(x, Tensor)}
    conditions = SizeConditions(tensors)

    def call(symbolic: Sequence[Tensor]) -> list[Tensor]:
        inputs = dict(zip(tensors, symbolic, strict=True))
        with contextlib.ExitStack() as hooks, conditions.watching(inputs):
            for layer in module.modules():
                if layer.training and _is_noise(layer):
                    hooks.enter_context(layer.register_forward_hook(_in_both_modes, with_kwargs=True))
            with KeepTraining():
                result = tensors_in(module(**{**examples, **inputs}))
        return [result[key] for key in outputs.values()]

    traced = _Traced(module, call)
    free = [dict.fromkeys(range(x.ndim), torch.export.Dim.AUTO) for x in tensors.values()]
    try:
        with _quietly(), torch.enable_grad():
            arguments = (list(tensors.values()),)
            program: Any = torch.onnx.export(
                traced, arguments, dynamic_shapes=(free,), opset_version=OPSET, optimize=False, verbose=False
            )
    except torch.onnx.OnnxExporterError as error:
        raise _failure(module, error) from error
    signature = program.exported_program.graph_signature
    changed = [*signature.buffers_to_mutate.values(), *signature.parameters_to_mutate.values()]
    if changed := [name.removeprefix("module.") for name in changed if not name.endswith("num_batches_tracked")]:
        raise ModelError(
            f"The module changes {changed[0]!r} as it runs, which is not supported. Call eval() on its layer."
        )

    own = {id(x): name for name, x in (*module.named_buffers(), *module.named_parameters())}
    every = (*traced.named_buffers(remove_duplicate=False), *traced.named_parameters(remove_duplicate=False))
    names = {name: own[id(x)] for name, x in every}
    for name in names:
        program.model.graph.initializers.pop(name, None)
    source = Source.of(program.model_proto, f"The module {type(module).__name__}")
    _rename(source, names | dict(zip(source.inputs, tensors, strict=True)), list(outputs))
    source.name = type(module).__name__
    sizes = conditions.declared(program.exported_program.range_constraints)
    source.inputs = {name: Input(x.type_number, sizes[name]) for name, x in source.inputs.items()}
    source.nodes[:0] = conditions.nodes()
    return source


def _failure(module: nn.Module, error: Exception) -> ModelError:
    cause: BaseException = error
    while cause.__cause__ is not None and not isinstance(cause, ModelError):
        cause = cause.__cause__
    if isinstance(cause, ModelError):
        return cause
    reason = f"{type(cause).__name__}: {str(cause).strip().partition(chr(10))[0]:.300}".rstrip(".")
    hint = "Write that part with other operations."
    if "DataDependent" in reason:
        hint = "Its forward must not branch on the values in a tensor."
        hint += " If it does so only in training mode, call eval() on it first." if module.training else ""
    return ModelError(f"PyTorch's exporter cannot trace the module {type(module).__name__}: {reason}. {hint}")


def _rename(source: Source, given: Mapping[str, str], outputs: Sequence[str]) -> None:
    """Each value in between is named after its layer, so that it takes no name that the user might choose."""
    names = {"": "", **{name: f"/{name}" for name in source.weights}, **given}
    for each in source.nodes:
        scopes = each.notes.get("pkg.torch.onnx.name_scopes", "").split("'")[1::2]
        layer = scopes[-2].removeprefix("module").removeprefix(".") if len(scopes) > 1 else ""
        names.update({name: f"{layer}/{name}" for name in each.outputs if name})
    copies = []
    for value, name in zip(source.outputs, outputs, strict=True):
        if value in given or value in source.weights or names[value] in outputs:
            copies.append(Node("Identity", [names[value]], [name]))
        else:
            names[value] = name
    for each in source.nodes:
        each.inputs, each.outputs = [names[x] for x in each.inputs], [names[x] for x in each.outputs]
    source.nodes += copies
    source.weights = {names[name]: array for name, array in source.weights.items()}
    source.inputs = {names[name]: value for name, value in source.inputs.items()}
    source.outputs = list(outputs)
