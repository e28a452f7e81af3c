"""Means over many batches. Each batch gives its mean and what that is a mean over: its rows, or what a mask counts."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from netbuilder import execution as ex
from netbuilder import graph as g
from netbuilder.errors import NetBuilderWarning
from netbuilder.training.state import hidden
from netbuilder.training.step.analysis import BlobFacts, RowFacts, Sum
from netbuilder.training.step.bound import ROWS
from netbuilder.training.step.rewriting import AddUp, as_floats, shadowed, with_sum_shown, with_sums

LOSS = "loss"

NO_COUNT = 1e-12
_TRACE = 1e-20
"""Each row adds this to a guarded count, so that a value in which nothing at all is counted is a mean over the rows."""


class Part(NamedTuple):
    """A reported value is the sum of its parts, and each part a weighted mean of the blob `value` over the batches."""

    label: str
    value: str
    weight: str


def last(name: str) -> str:
    """The blob that holds a measured value of the latest step."""
    return hidden("last", name)


def count_blob(count: Sum) -> str:
    return hidden(f"count {count.stream} {count.number}", "count")


def part_label(name: str, number: int) -> str:
    return f"{name}/part {number}" if number else name


def mean_of(x: g.Tensor) -> g.Tensor:
    return (x if x.dtype.kind == "f" else x.astype(np.float64)).mean()


def never_empty(instructions: Sequence[ex.Instruction], facts: RowFacts) -> list[ex.Instruction]:
    """Where a batch counts nothing, its masked means are 0 and not 0 / 0. Other batches keep every bit."""

    def with_trace(_: Sum, x: g.Tensor, add_up: AddUp) -> g.Tensor:
        return add_up(as_floats(x)) + _TRACE

    return with_sums(instructions, facts.bare_counts, with_trace)


def warn_of_leak(value: BlobFacts, part: str) -> None:
    if value.leak is not None:
        message = f"{value.leak} may add up more than its divisor counts, so {part} that counts nothing is left out."
        advice = "Make the batches larger, or multiply what it adds up by the mask that is counted."
        warnings.warn(f"{message} {advice}", NetBuilderWarning, stacklevel=2)


def with_counts(
    forward: Sequence[ex.Instruction], facts: RowFacts, weights: Mapping[Sum, str] = {}
) -> list[ex.Instruction]:
    """Adds the `count_blob` of each count. Its blob in `weights`, or `ROWS`, is what the batch's rows weigh."""
    forward = never_empty(forward, facts)
    for count in dict.fromkeys(count for value in facts.values.values() for count in value.counted):
        blob, weigh = count_blob(count), functools.partial(_weighed_count, is_bare=count in facts.bare_counts)
        weighing = ex.inline(weigh, [blob, weights.get(count, ROWS), ROWS], [blob])
        forward = [*with_sum_shown(forward, count, blob), weighing]
    return forward


def _weighed_count(count: g.Tensor, weight: g.Tensor, rows: g.Tensor, *, is_bare: bool) -> g.Tensor:
    return count.reshape(()).astype(np.float64) * (weight / rows) + (0 if is_bare else _TRACE * weight)


def measured(
    forward: Sequence[ex.Instruction], label: str, blob: str, value: BlobFacts, weight: str
) -> tuple[list[ex.Instruction], list[Part]]:
    """The forward pass with the mean of `blob` in `last(label)`, and its parts. The counts must be there already."""
    forward = [*forward, ex.inline(mean_of, [blob], [last(label)])]
    if not value.counted or value.is_counted_alone:
        return forward, [Part(label, last(label), next(map(count_blob, value.counted), weight))]
    parts: list[Part] = []
    for number, kept in enumerate([None, *value.counted]):
        others = [total for count, totals in value.counted.items() if count != kept for total in totals]
        forward, names = shadowed(forward, f"{label} {number}", with_sums(forward, others, _left_out))
        own = names.get(last(label), last(label))
        if kept is None:
            parts.append(Part(label, own, weight))
        else:
            parts.append(Part(part_label(label, number), hidden(f"part {number}", label), count_blob(kept)))
            forward.append(ex.inline(g.subtract, [own, parts[0].value], [parts[-1].value]))
    return forward, parts


def measured_apart(
    forward: Sequence[ex.Instruction], blob: str, value: BlobFacts, weight: str
) -> tuple[list[ex.Instruction], list[Part]]:
    """As `measured`, with the counts, but in a copy of the pass that writes no other blob than `last(blob)`."""
    forward = with_counts(forward, RowFacts({blob: value}), dict.fromkeys(value.counted, weight))
    forward, parts = measured(forward, blob, blob, value, weight)
    forward = ex.prune(forward, [last(blob), *(name for part in parts for name in part[1:])], effects=False)
    names: dict[str, str] = {}
    forward = ex.redirected(forward, names, lambda _, x: x if x == last(blob) else hidden(f"for {blob}", x))
    return forward, [Part(part.label, *(names.get(name, name) for name in part[1:])) for part in parts]


def _left_out(_: Sum, x: g.Tensor, add_up: AddUp) -> g.Tensor:
    return g.zeros_like(add_up(x))


def weighed(value: g.Tensor, weight: g.Tensor) -> g.Tensor:
    """A part's share of the total. What has no weight has none, even if it is 0 / 0."""
    return g.where(abs(weight) > 0, value.astype(np.float64) * weight, 0)


def merged(name: str, totals: Mapping[str, Any]) -> float:
    """A value, from the total and the weight of each of its parts."""
    total, weight = totals.get(name, (0, 0))
    value = total / weight if weight else np.nan
    for number in range(1, len(totals)):
        total, weight = totals.get(part_label(name, number), (0, 0))
        value += total / weight if weight else 0
    return float(value)
