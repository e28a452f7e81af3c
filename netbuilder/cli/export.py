"""`netbuilder export`."""

from __future__ import annotations

from pathlib import Path

import click

from netbuilder.cli import nets, options, writing
from netbuilder.cli.runs import OWN_NAMES


@click.command(
    "export",
    epilog="""\b
Examples:
  netbuilder export run                      writes run/export.safetensors
  netbuilder export run --out small.safetensors
  netbuilder export run --out net.onnx
  netbuilder predict small.safetensors new.csv""",
)
@click.argument("run", type=options.PATH)
@click.option(
    "--out", "-o", type=options.PATH, metavar="FILE", help="Default: export.safetensors, beside the checkpoint."
)
@click.option("--output", metavar="BLOB", help="The blob to predict, if not the net's own output.")
@writing.shapes
@options.force
@options.common
def command(
    run: Path,
    out: Path | None,
    output: str | None,
    shapes: writing.Shapes,
    force: bool,
    threads: int | None,
    as_json: bool,
) -> None:
    """Write the net of a RUN, or of a checkpoint, to one file for prediction.

    Pruned filters are removed, and sparse and quantized weights are packed. A table's encoding goes with the net.
    A name that ends in .onnx gives an ONNX file of the same net.
    """
    net = nets.open_net(run, threads)
    out = out or (run if run.is_dir() else run.parent) / "export.safetensors"
    options.require_new_file(out, force, [run, *(run / name for name in OWN_NAMES)])
    writing.write_net(net, out, [output] if output else [], shapes, as_json)
