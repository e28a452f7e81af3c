"""What a search moves, and the steps in which it does."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from netbuilder.compression.links import Selection, select
from netbuilder.compression.overrider import Range
from netbuilder.compression.subject import Subject
from netbuilder.compression.updating import check_settings, get_state, require_setting, setting_paths
from netbuilder.errors import ArgumentError


@dataclass(frozen=True, kw_only=True)
class Target:
    """A setting that the search moves from `from_` towards `to`, in each of the chosen overriders by itself.

    Args:
        from_: Where it starts; by default, at its present value.
        step: What a trial adds. It is halved when a trial fails, and while it would pass `to`.
        min_step: The setting is final once the step is smaller than this; by default, than an eighth of `step`.
        only: Which overriders, as for `update`; by default all that have the setting.
    """

    setting: str
    to: float
    step: float
    from_: float | None = None
    min_step: float | None = None
    only: Selection = None

    def __post_init__(self) -> None:
        for name in ("to", "step", "from_", "min_step"):
            if getattr(self, name) is not None or name in ("to", "step"):
                Range().checked(f"{name.rstrip('_')} of the target {self.setting!r}", getattr(self, name))
        if self.step == 0 or self.min_step == 0:
            raise ArgumentError(f"step and min_step of the target {self.setting!r} must not be 0.")
        if self.min_step is not None and abs(self.min_step) > abs(self.step):
            raise ArgumentError(
                f"min_step of the target {self.setting!r} is larger than its step, so it would never move."
            )


@dataclass
class Knob:
    """One setting of one link."""

    link: str
    setting: str
    value: float
    to: float
    step: float
    min_step: float
    whole: bool
    tries: int = 0

    @property
    def name(self) -> str:
        return f"{self.link}.{self.setting}"

    @property
    def is_open(self) -> bool:
        return self.step != 0 and abs(self.step) >= self.min_step

    @property
    def next_value(self) -> float:
        return round(self.value + self.step, 9)

    def halve(self) -> None:
        half = math.ceil(abs(self.step) / 2) * (abs(self.step) > 1) if self.whole else abs(self.step) / 2
        self.step = math.copysign(half, self.step)

    def fit_step(self) -> None:
        while self.is_open and (self.next_value - self.to) * self.step > 0:
            self.halve()


def make_knobs(subject: Subject, targets: Sequence[Target]) -> list[Knob]:
    """One for each target in each link that it chooses."""
    if not isinstance(targets, list | tuple) or not targets or not all(isinstance(each, Target) for each in targets):
        raise ArgumentError(f"targets must be a list of one Target or more, not {targets!r:.80}.")
    knobs: dict[str, Knob] = {}
    for target in targets:
        for link in require_setting(select(subject.links, target.only), target.setting):
            present = get_state(subject.model, only=link.name)[link.name][setting_paths(link, target.setting)[0]]
            start = present if target.from_ is None else target.from_
            least = abs(target.min_step or target.step / 8)
            knob = Knob(link.name, target.setting, start, target.to, target.step, least, isinstance(present, int))
            if knob.name in knobs:
                raise ArgumentError(f"Two targets move {knob.name}. Set them apart with only=.")
            if (knob.to - start) * knob.step < 0 or (knob.whole and knob.step % 1):
                raise ArgumentError(f"Steps of {knob.step} do not lead {knob.name} from {start} to {knob.to}.")
            for value in (start, knob.to):
                check_settings(subject, [link], {knob.setting: value})
            knobs[knob.name] = knob
    return list(knobs.values())
