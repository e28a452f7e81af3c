"""Lower densities and widths step by step, for as long as fine-tuning keeps the accuracy within a budget."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from netbuilder.compression.estimator import Cost, estimate, table
from netbuilder.compression.links import Link, Selection, select
from netbuilder.compression.overrider import Range
from netbuilder.compression.subject import Data, Subject
from netbuilder.compression.updating import check_settings, configure, get_state, require_setting, setting_paths, update
from netbuilder.errors import ArgumentError, CheckpointError, DivergenceError, did_you_mean
from netbuilder.training.archive import Archive, PathLike, read_archive, write_archive
from netbuilder.training.callbacks import Callback
from netbuilder.training.settings import real_number, whole_number
from netbuilder.training.trainer import Trainer

_KIND, _VERSION = "search", 1
_STATE_FILE = "search.safetensors"
_SAMPLE_ROWS = 256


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


@dataclass(frozen=True)
class Trial:
    """One attempt: the settings that it changed, by "fc1_w/MagnitudePruner.density", and how the fine-tuned net did."""

    number: int
    changes: dict[str, float]
    score: float | None
    """None if the fine-tuning diverged."""
    cost: int | None
    accepted: bool

    def __str__(self) -> str:
        changes = ", ".join(f"{name}={value:g}" for name, value in self.changes.items())
        outcome = "diverged" if self.score is None else f"score {self.score:.4f}, cost {self.cost:,}"
        return f"trial {self.number}: {changes}: {outcome}, {'kept' if self.accepted else 'taken back'}"


@dataclass(frozen=True)
class SearchResult:
    """Where a search stands. It is `finished` unless `max_steps` cut it short."""

    baseline: float
    floor: float
    score: float
    cost: int
    settings: dict[str, float]
    trials: list[Trial]
    finished: bool

    def to_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    def __str__(self) -> str:
        head = f"score {self.score:.4f} (baseline {self.baseline:.4f}, floor {self.floor:.4f}), cost {self.cost:,}"
        count = f"{len(self.trials)} trials{'' if self.finished else ', not finished'}"
        return f"{head}, after {count}\n" + table([[name, f"{value:g}"] for name, value in self.settings.items()])


@dataclass
class _Knob:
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


def _knobs(trainer: Trainer, subject: Subject, targets: Sequence[Target]) -> list[_Knob]:
    if not isinstance(targets, list | tuple) or not targets or not all(isinstance(each, Target) for each in targets):
        raise ArgumentError(f"targets must be a list of one Target or more, not {targets!r:.80}.")
    knobs: dict[str, _Knob] = {}
    for target in targets:
        for link in require_setting(select(subject.links, target.only), target.setting):
            present = get_state(trainer, only=link.name)[link.name][setting_paths(link, target.setting)[0]]
            start = present if target.from_ is None else target.from_
            least = abs(target.min_step or target.step / 8)
            knob = _Knob(link.name, target.setting, start, target.to, target.step, least, isinstance(present, int))
            if knob.name in knobs:
                raise ArgumentError(f"Two targets move {knob.name}. Set them apart with only=.")
            if (knob.to - start) * knob.step < 0 or (knob.whole and knob.step % 1):
                raise ArgumentError(f"Steps of {knob.step} do not lead {knob.name} from {start} to {knob.to}.")
            for value in (start, knob.to):
                check_settings(subject, [link], {knob.setting: value})
            knobs[knob.name] = knob
    return list(knobs.values())


def _layer_of(link: Link, subject: Subject, layers: dict[str, Cost]) -> str | None:
    """The layer whose cost a link lowers: the activation's own, or the first that its parameter flows into."""
    if link.tensor in layers:
        return link.tensor
    reached = {link.tensor.removesuffix("_grad") if link.kind == "gradient" else link.input}
    for step in subject.steps:
        if not reached.isdisjoint(step.inputs):
            reached.update(step.outputs)
            if step.outputs and step.outputs[0] in layers:
                return step.outputs[0]
    return None


