"""Attention and recurrent layers. They follow PyTorch, and take sequences of the shape (batch, time, width)."""

from __future__ import annotations

from netbuilder.brew.dense import affine
from netbuilder.brew.layer import Blob, fresh_name, last_size, operand, output_name, parameter, record, uniform
from netbuilder.brew.registry import helper
from netbuilder.core import BlobReference
from netbuilder.errors import ModelError, whole_number
from netbuilder.model_helper import ModelHelper
from netbuilder.modeling.initializers import Fill
from netbuilder.modeling.parameter_info import ParameterTags as Tags
from netbuilder.ops.sequence_layers import CELLS


@helper
def attention(
    model: ModelHelper,
    x: Blob,
    name: Blob | None,
    heads: int,
    *,
    memory: Blob | None = None,
    kv_heads: int | None = None,
    causal: bool = False,
    mask: Blob | None = None,
    rope: bool = False,
    dropout: float = 0.0,
    bias: bool = True,
    dim_in: int | None = None,
    memory_dim: int | None = None,
    weight_init: Fill | None = None,
    bias_init: Fill | None = None,
) -> BlobReference:
    """Multi-head attention, from (batch, time, width) to the same shape.

    Args:
        memory: (batch, keys, any width), to take the keys and values from. By default it is `x`.
        kv_heads: Fewer heads for keys and values. Each serves a run of `heads / kv_heads` heads of queries.
        causal: Query i sees only the keys up to i.
        mask: (batch, keys), true for real tokens. A query with no key gives zeros before the output layer.
        rope: Rotary positions. They pair element i of a head with i + size / 2, at the base 10,000.
        dropout: The share of the attention weights that training zeroes.
        dim_in: The width of `x`, if it is not known; `memory_dim` is that of `memory`.

    The parameters are `<name>_q_w`, `_k_w`, `_v_w` and `_out_w`, and with `bias` their `_b`, each as in `linear`.

        x = x + brew.attention(model, x, "attention", heads=4, causal=True, mask=g.not_equal(tokens, 0))
    """
    name, x = output_name(model, name), operand(model, x)
    source = x if memory is None else operand(model, memory)
    masks = [] if mask is None else [operand(model, mask)]
    width = last_size(x, dim_in)
    source_width = width if memory is None else last_size(source, memory_dim, "memory_dim")
    heads = whole_number("heads", heads)
    kv_heads = heads if kv_heads is None else whole_number("kv_heads", kv_heads)
    if width % heads or heads % kv_heads:
        raise ModelError(
            f"In {str(name)!r}, heads ({heads}) must divide the width ({width}), and kv_heads ({kv_heads}) the heads."
        )
    starts, narrow = (bias, weight_init, bias_init), width // heads * kv_heads
    queries = affine(model, x, name + "_q", width, width, *starts)
    keys, values = (affine(model, source, name + part, source_width, narrow, *starts) for part in ("_k", "_v"))
    settings = {"heads": heads, "kv_heads": kv_heads, "causal": bool(causal), "rope": bool(rope), "dropout": dropout}
    inputs = [queries, keys, values, *masks]
    (mixed,) = record(model, "BrewAttention", inputs, fresh_name(model, name + "_heads"), **settings)
    return affine(model, mixed, name + "_out", width, width, *starts, output=name)


@helper
def lstm(
    model: ModelHelper,
    x: Blob,
    name: Blob | None,
    units: int,
    *,
    layers: int = 1,
    bidirectional: bool = False,
    lengths: Blob | None = None,
    dim_in: int | None = None,
    weight_init: Fill | None = None,
    bias_init: Fill | None = None,
) -> BlobReference:
    """An LSTM with PyTorch's equations, from (batch, time, width) to (batch, time, units). Its states start at zero.

    Args:
        layers: How many are stacked.
        bidirectional: Also go from the last step to the first. The result then has twice the units.
        lengths: (batch,). Each row ends at its length, also for the way back, and gives zeros after it.
        dim_in: The width of `x`, if it is not known.

    The parameters have PyTorch's names, shapes and start: `<name>_weight_ih_l0`, `_weight_hh_l0`, `_bias_ih_l0`,
    `_bias_hh_l0`, the same with `_reverse`, and so on for each layer.

        last = brew.lstm(model, x, "lstm", 128)[:, -1]
    """
    return _recurrent("lstm", model, x, name, units, layers, bidirectional, lengths, dim_in, weight_init, bias_init)


@helper
def gru(
    model: ModelHelper,
    x: Blob,
    name: Blob | None,
    units: int,
    *,
    layers: int = 1,
    bidirectional: bool = False,
    lengths: Blob | None = None,
    dim_in: int | None = None,
    weight_init: Fill | None = None,
    bias_init: Fill | None = None,
) -> BlobReference:
    """A GRU with PyTorch's equations. Its arguments and parameters are those of `lstm`."""
    return _recurrent("gru", model, x, name, units, layers, bidirectional, lengths, dim_in, weight_init, bias_init)


def _recurrent(
    cell: str,
    model: ModelHelper,
    x: Blob,
    name: Blob | None,
    units: int,
    layers: int,
    bidirectional: bool,
    lengths: Blob | None,
    dim_in: int | None,
    weight_init: Fill | None,
    bias_init: Fill | None,
) -> BlobReference:
    stem, x = output_name(model, name), operand(model, x)
    ends = [] if lengths is None else [operand(model, lengths)]
    width, units = last_size(x, dim_in), whole_number("units", units)
    gates, start = CELLS[cell].gates * units, uniform(units**-0.5)

    def one_way(x: BlobReference, width: int, place: str, output: Blob, reverse: bool = False) -> BlobReference:
        w_in, w_back = (
            parameter(model, stem + f"_weight_{side}_{place}", [gates, size], Tags.WEIGHT, start, weight_init, like=x)
            for side, size in (("ih", width), ("hh", units))
        )
        b_in, b_back = (
            parameter(model, stem + f"_bias_{side}_{place}", [gates], Tags.BIAS, start, bias_init, like=x)
            for side in ("ih", "hh")
        )
        (given,) = record(model, "FC", [x, w_in, b_in], fresh_name(model, stem + f"_gates_{place}"), axis=-1)
        inputs = [given, w_back, b_back, *ends]
        return record(model, "BrewRecurrence", inputs, fresh_name(model, output), cell=cell, reverse=reverse)[0]

    for layer in range(whole_number("layers", layers)):
        place = f"l{layer}"
        output = stem if layer == layers - 1 else stem + f"_{place}"
        if bidirectional:
            forward = one_way(x, width, place, stem + f"_{place}_forward")
            backward = one_way(x, width, place + "_reverse", stem + f"_{place}_reverse", reverse=True)
            (x,) = record(model, "Concat", [forward, backward], fresh_name(model, output), axis=2)
        else:
            x = one_way(x, width, place, output)
        width = 2 * units if bidirectional else units
    return x
