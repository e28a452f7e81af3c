"""The README's chart: a panel for each workload, with a bar for each library's speed."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from html import escape
from typing import Any

from benchmarks.engines import ENGINES

_LIBRARIES = {"netbuilder": "netbuilder", "torch": "PyTorch", "jax": "JAX", "caffe2": "Caffe2"}
_COLUMNS, _PANEL_WIDTH, _PANEL_HEIGHT = 3, 280, 122
_MARGIN, _TOP, _LABEL_WIDTH, _BAR_WIDTH, _ROW_HEIGHT = 16, 62, 70, 125, 20
_STYLE = (
    "text{font:12px system-ui,sans-serif;fill:#1f2328}.title{font-weight:600;font-size:14px}.note{fill:#59636e}"
    ".ours{fill:#0969da}.peer{fill:#afb8c1}"
)


def draw(rows: Sequence[Mapping[str, Any]], caption: str) -> str:
    """An SVG picture of the `steps` suite's rows. Each library appears with its fastest engine."""
    times: dict[str, dict[str, float]] = {}
    for row in rows:
        if row.get("microseconds") and not row["failed"]:
            panel, package = times.setdefault(row["workload"], {}), ENGINES[row["engine"]].package
            panel[package] = min(row["microseconds"], panel.get(package, row["microseconds"]))
    width = _MARGIN + _COLUMNS * _PANEL_WIDTH
    height = _TOP + -(-len(times) // _COLUMNS) * _PANEL_HEIGHT
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" viewBox="0 0 {width} {height}">',
        f'<style>{_STYLE}</style><rect width="100%" height="100%" rx="6" fill="#fff"/>',
        _text(_MARGIN, 26, "Training speed: a longer bar is faster, and its label is the time of one step", "title"),
        _text(_MARGIN, 44, caption, "note"),
    ]
    for index, (workload, panel) in enumerate(times.items()):
        line, column = divmod(index, _COLUMNS)
        parts += _panel(workload, panel, _MARGIN + column * _PANEL_WIDTH, _TOP + line * _PANEL_HEIGHT)
    return "\n".join([*parts, "</svg>\n"])


def _panel(workload: str, times: Mapping[str, float], x: int, y: int) -> list[str]:
    parts = [_text(x, y + 14, workload, "title")]
    for index, (package, time) in enumerate(times.items()):
        top, length = y + 24 + index * _ROW_HEIGHT, _BAR_WIDTH * min(times.values()) / time
        kind = "ours" if package == "netbuilder" else "peer"
        parts += [
            _text(x, top + 11, _LIBRARIES.get(package, package)),
            f'<rect class="{kind}" x="{x + _LABEL_WIDTH}" y="{top}" width="{length:.1f}" height="14" rx="2"/>',
            _text(x + _LABEL_WIDTH + length + 5, top + 11, _duration(time), "note"),
        ]
    return parts


def _duration(microseconds: float) -> str:
    return f"{microseconds:.0f} µs" if microseconds < 1000 else f"{microseconds / 1000:,.1f} ms"


def _text(x: float, y: float, content: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" class="{style}">{escape(content)}</text>'
