"""Writing a net for prediction, in the format that the file's name asks for."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import click

from netbuilder import compression, interop
from netbuilder.cli import console, nets
from netbuilder.training import TrainedNet

Shapes = dict[str, list[int | str]]


def _parse_shapes(context: click.Context, option: click.Parameter, words: Sequence[str]) -> Shapes:
    parsed = {}
    for word in words:
        name, _, text = word.rpartition("=")
        sizes = text.split(",")
        if not (name and all(size.isdecimal() or size.isidentifier() for size in sizes)):
            raise click.BadParameter(f"{word!r} is not like data=batch,3,224,224.")
        parsed[name] = [int(size) if size.isdecimal() else size for size in sizes]
    return parsed


shapes = click.option(
    "--shape",
    "shapes",
    multiple=True,
    metavar="INPUT=SIZES",
    callback=_parse_shapes,
    help="For ONNX: an input's shape, such as data=batch,3,224,224. A word is a free size.",
)


def write_net(net: TrainedNet, path: Path, outputs: list[str], shapes: Shapes, as_json: bool) -> None:
    chosen = outputs or net.outputs or nets.output_of(net, None)
    if path.suffix.lower() not in (nets.ONNX, ".safetensors", ""):
        raise click.UsageError(f"netbuilder writes no {path.suffix} files. End the name in .safetensors or .onnx.")
    if path.suffix.lower() == nets.ONNX:
        interop.export_onnx(net, path, chosen, shapes=shapes)
        size = path.stat().st_size
        console.report({"path": str(path), "bytes": size}, f"{path}: {size:,} bytes", as_json)
    elif shapes:
        raise click.UsageError("--shape is for ONNX. End the name after --out in .onnx, or leave it out.")
    else:
        report = compression.export(net, path, outputs[0] if len(outputs) == 1 else chosen)
        console.report(report.to_dict(), str(report), as_json)
