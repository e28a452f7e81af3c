"""`netbuilder eval`."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import click

from netbuilder.cli import console, nets, options
from netbuilder.cli.runs import RECORD, Run
from netbuilder.cli.sources import is_config
from netbuilder.config import folds, transfer
from netbuilder.config.merging import read_files
from netbuilder.config.references import Resolver
from netbuilder.config.sources import Split, encoded, make_source, read_split
from netbuilder.errors import ArgumentError, DataError
from netbuilder.training import TrainedNet, Trainer

_SPLITS = ("test", "validation", "train")


@click.command(
    "eval",
    epilog="""\b
Examples:
  netbuilder eval run                        on its test rows, or else its validation rows
  netbuilder eval run --split validation --json
  netbuilder eval run labelled.csv
  netbuilder eval small.safetensors run      an exported net, on that run's data""",
)
@click.argument("net_path", type=options.PATH, metavar="NET")
@click.argument("data", type=options.PATH, required=False)
@click.option("--split", type=click.Choice(_SPLITS), help="Which rows of a run or config. Default: the first it has.")
@options.csv_format
@options.common
def command(
    net_path: Path, data: Path | None, split: str | None, threads: int | None, as_json: bool, **csv: Any
) -> None:
    """Measure NET, which is a run's folder, a checkpoint or an exported file.

    DATA is a CSV or .npz file that holds the target too, a config or a run. By default it is the net's own run.
    """
    net = nets.open_net(net_path, threads)
    if data is None:
        data = net_path if net_path.is_dir() else net_path.parent
        if not (data / RECORD).exists():
            raise ArgumentError(f"{net_path} is in no run's folder. Name the data to measure it on.")
    if data.is_dir() or is_config(data):
        nets.refuse_csv_options(csv)
        split, rows = _configured(net, data, split)
    elif split is not None:
        raise ArgumentError(f"--split chooses among the rows of a run or a config, but all of {data} is measured.")
    else:
        rows = _read(net, data, csv)
    scores = nets.scores(net, rows)
    if len(scores) == 1:
        raise DataError(f"{net_path} has no loss, and {data} has no target in the shape of its prediction.")
    console.report({"split": split, **scores}, f"{split or data}: {console.format_scores(scores)}", as_json)


def _configured(net: TrainedNet, path: Path, split: str | None) -> tuple[str, Split]:
    run = Run.open(path) if path.is_dir() else None
    tree = read_files([run.config if run else path])
    source = make_source(Resolver(tree).resolve(tree.get("data")))
    data = source.load(encoding := transfer.encoding_of(net))
    is_own_run = run is not None and (encoding is None or encoding == transfer.encoding_of(transfer.load_net(path)))
    if run is not None and is_own_run and data.checksum() != run.record["data_checksum"]:
        raise DataError(f"The data of {path} has changed since, so its held-out rows are lost. Name a file to measure.")
    split = split or next(name for name in _SPLITS if name in data.splits)
    if split not in data.splits:
        raise ArgumentError(f"{path} has no {split} rows, only {' and '.join(data.splits)}. Name a file to measure.")
    rows = data.splits[split]
    is_out_of_fold = split == "validation" and data.members > 1 and (rows[folds.WEIGHTS] == 0).any()
    if is_out_of_fold and not (is_own_run and isinstance(net, Trainer) and folds.WEIGHTS in net.inputs):
        raise ArgumentError(
            f"The validation rows of {path} are its training rows, and only its own checkpoint can score each by "
            "the member that left it out. Name a file to measure."
        )
    if data.members != net.metadata.get(transfer.MEMBERS, 1):
        rows = {name: array for name, array in rows.items() if name != folds.WEIGHTS}
    return split, rows


def _read(net: TrainedNet, path: Path, csv: dict[str, Any]) -> Split:
    if nets.is_array_file(path):
        nets.refuse_csv_options(csv)
        return read_split(path, net.metadata.get(transfer.TARGET))
    if (encoding := transfer.encoding_of(net)) is None:
        raise ArgumentError(f"The net was not trained on a table, so it cannot read {path}. Give it an .npz file.")
    return encoded(encoding.read(path, **csv), encoding)
