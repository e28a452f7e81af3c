"""What can be learned about a rule by running it on placeholders: its slots, and whether rows are independent."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from netbuilder import graph as g
from netbuilder.errors import ShapeError
from netbuilder.graph import Tensor
from netbuilder.graph.rows import ROWS, RowFlow
from netbuilder.graph.tensor import Shape
from netbuilder.ops.updates.state import Rule, SlotSpec, Trace, trace_rule


def probe(rule: Rule, shape: Shape, settings: Mapping[str, Any], *, counts_steps: bool = True) -> Trace:
    """Run a rule on placeholders for a float32 parameter of `shape`. `settings` leave out the rate."""
    # A deep net asks the same for each of its layers.
    is_plain = all(isinstance(value, int | float | str | None) for value in settings.values())
    return (_probe if is_plain else _probe.__wrapped__)(rule, shape, counts_steps, **settings)


@functools.lru_cache(maxsize=64, typed=True)
def _probe(rule: Rule, shape: Shape, counts_steps: bool, /, **settings: Any) -> Trace:
    def read(spec: SlotSpec) -> Tensor:
        return g.placeholder("slot " + spec.name, spec.stored_shape(shape), spec.dtype or np.float32)

    step = None if counts_steps else g.placeholder("step", (), np.int64)
    param, grad = g.placeholder("param", shape), g.placeholder("grad", shape)
    return trace_rule(
        rule, param, grad, read, {**settings, "lr": g.placeholder("lr", ())}, step, g.placeholder("n", ())
    )


def acts_on_rows(rule: Rule, shape: Shape, settings: Mapping[str, Any]) -> bool:
    """Whether the rule, run on some rows alone, gives those rows what it would give them in the whole tensor."""
    if not shape:
        return False
    sizes = g.FreeSizes({ROWS: max(shape[0], 2)})
    try:
        trace = _probe.__wrapped__(rule, (sizes[ROWS], *shape[1:]), True, **settings)
    except ShapeError:
        return False
    flow = RowFlow([trace.param, *trace.slots.values()], sizes)
    whole = [x for name, x in trace.slots.items() if trace.specs[name].per == "tensor"]
    by_row = [x for x in (trace.param, *trace.slots.values()) if not any(x is each for each in whole)]
    is_apart = all(map(flow.keeps_apart, by_row)) and all(flow[x] is None for x in whole)
    return is_apart and flow.holds_for(2) and not trace.starts_from_tensor
