"""The sizes for which a trace holds. The exporter drops them, and its graph would then be wrong in silence.

A trace takes the example's side of each branch on a size, and keeps a size that Python read as a number. PyTorch's own
branches only choose among kernels, so they are left out. It imports torch.
"""

from __future__ import annotations

import contextlib
import json
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from netbuilder.interop.source import OWN_DOMAIN, Node
from netbuilder.ops.traced import FUNCTIONS

_NAMES = {"Equality": "Eq", "Unequality": "Ne", "LessThan": "Le", "GreaterThan": "Ge", "PythonMod": "Mod"}
_NAMES |= {"StrictLessThan": "Lt", "StrictGreaterThan": "Gt", "CleanDiv": "FloorDiv"}
_USUAL_NAMES = {(2, 1): "time", (3, 1): "time", (3, 2): "time", (4, 2): "height", (4, 3): "width"}


class SizeConditions:
    def __init__(self, examples: Mapping[str, torch.Tensor]) -> None:
        self._shapes = {name: tuple(x.shape) for name, x in examples.items()}
        self._axes: dict[Any, tuple[str, int]] = {}
        self._settled: dict[tuple[str, int], Any] = {}
        """Each size after the trace, by when those that must be equal have one symbol."""
        self._branches: dict[Any, None] = {}
        self._pinned: dict[tuple[str, int], None] = {}

    @contextlib.contextmanager
    def watching(self, inputs: Mapping[str, torch.Tensor]) -> Iterator[None]:
        """Note what the module's code asks about the sizes of these symbolic inputs."""
        sizes: dict[tuple[str, int], Any] = {(name, a): n for name, x in inputs.items() for a, n in enumerate(x.shape)}
        self._axes |= {n.node.expr: place for place, n in sizes.items() if isinstance(n, torch.SymInt)}
        usual = torch.SymBool.__bool__

        def noted(test: Any) -> bool:
            condition, holds, caller = test.node.expr, usual(test), sys._getframe(1)
            while caller.f_code.co_name == "__bool__" and caller.f_back:
                caller = caller.f_back
            if caller.f_globals.get("__name__", "").partition(".")[0] != "torch":
                self._branches[condition if holds else ~condition] = None
            return holds

        torch.SymBool.__bool__ = noted  # type: ignore[method-assign, unused-ignore]
        try:
            yield
        finally:
            torch.SymBool.__bool__ = usual  # type: ignore[method-assign, unused-ignore]
        self._settled = {place: n if isinstance(n, int) else n.node.expr for place, n in sizes.items()}
        self._pinned |= {place: None for place, n in self._settled.items() if isinstance(n, int) or n.is_number}
        for branch in self._branches:
            if branch.is_Equality and branch.lhs in self._axes and branch.rhs.is_number:
                self._pinned[self._axes[branch.lhs]] = None

    def declared(self, limits: Mapping[Any, Any]) -> dict[str, tuple[int | str, ...]]:
        """Each input's sizes: a number where PyTorch's `limits` or the trace allow no other, and else a name."""
        names: dict[Any, str] = {}
        rows = next((shape[0] for shape in self._shapes.values() if shape), None)

        def size_of(name: str, axis: int) -> int | str:
            shape, symbol = self._shapes[name], self._settled[name, axis]
            if (name, axis) in self._pinned or (symbol in limits and limits[symbol].is_singleton()):
                return shape[axis]
            if axis == 0 and shape[0] == rows:
                return "batch"
            usual = _USUAL_NAMES.get((len(shape), axis))
            return names.setdefault(symbol, usual if usual and usual not in names.values() else f"size{len(names)}")

        found: dict[str, tuple[int | str, ...]] = {}
        for name, shape in self._shapes.items():
            # A mask is only indexed, so the trace does not tie it to the input that it goes with.
            masked = [found[other] for other in found if "mask" in name and self._shapes[other] == shape]
            found[name] = masked[-1] if masked else tuple(size_of(name, axis) for axis in range(len(shape)))
        return found

    def nodes(self) -> list[Node]:
        """Checks of the inputs, each of which passes one of them on under its own name."""
        checks, pinned = [], dict(self._pinned)
        for branch in self._branches:
            axes = {symbol: self._axes[symbol] for symbol in branch.free_symbols if symbol in self._axes}
            names = sorted({name for name, _ in axes.values()})
            if all(place in self._pinned for place in axes.values()) or _is_above_one(branch):
                continue
            text = str(branch.subs({x: type(x)(f"{name}.shape[{axis}]") for x, (name, axis) in axes.items()}))
            try:
                checks.append(_check(names, self._plain(branch, names), text))
            except KeyError:
                pinned |= dict.fromkeys(axes.values())
        for name, axis in pinned:
            size = self._shapes[name][axis]
            checks.append(_check([name], ["Eq", ["Size", 0, axis], size], f"{name}.shape[{axis}] == {size}"))
        return checks

    def _plain(self, term: Any, names: list[str]) -> Any:
        """As `RequireSizes` takes it. A KeyError if it cannot."""
        if term.is_Integer:
            return int(term)
        if term.is_Symbol:
            name, axis = self._axes[term]
            return ["Size", names.index(name), axis]
        if (name := _NAMES.get(type(term).__name__, type(term).__name__)) not in FUNCTIONS:
            raise KeyError(name)
        return [name, *(self._plain(part, names) for part in term.args)]


def _is_above_one(branch: Any) -> bool:
    """Attention layers ask this only to skip the causal mask of a single token, so it must not shut that length out."""
    (size, *others) = branch.free_symbols
    return not others and (branch.canonical == (size > 1).canonical)


def _check(names: list[str], condition: Any, text: str) -> Node:
    return Node(f"{OWN_DOMAIN}.RequireSizes", names, names[:1], {"condition": json.dumps(condition), "text": text})
