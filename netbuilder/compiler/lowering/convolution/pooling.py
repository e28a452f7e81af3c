"""Lowers pooling: lists the links of each window, and keeps the winners of max pooling."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from netbuilder.compiler.emitter import Emitter, lowers
from netbuilder.compiler.lowering.blocking import round_up
from netbuilder.compiler.lowering.convolution.pieces import (
    in_three_axes,
    pixels_of,
    table,
)
from netbuilder.compiler.program import claims
from netbuilder.compiler.simplify import Simplifier, rewrites
from netbuilder.compiler.strided import dense_strides
from netbuilder.graph.blocks import Result
from netbuilder.graph.tensor import Primitive, Shape, Tensor
from netbuilder.graph.windows import Pool, PoolGradient, Window
from netbuilder.kernels.pooling import WindowMaxima, WindowSums
from netbuilder.kernels.values import I32

_CYCLES_PER_LINK = 4
_UNITS_PER_SHARE = 16


@dataclass(frozen=True)
class MaxPool(Primitive):
    """Two results: the maxima, and which tap won. The gradient reads the winners, and not the far larger input."""

    window: Window


def _max_pool(s: Simplifier, x: Tensor, window: Window, shape: Shape) -> list[Tensor]:
    both = s.make(MaxPool(window), [x], (), np.dtype(object))
    return [s.make(Result(position), [both], shape, dtype) for position, dtype in enumerate((x.dtype, I32))]


@rewrites(Pool)
def _rewrite_pool(s: Simplifier, node: Tensor, inputs: list[Tensor]) -> Tensor:
    assert isinstance(node.primitive, Pool)
    if node.primitive.kind != "max":
        return s.product(node, inputs)
    if not inputs[0].size:
        return s.full(node.shape, -np.inf, node.dtype)
    return _max_pool(s, inputs[0], node.primitive.window, node.shape)[0]


@rewrites(PoolGradient)
def _rewrite_pool_gradient(s: Simplifier, node: Tensor, inputs: list[Tensor]) -> Tensor:
    assert isinstance(node.primitive, PoolGradient)
    if node.primitive.kind == "max":
        dy, x, _ = inputs
        inputs = [dy, _max_pool(s, x, node.primitive.window, dy.shape)[1]]
    return s.product(node, inputs)


def _meetings(window: Window, axis: int, inputs: int, outputs: int) -> np.ndarray:
    """A row of (output, tap, input) for each time that a window meets the image along one axis."""
    output, tap = np.indices((outputs, window.kernel[axis])).reshape(2, -1)
    position = output * window.strides[axis] + tap * window.dilations[axis] - window.pads[axis][0]
    return np.stack([output, tap, position], axis=1)[(position >= 0) & (position < inputs)]


def _walk(e: Emitter, window: Window, source: Tensor, shape: Shape, is_reversed: bool) -> dict[str, Any]:
    """The arguments of a walk over an image of `shape`, whose windows lie in `source`."""
    window, sizes, source_sizes = in_three_axes(window), pixels_of(shape)[1:], pixels_of(source.shape)[1:]
    image_stride, *strides, _ = dense_strides((shape[0], *source_sizes, shape[-1]))
    arguments: dict[str, Any] = {f"size.{axis}": size for axis, size in enumerate(sizes)}
    *outer, along = (
        _meetings(window, axis, size, other)[:, ::-1] if is_reversed else _meetings(window, axis, other, size)
        for axis, (size, other) in enumerate(zip(sizes, source_sizes, strict=True))
    )
    for axis, meetings in enumerate(outer):
        here, tap, there = meetings[np.argsort(meetings[:, 0], kind="stable")].T
        links = np.stack([there * strides[axis], tap * dense_strides(window.kernel)[axis]], axis=1)
        arguments[f"links.{axis}"] = table(e.program, links)
        arguments[f"bounds.{axis}"] = table(e.program, np.searchsorted(here, np.arange(sizes[axis] + 1)))
    sweeps = np.zeros((window.kernel[2], 3), int)
    taps, firsts, counts = np.unique(along[:, 1], return_index=True, return_counts=True)
    sweeps[taps] = np.stack([along[firsts, 0], along[firsts, 2] * strides[2], counts], axis=1)
    x_step, source_step = (window.strides[2], 1) if is_reversed else (1, window.strides[2])
    return {
        **arguments,
        "sweeps": table(e.program, sweeps),
        "sweep_count": len(sweeps),
        "x_step": x_step,
        "source_step": source_step * strides[2],
        "source": e.dense(source).address,
        "image_stride": image_stride,
        "channels": shape[-1],
        "pitch": round_up(shape[-1], e.program.target.lanes(source.dtype.itemsize)),
    }


def _cycles(e: Emitter, window: Window, outputs: Shape) -> float:
    vectors = math.prod(outputs[:-1]) * (1 + outputs[-1] // e.program.target.lanes())
    return vectors * math.prod(window.kernel) * _CYCLES_PER_LINK


def _claims_on_lines(e: Emitter, lines: int, cycles: float) -> dict[str, Any]:
    shares = min(lines, e.program.shares(cycles))
    return {"lines": lines, **claims(min(lines, shares * _UNITS_PER_SHARE), shares)}


def _emit_sums(e: Emitter, node: Tensor, window: Window, terms: str, is_reversed: bool) -> None:
    source, *other = node.inputs
    width, itemsize = node.shape[-2], node.dtype.itemsize
    lines = math.prod(node.shape[:-2])
    outputs = source if is_reversed else node
    arguments = _walk(e, window, source, node.shape, is_reversed)
    cycles = _cycles(e, window, outputs.shape)
    arguments.update(_claims_on_lines(e, lines, cycles), other=e.dense(other[0]).address if other else 0)
    e.program.emit(
        WindowSums(node.dtype, terms),
        {**arguments, "epilogue": e.column_epilogue(node, lines)[0]},
        units=arguments["shares"],
        cycles=cycles,
        scratch_bytes=width * arguments["pitch"] * itemsize,
        flops=outputs.size * math.prod(window.kernel),
        traffic=itemsize * sum(x.size for x in (node, *node.inputs)),
    )


@lowers(Pool, has_epilogue=True, totals_columns=True)
def _sum_pool(e: Emitter, node: Tensor, pool: Pool) -> None:
    _emit_sums(e, node, pool.window, "plain", is_reversed=False)


@lowers(PoolGradient, has_epilogue=True, totals_columns=True)
def _pool_gradient(e: Emitter, node: Tensor, pool: PoolGradient) -> None:
    _emit_sums(e, node, pool.window, "winners" if pool.kind == "max" else "plain", is_reversed=True)


@lowers(MaxPool)
def _lower_max_pool(e: Emitter, node: Tensor, pool: MaxPool) -> None:
    (x,) = node.inputs
    shape = (x.shape[0], *pool.window.output_space(x.shape), x.shape[-1])
    maxima, winners = e.result(node, 0) or e.program.temporary(shape, x.dtype), e.result(node, 1)
    arguments = _walk(e, pool.window, x, shape, is_reversed=False)
    cycles = _cycles(e, pool.window, shape)
    arguments.update(_claims_on_lines(e, math.prod(shape[:-2]), cycles))
    e.program.emit(
        WindowMaxima(x.dtype, winners is not None),
        {**arguments, "maxima": maxima.address, "winners": winners.address if winners else 0},
        units=arguments["shares"],
        cycles=cycles,
        scratch_bytes=shape[-2] * arguments["pitch"] * (x.dtype.itemsize + I32.itemsize),
        flops=maxima.size * math.prod(pool.window.kernel),
        traffic=x.dtype.itemsize * (x.size + maxima.size) + (4 * maxima.size if winners else 0),
    )
