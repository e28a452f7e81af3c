"""Runs lists of operators: snapshot, expand into tensors, cut into segments, plan, and cache the plans."""

from netbuilder.execution.expansion import Mode, expand
from netbuilder.execution.reporting import explained
from netbuilder.execution.runner import Clock, Runner, initial_values
from netbuilder.execution.snapshot import snapshot
from netbuilder.execution.steps import Step, free_inputs, inline, is_hidden, prune
from netbuilder.execution.store import Store

__all__ = [
    "Clock",
    "Mode",
    "Runner",
    "Step",
    "Store",
    "expand",
    "explained",
    "free_inputs",
    "initial_values",
    "inline",
    "is_hidden",
    "prune",
    "snapshot",
]
