"""A worker's share of a batch, weighted so that the workers' results add up to those of the whole batch.

Each worker's loss is made an estimate of the whole batch's: a mean over rows is one already, and a sum over rows is
scaled up. A masked mean is scaled by the worker's part of what the mask counts. The estimates are then averaged
by rows, or by the rows' weights. Terms without rows, such as penalties, count once.
"""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import numpy as np

from netbuilder import execution as ex
from netbuilder import graph as g
from netbuilder.errors import ArgumentError, NetBuilderWarning
from netbuilder.ops.derived import SEED_SUFFIX
from netbuilder.training.feeding.tables import Dataset
from netbuilder.training.state import SEED, STEPS, State, hidden
from netbuilder.training.step.analysis import BlobFacts, RowFacts, Sum
from netbuilder.training.step.bound import Routine, bind
from netbuilder.training.step.builder import CHECKED, StepBuilder, StepKind
from netbuilder.training.step.definition import Phases
from netbuilder.training.step.gradients import flat_rows, times
from netbuilder.training.step.measures import count_blob, warn_of_leak, weighed
from netbuilder.training.step.objective import BATCH_WEIGHT
from netbuilder.training.step.rewriting import AddUp, as_floats, shadowed, with_sums

TALLIES = hidden("tallies")
"""One vector: this worker's total and weight for each part of the loss and the metrics, then its running statistics."""

_FIRST_ROW, _SHARE, _ROW_SHARE = hidden("first row"), hidden("share"), hidden("row share")
_SUM_FACTOR = hidden("factor for sums", "factor")
_CLOCK = ex.Clock(SEED, STEPS, _FIRST_ROW)


def values_blob(parameter: str) -> str:
    """The blob with this worker's part of a gradient."""
    return hidden("shared gradient", parameter)


def indices_blob(parameter: str) -> str:
    return hidden("shared indices", parameter)


def runs_blob(parameter: str) -> str:
    """How many of a sparse gradient's rows each lookup of the table gave."""
    return hidden("shared runs", parameter)


def _factor_blob(count: Sum) -> str:
    return hidden(f"factor for {count.stream} {count.number}", "factor")


@dataclass(frozen=True)
class Share:
    """One kind of step of a worker."""

    routine: Routine
    labels: list[str]
    """Of the measured parts, in the order of `TALLIES`."""
    statistics: list[str]
    """The floating state that the forward pass writes. It is averaged over the workers."""
    tallies: int
    """The length of `TALLIES`."""
    counts: list[Sum]
    counting: Routine | None
    """Gives the weight and the `counts` of a batch, and computes nothing else."""
    may_merge_late: bool
    """Whether no step needs the merged tallies of the one before, nor anything else from the whole batch."""

    def factors(self, state: State, data: Dataset, rows: np.ndarray, start: int, stop: int) -> dict[str, Any]:
        """The scalars that the routine reads, for a worker that has `rows[start:stop]`."""
        row_share = (stop - start) / len(rows)
        own, whole = (self._counted(state, data, rows, *span) for span in ((start, stop), (0, len(rows))))
        share = own[0] / whole[0] if whole[0] else row_share
        factors = {_FIRST_ROW: start, _SHARE: share, _ROW_SHARE: row_share, _SUM_FACTOR: 1 / (row_share or 1)}
        for count, part, total in zip(self.counts, own[1:], whole[1:], strict=True):
            factors[_factor_blob(count)] = part / total / share if total and share else 0.0
        return factors

    def _counted(self, state: State, data: Dataset, rows: np.ndarray, start: int, stop: int) -> list[float]:
        if self.counting is None or start == stop:
            return [0.0] * (1 + len(self.counts))
        state.memory.put(_FIRST_ROW, start)
        batch = data.take(rows[start:stop], rows)
        bound = bind(state, self.counting, {name: batch[name] for name in self.counting.inputs})
        bound.run(rows[start:stop])
        return [float(state.memory[name]) for name in bound.results]


