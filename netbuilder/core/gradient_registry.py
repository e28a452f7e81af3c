"""Caffe2's entry points to differentiation."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

from netbuilder.core import gradient_rules as rules
from netbuilder.core.backward import IR, GradientMap
from netbuilder.proto.caffe2_pb2 import OperatorDef

Rule = TypeVar("Rule", bound=Callable[..., Any])


class GradientRegistry:
    """Gradients are derived from the operators' bodies. A rule that is registered here takes their place."""

    gradient_registry_ = rules.CUSTOM_RULES

    @classmethod
    def RegisterGradient(cls, op_type: str) -> Callable[[Rule], Rule]:
        """Decorate `rule(op, output_gradients)`, which returns its operators and a gradient or None for each input."""

        def register(rule: Rule) -> Rule:
            rules.CUSTOM_RULES[op_type] = rule
            return rule

        return register

    @classmethod
    def GetGradientForOp(cls, op: OperatorDef, g_output: Sequence[Any]) -> tuple[list[OperatorDef], list[Any]]:
        """The gradient operators of one operator, and the name of each input's gradient."""
        wanted = rules.differentiable_inputs(op)
        seeds = [rules.plain(gradient) or None for gradient in g_output]
        if not wanted or not any(seeds):
            return [], [None] * len(op.input)
        overwritten = [place for place, name in enumerate(op.input) if name in op.output]
        return rules.gradient_of(op, seeds, rules.Situation(wanted, overwritten))

    @classmethod
    def GetBackwardPass(
        cls, operators: Iterable[OperatorDef], ys: Any, ys_generate_gradient: bool = False, *, wrt: Any = None
    ) -> tuple[list[OperatorDef], GradientMap]:
        """The gradient operators of a list of operators, and each blob's gradient."""
        return IR(operators).GetBackwardPass(ys, wrt)
