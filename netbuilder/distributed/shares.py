"""A worker's share of a batch, weighted so that the workers' results add up to those of the whole batch.

Each worker's loss is made an estimate of the whole batch's: a mean over rows is one already, and a sum over rows is
scaled up. The estimates are then averaged by rows, or by the rows' weights. That is exact if the loss is linear in its
means and sums, and terms without rows, such as penalties, count once.
"""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from netbuilder import execution as ex
from netbuilder import graph as g
from netbuilder.errors import ArgumentError, NetBuilderWarning
from netbuilder.ops.derived import SEED_SUFFIX
from netbuilder.ops.losses import IGNORED_PIXEL
from netbuilder.training.feeding.tables import Dataset
from netbuilder.training.state import SEED, STEPS, hidden
from netbuilder.training.step import objective
from netbuilder.training.step.bound import ROWS, Routine
from netbuilder.training.step.builder import CHECKED, LOSS, StepBuilder, StepKind, last
from netbuilder.training.step.definition import Phases

TALLIES = hidden("tallies")
"""This worker's part of the loss, of each metric, and of the running statistics, in one vector."""

_FIRST_ROW, _SHARE, _ROW_SHARE = hidden("first row"), hidden("share"), hidden("row share")
_SUMS = {"SumElements", "SumSqrElements", "LpNorm", "ReduceFrontSum", "ReduceSum", "ReduceL1"}
_SOFTMAX_LOSSES = {"SoftmaxWithLoss", "SpatialSoftmaxWithLoss"}
_MEANS = {"AveragedLoss", "ReduceFrontMean", "ReduceMean", "Accuracy", *_SOFTMAX_LOSSES}
_OTHER_REDUCTIONS = {"ReduceMax", "ReduceMin", "ReduceL2", "ReduceFrontMax", "ReduceFrontWeightedSum", "Size"}
_LINEAR = {"Add", "Sub", "Sum", "Mean", "WeightedSum", "Scale", "Negative", "Cast", "Copy", "Alias", "keep", "Concat"}
_LINEAR |= {"Reshape", "Squeeze", "ExpandDims", "Flatten", "FlattenToVec", "StopGradient", *_SUMS, *_MEANS}


def values_blob(parameter: str) -> str:
    """The blob with this worker's part of a gradient."""
    return hidden("shared gradient", parameter)


def indices_blob(parameter: str) -> str:
    return hidden("shared indices", parameter)


def runs_blob(parameter: str) -> str:
    """How many of a sparse gradient's rows each lookup of the table gave."""
    return hidden("shared runs", parameter)


class _Weighting(NamedTuple):
    """The inputs that decide what each row counts for in a softmax loss: its weights, and its pixels' labels."""

    weights: str | None = None
    pixels: str | None = None

    def of(self, data: Dataset, rows: np.ndarray) -> np.ndarray:
        counts = np.ones((len(rows), 1))
        if self.weights is not None:
            counts = counts * data.columns[self.weights][rows].reshape(len(rows), -1)
        if self.pixels is not None:
            counts = counts * (data.columns[self.pixels][rows].reshape(len(rows), -1) != IGNORED_PIXEL)
        return counts.sum(1)

    @property
    def factor(self) -> str:
        return hidden(f"factor for {self.weights} and {self.pixels}", "factor")


_SUM = _Weighting()


@dataclass(frozen=True)
class Share:
    """One kind of step of a worker."""

    routine: Routine
    statistics: list[str]
    """The floating state that the forward pass writes. It is averaged over the workers."""
    means: list[_Weighting]
    tallies: int
    """The length of `TALLIES`."""

    def factors(self, data: Dataset, rows: np.ndarray, start: int, stop: int) -> dict[str, Any]:
        """The scalars that the routine reads, for a worker that has `rows[start:stop]`."""
        row_share = (stop - start) / len(rows)
        weights = data.columns[objective.ROW_WEIGHTS][rows] if objective.ROW_WEIGHTS in data.columns else None
        share = row_share if weights is None else _fraction(weights, start, stop, row_share)
        factors = {_FIRST_ROW: start, _SHARE: share, _ROW_SHARE: row_share, _SUM.factor: 1 / (row_share or 1)}
        for mean in self.means:
            counts = mean.of(data, rows) * (1 if weights is None else weights)
            factors[mean.factor] = _fraction(counts, start, stop, 0) / (share or 1)
        return factors


