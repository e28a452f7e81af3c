"""The progress bar of `fit`."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping
from typing import Any


def wanted(progress: bool | None) -> bool:
    """Whether to show a bar: as asked, or else only on a terminal or in a notebook."""
    if progress is not None or sys.stderr is None:
        return bool(progress) and sys.stderr is not None
    try:
        return sys.stderr.isatty() or type(sys.stderr).__module__.startswith("ipykernel")
    except (AttributeError, ValueError):  # replaced by a bare object, or closed
        return False


def _has_no_size(stream: Any) -> bool:
    """The terminal of a container or a CI job often reports 0 by 0, and tqdm then draws nothing."""
    try:
        return 0 in os.get_terminal_size(stream.fileno())
    except (AttributeError, OSError, ValueError):
        return False


class ProgressBar:
    """One bar over all steps of a `fit`, so that the time left is that of the whole run."""

    def __init__(self, steps: int | None, last_epoch: int) -> None:
        from tqdm import tqdm

        self._last_epoch = last_epoch
        self._validation: dict[str, float] = {}
        size: dict[str, Any] = {"ncols": 120, "nrows": 24} if _has_no_size(sys.stderr) else {"dynamic_ncols": True}
        self._bar: Any = tqdm(total=steps, unit="step", file=sys.stderr, miniters=0, **size)

    def advance(self, steps: int, epoch: int, values: Mapping[str, float]) -> None:
        """Count finished steps, and show the running values of their epoch."""
        self._validation.update({name: value for name, value in values.items() if name.startswith("val_")})
        shown = {**values, **self._validation}
        self._bar.set_description_str(f"epoch {epoch}/{self._last_epoch}", refresh=False)
        self._bar.set_postfix_str(" ".join(f"{name}={value:.4g}" for name, value in shown.items()), refresh=False)
        self._bar.update(steps)

    def expect(self, steps_left: int) -> None:
        """Give the bar its total late: a generator's length is known only after its first epoch."""
        if self._bar.total is None:
            self._bar.total = self._bar.n + steps_left

    def close(self) -> None:
        """Leave the last state on the screen."""
        self._bar.close()
