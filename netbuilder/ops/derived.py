"""How a derived gradient operator is recorded, and the operators that combine sparse gradients.

`XGradient` reads the inputs of X, its outputs, and the gradients of those outputs that have one. It carries the
arguments of X and a `Derivation`, and writes one gradient for each wanted input.
"""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from netbuilder import graph as g
from netbuilder.errors import ArgumentError
from netbuilder.graph import Tensor
from netbuilder.ops.registry import operator

SUFFIX = "Gradient"
SEED_SUFFIX = "_autogen_grad"
_PREFIX = "derived_"

MAIN_OUTPUT = {
    **dict.fromkeys(("Concat", "DepthConcat", "Reshape", "Dropout", "BooleanMask", "SparseToDenseMask"), 0),
    **dict.fromkeys(("GroupNorm", "InstanceNorm", "LRN", "LayerNorm", "RMSNorm", "SpatialBN"), 0),
    **dict.fromkeys(("AddPadding", "PackSegments", "RemovePadding"), 0),
    **dict.fromkeys(("FlexibleTopK", "LengthsTopK", "MaxPoolWithIndex", "TopK"), 0),
    **dict.fromkeys(("SoftmaxWithLoss", "SpatialSoftmaxWithLoss"), 1),
}
"""Operators of which Caffe2 reads only this output's gradient. Scripts name gradients of the others, and feed none."""


@dataclass(frozen=True)
class Derivation:
    """What a gradient operator knows of its forward operator."""

    inputs: int
    outputs: int
    seeded: tuple[int, ...]
    """The outputs that have a gradient."""
    wanted: tuple[int, ...]
    """The inputs that get one."""
    sparse: tuple[int, ...] = ()
    """Those of them that get only the values of a `GradientSlice`."""
    later_twins: int = 0
    """How many later operators had the same type, inputs and outputs, as an in-place Relu used twice has."""
    overwritten: int = 0
    """1 if an input no longer held its value when the forward pass ended."""

    def to_arguments(self) -> dict[str, Any]:
        return {_PREFIX + name: value for name, value in vars(self).items() if value or name == "inputs"}

    @classmethod
    def split(cls, arguments: Mapping[str, Any], inputs: int, outputs: int) -> tuple[Derivation, dict[str, Any]]:
        """The derivation and the other arguments of a gradient operator with so many inputs and outputs."""
        own: dict[str, Any] = {
            name.removeprefix(_PREFIX): tuple(value) if isinstance(value, list) else value
            for name, value in arguments.items()
            if name.startswith(_PREFIX)
        }
        with contextlib.suppress(TypeError):
            found = cls(**own)
            if (found.inputs + found.outputs + len(found.seeded), len(found.wanted)) == (inputs, outputs):
                return found, {name: value for name, value in arguments.items() if not name.startswith(_PREFIX)}
        raise ArgumentError("its blobs no longer match its forward operator. Add the gradient operators again")


@operator("ZerosLike", differentiable=False)
def zeros_like(x: Tensor) -> Tensor:
    """Zeros of the shape and type of `x`: the gradient that ZeroGradient gives it."""
    return g.zeros_like(x)


@operator("DensifyGradientSlice", differentiable=False, ragged=(0, 1))
def densify_gradient_slice(indices: Tensor, values: Tensor, table: Tensor) -> Tensor:
    """The dense form of a sparse gradient of `table`."""
    return g.scatter(g.zeros_like(table), indices, values.astype(table.dtype))


@operator("ConcatGradientSlices", outputs=2, differentiable=False)
def concat_gradient_slices(*indices_then_values: Tensor) -> tuple[Tensor, Tensor]:
    """One sparse gradient that holds the rows of several. Indices of unlike shapes are flattened first."""
    half = len(indices_then_values) // 2
    indices, values = list(indices_then_values[:half]), list(indices_then_values[half:])
    if any(not x.ndim or x.shape[1:] != indices[0].shape[1:] for x in indices):
        values = [v.reshape(x.size, *v.shape[x.ndim :]) for x, v in zip(indices, values, strict=True)]
        indices = [x.reshape(x.size) for x in indices]
    widest = np.result_type(*(x.dtype for x in indices))
    return g.concatenate([x.astype(widest) for x in indices]), g.concatenate(values)