def _fraction(weights: np.ndarray, start: int, stop: int, otherwise: float) -> float:
    return float(weights[start:stop].sum() / total) if (total := weights.sum()) > 0 else float(otherwise)


def share_of(builder: StepBuilder, kind: StepKind, scalars: Collection[str], held: Mapping[str, Any]) -> Share:
    """The forward and backward pass on some rows. `scalars` are the inputs that have none."""
    phases = objective.weighted(builder.phases, builder.loss) if kind.weighted else builder.phases
    flow = _RowFlow(phases, builder.loss, {name for name in builder.inputs if name not in scalars})
    for weighting, reductions in flow.scaled.items():
        phases = objective.with_bodies(phases, {step: _scaling(step) for step in reductions}, weighting.factor)
    steps = builder.gradient_steps(phases._replace(backward=_backward(phases, builder, flow.by_row)), kind)
    written = dict.fromkeys(name for step in steps for name in step.outputs)
    state = [name for name in written if name in builder.held and name not in builder.untouched]
    state = [name for name in state if name not in builder.definition.gradients]
    statistics = [name for name in state if name in held and held[name].dtype.weighting == "f"]
    measured = [_SHARE, _ROW_SHARE, *(last(name) for name in (LOSS, *kind.metrics)), *statistics]
    steps.append(ex.inline(_tallies, measured, [TALLIES]))
    keep = [TALLIES, CHECKED, *state]
    for name, (values, indices) in builder.trained.items():
        if indices is None:
            steps.append(ex.inline(_weighed, [values, _SHARE], [values_blob(name)]))
        else:
            steps.append(ex.inline(_flat_rows, [values, indices, _SHARE], [values_blob(name), indices_blob(name)]))
            keep += [runs_blob(name)] if runs_blob(name) in written else []
        keep += steps[-1].outputs
    routine = dataclasses.replace(builder.make_routine(steps, keep), clock=ex.Clock(SEED, STEPS, _FIRST_ROW))
    tallies = 1 + len(kind.metrics) + sum(held[name].size for name in statistics)
    return Share(routine, statistics, [weighting for weighting in flow.scaled if weighting != _SUM], tallies)


def _weighed(x: g.Tensor, share: g.Tensor) -> g.Tensor:
    return x * share.astype(x.dtype)


def _flat_rows(values: g.Tensor, indices: g.Tensor, share: g.Tensor) -> tuple[g.Tensor, g.Tensor]:
    rows = _weighed(values, share).reshape(indices.size, *values.shape[indices.ndim :])
    return rows, indices.reshape(indices.size).astype(np.int64)


def _tallies(share: g.Tensor, row_share: g.Tensor, loss: g.Tensor, *others: g.Tensor) -> g.Tensor:
    parts = [(loss, share), *((x, row_share) for x in others)]
    return g.concatenate([g.where(part > 0, x.reshape(x.size).astype(np.float64) * part, 0) for x, part in parts], 0)


def _run_lengths(*indices: g.Tensor) -> g.Tensor:
    """The gradient of a table that is looked up twice lists all rows of one lookup, and then those of the other."""
    return g.constant([x.size for x in indices], np.int64)


def _seed_of_sum(seed: g.Tensor, rows: g.Tensor, factor: g.Tensor) -> g.Tensor:
    """A loss that still has its rows gets the gradient of its sum."""
    if seed.ndim and seed.size >= (g.static_value(rows) or 1):
        return _weighed(seed, factor)
    warnings.warn(
        "It is not known whether the loss is a mean or a sum over rows, so the workers' losses are averaged. "
        "If it is a sum, make it with SumElements; if it is a mean, AveragedLoss ends this warning.",
        NetBuilderWarning,
        stacklevel=2,
    )
    return seed


