"""What a net costs for each sample, counted on the net that `export` would write."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from netbuilder.compression.channels import remove_dead_channels
from netbuilder.compression.folding import CONVOLUTIONS, FoldedNet, Stored, split_low_rank
from netbuilder.compression.links import CHANNEL_MASK, OVERRIDE, Link
from netbuilder.compression.subject import Data, Model, Outputs, Subject
from netbuilder.execution import Instruction

_KEEP_WIDTH = ("Relu", "MaxPool", "Flatten", "Reshape", "Transpose", "Dropout", "Copy", CHANNEL_MASK)
_COLUMNS = {
    "parameters": "parameters",
    "kept": "kept",
    "density": "density",
    "multiply_adds": "multiply-adds",
    "dense_multiply_adds": "with zeros",
    "activation_bits": "activation bits",
    "stored_bits": "stored bits",
}


@dataclass(frozen=True)
class Cost:
    """The cost of a layer, or of a net.

    Attributes:
        parameters: The values that it has without compression, running statistics included.
        kept: Those that remain once dead channels are removed and low-rank weights are factored.
        nonzeros: Those of them that are stored: all but the zeros of sparse weights.
        multiply_adds: For each sample, on hardware that skips zero weights.
        dense_multiply_adds: For each sample, on hardware that does not, such as a CPU.
        activation_bits: The input and the output of one sample.
        stored_bits: The values at their widths, and the places of sparse ones; before entropy coding.
    """

    parameters: int = 0
    kept: int = 0
    nonzeros: int = 0
    multiply_adds: int = 0
    dense_multiply_adds: int = 0
    activation_bits: int = 0
    stored_bits: int = 0

    @property
    def density(self) -> float:
        return self.nonzeros / self.parameters if self.parameters else 1.0

    def __add__(self, other: Cost) -> Cost:
        return Cost(*(a + b for a, b in zip(dataclasses.astuple(self), dataclasses.astuple(other), strict=True)))

    def to_dict(self) -> dict[str, float]:
        return {**dataclasses.asdict(self), "density": self.density}


@dataclass(frozen=True)
class Estimate:
    """The `Cost` of each layer that has parameters or multiplies matrices, by its output's name. Print it."""

    layers: Mapping[str, Cost]

    @property
    def total(self) -> Cost:
        return sum(self.layers.values(), Cost())

    def to_dict(self) -> dict[str, Any]:
        return {"layers": {name: cost.to_dict() for name, cost in self.layers.items()}, "total": self.total.to_dict()}

    def __str__(self) -> str:
        rows = [
            [name, *(format(getattr(cost, key), ".3f" if key == "density" else ",") for key in _COLUMNS)]
            for name, cost in [*self.layers.items(), ("total", self.total)]
        ]
        return table([["layer", *_COLUMNS.values()], *rows])


