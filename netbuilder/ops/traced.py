"""What is left of a traced program's Python branches. `interop.from_torch` records these."""

from __future__ import annotations

import json
import math
import operator as python
from collections.abc import Callable, Sequence
from typing import Any

from netbuilder import graph as g
from netbuilder.errors import ArgumentError, ShapeError
from netbuilder.graph import Tensor
from netbuilder.ops.registry import OpContext, operator

FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(python, name.lower()) for name in ("Eq", "Ne", "Lt", "Le", "Gt", "Ge", "Mod", "FloorDiv")},
    "Add": lambda *terms: sum(terms),
    "Mul": lambda *factors: math.prod(factors),
    "And": lambda *tests: all(tests),
    "Or": lambda *tests: any(tests),
    "Not": python.not_,
    "Max": max,
    "Min": min,
}
"""What a condition on sizes is made of."""


@operator("WhileTraining")
def while_training(training: Tensor, otherwise: Tensor, *, op: OpContext) -> Tensor:
    """The first input in a training step, and the second in `predict` and `evaluate`."""
    return g.identity(training if op.training else otherwise)


def _value(term: Any, inputs: Sequence[Tensor]) -> Any:
    if not isinstance(term, list):
        return int(term)
    name, *parts = term
    if name == "Size":
        return inputs[parts[0]].shape[parts[1]]
    return FUNCTIONS[name](*(_value(part, inputs) for part in parts))


@operator("RequireSizes", differentiable=(0,))
def require_sizes(*inputs: Tensor, condition: str, text: str) -> Tensor:
    """The first input, if the sizes of all meet a condition. That is JSON, as in `["Lt", ["Size", input, axis], 9]`."""
    try:
        holds = _value(json.loads(condition), inputs)
    except IndexError:
        holds = False
    except (ArithmeticError, KeyError, RecursionError, TypeError, ValueError):
        raise ArgumentError(f"{condition!r:.80} is no condition on sizes.") from None
    if not holds:
        raise ShapeError(f"The module was traced for {text}. For other sizes, call from_torch with examples of those.")
    return g.identity(inputs[0])
