"""Turns a forward pass into one that takes only the next time steps, once the graph shows that it may.

Attention and recurrent layers get a memory, and positions an offset. All else must treat each time step on its own,
which is what `graph.rows` proves of rows.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from netbuilder import execution as ex
from netbuilder import graph as g
from netbuilder.errors import ModelError
from netbuilder.graph import Tensor
from netbuilder.graph.rows import ROWS, RowFlow
from netbuilder.graph.sources import Iota
from netbuilder.graph.terms import PLAIN
from netbuilder.graph.views import Slice
from netbuilder.ops.expressions import declared_input
from netbuilder.ops.sequence_layers import CELLS, joined_heads, key_mask, rotated, split_heads
from netbuilder.training.feeding.tables import Columns, Inputs, stand_ins


class Kept(NamedTuple):
    """An array that lasts from one call to the next. If it `grows`, it has a row of this shape for each step."""

    shape: tuple[int, ...]
    dtype: np.dtype
    grows: bool = False


class _Change(NamedTuple):
    """`body(position, *inputs, *kept)` gives the instruction's result, and the new values of what it keeps."""

    body: Callable[..., Sequence[Tensor]]
    kept: Sequence[Kept] = ()


class Increments:
    """What it takes to compute `outputs` step by step, where axis 1 of the inputs `series` is time.

    The proof is made for sequences of `length` steps, and `holds_for` says which other lengths it covers.
    """

    def __init__(
        self,
        forward: Sequence[ex.Instruction],
        outputs: Sequence[str],
        inputs: Inputs,
        held: Mapping[str, Any],
        batch: Columns,
        series: Sequence[str],
        length: int,
    ) -> None:
        self.series, self._changes = series, dict[ex.Instruction, _Change]()
        sizes = g.FreeSizes({ROWS: length})
        self._time = sizes[ROWS]
        self._timed: list[tuple[Tensor, int | None]] = []
        """What must keep its steps apart, with the axis on which it must have them; None for any or none."""
        blobs = stand_ins(forward, held, inputs, batch, dict.fromkeys(series, self._time), axis=1)
        self._forward = {each: _of_any_length(each, series) for each in forward}
        for original, instruction in self._forward.items():
            self._follow(original, instruction, blobs)
        self._timed += [(blobs[name], None) for name in outputs]
        flow = RowFlow([x for x, _ in self._timed], sizes)
        for tensor, axis in self._timed:
            _require_apart(flow, tensor, axis)
        if sizes.pins:
            raise _refusal(next(iter(sizes.pins.values())), "needs the length of the whole sequence")
        self.holds_for, self.is_general = flow.holds_for, flow.is_general

    def _follow(self, original: ex.Instruction, instruction: ex.Instruction, blobs: dict[str, Tensor]) -> None:
        ((_, read, written),) = ex.tracing([instruction], blobs, ex.Mode(training=False))
        if written is None:
            raise _refusal(instruction, "runs in Python, or takes a shape from its data")
        given = [read[name] for name in instruction.inputs]
        rule = {"BrewAttention": self._attention, "BrewRecurrence": self._recurrence, "Apply": self._positions}
        result = next(iter(written.values()), None)
        if instruction.type in rule and (change := rule[instruction.type](instruction, given, result)):
            assert result is not None
            self._changes[original] = change
            blobs[instruction.outputs[0]] = g.placeholder(instruction.outputs[0], result.shape, result.dtype)

    def _attention(self, instruction: ex.Instruction, given: Sequence[Tensor], result: Any) -> _Change | None:
        keys, settings = given[1], instruction.keywords
        if keys.shape[1] is not self._time:
            return None
        if not settings.get("causal"):
            raise _refusal(instruction, "looks ahead. Give brew.attention causal=True")
        self._timed += [(x, 1) for x in given]
        heads = settings["heads"]
        kv_heads = settings.get("kv_heads") or heads
        kept = [Kept((x.shape[0], x.shape[2]), x.dtype, grows=True) for x in given[1:3]]
        kept += [Kept(keys.shape[:1], np.dtype(np.int32), grows=True)] * (len(given) - 3)

        def attend(position: Tensor, *tensors: Tensor) -> Sequence[Tensor]:
            (q, k, v, *mask), caches = tensors[: len(given)], tensors[len(given) :]
            if settings.get("rope"):
                q, k = rotated(q, heads, position), rotated(k, kv_heads, position)
            steps, news = g.arange(q.shape[1]) + position, [k, v, *(key_mask(x, k).astype(np.int32) for x in mask)]
            # The old caches are read first, so that the scatter of rows may then be done in place.
            y = _attend_one_step(q, news, caches, position, heads, kv_heads) if q.shape[1] == 1 else None
            after = [g.scatter(x, steps, g.moveaxis(new, 1, 0), "set") for x, new in zip(caches, news, strict=True)]
            return [_attend_steps(q, after, steps, heads, kv_heads) if y is None else y, *after]

        return _Change(attend, kept)

    def _recurrence(self, instruction: ex.Instruction, given: Sequence[Tensor], result: Any) -> _Change | None:
        if given[0].shape[1] is not self._time:
            return None
        if instruction.keywords.get("reverse"):
            raise _refusal(instruction, "looks ahead, since it is bidirectional")
        self._timed += [(given[0], 1), *((x, None) for x in given[1:])]
        cell = CELLS[instruction.keywords["cell"]]

        def go_on(position: Tensor, gates: Tensor, weight: Tensor, bias: Tensor, *rest: Tensor) -> Sequence[Tensor]:
            lengths, states = rest[: -cell.states], rest[-cell.states :]
            steps = (g.arange(gates.shape[1]) + position)[:, None]
            is_real = (steps < lengths[0].astype(np.int32))[..., None] if lengths else None
            last, outputs = cell.run(gates, weight, bias, states, is_real)
            return [outputs, *last]

        return _Change(go_on, [Kept((result.shape[0], result.shape[2]), result.dtype)] * cell.states)

    def _positions(self, instruction: ex.Instruction, given: Sequence[Tensor], result: Any) -> _Change | None:
        """`arange(time)` and `table[:time]` go on where the last call ended."""
        axes = [axis for axis, size in enumerate(result.shape) if size is self._time]
        if len(axes) != 1:
            return None

        def as_recorded(*tensors: Tensor) -> Tensor:
            return instruction.schema.body(*tensors, **instruction.keywords)

        if instruction.keywords["function"] == "arange":
            return _Change(lambda position, *xs: [as_recorded(*xs) + position.astype(result.dtype)])
        (axis,), table = axes, given[0]
        is_start = result.primitive == Slice((0,) * table.ndim, (1,) * table.ndim) and result.inputs[0] is table
        if not is_start or any(size is self._time for size in table.shape):
            return None
        self._timed.append((table, None))

        def pick(position: Tensor, whole: Tensor, *others: Tensor) -> Sequence[Tensor]:
            shape = as_recorded(whole, *others).shape
            return [g.gather(whole, g.arange(shape[axis]) + position, axis)[tuple(map(slice, shape))]]

        return _Change(pick)

    def rewritten(
        self, instructions: Sequence[ex.Instruction], position: str, name_of: Callable[[int], str]
    ) -> tuple[list[ex.Instruction], dict[str, Kept]]:
        """`instructions` for the steps from the blob `position` on, and the blobs that they keep."""
        if not self._changes.keys() <= set(instructions):
            raise ModelError("A net whose tables lie on parameter servers cannot stream. Save it, and load it alone.")
        changed, kept = [], dict[str, Kept]()
        for instruction in instructions:
            if (change := self._changes.get(instruction)) is None:
                changed.append(self._forward.get(instruction, instruction))
                continue
            own = {name_of(len(kept) + place): each for place, each in enumerate(change.kept)}
            new = ex.inline(change.body, [position, *instruction.inputs, *own], [*instruction.outputs, *own])
            changed.append(dataclasses.replace(new, type=instruction.type, location=instruction.location))
            kept |= own
        return changed, kept