def table(rows: Sequence[Sequence[str]]) -> str:
    """Aligned columns: the first to the left, and the others to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]).rstrip() for row in rows
    )


def estimate(model: Model, data: Data | None = None, outputs: Outputs = None) -> Estimate:
    """Count parameters, multiply-adds, activation memory, density and stored bits, for each layer and in total.

    A channel that one layer has pruned costs nothing in those after it.

    Args:
        model: A `Trainer`, or a `ModelHelper`: with its parameters in the current workspace, or else its initial ones.
        data: A few rows of each input, for their shapes. A trainer that has seen data needs none.
        outputs: The blobs whose cost is wanted; by default, all that can be computed from `data`.
    """
    net, batch = Subject(model, may_initialize=True).folded(outputs, data)
    built = parameter_counts(net)
    split_low_rank(net)
    remove_dead_channels(net, batch)
    return Estimate({name: cost + Cost(built.get(name, 0)) for name, cost in _costs(net, batch).items()})


def _own_arrays(net: FoldedNet) -> Iterator[list[str]]:
    """For each operator, the parameters that it is the first to read."""
    seen: set[str] = set()
    for node in net.nodes:
        is_ours = node.op.type in (OVERRIDE, CHANNEL_MASK)
        names = [
            name for name in dict.fromkeys(node.op.input) if name in net.stored and name not in seen and not is_ours
        ]
        seen.update(names)
        yield names


def parameter_counts(net: FoldedNet) -> dict[str, int]:
    counts: dict[str, int] = {}
    for node, names in zip(net.nodes, _own_arrays(net), strict=True):
        counts[node.layer] = counts.get(node.layer, 0) + sum(net.stored[name].values.size for name in names)
    return counts


def _storage(array: Stored) -> Cost:
    size, dense_bits = int(np.count_nonzero(array.bits)), int(array.bits.sum(dtype=np.float64))
    is_nonzero = array.values != 0
    nonzeros = int(is_nonzero.sum())
    if array.values.ndim < 2 or nonzeros == size:
        return Cost(kept=size, nonzeros=size, stored_bits=dense_bits)
    # A bitmap, or the Elias-Fano code of the sorted indices.
    places = min(size, nonzeros * (2 + math.ceil(math.log2(size / max(nonzeros, 1)))))
    sparse_bits = int(array.bits[is_nonzero].sum(dtype=np.float64)) + places
    return Cost(kept=size, nonzeros=nonzeros, stored_bits=min(dense_bits, sparse_bits))


def _multiply_adds(step: Instruction, inputs: list[np.ndarray], y: np.ndarray, net: FoldedNet) -> tuple[float, int]:
    """For the whole batch: with zero weights skipped, and not."""
    if step.type in ("FC", *CONVOLUTIONS):
        per_result = inputs[1].size // max(1, y.shape[-1] if step.type == "FC" else len(inputs[1]))
        dense = y.size * per_result
    elif step.type == "FCTransposed":
        dense = inputs[0].size * y.shape[-1]
    elif step.type == "ConvTranspose":
        dense = inputs[0].size * inputs[1][0].size
    elif step.type == "MatMul":
        dense = inputs[0].size * y.shape[-1]
    elif step.type == "BatchMatMul":
        dense = y.size * inputs[0].shape[-2 if step.arguments.get("trans_a") and inputs[0].ndim > 1 else -1]
    else:
        return 0, 0
    is_weight = step.inputs[1] in net.stored and inputs[1].size
    return dense * np.count_nonzero(inputs[1]) / inputs[1].size if is_weight else dense, dense


def _costs(net: FoldedNet, batch: Mapping[str, np.ndarray]) -> dict[str, Cost]:
    rows = max(1, min((len(array) for array in batch.values() if array.ndim), default=1))
    costs: dict[str, Cost] = {}
    widths: dict[str, int] = {}
    results: dict[str, tuple[str, int]] = {}
    """The layer that last wrote a blob, and the blob's size."""

    def bits(name: str, array: Any) -> int:
        return array.size * widths.get(name, 8 * array.itemsize) // rows if isinstance(array, np.ndarray) else 0

    def add(layer: str, cost: Cost) -> None:
        costs[layer] = costs.get(layer, Cost()) + cost

    for (node, step, inputs, outputs), names in zip(net.trace(batch), _own_arrays(net), strict=True):
        source, target, y = step.inputs[0] if step.inputs else "", step.outputs[0], outputs[0]
        read = sum(bits(name, x) for name, x in zip(step.inputs, inputs, strict=True) if name not in net.stored)
        width = widths.get(source) if step.type in (*_KEEP_WIDTH, OVERRIDE) else None
        if link := Link.of(step):
            own = link.site(net.arrays).evaluate(lambda _, site, link=link: link.overrider.stored_bits(site), y)  # type: ignore[misc]
            width = min(int(own.max()), width or 8 * y.itemsize)
        widths.pop(target, None)
        widths.update({target: width} if width else {})

        sparse, dense = _multiply_adds(step, inputs, y, net)
        if names or dense:
            work = Cost(0, 0, 0, round(sparse / rows), dense // rows, read + bits(target, y))
            add(node.layer, sum((_storage(net.stored[name]) for name in names), work))
            results[target] = (node.layer, bits(target, y))
        elif link and source == target and source in results:
            layer, counted = results[source]
            add(layer, Cost(activation_bits=bits(target, y) - counted))
            results[target] = (layer, bits(target, y))
        elif step.type != CHANNEL_MASK:
            results.pop(target, None)
    return costs
