"""Where a plan's time goes: by layer, by kind of work, and by kernel with the operators that were fused into it."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from netbuilder.compiler.plan import JittedPlan, Plan
from netbuilder.errors import ArgumentError
from netbuilder.graph.sources import Placeholder

_SHOWN = 12  # Lines of each table.
_SHOWN_OPERATORS = 3
_KINDS = {
    "matrix products": ("Gemm", "SkippingGemm", "Transposing"),
    "attention": ("Attend",),
    "convolutions": ("Convolve", "Correlate", "SumParts", "PackFilters", "TransformFilters"),
    "pooling": ("WindowSums", "WindowMaxima"),
    "passes over rows": ("RowNest",),
    "element-wise work, sums and copies": ("Nest", "Single"),
}
_KIND_OF = {kernel: kind for kind, kernels in _KINDS.items() for kernel in kernels}


@dataclass(frozen=True)
class KernelTime:
    """One row of the tape, for one step.

    Its `layer` is the name of the first parameter that it uses, less the ending; or without one its first operator.
    """

    kernel: str
    operators: tuple[str, ...]
    seconds: float
    flops: int
    bytes: int
    threads: int
    layer: str = ""


@dataclass(frozen=True)
class Profile:
    """The kernels of a step, in the order in which they run. Print it for the largest totals, or `table()` for all."""

    kernels: Sequence[KernelTime]
    pins: Sequence[str] = ()
    """For each axis of an input that needs a plan for each of its sizes, a sentence that names the operator."""

    def __iter__(self) -> Iterator[KernelTime]:
        return iter(self.kernels)

    @property
    def seconds(self) -> float:
        return sum(kernel.seconds for kernel in self.kernels)

    def by_layer(self) -> dict[str, float]:
        """The seconds of each layer's forward pass, gradients and update, largest first."""
        return {name: _seconds(group) for name, group in self._grouped(lambda kernel: kernel.layer)}

    def by_kind(self) -> dict[str, float]:
        """The seconds of each kind of kernel, such as matrix products or attention, largest first."""
        return {name: _seconds(group) for name, group in self._grouped(_kind)}

    def table(self) -> str:
        """Every kernel, in order."""
        return self._table("kernel: operators", [(_title(kernel, None), [kernel]) for kernel in self.kernels])

    def __str__(self) -> str:
        kernels = sorted(self.kernels, key=lambda kernel: -kernel.seconds)
        tables = {
            "kind": self._grouped(_kind),
            "layer": self._grouped(lambda kernel: kernel.layer),
            "kernel: operators": [(_title(kernel, _SHOWN_OPERATORS), [kernel]) for kernel in kernels],
        }
        parts = [self._table(heading, _shortened(groups)) for heading, groups in tables.items()]
        return "\n\n".join([*parts, "\n".join([f"{self.seconds * 1e6:11.1f} in all", *self.pins])])

    def _grouped(self, name: Callable[[KernelTime], str]) -> list[tuple[str, list[KernelTime]]]:
        groups = defaultdict(list)
        for kernel in self.kernels:
            groups[name(kernel)].append(kernel)
        return sorted(groups.items(), key=lambda group: -_seconds(group[1]))

    def _table(self, heading: str, groups: Sequence[tuple[str, list[KernelTime]]]) -> str:
        lines = [f"{'us':>11} {'share':>6} {'GFLOP/s':>8} {'GB/s':>6} {'kernels':>7} {'threads':>7}  {heading}"]
        whole = max(self.seconds, 1e-9)
        for name, group in groups:
            seconds = _seconds(group)
            flops, traffic = (
                sum(counts) * 1e-9 / max(seconds, 1e-9)
                for counts in zip(*((k.flops, k.bytes) for k in group), strict=True)
            )
            lines.append(
                f"{seconds * 1e6:11.1f} {seconds / whole:6.1%} {flops:8.1f} {traffic:6.1f} "
                f"{len(group):7} {max(kernel.threads for kernel in group):7}  {name}"
            )
        return "\n".join(lines)


def _seconds(kernels: Sequence[KernelTime]) -> float:
    return sum(kernel.seconds for kernel in kernels)


def _kind(kernel: KernelTime) -> str:
    return _KIND_OF.get(kernel.kernel, kernel.kernel)


def _title(kernel: KernelTime, most: int | None) -> str:
    shown = kernel.operators[:most]
    return f"{kernel.kernel}: {', '.join(shown)}" + ", ..." * (shown != kernel.operators)


def _shortened(groups: list[tuple[str, list[KernelTime]]]) -> list[tuple[str, list[KernelTime]]]:
    if len(groups) <= _SHOWN + 1:
        return groups
    return [*groups[:_SHOWN], (f"{len(groups) - _SHOWN} more", [k for _, group in groups[_SHOWN:] for k in group])]


def _type(origin: Any) -> str:
    """An imported operator goes by its own name."""
    kind = getattr(origin, "type", str(origin))
    return kind.replace("Onnx", origin.arguments["kind"], 1) if kind in ("Onnx", "OnnxGradient") else kind


def _name(origin: Any) -> str:
    outputs = getattr(origin, "outputs", None)
    return f"{_type(origin)} -> " + outputs[0].rpartition("\0")[2] if outputs else str(origin)


def _layer(origins: Sequence[Any], stored: Collection[str]) -> str:
    names = (name for origin in origins for name in getattr(origin, "inputs", ()) if name in stored)
    if name := next(names, None):
        return re.sub(r"(?<=.)[_./][a-z]+$", "", name)
    return f"({_type(origins[0]).removesuffix('Gradient')})" if origins else "(other)"


def profile(plan: Plan, steps: int) -> Profile:
    """Run `steps` real steps of `plan` with a clock around each kernel, which adds about 50 ns to each."""
    if not isinstance(plan, JittedPlan):
        raise ArgumentError("The reference engine has no kernels to profile. Unset NETBUILDER_ENGINE.")
    leaves = (x.primitive.name for x in plan.nodes if isinstance(x.primitive, Placeholder) and x.size != 1)
    stored = {name for name in leaves if "\0" not in name}
    return Profile(
        [
            KernelTime(
                getattr(row.call.kernel, "function", type(row.call.kernel).__name__),
                tuple(dict.fromkeys(map(_name, row.origins))),
                total / steps,
                row.flops,
                row.traffic,
                row.shares,
                _layer(row.origins, stored),
            )
            for row, total in plan.prepare().timed_rows(steps)
        ]
    )
