"""The plot in a run's folder: by matplotlib where that is installed, and else a plain drawing of the loss."""

from __future__ import annotations

import math
from pathlib import Path

from netbuilder.errors import MissingExtraError
from netbuilder.training import History

PNG, SVG = "history.png", "history.svg"

_LEFT, _TOP, _WIDTH, _HEIGHT = 70, 30, 480, 260
_COLOURS = {"loss": "#1f77b4", "val_loss": "#ff7f0e"}


def write(history: History, folder: Path) -> None:
    try:
        history.plot(folder / PNG)
        stale = SVG
    except MissingExtraError:
        (folder / SVG).write_text(_drawing(history), encoding="utf-8")
        stale = PNG
    (folder / stale).unlink(missing_ok=True)


def _drawing(history: History) -> str:
    curves = {
        name: [
            (epoch, value) for epoch, value in zip(history.epochs, history[name], strict=True) if math.isfinite(value)
        ]
        for name in _COLOURS
        if name in history
    }
    values = [value for curve in curves.values() for _, value in curve] or [0.0]
    low, high, last = min(values), max(values), history.epochs[-1]
    bottom, right = _TOP + _HEIGHT, _LEFT + _WIDTH
    parts = [f'<rect x="{_LEFT}" y="{_TOP}" width="{_WIDTH}" height="{_HEIGHT}" fill="white" stroke="gray"/>']
    labels = [
        (_LEFT - 6, _TOP + 8, f"{high:.3g}"),
        (_LEFT - 6, bottom, f"{low:.3g}"),
        (right, bottom + 18, f"epoch {last}"),
    ]
    parts += [f'<text x="{x}" y="{y}" text-anchor="end">{text}</text>' for x, y, text in labels]
    for place, (name, curve) in enumerate(curves.items()):
        points = [(_LEFT + _WIDTH * x / last, bottom - _HEIGHT * (y - low) / (high - low or 1)) for x, y in curve]
        path = " ".join(f"{x:.1f},{y:.1f}" for x, y in points[:1] + points)
        parts.append(
            f'<polyline points="{path}" fill="none" stroke="{_COLOURS[name]}" stroke-width="2" stroke-linecap="round"/>'
        )
        parts.append(f'<text x="{_LEFT + 60 * place}" y="{_TOP - 8}" fill="{_COLOURS[name]}">{name}</text>')
    size = f'viewBox="0 0 {right + 20} {bottom + 30}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">'
    return "\n".join([head, *parts, "</svg>\n"])
