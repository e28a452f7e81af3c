"""`netbuilder convert`."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import click

from netbuilder import execution
from netbuilder.cli import nets, options, writing
from netbuilder.predictor import load_model
from netbuilder.training import TrainedNet


@click.command(
    "convert",
    epilog="""\b
Examples:
  netbuilder convert init_net.pb predict_net.pb --out net.onnx
  netbuilder convert init_net.pb predict_net.pb --out net.onnx --shape data=batch,3,224,224
  netbuilder convert net.onnx --out net.safetensors""",
)
@click.argument("files", type=options.PATH, nargs=-1, required=True)
@click.option("--out", "-o", type=options.PATH, required=True, metavar="FILE", help="ONNX if it ends in .onnx.")
@click.option("--output", multiple=True, metavar="BLOB", help="A blob to predict, if not the net's own output.")
@writing.shapes
@options.force
@options.common
def command(
    files: Sequence[Path],
    out: Path,
    output: Sequence[str],
    shapes: writing.Shapes,
    force: bool,
    threads: int | None,
    as_json: bool,
) -> None:
    """Convert Caffe2's init and predict nets, an ONNX file or a net of ours: to ONNX, or to a file of ours."""
    if len(files) > 2:
        raise click.UsageError("Give one file, or Caffe2's two: the init net and then the predict net.")
    net = nets.open_net(files[0], threads) if len(files) == 1 else _caffe2_net(files[0], files[1], threads)
    options.require_new_file(out, force, files)
    writing.write_net(net, out, list(output), shapes, as_json)


def _caffe2_net(init: Path, predict: Path, threads: int | None) -> TrainedNet:
    model = load_model(init, predict)
    proto = model.net.Proto()
    outputs = list(proto.external_output) or [op.output[0] for op in proto.op[-1:]]
    arrays = execution.initial_values(model.param_init_net.Proto().op)
    return TrainedNet(proto.op, arrays, outputs=outputs[0] if len(outputs) == 1 else outputs, threads=threads)
