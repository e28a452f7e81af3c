"""A link is one overrider in front of one tensor, recorded as one operator.

The operator describes the link in full, so a net that was pickled or loaded from a file can still be updated.
"""

from __future__ import annotations

import fnmatch
import json
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from netbuilder import graph as g
from netbuilder.compression.overrider import Overrider, all_settings, from_plain
from netbuilder.compression.site import Kind, Site
from netbuilder.errors import ArgumentError, ShapeError, did_you_mean
from netbuilder.execution import Instruction
from netbuilder.graph import Tensor
from netbuilder.ops.checks import require_floats
from netbuilder.ops.registry import OpContext, operator

OVERRIDE = "Override"
CHANNEL_MASK = "ChannelMask"

Selection = str | type[Overrider] | Sequence[str | type[Overrider]] | None


def _parsed(text: str) -> Overrider:
    try:
        overrider = from_plain(json.loads(text))
    except (json.JSONDecodeError, TypeError, RecursionError) as error:
        raise ArgumentError(f"{text!r:.80} describes no overrider: {error}") from None
    if not isinstance(overrider, Overrider):
        raise ArgumentError(f"{text!r:.80} describes no overrider.")
    return overrider


@operator(OVERRIDE, differentiable=lambda inputs, arguments: (0, *arguments.get("trained", ())))
def override(
    x: Tensor,
    values: Tensor,
    *state: Tensor,
    overrider: str,
    link: str,
    kind: Kind,
    settings: Sequence[str],
    slots: Sequence[str] = (),
    trained: Sequence[int] = (),
    axis: int = 0,
    op: OpContext,
) -> list[Tensor]:
    """Applies an overrider of `netbuilder.compression`, and gives its penalty as a second output.

    `values` holds the `settings`, and each further input is one of the `slots`. `UseOverrider` records it.
    """
    require_floats(x)
    if values.shape != (len(settings),) or len(state) != len(slots):
        raise ShapeError(f"It needs {len(settings)} settings and {len(slots)} slots.")
    rule = _parsed(overrider)
    known = {key: g.constant(value, x.dtype) for key, value in all_settings(rule).items()}
    known.update({key: values[place].astype(x.dtype) for place, key in enumerate(settings)})
    known.update({key: slot.astype(x.dtype) for key, slot in zip(slots, state, strict=True)})

    def noise(shape: tuple[int, ...]) -> Tensor:
        return g.uniform(shape, op.key, op.first_row * math.prod(shape[1:]) if kind == "activation" else 0)

    site = Site(link.rpartition("/")[0], kind, axis, known, noise=noise if op.training else None)
    y = rule.transform(x, site) if x.size else x
    return [y] if len(op.outputs) < 2 else [y, g.where(site.enabled, rule.penalty(x, site), 0)]


@operator(CHANNEL_MASK, differentiable=(0,))
def channel_mask(x: Tensor, mask: Tensor, settings: Tensor | None = None, *, axis: int = 0) -> Tensor:
    """Multiplies each channel by an element of `mask`, unless the first of a pruner's `settings` switches it off."""
    require_floats(x)
    axis = g.normalize_axis(axis, x.ndim)
    if mask.shape != (x.shape[axis],):
        raise ShapeError(f"The mask of the shape {mask.shape} does not fit axis {axis} of {x.shape}.")
    if settings is not None:
        mask = g.where(settings.reshape(-1)[0] > 0, mask, 1)
    return x * mask.astype(x.dtype).reshape(-1, *[1] * (x.ndim - 1 - axis))


@dataclass(frozen=True)
class Link:
    """A recorded `Override` operator. Its `name` is that of its tensor and its overrider: "fc1_w/MagnitudePruner"."""

    name: str
    overrider: Overrider
    kind: Kind
    axis: int
    input: str
    output: str
    settings_blob: str
    settings: tuple[str, ...]
    slots: Mapping[str, str]

    @classmethod
    def of(cls, step: Instruction) -> Link | None:
        if step.type != OVERRIDE:
            return None
        given = step.keywords
        return cls(
            given["link"],
            _parsed(given["overrider"]),
            given["kind"],
            given.get("axis", 0),
            step.recorded[0][0],
            step.recorded[1][0],
            step.recorded[0][1],
            tuple(given["settings"]),
            dict(zip(given.get("slots", ()), step.recorded[0][2:], strict=True)),
        )

    @property
    def tensor(self) -> str:
        return self.name.rpartition("/")[0]

    @property
    def blobs(self) -> list[str]:
        return [self.settings_blob, *self.slots.values()]

    def site(self, arrays: Mapping[str, np.ndarray], peers: Sequence[Any] = ()) -> Site[np.ndarray]:
        """The link's state among `arrays`. Assigning to the site leaves them unchanged."""
        numbers = {**all_settings(self.overrider), **dict(zip(self.settings, arrays[self.settings_blob], strict=True))}
        values = {key: np.array(value, np.float32) for key, value in numbers.items()}
        values.update({key: arrays[blob] for key, blob in self.slots.items()})
        return Site(self.tensor, self.kind, self.axis, values, peers=peers)

    def arrays(self, site: Site[np.ndarray]) -> dict[str, np.ndarray]:
        """The inverse of `site`."""
        settings = np.array([site[key] for key in self.settings], np.float32)
        return {self.settings_blob: settings, **{blob: site[key] for key, blob in self.slots.items()}}

    def matches(self, pattern: str | type[Overrider]) -> bool:
        if isinstance(pattern, type):
            return isinstance(self.overrider, pattern)
        names = (self.name, self.tensor, type(self.overrider).__name__)
        return any(name == pattern or fnmatch.fnmatchcase(name, pattern) for name in names)


def links_in(steps: Iterable[Instruction]) -> list[Link]:
    """All links in the order in which they run, those of nested nets too, each once."""
    found: dict[str, Link] = {}
    for step in steps:
        own = Link.of(step)
        for link in [own] if own else links_in(inner for nested in step.nested.values() for inner in nested):
            found.setdefault(link.name, link)
    return list(found.values())


def select(links: Sequence[Link], only: Selection) -> list[Link]:
    """The links that `only` names. It is an error if a pattern matches none."""
    if not links:
        raise ArgumentError("This model has no overriders. Build its layers inside `with UseOverrider({...}):`.")
    if only is None:
        return list(links)
    given: Sequence[Any] = only if isinstance(only, list | tuple) else [only]
    patterns: list[Any] = [pattern if isinstance(pattern, type) else str(pattern) for pattern in given]
    for pattern in patterns:
        if not any(link.matches(pattern) for link in links):
            names = [name for link in links for name in (link.tensor, link.name)]
            hint = did_you_mean(str(pattern), names) or f" There are: {', '.join(names[1::2]):.400}."
            raise ArgumentError(f"only={getattr(pattern, '__name__', pattern)!r} matches no overrider.{hint}")
    return [link for link in links if any(map(link.matches, patterns))]