def share_of(builder: StepBuilder, kind: StepKind) -> Share:
    """The forward and backward pass on some rows."""
    facts, held = kind.facts, builder.state.memory
    phases = builder.weighted(builder.phases, kind)
    counts = list(facts[builder.loss].counted) if _adds_up(facts, builder.loss) else None
    if counts is not None:
        warn_of_leak(facts[builder.loss], "a worker's part of a batch")
        phases = _scaled(phases, facts[builder.loss], builder.loss)
    phases = phases._replace(backward=_with_run_lengths(phases, builder))
    instructions, parts = builder.passes(phases, kind, None if counts is None else _grown)
    written = dict.fromkeys(name for instruction in instructions for name in instruction.outputs)
    state = [name for name in written if name in builder.held and name not in builder.untouched]
    state = [name for name in state if name not in builder.definition.gradients]
    statistics = [name for name in state if name in held and held[name].dtype.kind == "f"]
    pairs = [hidden("tally", part.label) for part in parts]
    instructions += [ex.inline(_pair, [*part[1:], _ROW_SHARE], [pair]) for part, pair in zip(parts, pairs, strict=True)]
    instructions += [ex.inline(weighed, [name, _ROW_SHARE], [hidden("own share", name)]) for name in statistics]
    instructions.append(ex.inline(_vector, [*pairs, *(hidden("own share", name) for name in statistics)], [TALLIES]))
    keep = [TALLIES, CHECKED, *state]
    for name, (values, indices) in builder.trained.items():
        if indices is None:
            instructions.append(ex.inline(times, [values, _SHARE], [values_blob(name)]))
        else:
            outputs = [values_blob(name), indices_blob(name)]
            instructions.append(ex.inline(flat_rows, [values, indices, _SHARE], outputs))
            keep += [runs_blob(name)] if runs_blob(name) in written else []
        keep += instructions[-1].outputs
    touching = [x for x in builder.definition.forward_instructions if {*x.inputs, *x.outputs} & {*statistics}]
    return Share(
        dataclasses.replace(builder.make_routine(instructions, keep), clock=_CLOCK),
        [part.label for part in parts],
        statistics,
        2 * len(parts) + sum(held[name].size for name in statistics),
        counts or [],
        _counting(builder, kind, counts or []) if counts or kind.weighted else None,
        not counts and all(x.schema.state_is_mean for x in touching),
    )


def _adds_up(facts: RowFacts, loss: str) -> bool:
    """Whether the workers can compute the whole batch's gradient. If not, the user hears of it."""
    if facts.scanned is not None:
        raise ArgumentError(
            f"{facts.scanned} is fed time-major, but a strategy divides each input along its first axis. "
            "Give the data one row for each sample, and transpose inside the net."
        )
    tie = facts[loss].tie
    if facts.error is not None or (tie is None and facts.is_general):
        return facts.error is None
    cause = f"{tie} ties the rows of a batch together"
    if not facts.is_general:
        cause = f"{tie or 'An operator'} runs in Python or needs the number of rows, so it may tie the rows together"
    message = f"{cause}. Each worker computes it from its own rows and the losses are averaged"
    warnings.warn(f"{message}, so training may differ from that of one process.", NetBuilderWarning, stacklevel=2)
    return False


def _grown(instructions: list[ex.Instruction], totals: Collection[Sum]) -> list[ex.Instruction]:
    return with_sums(instructions, totals, _scaled_sum, _SUM_FACTOR)


def _scaled(phases: Phases, value: BlobFacts, loss: str) -> Phases:
    phases = phases.changed(lambda part: _grown(part, value.totals))
    estimate, backward = phases.forward, phases.backward
    for count, totals in value.counted.items():
        estimate, backward = (with_sums(x, totals, _scaled_sum, _factor_blob(count)) for x in (estimate, backward))
    # The logs need each masked mean as it is. The gradient of a parameter that multiplies one needs the estimate.
    forward, names = shadowed(phases.forward, "estimate", estimate)
    backward = ex.redirected(backward, names, lambda _, name: name)
    if value.has_rows:  # Such a loss gets the gradient of its sum.
        seed = [loss + SEED_SUFFIX]
        scaling = ex.inline(times, [*seed, _SUM_FACTOR], seed)
        backward = [y for x in backward for y in ([x, scaling] if [*x.outputs] == seed else [x])]
    return phases._replace(forward=forward, backward=backward)


def _counting(builder: StepBuilder, kind: StepKind, counts: list[Sum]) -> Routine:
    forward = builder.counting(builder.weighted(builder.plain_phases, kind).forward, kind)
    blobs = [BATCH_WEIGHT, *map(count_blob, counts)]
    return dataclasses.replace(builder.make_routine(ex.prune(forward, blobs, effects=False), (), blobs), clock=_CLOCK)


def _scaled_sum(_: Sum, x: g.Tensor, add_up: AddUp, factor: g.Tensor) -> g.Tensor:
    return times(add_up(as_floats(x)), factor)


def _pair(value: g.Tensor, weight: g.Tensor, row_share: g.Tensor) -> g.Tensor:
    weight = g.where(row_share > 0, weight, 0)
    return g.stack([weighed(value, weight), weight])


def _vector(*parts: g.Tensor) -> g.Tensor:
    return g.concatenate([x.reshape(x.size) for x in parts])


def _run_lengths(*indices: g.Tensor) -> g.Tensor:
    """The gradient of a table that is looked up twice lists all rows of one lookup, and then those of the other."""
    return g.constant([x.size for x in indices], np.int64)


def _with_run_lengths(phases: Phases, builder: StepBuilder) -> list[ex.Instruction]:
    backward = []
    for instruction in phases.backward:
        if instruction.type == "ConcatGradientSlices":
            tables = [name for name, blobs in builder.trained.items() if blobs.indices == instruction.outputs[0]]
            lookups = instruction.inputs[: len(instruction.inputs) // 2]
            backward += [ex.inline(_run_lengths, lookups, [runs_blob(name)]) for name in tables]
        backward.append(instruction)
    return backward
