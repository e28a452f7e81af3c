"""Where a plan's time goes: each kernel, with the user's operators that were fused into it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from netbuilder.compiler.plan import JittedPlan, Plan
from netbuilder.errors import ArgumentError


@dataclass(frozen=True)
class KernelTime:
    """One row of the tape, for one step."""

    kernel: str
    operators: tuple[str, ...]
    seconds: float
    flops: int
    bytes: int
    threads: int


@dataclass(frozen=True)
class Profile:
    """The kernels of a step, in the order in which they run. Print it for a table."""

    kernels: Sequence[KernelTime]
    pins: Sequence[str] = ()
    """For each axis whose size has changed and that still needs a plan for each size, the operator that pinned it."""

    def __iter__(self) -> Iterator[KernelTime]:
        return iter(self.kernels)

    @property
    def seconds(self) -> float:
        return sum(kernel.seconds for kernel in self.kernels)

    def __str__(self) -> str:
        lines = [f"{'us':>9} {'share':>6} {'GFLOP/s':>8} {'KiB':>8} {'GB/s':>6} {'threads':>7}  kernel: operators"]
        for k in self.kernels:
            per_nanosecond = 1e-9 / max(k.seconds, 1e-9)
            lines.append(
                f"{k.seconds * 1e6:9.2f} {k.seconds / max(self.seconds, 1e-9):6.1%} {k.flops * per_nanosecond:8.1f} "
                f"{k.bytes / 1024:8.1f} {k.bytes * per_nanosecond:6.1f} {k.threads:7}  "
                f"{k.kernel}: {', '.join(k.operators)}"
            )
        return "\n".join([*lines, f"{self.seconds * 1e6:9.2f} in all", *self.pins])


def _name(origin: Any) -> str:
    outputs = getattr(origin, "outputs", None)
    return f"{origin.type} -> " + outputs[0].rpartition("\0")[2] if outputs else str(origin)


def profile(plan: Plan, steps: int) -> Profile:
    """Run `steps` real steps of `plan` with a clock around each kernel, which adds about 50 ns to each."""
    if not isinstance(plan, JittedPlan):
        raise ArgumentError("The reference engine has no kernels to profile. Unset NETBUILDER_ENGINE.")
    return Profile(
        [
            KernelTime(
                getattr(row.call.kernel, "function", type(row.call.kernel).__name__),
                tuple(dict.fromkeys(map(_name, row.origins))),
                total / steps,
                row.flops,
                row.traffic,
                row.shares,
            )
            for row, total in plan.prepare().timed_rows(steps)
        ]
    )
