"""`netbuilder search`."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from netbuilder.cli import console, options
from netbuilder.cli.runs import SEARCH
from netbuilder.cli.sources import Sources
from netbuilder.cli.starting import started
from netbuilder.compression import Trial
from netbuilder.errors import NetBuilderError
from netbuilder.training.loop.interrupts import uninterrupted


@click.command(
    "search",
    epilog="""\b
Examples:
  netbuilder search dense search.yaml --out small     from the run dense, with its config
  netbuilder search net.yaml search.yaml --init dense search.tolerance=0.02
  netbuilder search small                             resume it""",
)
@options.sources
@options.run
@options.common
def command(sources: Sequence[str], out: Path | None, force: bool, quiet: bool, as_json: bool, **flags: Any) -> None:
    """Lower densities and bit widths layer by layer, as far as the validation score allows.

    The configs give a trained net its overriders and a search section. The result is a new run, to eval and export.
    """
    with started("search", Sources.of(sources, flags), out, force) as job:
        job.experiment.check_search()

        trials = []

        def after(trial: Trial) -> None:
            trials.append(trial)
            if trial.accepted:
                job.run.save(job.trainer)
            if not quiet:
                console.note(str(trial))

        with uninterrupted():
            job.begin()
        try:
            result = job.experiment.search(job.trainer, folder=job.run.folder / SEARCH, on_trial=after)
        except KeyboardInterrupt:
            raise KeyboardInterrupt(f"Interrupted. To resume: {job.resume_line}") from None
        except NetBuilderError:
            if not (job.resumes or trials):  # nothing is lost, and a corrected command may start anew
                job.run.remove()
            raise
        with uninterrupted():
            job.run.save(job.trainer, plot=True)
            job.run.write_record(finished=result.finished, search=result.to_dict())
        console.report({"run": str(job.run.folder), **result.to_dict()}, f"{job.run.folder}: {result}", as_json)
