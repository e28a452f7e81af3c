"""Refresh and change the state of a model's overriders: now, or on a schedule."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from netbuilder import execution as ex
from netbuilder.compression.links import Link, Selection, select
from netbuilder.compression.overrider import Overrider, walk
from netbuilder.compression.site import KINDS, Site
from netbuilder.compression.subject import Data, Model, Subject
from netbuilder.errors import ArgumentError, DataError, did_you_mean, whole_number
from netbuilder.training.callbacks import Callback, Logs

if TYPE_CHECKING:
    from netbuilder.training.trainer import Trainer

Changes = Mapping[str, Any]


def update(model: Model, *, only: Selection = None, data: Data | None = None) -> None:
    """Refresh masks, points and other state from the present values. Along a chain, each link sees its own input.

    Args:
        model: A `Trainer`, or a `ModelHelper` whose parameters are in the current workspace.
        only: Parameter or layer names, overrider classes or their names, or "fc1_w/MagnitudePruner"; `*` is a wildcard.
        data: One batch. It is needed only by overriders that measure an activation or a gradient.
    """
    subject = Subject(model)
    chosen = select(subject.links, only)
    _require_data(chosen, data)
    before = subject.read()
    values = dict(before)
    peers = defaultdict(list)
    for link in subject.links:
        peers[type(link.overrider)].append((link.overrider, link.site(before)))

    def refresh(link: Link, x: np.ndarray) -> None:
        if not np.isfinite(x).all():
            raise DataError(f"{link.tensor!r} holds NaN or infinity, so {link.name} was not updated, nor any other.")
        site = link.site(values, peers[type(link.overrider)])
        link.overrider.refresh(x, site)
        values.update(link.arrays(site))

    for kind in KINDS:
        links = [link for link in chosen if link.kind == kind]
        measuring = {link.name: link for link in links if kind == "parameter" or link.overrider.measures(kind)}
        for link in links:
            if link.name not in measuring:
                refresh(link, np.zeros(0, np.float32))
        steps = _parameter_steps(subject.steps) if kind == "parameter" else subject.steps
        goals = {step: own for step in steps if (own := Link.of(step)) and own.name in measuring}
        if missed := measuring.keys() - {link.name for link in goals.values()}:
            raise ArgumentError(f"{min(missed)} is inside a nested net, where it cannot measure. Give it fixed values.")
        batch = subject.batch(data) if goals and data is not None and kind != "parameter" else {}
        blobs = {**values, **batch}
        for step in ex.prune(steps, (), effects=False, also=goals):
            if step in goals:
                refresh(goals[step], np.asarray(blobs[step.inputs[0]]))
                blobs.update({name: values[name] for name in goals[step].blobs})
            blobs.update(ex.evaluate(step, blobs, training=kind == "gradient"))
    subject.write({name: array for name, array in values.items() if array is not before[name]})


def _parameter_steps(steps: Sequence[ex.Instruction]) -> list[ex.Instruction]:
    """The links in front of parameters, each once. They read only state, so those of nested nets can run here."""
    found: dict[str, ex.Instruction] = {}
    for step in steps:
        nested = [inner for each in step.nested.values() for inner in _parameter_steps(each)]
        for each in (step, *nested):
            if (link := Link.of(each)) and link.kind == "parameter":
                found.setdefault(link.name, each)
    return list(found.values())


def _require_data(links: Sequence[Link], data: Data | None) -> None:
    for link in links if data is None else ():
        if link.kind != "parameter" and link.overrider.measures(link.kind):
            raise ArgumentError(f"To update {link.name}, its {link.kind} must be measured. Pass data= one batch.")


def configure(model: Model, *, only: Selection = None, **settings: Any) -> None:
    """Change settings, such as `density=0.1` or `width=4`, of the chosen overriders that have them.

    `enable=False` switches overriders off, and `should_update=False` holds their state. Nothing is planned again.
    Masks and measured points follow at the next update. A setting of a wrapped quantizer may also be given by its path,
    as in `**{"quantizer.width": 3}`.
    """
    subject = Subject(model)
    subject.write(check_settings(subject, select(subject.links, only), settings))


def setting_paths(link: Link, name: str) -> list[str]:
    """The settings of a link that `name` means: the overrider's own, or else those of all that it wraps."""
    paths = [prefix + key for prefix, part in walk(link.overrider) for key in part.own_settings()]
    return [name] if name in paths else [path for path in paths if path.endswith("." + name)]


def require_setting(links: Sequence[Link], name: str) -> list[Link]:
    """Those of `links` that have this setting."""
    having = [link for link in links if setting_paths(link, name)]
    if not having:
        known = sorted({key for link in links for _, part in walk(link.overrider) for key in part.own_settings()})
        hint = did_you_mean(name, known) or f" They have: {', '.join(known)}."
        raise ArgumentError(f"None of the chosen overriders has a setting {name!r} that can be changed.{hint}")
    return having


