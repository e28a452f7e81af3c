"""`netbuilder predict`."""

from __future__ import annotations

import io
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click
import numpy as np

from netbuilder.cli import console, nets, options
from netbuilder.cli.runs import OWN_NAMES
from netbuilder.config import transfer
from netbuilder.config.sources import DATA, Split, read_split, rows_in
from netbuilder.data import Table, read_array, write_csv
from netbuilder.data.files import STDIN
from netbuilder.data.rows import totals_of
from netbuilder.errors import ArgumentError, DataError, ShapeError
from netbuilder.training import TrainedNet

Columns = list[tuple[str, Sequence[Any]]]


@click.command(
    "predict",
    epilog="""\b
Examples:
  netbuilder predict run new.csv
  netbuilder predict run new.csv --keep id --probabilities --out scored.csv
  netbuilder predict small.safetensors images.npy""",
)
@click.argument("net_path", type=options.PATH, metavar="NET")
@click.argument("data", type=options.PATH)
@click.option("--out", "-o", type=options.PATH, metavar="FILE", help="Write the CSV here, and not to stdout.")
@options.force
@click.option("--keep", multiple=True, metavar="COLUMN", help="Copy this column of DATA, such as an id, in front.")
@click.option("--probabilities", is_flag=True, help="Add a column with the probability of each class.")
@click.option("--output", metavar="BLOB", help="Print the values of this blob, in place of the prediction.")
@options.csv_format
@options.common
def command(
    net_path: Path,
    data: Path,
    out: Path | None,
    force: bool,
    keep: Sequence[str],
    probabilities: bool,
    output: str | None,
    threads: int | None,
    as_json: bool,
    **csv: Any,
) -> None:
    """Print a CSV with one row for each row of DATA, and the prediction under the target's name.

    NET is a run's folder, a checkpoint or an exported file. DATA is a table (CSV, Parquet or .xlsx), or - for
    stdin, with the columns in any order; or a NumPy or IDX file.
    """
    net = nets.open_net(net_path, threads)
    if out is not None:
        options.require_new_file(out, force, [data, net_path, *(net_path / name for name in OWN_NAMES)])
    table, inputs, is_sample = _read(net, data, csv)
    if keep and table is None:
        raise ArgumentError(f"--keep copies a column of a CSV file, and {data} is none.")
    kept: Columns = [(table.find(name), table.text(name)) for name in keep if table is not None]
    values = net.predict(nets.fed(net, inputs), blob := nets.output_of(net, output))
    if values.shape[:1] != (rows_in(inputs),):
        raise ShapeError(f"{blob!r} has the shape {values.shape}, and so no value for each of {rows_in(inputs)} rows.")
    predicted = _decoded(net, blob, values, probabilities, is_raw=output is not None)
    if is_sample is not None and not is_sample.all():
        predicted = [(name, _with_gaps(column, is_sample)) for name, column in predicted]
    taken = {name for name, _ in predicted}
    header, columns = zip(
        *((f"{name}_given" if name in taken else name, x) for name, x in kept), *predicted, strict=True
    )
    rows = zip(*columns, strict=True)
    if out is not None:
        write_csv(out, header, rows)
        console.report({"path": str(out), "rows": len(values)}, f"{out}: {len(values):,} rows", as_json)
    elif as_json:
        console.report({"predictions": [dict(zip(header, row, strict=True)) for row in rows]}, "", as_json)
    else:
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(encoding="utf-8")  # as in a file, whatever the locale can spell
        write_csv(sys.stdout, header, rows)


def _read(net: TrainedNet, path: Path, csv: dict[str, Any]) -> tuple[Table | None, Split, np.ndarray | None]:
    """The net's inputs. For a table, also that, and whether each of its rows is among the inputs."""
    if nets.is_array_file(path):
        nets.refuse_csv_options(csv)
        if path.suffix.lower() == ".npz":
            return None, read_split(path, None), None
        names = [name for name in net.inputs if name != (net.metadata.get(transfer.TARGET) or "label")]
        if len(names) != 1:
            raise ArgumentError(f"The net has the inputs {names}. Give it an .npz file with an array for each.")
        return None, {names[0]: _shaped(read_array(path), net.input_types.get(names[0], ((),))[0], path)}, None
    if (encoding := transfer.encoding_of(net)) is None:
        raise ArgumentError(f"The net was not trained on a table, so it cannot read {path}. Give it a NumPy file.")
    table = encoding.read(STDIN if str(path) == "-" else path, **csv)
    is_sample = np.ones(len(table), bool) if encoding._keeps_totals else ~totals_of(table)
    return table, {DATA: encoding.features(table._where(is_sample))}, is_sample


def _with_gaps(values: Sequence[Any], is_sample: np.ndarray) -> list[Any]:
    """A row of totals gets an empty prediction, so that the others stay beside their rows."""
    remaining = iter(values)
    return [next(remaining) if each else None for each in is_sample]


def _shaped(array: np.ndarray, trained: tuple[int, ...], path: Path) -> np.ndarray:
    """Images without their one channel get it."""
    if not array.ndim or not len(array):
        raise DataError(f"{path} has no rows.")
    return array[:, None] if trained[1:] == (1, *array.shape[1:]) else array


def _decoded(net: TrainedNet, blob: str, values: np.ndarray, probabilities: bool, is_raw: bool) -> Columns:
    encoding, count = transfer.encoding_of(net), net.metadata.get(transfer.CLASSES)
    name = encoding.target_column if encoding else net.metadata.get(transfer.TARGET) or blob
    has_classes = not is_raw and bool(count) and values.ndim == 2 and values.shape[1] > 1
    if probabilities and not (has_classes and np.allclose(values.sum(1), 1, atol=1e-3)):
        raise ArgumentError(f"--probabilities is for a net that predicts those of classes, and {blob!r} holds none.")
    if has_classes:
        classes = (encoding and encoding.classes) or range(values.shape[1])
        columns: Columns = [(name, (encoding.decode(values) if encoding else values.argmax(1)).tolist())]
        shares = zip(classes, values.T, strict=True) if probabilities else ()
        return columns + [(f"{name}={label}", _rounded(share)) for label, share in shares]
    if encoding is not None and encoding.classes is None and not is_raw:
        decoded = encoding.decode(values)
        # A target far from zero, such as a time stamp, needs more digits than its standardised value has.
        centre, spread = encoding.decode([0.0])[0], np.diff(encoding.decode([0.0, 1.0]))[0]
        return [(name, _rounded(decoded, 7 + max(0, int(np.log10(max(abs(centre) / (spread or 1), 1))))))]
    flat, name = values.reshape(len(values), -1), blob if is_raw else name
    return [
        (name if flat.shape[1] == 1 else f"{name}_{place}", _rounded(column)) for place, column in enumerate(flat.T)
    ]


def _rounded(values: np.ndarray, digits: int = 7) -> list[Any]:
    """Without the digits that float32 never had."""
    return [float(f"{x:.{digits}g}") for x in values.tolist()] if values.dtype.kind == "f" else values.tolist()
