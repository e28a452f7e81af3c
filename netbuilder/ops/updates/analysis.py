"""What can be learned about a rule by running it on placeholders: its slots, and whether rows are independent."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from netbuilder import graph as g
from netbuilder.errors import ShapeError
from netbuilder.graph import Tensor
from netbuilder.graph.elementwise import Map
from netbuilder.graph.reductions import Reduce
from netbuilder.graph.sources import Placeholder
from netbuilder.graph.tensor import Shape, toposort
from netbuilder.graph.views import Broadcast, Reshape
from netbuilder.ops.updates.state import Rule, SlotSpec, Trace, trace_rule

# Two row counts that no other axis is likely to have. If one does, the answer errs towards "not by rows".
_PROBE_ROWS = (10007, 10009)
_KEEPS_ROWS = (Placeholder, Map, Broadcast, Reshape, Reduce)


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
    try:
        traces = [probe(rule, (rows, *shape[1:]), settings) for rows in _PROBE_ROWS]
    except ShapeError:
        return False
    first, second = (toposort([trace.param, *trace.slots.values()]) for trace in traces)
    # A rule that reads the number of rows shows it in its constants.
    same_graph = [node.primitive for node in first] == [node.primitive for node in second]
    return same_graph and not traces[0].starts_from_tensor and _keeps_rows_apart(first, _PROBE_ROWS[0])


def _keeps_rows_apart(nodes: list[Tensor], rows: int) -> bool:
    """Whether all that has rows is an element-wise function of whole rows, or one number for each row."""
    with_rows = [node for node in nodes if any(rows in each.shape for each in (node, *node.inputs))]
    leading = all(node.shape[:1] == (rows,) and rows not in node.shape[1:] for node in with_rows)
    widths = {node.size // rows for node in with_rows} - {1}
    return leading and len(widths) <= 1 and all(isinstance(node.primitive, _KEEPS_ROWS) for node in with_rows)
