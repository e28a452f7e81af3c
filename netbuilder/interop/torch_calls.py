"""What PyTorch's exporter would lose of a module's training, kept as nodes of their own. It imports torch.

The exporter is made for inference. It drops `detach`, `no_grad`, an embedding's padding row and attention's dropout,
and it fixes the length of a recurrent layer. All other calls go to the exporter as they are.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode, redispatch_function
from torch.utils import _pytree as pytree

from netbuilder.errors import ModelError
from netbuilder.interop.source import OWN_DOMAIN

OPSET = 21


def node(kind: str, inputs: Sequence[Tensor | None], shape: Sequence[Any], **attributes: Any) -> Tensor:
    """A node of the exported graph, whose result has the type of the first input."""
    assert inputs[0] is not None
    version = 1 if "::" in kind else OPSET
    return torch.onnx.ops.symbolic(kind, inputs, attributes, dtype=inputs[0].dtype, shape=shape, version=version)


def _stopped(x: Tensor) -> Tensor:
    return node(f"{OWN_DOMAIN}::StopGradient", [x], x.shape).detach() if x.is_floating_point() else x


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
    if input.ndim < 2 or weight.ndim != 2 or (bias is not None and bias.shape != weight.shape[:1]):
        return None
    torch._check(input.shape[-1] == weight.shape[1])
    inputs = [input, weight] if bias is None else [input, weight, bias]
    return node(f"{OWN_DOMAIN}::FC", inputs, [*input.shape[:-1], weight.shape[0]], axis=input.ndim - 1)


def _embedding(
    input: Tensor, weight: Tensor, padding_idx: int | None = None, scale_grad_by_freq: bool = False, **rest: Any
) -> Tensor:
    if scale_grad_by_freq or rest.get("max_norm") is not None:
        raise ModelError("An embedding with max_norm or scale_grad_by_freq is not supported. Leave them out.")
    rows = functional.embedding(input, weight)
    if padding_idx is None:
        return rows
    return torch.where((input == padding_idx % weight.shape[0])[..., None], _stopped(rows), rows)


def _embedding_bag(input: Tensor, weight: Tensor, offsets: Tensor | None = None, **options: Any) -> Tensor | None:
    """The exporter would write a loop over the bags."""
    if options["mode"] == "max":
        return None
    ids, padding, factors = input.flatten(), options["padding_idx"], options["per_sample_weights"]
    counted = torch.ones_like(ids, dtype=weight.dtype) if padding is None else (ids != padding).to(weight.dtype)
    rows = _embedding(ids, weight, **options) * (counted if factors is None else counted * factors.flatten())[:, None]

    def by_bag(x: Tensor) -> Tensor:
        if input.ndim == 2 or offsets is None:
            return x.reshape(*input.shape, x.shape[1]).sum(1)
        bags = (torch.arange(ids.shape[0])[:, None] >= offsets).sum(1) - 1
        sums = x.new_zeros(offsets.shape[0], x.shape[1]).index_add(0, bags, x)
        return sums[:-1] if options["include_last_offset"] else sums

    return by_bag(rows) if options["mode"] == "sum" else by_bag(rows) / by_bag(counted[:, None]).clamp(min=1)


def _batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor | None:
    if running_mean is None or running_var is None:
        return None
    torch._check(input.shape[1] == running_mean.shape[0])
    scale = torch.ones_like(running_mean) if weight is None else weight
    shift = torch.zeros_like(running_mean) if bias is None else bias
    settings = {"is_test": int(not training), "epsilon": eps, "momentum": 1.0 - momentum}
    return node(f"{OWN_DOMAIN}::SpatialBN", [input, scale, shift, running_mean, running_var], input.shape, **settings)


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    outer = torch.broadcast_shapes(*(x.shape[:-3] for x in (query, key, value)))
    shape = [*outer, *query.shape[-3:-1], value.shape[-1]]
    settings = {"is_causal": int(is_causal), "dropout": float(dropout_p)} | ({} if scale is None else {"scale": scale})

    def by_heads(x: Tensor) -> Tensor:
        if x.ndim == 4 and len(outer) == 1:
            return x.expand(*outer, -1, -1, -1) if x is not attn_mask else x
        x = x[(None,) * (3 - x.ndim)]
        return x.expand(*outer, -1, -1, -1).reshape(-1, *x.shape[-3:]) if outer else x[None]

    inputs = [by_heads(x) for x in (query, key, value)]
    if attn_mask is not None:
        mask = attn_mask if len(outer) == 1 else by_heads(attn_mask)
        inputs.append(mask.expand(*mask.shape[:-1], key.shape[-2]))
    y = node("Attention", inputs, [*inputs[0].shape[:-1], value.shape[-1]], **settings)
    return y if len(shape) == 4 else y.reshape(shape)


def _interpolate(input: Tensor, size: Any = None, mode: str = "nearest", **rest: Any) -> Tensor | None:
    """ONNX divides by new / old where PyTorch multiplies by old / new, and the two round to different pixels."""
    if size is None or mode != "nearest":
        return None
    for axis, new in enumerate(size if isinstance(size, Sequence) else [size] * (input.ndim - 2), 2):
        old = input.shape[axis]
        step = torch.full((), old, dtype=torch.float32) / torch.full((), new, dtype=torch.float32)
        input = input.index_select(axis, (torch.arange(new, dtype=torch.float32) * step).long().clamp(max=old - 1))
    return input


def _recurrent(kind: str, gates: Sequence[int], activation: str = "") -> Callable[..., Any]:
    """`gates` has PyTorch's place for each of ONNX's gates."""

    def call(input: Tensor, state: Any, weights: Any, has_bias: Any, *settings: Any) -> tuple[Tensor, ...] | None:
        states = list(state) if isinstance(state, tuple | list) else [state]
        if not isinstance(has_bias, bool) or states[0].shape[-1] != states[-1].shape[-1]:
            return None  # A packed sequence, or a projection.
        torch._check(input.shape[-1] == weights[0].shape[1])
        layers, dropout, training, bidirectional, batch_first = settings
        ways, each, units = 1 + bidirectional, 4 if has_bias else 2, states[0].shape[-1]
        attributes: dict[str, Any] = {"hidden_size": units, "direction": "bidirectional" if ways > 1 else "forward"}
        attributes |= {"activations": [activation] * ways} if activation else {}
        attributes |= {"linear_before_reset": 1} if kind == "GRU" else {}

        def stacked(layer: int, place: int) -> Tensor:
            own = torch.stack(weights[layer * ways * each + place : (layer + 1) * ways * each : each])
            return torch.cat([own[:, gate * units : (gate + 1) * units] for gate in gates], 1)

        x, finals = input.transpose(0, 1) if batch_first else input, []
        for layer in range(layers):
            bias = torch.cat([stacked(layer, 2), stacked(layer, 3)], 1) if has_bias else None
            first = [s[layer * ways : (layer + 1) * ways] for s in states]
            x = functional.dropout(x, dropout, training) if layer else x
            y, *last = torch.onnx.ops.symbolic_multi_out(
                kind,
                [x, stacked(layer, 0), stacked(layer, 1), bias, None, *first],
                attributes,
                dtypes=[x.dtype] * (1 + len(first)),
                shapes=[[x.shape[0], ways, x.shape[1], units], *(s.shape for s in first)],
                version=OPSET,
            )
            x = y.transpose(1, 2).reshape(x.shape[0], x.shape[1], ways * units)
            finals.append(last)
        return x.transpose(0, 1) if batch_first else x, *map(torch.cat, zip(*finals, strict=True))

    return call


_CALLS: Mapping[Any, Callable[..., Any]] = {
    Tensor.detach: _stopped,
    Tensor.data.__get__: _stopped,  # type: ignore[attr-defined, unused-ignore]
    torch.detach: _stopped,
    functional.linear: _linear,
    functional.embedding: _embedding,
    functional.embedding_bag: _embedding_bag,
    functional.batch_norm: _batch_norm,
    functional.interpolate: _interpolate,
    functional.scaled_dot_product_attention: _attention,
    torch.lstm: _recurrent("LSTM", (0, 3, 1, 2)),
    torch.gru: _recurrent("GRU", (1, 0, 2)),
    torch.rnn_tanh: _recurrent("RNN", (0,), "Tanh"),
    torch.rnn_relu: _recurrent("RNN", (0,), "Relu"),
}


class KeepTraining(TorchFunctionMode):
    """While it is open, the calls above are traced as nodes that train as they do."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is functional.multi_head_attention_forward:
            with self:
                return redispatch_function(func, types, args, kwargs)
        result = _CALLS[func](*args, **kwargs) if func in _CALLS else None
        result = func(*args, **kwargs) if result is None else result
        if torch.is_grad_enabled():
            return result
        given = [x for x in pytree.tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
        if any(x.requires_grad for x in given) and not any(x is result for x in given):
            return pytree.tree_map_only(Tensor, _stopped, result)
        return result
