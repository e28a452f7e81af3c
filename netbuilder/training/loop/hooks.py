"""The callbacks of one fit: in which order they run, and what they hand each other."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from numbers import Real
from typing import TYPE_CHECKING, Any

from netbuilder.errors import ArgumentError, whole_number
from netbuilder.training.callbacks import Callback, Checkpoint, CsvLog, EarlyStopping, Monitor, TensorBoard
from netbuilder.training.history import History

if TYPE_CHECKING:
    from netbuilder.training.trainer import Trainer

_HOOKS = ("on_fit_begin", "on_gradients", "on_step_end", "on_epoch_end")


class Hooks:
    """They run as the user listed them, but for those that must see what the others add or change."""

    def __init__(self, callbacks: Any) -> None:
        given = list(callbacks) if isinstance(callbacks, list | tuple) else [] if callbacks is None else [callbacks]
        for callback in given:
            if not isinstance(callback, Callback):
                raise ArgumentError(
                    f"{callback!r} is no callback. Derive from netbuilder.training.Callback and pass an instance, "
                    "or wrap a function in OnEpoch, OnStep or OnGradients."
                )
        self.all: list[Callback] = sorted(given, key=_turn)
        self.gradients = [callback for callback in self.all if _overrides(callback, "on_gradients")]
        self.steps = [
            (callback, whole_number("every_steps", callback.every_steps))
            for callback in self.all
            if _overrides(callback, "on_step_end") and callback.every_steps is not None
        ]
        self.may_change = any(_is_foreign(callback, hook) for callback in self.all for hook in _HOOKS)
        """Whether any may change the data or the parameters."""
        self.may_change_in_epoch = bool(self.gradients) or any(_is_foreign(x, "on_step_end") for x, _ in self.steps)

    def expect(self, modes: Mapping[str, str | None]) -> None:
        """Tell the monitors what fit measures, and for a `Metric` which way is better."""
        may_add = any(_is_foreign(callback, "on_epoch_end") for callback in self.all)
        late = [x for x in self.all if isinstance(x, Monitor) and not x._expect(modes, may_add)]
        self.all.sort(key=lambda callback: _turn(callback) or 0.5 * (callback in late))

    def leave_out(self, callbacks: Collection[Callback]) -> None:
        self.all = [callback for callback in self.all if callback not in callbacks]
        self.steps = [(callback, every) for callback, every in self.steps if callback not in callbacks]

    def keyed(self) -> dict[str, Callback]:
        """Under names that the same list of callbacks gets again in another process."""
        seen: Counter[str] = Counter()
        keyed = {}
        for callback in self.all:
            kind = type(callback).__name__
            keyed[f"{kind}#{seen[kind]}"] = callback
            seen[kind] += 1
        return keyed

    def end_step(self, trainer: Trainer, due: Iterable[Callback], logs: dict[str, float]) -> None:
        for callback in due:
            callback.on_step_end(trainer, given := dict(logs))
            logs |= _added(given, logs)

    def end_epoch(self, trainer: Trainer, logs: dict[str, float], histories: Sequence[History]) -> None:
        counts = not any(callback.is_warming_up(trainer) for callback in self.all)
        for callback in self.all:
            if isinstance(callback, EarlyStopping):
                callback._note_scored(trainer, counts, self.may_change)
        for callback in self.all:
            callback.on_epoch_end(trainer, given := dict(logs))
            logs |= (added := _added(given, logs))
            for history in histories:
                history._amend(added)


def _turn(callback: Callback) -> int:
    return 2 if isinstance(callback, Checkpoint) else int(isinstance(callback, CsvLog | TensorBoard))


def _added(given: Mapping[str, Any], logs: Mapping[str, float]) -> dict[str, float]:
    values = {name: x.item() if getattr(x, "shape", None) == () else x for name, x in given.items() if name not in logs}
    return {str(name): float(value) for name, value in values.items() if isinstance(value, Real)}


def _overrides(callback: Callback, hook: str) -> bool:
    return getattr(getattr(callback, hook), "__func__", None) is not getattr(Callback, hook)


def _is_foreign(callback: Callback, hook: str) -> bool:
    """Whether the hook runs other code than that of `callbacks.py`, which only reads."""
    is_ours = getattr(getattr(callback, hook), "__module__", None) == Callback.__module__
    return _overrides(callback, hook) and (not is_ours or hasattr(callback, "function"))