def check_settings(subject: Subject, links: Sequence[Link], settings: Changes) -> dict[str, np.ndarray]:
    """The links' vectors of settings after a change, which is checked as their constructors would check it."""
    for name in settings:
        require_setting(links, name)
    arrays, vectors = subject.read([blob for link in links for blob in link.blobs]), {}
    for link in links:
        site = link.site(arrays)
        given = {path: value for name, value in settings.items() for path in setting_paths(link, name)}
        for prefix, part in walk(link.overrider):
            present = _own_settings(part, site, prefix)
            part.check_change({key: given.get(prefix + key, value) for key, value in present.items()})
        for path, value in given.items():
            site[path] = value
        vectors[link.settings_blob] = link.arrays(site)[link.settings_blob]
    return vectors


def _own_settings(part: Overrider, site: Site[np.ndarray], prefix: str) -> dict[str, Any]:
    return {key: type(first)(site.number(prefix + key)) for key, first in part.own_settings().items()}


def get_state(model: Model, *, only: Selection = None) -> dict[str, dict[str, Any]]:
    """Copies of each overrider's settings and slots: `get_state(trainer)["fc1_w/MagnitudePruner"]["mask"]`."""
    subject = Subject(model)
    links = select(subject.links, only)
    arrays = subject.read([blob for link in links for blob in link.blobs])
    state: dict[str, dict[str, Any]] = {}
    for link in links:
        site = link.site(arrays)
        state[link.name] = {
            prefix + key: value
            for prefix, part in walk(link.overrider)
            for key, value in _own_settings(part, site, prefix).items()
        }
        state[link.name].update({"updated": bool(site.updated), **{key: site[key] for key in link.slots}})
    return state


class UpdateOverriders(Callback):
    """Call `update` every so many steps or epochs. It counts as the trainer does, so a resumed run keeps the schedule.

    Args:
        start: The count of the first update; by default one period. With 0, it comes before the first step.
        stop: No update comes after this count, so that the rest of the run fine-tunes the last masks.
        values: For a setting, its value at each update in turn, as in `{"density": [0.5, 0.2, 0.1]}`. The last stays.
        only: As for `update`.
        data: As for `update`.
    """

    def __init__(
        self,
        *,
        every_steps: int | None = None,
        every_epochs: int | None = None,
        start: int | None = None,
        stop: int | None = None,
        values: Mapping[str, Sequence[float]] | None = None,
        only: Selection = None,
        data: Data | None = None,
    ) -> None:
        if (every_steps is None) == (every_epochs is None):
            raise ArgumentError("UpdateOverriders needs either every_steps or every_epochs.")
        self.in_steps = every_steps is not None
        self.period = whole_number(*(("every_steps", every_steps) if self.in_steps else ("every_epochs", every_epochs)))
        self.start = self.period if start is None else whole_number("start", start, least=0)
        self.stop = None if stop is None else whole_number("stop", stop, least=self.start)
        self.every_steps = int(np.gcd(self.period, self.start)) if self.in_steps else None
        self.values = dict(values or {})
        for name, series in self.values.items():
            if not isinstance(series, list | tuple | np.ndarray) or not len(series):
                raise ArgumentError(f"values[{name!r}] must be a list with a value for each update, not {series!r}.")
        self.only, self.data = only, data

    def _settings(self, turn: int) -> dict[str, float]:
        return {name: series[min(turn, len(series) - 1)] for name, series in self.values.items()}

    def _update_if_due(self, trainer: Trainer) -> None:
        count = trainer.steps if self.in_steps else trainer.epochs
        turn, rest = divmod(count - self.start, self.period)
        if turn < 0 or rest or (self.stop is not None and count > self.stop) or self.state.get("done") == count:
            return
        configure(trainer, only=self.only, **self._settings(turn))
        update(trainer, only=self.only, data=self.data)
        self.state["done"] = count

    def is_warming_up(self, trainer: Trainer) -> bool:
        """Until the update that brings the last of the `values`, the net is less compressed than it is meant to be."""
        if self.stop is not None and (trainer.steps if self.in_steps else trainer.epochs) > self.stop:
            return False
        turns = max(map(len, self.values.values()), default=1) - 1
        turns = turns if self.stop is None else min(turns, (self.stop - self.start) // self.period)
        return self.state.get("done", -1) < self.start + turns * self.period

    def on_fit_begin(self, trainer: Trainer) -> None:
        subject = Subject(trainer)
        links = select(subject.links, self.only)
        _require_data(links, self.data)
        for turn in range(max(map(len, self.values.values()), default=0)):
            check_settings(subject, links, self._settings(turn))  # A bad value must not wait for its turn.
        self._update_if_due(trainer)

    def on_step_end(self, trainer: Trainer, logs: Logs) -> None:
        self._update_if_due(trainer)

    def on_epoch_end(self, trainer: Trainer, logs: Logs) -> None:
        if not self.in_steps:
            self._update_if_due(trainer)
