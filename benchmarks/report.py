"""A suite's results: rows of plain values, which print as Markdown and serialise as JSON."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any


@dataclass
class Report:
    title: str
    headings: dict[str, str]  # by the key of each printed column; a row may hold more, for the JSON file
    rows: list[dict[str, Any]] = field(default_factory=list)

    @property
    def has_failed(self) -> bool:
        return any(row.get("failed") for row in self.rows)

    def markdown(self) -> str:
        lines = [list(self.headings.values()), *([_format(row.get(key)) for key in self.headings] for row in self.rows)]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        lines.insert(1, ["-" * width for width in widths])
        body = (" | ".join(cell.ljust(width) for cell, width in zip(line, widths, strict=True)) for line in lines)
        return "\n".join([f"## {self.title}\n", *(f"| {line} |" for line in body), ""])


def _format(value: object) -> str:
    if isinstance(value, float) and math.isfinite(value):
        return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
    return "" if value is None else str(value)
