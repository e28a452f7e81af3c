"""`netbuilder profile`."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import click

from netbuilder.cli import console, nets, options
from netbuilder.cli.sources import Sources
from netbuilder.config import Experiment


@click.command(
    "profile",
    epilog="""\b
Examples:
  netbuilder profile net.yaml train.batch_size=256 --threads 1
  netbuilder profile run --steps 1000 --json""",
)
@options.sources
@click.option("--steps", type=click.IntRange(1), default=100, show_default=True, metavar="N", help="Steps to time.")
@options.table
@options.common
def command(sources: Sequence[str], steps: int, as_json: bool, **flags: Any) -> None:
    """Time each kernel of a training step, and show the layers that were fused into it.

    The sources are those of train. Nothing is written.
    """
    experiment = Experiment(Sources.of(sources, flags).tree())
    trainer = experiment.new_trainer()
    batch_size = min(experiment.settings.batch_size, experiment.data.rows)
    profile = trainer.profile(nets.fed(trainer, experiment.splits["train"]), batch_size=batch_size, steps=steps)
    result = {"batch_size": batch_size, "steps": steps, "seconds": profile.seconds}
    console.report(result | {"kernels": [dataclasses.asdict(kernel) for kernel in profile]}, str(profile), as_json)
