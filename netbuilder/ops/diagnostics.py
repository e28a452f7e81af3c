"""Operators that show, summarize and check a blob."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from netbuilder import graph as g
from netbuilder.errors import ArgumentError, DataError, ShapeError
from netbuilder.graph import Tensor
from netbuilder.limits import reserve
from netbuilder.ops.checks import host_check, require_at_least, require_floats
from netbuilder.ops.normalization import moments
from netbuilder.ops.registry import OpContext, operator
from netbuilder.ops.strings import as_text
from netbuilder.ops.uses import Use

_TYPE_NAMES = {"float32": "float", "float64": "double", "int32": "int", "int64": "long int", "object": "string"}
_DEFAULT_LIMIT = 1000


def _log(line: str, suffix: str, op: OpContext) -> None:
    """Add a line to the file that is named after the input. An operator's first line starts the file afresh."""
    path = op.state.get("path") or _log_path(suffix, op)
    try:
        if "path" not in op.state:
            Path(path).parent.mkdir(parents=True, exist_ok=True)
        with open(path, "ab" if "path" in op.state else "wb", buffering=0) as file:
            file.write((line + os.linesep).encode(errors="surrogateescape"))
    except OSError as error:
        raise ArgumentError(f"Cannot write {path}: {error.strerror}. Give ResetWorkspace another folder.") from error
    op.state["path"] = path


def _log_path(suffix: str, op: OpContext) -> str:
    folder = Path(op.folder).resolve()
    path = (folder / (op.inputs[0] + suffix)).resolve()
    if not path.is_relative_to(folder):
        raise ArgumentError(f"The file for the blob {op.inputs[0]!r} would lie outside the workspace's folder.")
    return str(path)


@operator("Print", outputs=0, host=True, differentiable=False, uses=Use.CONVERTED)
def print_(x: Any, *, to_file: bool = False, limit: int = 0, every_n: int = 1, op: OpContext) -> None:
    """Prints a blob to standard error, or with `to_file` to BLOB.log in the workspace's folder."""
    require_at_least(1, every_n=every_n)
    require_at_least(0, limit=limit)
    runs = op.state.get("runs", 0)
    op.state["runs"] = runs + 1
    if runs % every_n:
        return
    if isinstance(x, np.ndarray):
        kind, dims = _TYPE_NAMES.get(x.dtype.name, x.dtype.name), "".join(f"{size}," for size in x.shape)
        elements = ",".join(map(as_text, x.flat[: limit or _DEFAULT_LIMIT].tolist()))
        line = f"Tensor {op.inputs[0]} of type {kind}. Dims: ({dims}): {elements}"
    else:
        line = f"Blob {op.inputs[0]}: {x!r}"
    if to_file:
        _log(line, ".log", op)
    else:
        print(line, file=sys.stderr)


def _write_summary(summary: np.ndarray, *, op: OpContext) -> None:
    _log(" ".join(f"{value:g}" for value in summary.tolist()), ".summary", op)


@operator("Summarize", differentiable=False, to_file=_write_summary)
def summarize(x: Tensor, *, to_file: bool = False) -> Tensor:
    """The minimum, maximum, mean and standard deviation; with `to_file`, also written to BLOB.summary."""
    require_floats(x)
    if not x.size:
        raise ShapeError(f"There is nothing to summarize in the shape {x.shape}.")
    mean, variance = moments(x.astype(np.float64), range(x.ndim))
    deviation = g.sqrt(variance * x.size / (x.size - 1)) if x.size > 1 else g.zeros_like(variance)
    return g.concatenate([each.astype(x.dtype).reshape(1) for each in (x.min(), x.max(), mean, deviation)])


@operator("Assert", outputs=0, host=True, differentiable=False)
def assert_(x: np.ndarray, *, error_msg: str = "", op: OpContext) -> None:
    """Raises an error unless every element is true."""
    if x.dtype.kind not in "biu":
        raise ShapeError(f"The input must hold booleans or integers, not {x.dtype}.")
    if not x.all():
        raise DataError(f"Assert failed for element {np.argmin(x != 0)} of {op.inputs[0]!r}. {error_msg}".strip())


def _not_finite(blob: str) -> str:
    return f"{blob!r} has {{value}} at position {{index}}, where a finite number is needed."


@operator("EnforceFinite", outputs=0, host=True, differentiable=False)
def enforce_finite(x: np.ndarray, *, op: OpContext) -> None:
    """Raises an error if an element is NaN or infinite."""
    require_floats(x)
    host_check(np.isfinite(x), x, _not_finite(op.inputs[0]))


@operator("NanCheck", differentiable=(0,))
def nan_check(x: Tensor, *context: Tensor, op: OpContext) -> Tensor:
    """The first input, after a compiled check that it is finite. Its gradient is checked too."""
    y = g.check(x, g.isfinite(x), _not_finite(op.inputs[0]))
    return g.custom_gradient(y, [x], lambda dy: [g.check(dy, g.isfinite(dy), _not_finite(op.inputs[0] + "_grad"))])


def _counts(values: np.ndarray, edges: np.ndarray) -> np.ndarray:
    """How many values lie below the first edge, from each edge up to the next, and from the last one on."""
    require_floats(values)
    buckets = np.searchsorted(edges.astype(values.dtype), values.ravel(), side="right")
    return np.bincount(buckets, minlength=len(edges) + 1).astype(np.int64)


@operator("Histogram", host=True, differentiable=False)
def histogram(x: np.ndarray, *others: np.ndarray, bin_edges: Sequence[float]) -> np.ndarray:
    """How many elements of all inputs lie from each edge up to the next."""
    edges = np.array(bin_edges)
    if len(edges) < 2 or not (edges[1:] > edges[:-1]).all():
        raise ArgumentError(f"bin_edges must be two or more ascending numbers, not {list(bin_edges)}.")
    return np.sum([_counts(each, edges)[1:-1] for each in (x, *others)], axis=0)


@operator("AccumulateHistogram", outputs=2, host=True, differentiable=False)
def accumulate_histogram(
    x: np.ndarray, *, lower_bound: float = 0.0, upper_bound: float = 1.0, num_buckets: int = 1, op: OpContext
) -> tuple[np.ndarray, np.ndarray]:
    """The counts in equal buckets, with one more at each end; and their totals over all runs so far."""
    require_at_least(1, num_buckets=num_buckets)
    if not -np.inf < lower_bound < upper_bound < np.inf:
        raise ArgumentError(f"lower_bound must be below upper_bound, but they are {lower_bound} and {upper_bound}.")
    reserve(32 * num_buckets, "The histogram")
    counts = _counts(x, np.linspace(lower_bound, upper_bound, num_buckets + 1))
    op.state["totals"] = op.state.get("totals", 0) + counts
    return counts, op.state["totals"]
