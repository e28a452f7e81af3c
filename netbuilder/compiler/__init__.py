"""From a primitive graph to a plan: rewrite, fuse, schedule, lower and allocate."""

from netbuilder.compiler.memory import Memory
from netbuilder.compiler.plan import Plan, compile_plan

__all__ = ["Memory", "Plan", "compile_plan"]