def _of_any_length(instruction: ex.Instruction, series: Collection[str]) -> ex.Instruction:
    """A series may be declared with a fixed length, and still come in pieces."""
    if instruction.schema.body is not declared_input or instruction.inputs[0] not in series:
        return instruction
    first, length, *rest = instruction.keywords["shape"]
    shape = (first, "time" if length.isdecimal() else length, *rest)
    return dataclasses.replace(instruction, keywords={**instruction.keywords, "shape": shape})


def _attend_steps(queries: Tensor, caches: Sequence[Tensor], steps: Tensor, heads: int, kv_heads: int) -> Tensor:
    """The caches hold `steps` already. Their rows that are not written yet are masked as the future is."""
    k, v, *real = (g.moveaxis(cache, 0, 1) for cache in caches)
    seen = g.arange(k.shape[1]) <= steps[:, None]
    seen = seen & (real[0][:, None, None] > 0) if real else seen
    q, k, v = split_heads(queries, heads), split_heads(k, kv_heads), split_heads(v, kv_heads)
    return joined_heads(g.attention(q, k, v, mask=seen))


def _attend_one_step(
    query: Tensor, news: Sequence[Tensor], caches: Sequence[Tensor], position: Tensor, heads: int, kv_heads: int
) -> Tensor:
    """Reads the caches as they were, and the new step beside them.

    The compiler writes state only after the last check and loop, so to read the new caches would often copy them.
    """
    size = query.shape[2] // heads
    q = query.reshape(query.shape[0], kv_heads, heads // kv_heads, size) * size**-0.5
    key, value = (split_heads(x, kv_heads) for x in news[:2])
    keys, values = (split_heads(g.moveaxis(x, 0, 1), kv_heads) for x in caches[:2])
    is_past, own = g.arange(keys.shape[2]) < position, (q * key).sum(-1, keepdims=True)
    if len(news) > 2:
        is_past = is_past & (caches[2].T[:, None, None] > 0)
        own = g.where(news[2][:, None, None] > 0, own, -math.inf)
    weights = g.softmax(g.concatenate([g.where(is_past, q @ keys.T, -math.inf), own], -1))
    return (weights[..., :-1] @ values + weights[..., -1:] * value).reshape(query.shape)


def _require_apart(flow: RowFlow, x: Tensor, axis: int | None) -> None:
    if (found := flow[x]) is None and axis is None:
        return
    place = flow.place(x)
    is_placed = place is not None and place[1:] == (1, 1) and axis in (None, place.axis)
    if found is None or found.tie is not None or found.terms != PLAIN or not is_placed:
        culprit = x if found is None or found.tie is None else found.tie
        if isinstance(culprit.primitive, Iota):
            raise _refusal(culprit.origin, "depends on the position of a step")
        raise _refusal(culprit.origin, "mixes time steps, or depends on their number")


def _refusal(culprit: object, reason: str) -> ModelError:
    return ModelError(
        f"This net cannot stream: {culprit} {reason}. A stream carries causal brew.attention, brew.lstm and brew.gru "
        "from call to call, and all else must treat each step on its own. Use predict on the whole sequence."
    )