def _backward(phases: Phases, builder: StepBuilder, by_row: Collection[str]) -> list[ex.Instruction]:
    backward = []
    for step in phases.backward:
        if step.type == "ConcatGradientSlices":
            tables = [name for name, blobs in builder.trained.items() if blobs.indices == step.outputs[0]]
            backward += [ex.inline(_run_lengths, step.inputs[: len(step.inputs) // 2], [runs_blob(x)]) for x in tables]
        backward.append(step)
        if step.inputs and step.outputs == (step.inputs[0] + SEED_SUFFIX,) and step.inputs[0] in by_row:
            backward.append(ex.inline(_seed_of_sum, [*step.outputs, ROWS, _SUM.factor], step.outputs))
    return backward


def _scaling(step: ex.Instruction) -> objective.Body:
    count = len(step.recorded[0])

    def body(*inputs: g.Tensor, op: Any, **keywords: Any) -> Any:
        result = objective.call_body(step, [*inputs[:count], *inputs[count + 1 :]], op, keywords)
        if step.type in _SOFTMAX_LOSSES:
            return result[0], _weighed(result[1], inputs[count])
        return _weighed(result, inputs[count]) if result.dtype.weighting == "f" else result

    return body


class _RowFlow:
    """Follows the rows from the inputs through the forward pass, to the operators that add them up."""

    def __init__(self, phases: Phases, loss: str, inputs: set[str]) -> None:
        self.by_row, self.reduced = set(inputs), set[str]()
        self.scaled: dict[_Weighting, list[ex.Instruction]] = {}
        """The reductions to correct: sums, and means in which rows differ in weight."""
        self._inputs = set(inputs)
        counted, coupling = set(ex.prune(phases.forward, [loss], effects=False)), None
        self._refuse_time_major(phases)
        for step in phases.forward:
            if not self._follow(step) and step in counted:
                coupling = coupling or step
        if coupling is not None:
            self.scaled.clear()
            warnings.warn(
                f"{coupling} ties the rows of a batch together. Each worker computes it from its own rows and the "
                "losses are averaged, so training differs from that of one process.",
                NetBuilderWarning,
                stacklevel=2,
            )

    def _follow(self, step: ex.Instruction) -> bool:
        """Note what the outputs are, and say whether a worker's result still estimates the whole batch's."""
        has_rows, reduced = not self.by_row.isdisjoint(step.inputs), [name in self.reduced for name in step.inputs]
        for names in (self.by_row, self.reduced, self._inputs):
            names.difference_update(step.outputs)
        if any(reduced) and not has_rows:
            self.reduced.update(step.outputs)
            is_scaling = (step.type == "Mul" and not all(reduced)) or (step.type == "Div" and not reduced[1])
            return is_scaling or step.type in _LINEAR
        if not has_rows:
            return True
        axes = step.keywords.get("axes")
        if step.type not in _SUMS | _MEANS | _OTHER_REDUCTIONS or (axes and 0 not in np.atleast_1d(axes)):
            self.by_row.update(step.outputs)
            return not any(reduced)
        by_row = step.outputs[: step.type in _SOFTMAX_LOSSES]
        self.by_row.update(by_row)
        self.reduced.update(step.outputs[len(by_row) :])
        if step.type in _SUMS and not step.keywords.get("average"):
            self.scaled.setdefault(_SUM, []).append(step)
        elif step.type in _SOFTMAX_LOSSES and not step.keywords.get("average_by_batch_size"):
            weights = step.inputs[2] if len(step.recorded[0]) > 2 else None
            if weights is not None and weights not in self._inputs:
                return False
            has_pixels = step.type == "SpatialSoftmaxWithLoss" and step.inputs[1] in self._inputs
            if (weighting := _Weighting(weights, step.inputs[1] if has_pixels else None)) != _SUM:
                self.scaled.setdefault(weighting, []).append(step)
        return step.type not in _OTHER_REDUCTIONS and not any(reduced)

    def _refuse_time_major(self, phases: Phases) -> None:
        as_fed = set(self.by_row)
        for step in phases.forward:
            if step.type == "RecurrentNetwork" and step.inputs[0] in as_fed:
                raise ArgumentError(
                    f"{step} is fed time-major, but a strategy divides each input along its first axis. "
                    "Give the data one row for each sample, and transpose inside the net."
                )
            passes = step.type != "Transpose" and not as_fed.isdisjoint(step.inputs[:2])
            as_fed.difference_update(step.outputs)
            as_fed.update(step.outputs if passes and step.type != "RecurrentNetwork" else ())
