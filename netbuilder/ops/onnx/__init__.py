"""ONNX's operators, over the primitives. They share one registered operator, so that an imported net saves and loads
like any other, without the onnx package."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from netbuilder.errors import ArgumentError
from netbuilder.graph import Tensor
from netbuilder.ops.registry import OpContext, operator
from netbuilder.ops.uses import Use

if TYPE_CHECKING:
    from netbuilder.ops.onnx.table import Definition


def definitions() -> Mapping[str, Definition]:
    """By ONNX's names. They are loaded on first use, which keeps `import netbuilder` quick."""
    from netbuilder.ops.onnx import (  # noqa: F401
        attention,
        images,
        indexing,
        layers,
        losses,
        pointwise,
        quantization,
        random,
        recurrent,
        reductions,
        resize,
        shapes,
        table,
    )

    return table.DEFINITIONS


def _definition(op_type: str) -> Definition:
    if op_type not in definitions():
        raise ArgumentError(f"The ONNX operator {op_type!r} is not supported.")
    return definitions()[op_type]


def _differentiable(inputs: int, arguments: Mapping[str, Any]) -> list[int]:
    absent = arguments.get("absent", ())
    data = _definition(arguments["kind"]).data if "kind" in arguments else None
    places = [place for place in range(inputs + len(absent)) if place not in absent]
    return [i for i, place in enumerate(places) if data is None or place in data]


@operator("Onnx", differentiable=_differentiable, uses=Use.EXACT)
def onnx(*inputs: Tensor, kind: str, opset: int, absent: Sequence[int] = (), op: OpContext, **attributes: Any) -> Any:
    """The ONNX operator `kind`, as `import_onnx` records it. `absent` lists the optional inputs left out."""
    given: list[Tensor | None] = list(inputs)
    for place in sorted(absent):
        given.insert(place, None)
    return _definition(kind).apply(given, attributes, op, opset)