@contextlib.contextmanager
def _opened(folder: PathLike | None) -> Iterator[Path]:
    if folder is None:
        with tempfile.TemporaryDirectory() as scratch:
            yield Path(scratch)
        return
    try:
        os.makedirs(folder, exist_ok=True)
    except OSError as error:
        raise ArgumentError(f"Cannot make the search's folder {os.fspath(folder)!r}: {error}.") from error
    yield Path(folder)


@dataclass
class _Progress:
    """All that a resumed search needs, besides the checkpoint of the last accepted trial."""

    plan: dict[str, Any]
    baseline: float
    knobs: list[_Knob]
    trials: list[Trial]

    @property
    def best(self) -> Trial | None:
        return next((trial for trial in reversed(self.trials) if trial.accepted), None)

    def checkpoint(self, folder: Path) -> Path:
        return folder / (f"trial-{self.best.number}.safetensors" if self.best else "start.safetensors")

    def write(self, folder: Path) -> None:
        write_archive(folder / _STATE_FILE, Archive(_KIND, _VERSION, dataclasses.asdict(self), {}))

    @classmethod
    def read(cls, folder: Path, plan: dict[str, Any]) -> _Progress:
        path = folder / _STATE_FILE
        archive = read_archive(path)
        if (archive.kind, archive.version) != (_KIND, _VERSION):
            raise CheckpointError(f"{str(path)!r} is not the state of a search, or comes from a newer netbuilder.")
        saved = archive.description
        if changed := [key for key in plan if saved["plan"].get(key) != plan[key]]:
            raise ArgumentError(f"The search in {str(folder)!r} began with other {changed[0]}. Give a new folder.")
        knobs, trials = [_Knob(**each) for each in saved["knobs"]], [Trial(**each) for each in saved["trials"]]
        return cls(plan, saved["baseline"], knobs, trials)


