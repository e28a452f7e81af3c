"""Writes the tables at the end of docs/operators.md from the registry: python -m tests.ops.operator_table"""

from __future__ import annotations

import dataclasses
import inspect
from collections import defaultdict
from pathlib import Path

from netbuilder.graph import NoGradientError
from netbuilder.ops import OperatorSchema, lookup, operator_names
from netbuilder.ops.arithmetic import Alignment
from netbuilder.ops.fills import Extent
from netbuilder.ops.window_arguments import DilatedWindow, Padding, Window

PAGE = Path(__file__).parents[2] / "docs" / "operators.md"
MARK = "<!-- What follows is written by: python -m tests.ops.operator_table -->\n"
GROUPS = {
    "dilated window": DilatedWindow,
    "window": Window,
    "padding": Padding,
    "extent": Extent,
    "alignment": Alignment,
}


def inputs_of(schema: OperatorSchema) -> str:
    names = []
    for name, parameter in schema.signature.parameters.items():
        if parameter.kind is parameter.VAR_POSITIONAL:
            names.append(f"{name}...")
        elif parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD):
            names.append(name if parameter.default is parameter.empty else f"[{name}]")
    return ", ".join(names)


def arguments_of(schema: OperatorSchema) -> str:
    own, groups = dict(schema.arguments), []
    for title, group in GROUPS.items():
        fields = [field.name for field in dataclasses.fields(group)]
        if all(field in own for field in fields):
            own = {name: parameter for name, parameter in own.items() if name not in fields}
            groups.append(f"*{title}*")
    plain = [
        f"**`{name}`**"
        if each.required
        else f"`{name}`"
        if each.default in (None, ())
        else f"`{name}={each.default!r}`"
        for name, each in own.items()
    ]
    return ", ".join([*plain, *groups, *(f"~~`{name}`~~" for name in schema.refused)])


def gradient_of(schema: OperatorSchema) -> str:
    if schema.host:
        return "yes" if schema.gradient else ""
    inputs = max(schema.input_range[0], schema.input_range[1] or 2)
    try:
        if not inputs or not schema.differentiable_inputs(inputs, {}):
            return ""
    except NoGradientError:
        return ""
    return "sparse" if schema.sparse_inputs(inputs, {}) else "yes"


def row_of(schema: OperatorSchema) -> str:
    summary = " ".join(schema.doc.split("\n\n")[0].split()) + (" *Host.*" if schema.host else "")
    cells = inputs_of(schema), arguments_of(schema), gradient_of(schema), summary
    return " | ".join(cell.replace("|", "\\|").replace(" * ", " \\* ").replace(" ** ", " \\*\\* ") for cell in cells)


def tables() -> str:
    """A table for each family. Operators that differ only in their names share a row."""
    families: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for schema in map(lookup, operator_names()):
        module = inspect.unwrap(schema.body).__module__
        if module.startswith("netbuilder.ops."):
            families[module.split(".")[2]][row_of(schema)].append(schema.name)
    lines = ["", f"There are {sum(len(names) for rows in families.values() for names in rows.values())} operators."]
    for family, rows in sorted(families.items()):
        lines += ["", f"### {family.replace('_', ' ').capitalize()}", ""]
        lines += ["| Operator | Inputs | Arguments | Gradient | Result |", "|---|---|---|---|---|"]
        lines += [f"| {', '.join(f'`{name}`' for name in names)} | {row} |" for row, names in rows.items()]
    return "\n".join(lines) + "\n"


def current_page() -> str:
    return PAGE.read_text(encoding="utf-8").partition(MARK)[0] + MARK + tables()


if __name__ == "__main__":
    PAGE.write_text(current_page(), encoding="utf-8")
