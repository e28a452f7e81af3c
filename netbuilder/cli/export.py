"""`netbuilder export`."""

from __future__ import annotations

from pathlib import Path

import click

from netbuilder import compression
from netbuilder.cli import console, nets, options
from netbuilder.cli.runs import OWN_NAMES


@click.command(
    "export",
    epilog="""\b
Examples:
  netbuilder export run                      writes run/export.safetensors
  netbuilder export run --out small.safetensors
  netbuilder predict small.safetensors new.csv""",
)
@click.argument("run", type=options.PATH)
@click.option(
    "--out", "-o", type=options.PATH, metavar="FILE", help="Default: export.safetensors, beside the checkpoint."
)
@click.option("--output", metavar="BLOB", help="The blob to predict, if not the net's own output.")
@options.force
@options.common
def command(run: Path, out: Path | None, output: str | None, force: bool, threads: int | None, as_json: bool) -> None:
    """Write the net of a RUN, or of a checkpoint, to one file for prediction.

    Pruned filters are removed, and sparse and quantized weights are packed. A table's encoding goes with the net.
    """
    net = nets.open_net(run, threads)
    out = out or (run if run.is_dir() else run.parent) / "export.safetensors"
    options.require_new_file(out, force, [run, *(run / name for name in OWN_NAMES)])
    report = compression.export(net, out, nets.output_of(net, output))
    console.report(report.to_dict(), str(report), as_json)
