"""A log file of a training run, with a line of comma-separated figures for each call."""

from __future__ import annotations

import logging
import socket
import time
from collections.abc import Iterable, Mapping
from typing import Any

__all__ = ["ExternalLogger", "ModelTrainerLog"]

_log = logging.getLogger("experiment_logger")


class ExternalLogger:
    """The base of further places that a `ModelTrainerLog` reports to."""

    def set_runtime_args(self, runtime_args: dict[str, Any]) -> None:
        """Receives the run's arguments, its `experiment_id` and the `hostname`, once."""
        raise NotImplementedError(f"{type(self).__name__} must define set_runtime_args.")

    def log(self, log_dict: dict[str, Any]) -> None:
        """Receives each line's figures by name."""
        raise NotImplementedError(f"{type(self).__name__} must define log.")


class ModelTrainerLog:
    """Writes `<expname>_<date>_<time>.log` in the current folder. `runtime_args` is a dict or argparse's result."""

    def __init__(
        self, expname: str, runtime_args: Any, external_loggers: Iterable[ExternalLogger] | None = None
    ) -> None:
        self.experiment_id = f"{expname}_{time.strftime('%Y%m%d_%H%M%S')}"
        self.filename = self.experiment_id + ".log"
        self.external_loggers = list(external_loggers or ())
        self.headers: list[str] | None = None
        self.start_time = self.last_time = time.time()
        self.last_input_count = 0
        self.logstr(f"# {runtime_args}")
        for logger in self.external_loggers:
            given = runtime_args if isinstance(runtime_args, Mapping) else vars(runtime_args)
            logger.set_runtime_args({**given, "experiment_id": self.experiment_id, "hostname": socket.gethostname()})

    def logstr(self, str: str) -> None:
        """Add a line of any text."""
        with open(self.filename, "a", encoding="utf-8") as file:
            print(str, file=file)
        _log.info(str)

    def log(self, input_count: int, batch_count: int, additional_values: Mapping[str, Any]) -> None:
        """Add a line. The counts are totals since the start of the run; the first call also writes the header."""
        now = time.time()
        seconds, inputs = now - self.last_time, input_count - self.last_input_count
        self.last_time, self.last_input_count = now, input_count
        row = {
            "time_spent": seconds,
            "cumulative_time_spent": now - self.start_time,
            "input_count": inputs,
            "cumulative_input_count": input_count,
            "cumulative_batch_count": batch_count,
            "inputs_per_sec": inputs / seconds if seconds > 0 else 0.0,
            **{name: additional_values[name] for name in sorted(additional_values)},
        }
        if self.headers is None:
            self.headers = list(row)
            self.logstr(",".join(self.headers))
        self.logstr(",".join(map(str, row.values())))
        for logger in self.external_loggers:
            try:
                logger.log(row)
            except Exception:  # A dashboard that is down should not end the run.
                _log.exception("%s could not log a line.", type(logger).__name__)
