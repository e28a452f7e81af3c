"""Lower densities and widths step by step, for as long as fine-tuning keeps the accuracy within a budget."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
import os
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from netbuilder.compression.estimator import Cost, estimate, table
from netbuilder.compression.links import Link
from netbuilder.compression.subject import Data, Subject
from netbuilder.compression.targets import Knob, Target, make_knobs
from netbuilder.compression.updating import configure, update
from netbuilder.errors import ArgumentError, CheckpointError, DivergenceError, did_you_mean, real_number, whole_number
from netbuilder.training.archive import Archive, PathLike
from netbuilder.training.callbacks import Callback
from netbuilder.training.files.container import read_archive, write_archive
from netbuilder.training.trainer import Trainer

_KIND, _VERSION = "search", 1
_STATE_FILE = "search.safetensors"
_SAMPLE_ROWS = 256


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


def _layer_of(link: Link, subject: Subject, layers: Mapping[str, Cost]) -> str | None:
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
    knobs: list[Knob]
    trials: list[Trial]

    @property
    def floor(self) -> float:
        return self.baseline - abs(self.baseline) * self.plan["tolerance"]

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
        knobs, trials = [Knob(**each) for each in saved["knobs"]], [Trial(**each) for each in saved["trials"]]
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
        metric: A blob that is better when higher; or "loss", whose negative is then the score.
        cost_key: The field of `Cost` that ranks the layers.
        mode: With "global", all targets step together, and the search ends when one of them is final.
        baseline: By default, the metric of the trainer as it is given.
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
    fit = functools.partial(
        trainer.fit, data, batch_size=batch_size, epochs=epochs, callbacks=callbacks, progress=False
    )
    lab = _Laboratory(trainer, Subject(trainer).batch(data, _SAMPLE_ROWS), fit, validation, metric, cost_key)
    plan: dict[str, Any] = {"metric": metric, "tolerance": tolerance, "mode": mode, "cost_key": cost_key}
    plan["baseline"], plan["targets"] = baseline, repr(list(targets) if isinstance(targets, tuple) else targets)

    with _opened(folder) as place:
        if (place / _STATE_FILE).exists():
            progress = _Progress.read(place, plan)
            trainer.load(progress.checkpoint(place))
        else:
            knobs, present = make_knobs(lab.subject, targets), lab.score()
            progress = _Progress(plan, present if baseline is None else lab.sign * baseline, knobs, [])
            trainer.save(progress.checkpoint(place))
        while (knobs := _next_knobs(progress, lab)) and len(progress.trials) <= limit:
            trial = _advance(progress, knobs, lab, place)
            if on_trial:
                on_trial(trial)

    best = progress.best
    assert best is not None and best.score is not None and best.cost is not None
    settings = {knob.name: knob.value for knob in progress.knobs}
    return SearchResult(progress.baseline, progress.floor, best.score, best.cost, settings, progress.trials, not knobs)


class _Laboratory:
    """Tries settings on a trainer, and measures it."""

    def __init__(
        self, trainer: Trainer, sample: Data, fit: Callable[[], object], validation: Data, metric: str, cost_key: str
    ) -> None:
        self.trainer, self.sample, self.fit = trainer, sample, fit
        self.validation, self.metric, self.cost_key = validation, metric, cost_key
        self.subject = Subject(trainer)
        self.links = {link.name: link for link in self.subject.links}
        self.sign = -1 if metric in ("loss", self.subject.recipe.loss) else 1

    def score(self) -> float:
        if self.sign < 0:
            return -self.trainer.evaluate(self.validation, metrics=[])["loss"]
        return self.trainer.evaluate(self.validation, metrics=[self.metric])[self.metric]

    def costs(self, knobs: Sequence[Knob]) -> list[int]:
        """The cost of each one's layer."""
        layers = estimate(self.trainer, self.sample).layers
        found = (_layer_of(self.links[knob.link], self.subject, layers) for knob in knobs)
        return [getattr(layers[layer], self.cost_key) if layer else 0 for layer in found]

    def attempt(self, number: int, knobs: Sequence[Knob], floor: float) -> Trial:
        """Trial 0 updates all overriders; a later one, only the chains that it changes."""
        changes = {knob.name: knob.next_value if number else knob.value for knob in knobs}
        for knob in knobs:
            configure(self.trainer, only=knob.link, **{knob.setting: changes[knob.name]})
        update(
            self.trainer, only=[self.links[knob.link].tensor for knob in knobs] if number else None, data=self.sample
        )
        try:
            self.fit()
        except DivergenceError:
            return Trial(number, changes, None, None, False)
        score, cost = self.score(), getattr(estimate(self.trainer, self.sample).total, self.cost_key)
        return Trial(number, changes, score, cost, score >= floor)


def _next_knobs(progress: _Progress, lab: _Laboratory) -> list[Knob]:
    """Those that the next trial sets; none at the end."""
    if not progress.trials:
        return progress.knobs
    for knob in progress.knobs:
        knob.fit_step()
    movable = [knob for knob in progress.knobs if knob.is_open]
    if progress.plan["mode"] == "global" or not movable:
        return movable if len(movable) == len(progress.knobs) else []
    return [min(zip(movable, lab.costs(movable), strict=True), key=lambda pair: (-pair[1], pair[0].tries))[0]]


def _advance(progress: _Progress, knobs: Sequence[Knob], lab: _Laboratory, folder: Path) -> Trial:
    """Make one trial, keep it or take it back, and save the progress."""
    earlier, trial = progress.checkpoint(folder), None
    try:
        trial = lab.attempt(len(progress.trials), knobs, progress.floor)
    finally:
        if trial is None or not trial.accepted:
            lab.trainer.load(earlier)
    if not (trial.accepted or progress.trials):
        raise ArgumentError(
            f"The starting values already miss the floor of {progress.floor:.4f} ({trial}). "
            "Start nearer to the dense net, fine-tune for more epochs, or raise the tolerance."
        )
    for knob in knobs:
        knob.tries += 1
        if trial.accepted:
            knob.value = trial.changes[knob.name]
        else:
            knob.halve()
    progress.trials.append(trial)
    # The new checkpoint is whole before the state names it, and the old one goes only after that.
    if trial.accepted:
        lab.trainer.save(progress.checkpoint(folder))
    progress.write(folder)
    if trial.accepted:
        earlier.unlink()
    return trial
