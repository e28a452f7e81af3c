"""`netbuilder train`."""

from __future__ import annotations

import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from netbuilder.cli import console, nets, options
from netbuilder.cli.sources import Sources
from netbuilder.cli.starting import Job, started
from netbuilder.cli.workers import crew_of
from netbuilder.errors import DivergenceError
from netbuilder.training import Callback, Trainer
from netbuilder.training.callbacks import Logs
from netbuilder.training.loop.interrupts import uninterrupted

_SECONDS_BETWEEN_SAVES = 2.0


class _Keeper(Callback):
    """Makes the run's folder once the data has passed its checks, and keeps it up to date."""

    every_rank = False

    def __init__(self, job: Job, quiet: bool) -> None:
        self.job, self.quiet = job, quiet
        self.saved_at = time.monotonic()

    def on_fit_begin(self, trainer: Trainer) -> None:
        with uninterrupted():
            self.job.begin()
        if not self.quiet:
            doing = (
                f"Resuming {self.job.run.folder} after epoch {trainer.epochs}"
                if self.job.resumes
                else f"Training {self.job.run.folder}"
            )
            console.note(f"{doing}: {self.job.experiment.data.describe()}.")
            if (encoding := self.job.experiment.data.encoding) and not self.job.resumes:
                console.note(console.format_columns(encoding.describe()))

    def on_epoch_end(self, trainer: Trainer, logs: Logs) -> None:
        # On a small table, an epoch takes less time than writing a file does.
        if time.monotonic() - self.saved_at >= _SECONDS_BETWEEN_SAVES:
            self.job.run.save(trainer)
            self.saved_at = time.monotonic()
            if not self.quiet and not sys.stderr.isatty():
                console.note(f"epoch {trainer.epochs}: {console.format_scores(logs)}")


@click.command(
    "train",
    epilog="""\b
Examples:
  netbuilder train houses.csv --target price --seed 1 --out run
  netbuilder train sales.xlsx --target units --folds 5
  netbuilder train net.yaml faster.yaml train.batch_size=64
  netbuilder train run                          resume it
  netbuilder train run --epochs 50              go on, up to 50 epochs in all
  netbuilder train run prune.yaml --out pruned  a new run, from its config and parameters""",
)
@options.sources
@options.run
@click.option("--epochs", type=int, metavar="N", help="Short for train.epochs=N.")
@click.option("--batch-size", type=int, metavar="N", help="Short for train.batch_size=N.")
@click.option("--workers", type=click.IntRange(1, 1024), metavar="N", help="Share each batch among N processes.")
@options.table
@options.common
def command(
    sources: Sequence[str], out: Path | None, force: bool, workers: int | None, quiet: bool, as_json: bool, **flags: Any
) -> None:
    """Train a net, and keep it in a run's folder.

    A SOURCE is a table (CSV, Parquet or .xlsx), a YAML config or a run's folder. A table needs only --target. Configs
    merge in order, and KEY=VALUE overrides them. Ctrl-C saves the run, and naming its folder resumes it.
    """
    words = click.get_current_context().obj
    with crew_of(workers, words) as crew, started("train", Sources.of(sources, flags), out, force, crew) as job:
        reached = max(job.run.record.get("planned_epochs", 0), job.trainer.epochs)
        is_finished = job.run.record.get("finished") and job.experiment.settings.epochs <= reached
        if not crew.is_first:
            if not is_finished:
                job.experiment.fit(job.trainer)
            return
        if is_finished:
            console.note(f"{job.run.folder} has finished already. To go on, raise --epochs above {reached}.")
        else:
            _fit(job, quiet)
        _report(job, as_json)


def _fit(job: Job, quiet: bool) -> None:
    try:
        job.experiment.fit(job.trainer, callbacks=[_Keeper(job, quiet)], progress=False if quiet else None)
    except (KeyboardInterrupt, DivergenceError) as error:
        if job.has_begun:
            with uninterrupted():
                job.run.save(job.trainer, plot=True)
            if isinstance(error, KeyboardInterrupt):
                raise KeyboardInterrupt(
                    f"Interrupted after {job.trainer.steps:,} steps. To resume: {job.resume_line}"
                ) from None
        raise
    with uninterrupted():
        job.run.save(job.trainer, plot=True)
        job.run.write_record(finished=True, planned_epochs=job.experiment.settings.epochs)


def _report(job: Job, as_json: bool) -> None:
    trainer = job.trainer
    scores = {name: nets.scores(trainer, split) for name, split in job.experiment.splits.items() if name != "test"}
    lines = [f"{job.run.folder}: {trainer.epochs} epochs, seed {trainer.seed}"]
    lines += [f"{name:<12}{console.format_scores(values)}" for name, values in scores.items()]
    result = {"run": str(job.run.folder), "epochs": trainer.epochs, "steps": trainer.steps, "seed": trainer.seed}
    if encoding := job.experiment.data.encoding:
        result["columns"] = encoding.describe()
    console.report(result | scores, "\n".join(lines), as_json)
