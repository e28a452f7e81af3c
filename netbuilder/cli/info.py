"""`netbuilder info`."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from netbuilder import compression
from netbuilder.cli import console, options
from netbuilder.cli.runs import Run
from netbuilder.cli.sources import Sources, is_config
from netbuilder.config import Experiment, transfer, yaml_text
from netbuilder.config.tree import Mark
from netbuilder.training import TrainedNet, Trainer


@click.command(
    "info",
    epilog="""\b
Examples:
  netbuilder info net.yaml pruned.yaml vars.width=32
  netbuilder info houses.csv --target price --config > houses.yaml
  netbuilder info run
  netbuilder info small.safetensors --json""",
)
@options.sources
@click.option("--config", "shows_config", is_flag=True, help="Print the resolved config, and nothing else.")
@options.table
@options.common
def command(sources: Sequence[str], shows_config: bool, as_json: bool, **flags: Any) -> None:
    """Show a net's parameters and, for each layer, its multiply-adds, activation memory, density and stored bits.

    The sources are those of train, or a checkpoint or an exported file. Nothing is trained or written.
    """
    path = Path(sources[0])
    has_flags = any(value not in (None, ()) for name, value in flags.items() if name != "threads")
    if len(sources) == 1 and not (shows_config or has_flags) and _holds_net(path):
        result, lines = _of_net(path, flags["threads"])
    else:
        experiment = Experiment(Sources.of(sources, flags).tree(resumes=shows_config))
        if shows_config:
            text = experiment.to_yaml()
            console.report(yaml_text.parse(text, Mark("the resolved config")).plain(), text.rstrip(), as_json)
            return
        result, lines = _of_config(experiment)
    console.report(result, "\n\n".join(lines), as_json)


def _holds_net(path: Path) -> bool:
    if path.is_dir() or path.suffix == ".safetensors":
        return True
    if is_config(path) or not path.is_file():
        return False
    with open(path, "rb") as file:
        return file.read(9)[5:] == b"\0\0\0{"  # the length of a safetensors header, and its start


def _of_config(experiment: Experiment) -> tuple[dict[str, Any], list[str]]:
    trainer, sample = experiment.new_trainer(), experiment.data.sample()
    sample = {name: array for name, array in sample.items() if name in trainer.inputs}
    if experiment.has_overriders:
        compression.update(trainer, data=sample)
    estimate = compression.estimate(trainer, sample)
    rows = {name: len(next(iter(split.values()))) for name, split in experiment.splits.items()}
    result = {"rows": rows, "parameters": _parameters(trainer), **estimate.to_dict()}
    data = f"Data: {experiment.data.describe()}."
    if encoding := experiment.data.encoding:
        data += "\n" + console.format_columns(encoding.describe())
    return result, [data, str(experiment.model.summary()), str(estimate)]


def _of_net(path: Path, threads: int | None) -> tuple[dict[str, Any], list[str]]:
    record = Run.open(path).record if path.is_dir() else {}
    net = transfer.load_net(path, threads)
    facts: dict[str, Any] = {key: record[key] for key in ("command", "finished") if key in record}
    facts["bytes"] = os.path.getsize(path / transfer.CHECKPOINT if record else path)
    if isinstance(net, Trainer):
        facts |= {"epochs": net.epochs, "steps": net.steps, "seed": net.seed}
    facts |= {"inputs": {name: list(shape[1:]) for name, (shape, _) in net.input_types.items()}, "output": net.outputs}
    if encoding := transfer.encoding_of(net):
        facts |= {"target": encoding.target_column, "columns": list(encoding.input_columns)}
        facts |= {"classes": list(encoding.classes)} if encoding.classes else {}
    lines = ["\n".join(f"{key:<10}{_spelt(value)}" for key, value in facts.items())]
    result = facts | {"parameters": _parameters(net)}
    if net.input_types:  # a net that has never seen data has no shapes to count with
        estimate = compression.estimate(net)
        result, lines = result | estimate.to_dict(), [*lines, str(estimate)]
    return result, lines


def _parameters(net: TrainedNet) -> dict[str, list[int]]:
    return {name: list(array.shape) for name, array in net.get_params().items()}


def _spelt(value: Any) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{name} {tuple(shape)}" for name, shape in value.items())
    if isinstance(value, list):
        return ", ".join(value[:30]) + (f" and {len(value) - 30:,} more" if len(value) > 30 else "")
    return str(value).lower() if isinstance(value, bool) else str(value)
