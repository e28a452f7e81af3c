"""Runs lists of operators: link, expand into tensors, cut into segments, plan, and cache the plans."""

from netbuilder.execution.expansion import Mode, expand
from netbuilder.execution.instructions import Instruction, free_inputs, inline, is_hidden, prune, redirected
from netbuilder.execution.linking import instructions_of
from netbuilder.execution.reporting import explained
from netbuilder.execution.runner import Clock, Runner, initial_values
from netbuilder.execution.size_limits import naming_limits
from netbuilder.execution.store import Store
from netbuilder.execution.tracing import evaluate, placeholders, trace, tracing

__all__ = [
    "Clock",
    "Instruction",
    "Mode",
    "Runner",
    "Store",
    "evaluate",
    "expand",
    "explained",
    "free_inputs",
    "initial_values",
    "inline",
    "instructions_of",
    "is_hidden",
    "naming_limits",
    "placeholders",
    "prune",
    "redirected",
    "trace",
    "tracing",
]
