"""Caffe2's quantized tables, for inference: each row holds its codes, then its own scale and offset.

Scale and offset are float32 after codes of 8 bits, and float16 after narrower ones. These operators run on the host.
"""

from __future__ import annotations

import re

import numpy as np

from netbuilder.errors import ShapeError
from netbuilder.ops.checks import (
    host_check,
    host_indices,
    host_lengths,
    integers,
    require_floats,
    require_rank,
    require_shape,
)
from netbuilder.ops.registry import OpContext, operator

_WIDTHS = (8, 4, 2)
_PRUNED = -1


def _format(op: OpContext) -> tuple[int, np.dtype, np.ndarray]:
    """The bits of a code, the type of scale and offset, and where the codes of one byte start."""
    bits = int(re.findall(r"\d", op.type)[0])
    return bits, np.dtype("<f4" if bits == 8 else "<f2"), np.arange(0, 8, bits, dtype=np.uint8)


@operator(*(f"FloatToFused{bits}BitRowwiseQuantized" for bits in _WIDTHS), host=True, differentiable=False)
def quantize_rows(x: np.ndarray, *, op: OpContext) -> np.ndarray:
    """Rounds each row to even steps between its minimum and maximum, and packs it into bytes."""
    bits, trailer, shifts = _format(op)
    require_floats(x)
    require_rank(x, "The table", 1)
    if not x.shape[-1] or x.shape[-1] % len(shifts):
        raise ShapeError(f"Rows of {x.shape[-1]} element(s) do not fill bytes with codes of {bits} bits.")
    message = f"{op.inputs[0]!r} has {{value}} at position {{index}}, which is too large to quantize."
    host_check(abs(x.astype(np.float64)) <= np.finfo(trailer).max / 2, x, message)
    x, top = x.astype(np.float32), np.float32(2**bits - 1)
    offset = x.min(-1, keepdims=True).astype(trailer)
    scale = ((x.max(-1, keepdims=True) - offset) / top).astype(trailer)
    step = np.where(scale == 0, np.float32(1), scale)
    codes = np.clip(np.rint((x - offset) / step), 0, top).astype(np.uint8)
    packed = (codes.reshape(*x.shape[:-1], x.shape[-1] // len(shifts), len(shifts)) << shifts).sum(-1, dtype=np.uint8)
    ends = np.concatenate([scale if bits == 8 else step, offset], -1).astype(trailer)
    return np.concatenate([packed, np.ascontiguousarray(ends).view(np.uint8)], -1)


@operator(*(f"Fused{bits}BitRowwiseQuantizedToFloat" for bits in _WIDTHS), host=True, differentiable=False)
def dequantize_rows(table: np.ndarray, *, op: OpContext) -> np.ndarray:
    """The floats that a quantized table stands for."""
    bits, trailer, shifts = _format(op)
    require_rank(table, "The table", 1)
    width = table.shape[-1] - 2 * trailer.itemsize
    if table.dtype != np.uint8 or width < 1:
        raise ShapeError(f"A quantized table is uint8, with more than {2 * trailer.itemsize} bytes in each row.")
    ends = np.ascontiguousarray(table[..., width:]).view(trailer).astype(np.float32)
    codes = (table[..., :width, None] >> shifts) & np.uint8(2**bits - 1)
    with np.errstate(all="ignore"):
        return codes.reshape(*table.shape[:-1], width * len(shifts)) * ends[..., :1] + ends[..., 1:]


@operator("GatherFused8BitRowwise", host=True, differentiable=False)
def gather_quantized(table: np.ndarray, indices: np.ndarray, *, op: OpContext) -> np.ndarray:
    """The rows of a quantized table that the indices name, as floats."""
    require_rank(table, "The table", 2, 2)
    require_rank(indices, "The indices", 1, 1)
    return dequantize_rows(table[host_indices(indices, len(table), op.inputs[1])], op=op)


def _bag_sums(rows: np.ndarray, lengths: np.ndarray, op: OpContext) -> np.ndarray:
    lengths = host_lengths(lengths, op.inputs[2], len(rows))
    sums = np.zeros((len(lengths), rows.shape[1]), np.float32)
    np.add.at(sums, np.repeat(np.arange(len(lengths)), lengths), rows)
    return sums / np.maximum(lengths, 1).astype(np.float32)[:, None] if "Mean" in op.type else sums


@operator(
    *(f"SparseLengths{kind}Fused{bits}BitRowwise" for kind in ("Sum", "Mean") for bits in _WIDTHS),
    host=True,
    differentiable=False,
    bags=(1,),
)
def quantized_bags(table: np.ndarray, indices: np.ndarray, lengths: np.ndarray, *, op: OpContext) -> np.ndarray:
    """The sum or the mean of each bag of a quantized table's rows."""
    return _bag_sums(gather_quantized(table, indices, op=op), lengths, op)


@operator(*(f"SparseLengthsSum{bits}BitRowwiseSparse" for bits in _WIDTHS), host=True, differentiable=False, bags=(1,))
def pruned_quantized_bags(
    table: np.ndarray, indices: np.ndarray, lengths: np.ndarray, mapping: np.ndarray, *, op: OpContext
) -> np.ndarray:
    """The sum of each bag of a quantized table, whose last input gives each id's row, or -1 if it was pruned."""
    require_rank(indices, "The indices", 1, 1)
    require_shape(mapping, "The mapping", [mapping.size])
    places = integers(mapping, "The values of the mapping")[host_indices(indices, mapping.size, op.inputs[1])]
    kept = gather_quantized(table, places[places != _PRUNED], op=op)
    rows = np.zeros((len(places), kept.shape[1]), np.float32)
    rows[places != _PRUNED] = kept
    return _bag_sums(rows, lengths, op)