def search(
    trainer: Trainer,
    data: Data,
    validation: Data,
    *,
    targets: Sequence[Target],
    batch_size: int,
    metric: str = "accuracy",
    tolerance: float = 0.01,
    epochs: int = 1,
    cost_key: str = "stored_bits",
    mode: Literal["layer", "global"] = "layer",
    baseline: float | None = None,
    max_steps: int | None = None,
    folder: PathLike | None = None,
    callbacks: Sequence[Callback] = (),
    on_trial: Callable[[Trial], object] | None = None,
) -> SearchResult:
    """Move the `targets` as far as the validation score allows, and leave the trainer at the last accepted trial.

    Trial 0 tries the starting values. Each later one takes a step in the costliest layer that can still move, updates
    its overriders and fine-tunes. If the score falls under baseline * (1 - tolerance), the trial is taken back and the
    step is halved.

    Args:
        data: What to fine-tune on, for `epochs` epochs in each trial, with `batch_size` and `callbacks` as in `fit`.
        validation: What to judge by. Keep the test set out of both.
        metric: A blob that is better when higher.
        cost_key: The field of `Cost` that ranks the layers.
        mode: With "global", all targets step together, and the search ends when one of them is final.
        baseline: By default, the score of the trainer as it is given.
        max_steps: The most trials after trial 0, those of earlier calls included.
        folder: Keeps the state after each trial. A search that finds state there goes on from it.
        on_trial: Is called with each `Trial` when it has been decided and saved.
    """
    costs = [field.name for field in dataclasses.fields(Cost)]
    if cost_key not in costs:
        raise ArgumentError(f"cost_key must be one of {', '.join(costs)}.{did_you_mean(str(cost_key), costs)}")
    if mode not in ("layer", "global"):
        raise ArgumentError(f"mode must be 'layer' or 'global', not {mode!r}.")
    tolerance, epochs = real_number("tolerance", tolerance, zero=True, below=1), whole_number("epochs", epochs, least=0)
    batch_size, metric = whole_number("batch_size", batch_size), str(metric)
    limit = math.inf if max_steps is None else whole_number("max_steps", max_steps, least=0)
    baseline = None if baseline is None else real_number("baseline", baseline)
    if not isinstance(trainer, Trainer):
        raise ArgumentError(f"search fine-tunes, so it needs a Trainer, not {trainer!r:.60}.")
    subject = Subject(trainer)
    sample = subject.batch(data, _SAMPLE_ROWS)
    links = {link.name: link for link in subject.links}
    plan: dict[str, Any] = {"metric": metric, "tolerance": tolerance, "mode": mode, "cost_key": cost_key}
    plan["baseline"], plan["targets"] = baseline, repr(list(targets) if isinstance(targets, tuple) else targets)

    def score() -> float:
        return float(trainer.evaluate(validation, metrics=[metric])[metric])

    def attempt(number: int, values: dict[str, tuple[_Knob, float]], floor: float) -> Trial:
        for knob, value in values.values():
            configure(trainer, only=knob.link, **{knob.setting: value})
        tensors = {links[knob.link].tensor for knob, _ in values.values()}
        touched = [name for name, link in links.items() if link.tensor in tensors or number == 0]
        update(trainer, only=touched, data=sample)
        changes = {name: value for name, (_, value) in values.items()}
        try:
            if epochs:
                trainer.fit(data, batch_size=batch_size, epochs=epochs, callbacks=callbacks, progress=False)
        except DivergenceError:
            return Trial(number, changes, None, None, False)
        reached = score()
        return Trial(number, changes, reached, getattr(estimate(trainer, sample).total, cost_key), reached >= floor)

    def next_knobs(knobs: list[_Knob]) -> list[_Knob]:
        for knob in knobs:
            knob.fit_step()
        movable = [knob for knob in knobs if knob.is_open]
        if mode == "global" or not movable:
            return movable if len(movable) == len(knobs) else []
        layers = dict(estimate(trainer, sample).layers)

        def rank(knob: _Knob) -> tuple[float, int]:
            layer = _layer_of(links[knob.link], subject, layers)
            return -(getattr(layers[layer], cost_key) if layer else 0), knob.tries

        return [min(movable, key=rank)]

    with _opened(folder) as place:
        if (place / _STATE_FILE).exists():
            progress = _Progress.read(place, plan)
            trainer.load(progress.checkpoint(place))
        else:
            knobs, present = _knobs(trainer, subject, targets), score()
            progress = _Progress(plan, present if baseline is None else baseline, knobs, [])
            trainer.save(progress.checkpoint(place))
        floor = progress.baseline - abs(progress.baseline) * tolerance
        while (knobs := next_knobs(progress.knobs) if progress.trials else progress.knobs) and len(
            progress.trials
        ) <= limit:
            number, earlier = len(progress.trials), progress.checkpoint(place)
            values = {knob.name: (knob, knob.next_value if number else knob.value) for knob in knobs}
            try:
                trial = attempt(number, values, floor)
            except BaseException:
                trainer.load(earlier)
                raise
            if not trial.accepted:
                trainer.load(earlier)
            if not trial.accepted and number == 0:
                raise ArgumentError(
                    f"The starting values already miss the floor of {floor:.4f} ({trial}). "
                    "Start nearer to the dense net, fine-tune for more epochs, or raise the tolerance."
                )
            for knob, value in values.values():
                knob.tries += 1
                if trial.accepted:
                    knob.value = value
                else:
                    knob.halve()
            progress.trials.append(trial)
            # The new checkpoint is whole before the state names it, and the old one goes only after that.
            if trial.accepted:
                trainer.save(progress.checkpoint(place))
            progress.write(place)
            if trial.accepted:
                earlier.unlink()
            if on_trial:
                on_trial(trial)

    best = progress.best
    assert best is not None and best.score is not None and best.cost is not None
    settings = {knob.name: knob.value for knob in progress.knobs}
    return SearchResult(progress.baseline, floor, best.score, best.cost, settings, progress.trials, not knobs)
