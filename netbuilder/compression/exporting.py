"""Writes a net for prediction alone, as small as its overriders have made it, and reads it back.

The file is an archive of the kind "export". Its array "manifest" is zlib-compressed JSON with the
operators, the outputs, the metadata, and a description of each packed array; "payload" has their bytes, end to end.
Version 2 has the same layout, and may hold int8 weights with the operators of `ops.integers`.
"""

from __future__ import annotations

import dataclasses
import json
import os
import warnings
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from netbuilder.compression import integers
from netbuilder.compression.channels import remove_dead_channels
from netbuilder.compression.estimator import parameter_counts
from netbuilder.compression.folding import FoldedNet, fold, restore_names, split_low_rank
from netbuilder.compression.packing import pack, unpack
from netbuilder.compression.subject import Data, Model, Outputs, Subject
from netbuilder.errors import ArgumentError, CheckpointError, DataError, NetBuilderWarning
from netbuilder.execution.trust import without_file_access
from netbuilder.limits import reserve
from netbuilder.ops import UnknownOperatorError
from netbuilder.proto import from_plain, to_plain
from netbuilder.proto.caffe2_pb2 import OperatorDef
from netbuilder.training import loading
from netbuilder.training.archive import Archive, PathLike
from netbuilder.training.files.container import write_archive
from netbuilder.training.net import TrainedNet

KIND, VERSION = "export", 2
_OTHER_FORMATS = (".gguf", ".h5", ".keras", ".mlmodel", ".onnx", ".ort", ".pb", ".pt", ".pth", ".tflite")


@dataclass(frozen=True)
class ExportReport:
    """What `export` wrote.

    Attributes:
        bytes: The size of the file.
        float32_bytes: That of the parameters alone, without compression.
        arrays: The shape of each stored array, and its share of the bytes.
    """

    path: str
    bytes: int
    float32_bytes: int
    arrays: dict[str, tuple[tuple[int, ...], int]]

    @property
    def ratio(self) -> float:
        return self.float32_bytes / self.bytes

    def to_dict(self) -> dict[str, Any]:
        arrays = {name: {"shape": list(shape), "bytes": size} for name, (shape, size) in self.arrays.items()}
        return {**dataclasses.asdict(self), "ratio": self.ratio, "arrays": arrays}

    def __str__(self) -> str:
        return f"{self.path}: {self.bytes:,} bytes; the float32 parameters take {self.ratio:.1f} times as many"


def export(
    model: Model,
    path: PathLike,
    outputs: Outputs = None,
    data: Data | None = None,
    *,
    metadata: Mapping[str, Any] | None = None,
) -> ExportReport:
    """Write the net that predicts `outputs` to a file that `netbuilder.load` opens.

    Overriders are applied once and for all. Dead channels are removed, low-rank layers become two thin ones, and
    weights are packed and entropy-coded. Those in int8 stay so in memory. Nothing is rounded that the overriders did
    not round.

    Args:
        model: A `Trainer`, or a `ModelHelper` whose parameters are in the current workspace.
        outputs: A blob or a list of them; by default `trainer.outputs`.
        data: A few rows of each input, for their shapes. A trainer that has seen data needs none.
        metadata: Anything that JSON can hold. It is added to the trainer's own.
    """
    if (suffix := os.path.splitext(path)[1].lower()) in _OTHER_FORMATS:
        raise ArgumentError(f"export writes no {suffix} files. End the name in .safetensors, or call export_onnx.")
    subject, is_trained = Subject(model), isinstance(model, TrainedNet)
    if (outputs := model.outputs if outputs is None and is_trained else outputs) is None:
        raise ArgumentError('Name the blob that the exported net predicts, as in export(trainer, path, "softmax").')
    net, batch = subject.folded(outputs, data)
    for name, array in net.arrays.items():
        if array.dtype.kind == "f" and np.isnan(array).any():
            raise DataError(f"{name!r} holds NaN, so the net was not exported.")
    _warn_of_idle_overriders(subject)
    parameters = sum(parameter_counts(net).values())
    shrink(net, batch)
    integers.keep_codes(net, any_quantizer=False)

    packed = {name: pack(each.values, each.unit) for name, each in net.stored.items()}
    manifest = {
        "operators": [to_plain(node.op) for node in net.nodes],
        "outputs": net.outputs if isinstance(outputs, list | tuple) else net.outputs[0],
        "inputs": {name: [list(array.shape), array.dtype.name] for name, array in batch.items()},
        "metadata": {**(model.metadata if isinstance(model, TrainedNet) else {}), **(metadata or {})},
        "arrays": [[name, len(payload), description] for name, (description, payload) in packed.items()],
    }
    try:
        text = json.dumps(manifest, separators=(",", ":"), default=lambda array: array.tolist()).encode()
    except (AttributeError, TypeError, ValueError, RecursionError) as error:
        raise ArgumentError(f"metadata must be something that JSON can hold: {error}.") from error
    parts = {"manifest": zlib.compress(text, 9), "payload": b"".join(payload for _, payload in packed.values())}
    arrays = {name: np.frombuffer(part, np.uint8) for name, part in parts.items()}
    write_archive(path, Archive(KIND, VERSION, {"manifest_bytes": len(text)}, arrays))
    sizes = {name: (net.stored[name].values.shape, len(payload)) for name, (_, payload) in packed.items()}
    return ExportReport(os.fspath(path), os.path.getsize(path), 4 * parameters, sizes)


def shrink(net: FoldedNet, batch: Mapping[str, np.ndarray]) -> None:
    """What every format gets: thin layers for low-rank ones, no dead channels, and plain quantizers."""
    split_low_rank(net)
    remove_dead_channels(net, batch)
    integers.plain_quantizers(net)
    integers.sink_quantizers(net)


def for_other_runtimes(
    model: TrainedNet, outputs: list[str], batch: Mapping[str, np.ndarray]
) -> tuple[list[OperatorDef], dict[str, np.ndarray]]:
    """The operators and arrays that `export` would write, with batch norms folded and all weights in int8 that fit."""
    subject = Subject(model)
    _warn_of_idle_overriders(subject)
    net = fold(*model.forward_net(outputs), outputs)
    restore_names(net, subject.links)
    shrink(net, batch)
    integers.fold_batch_norms(net)
    integers.keep_codes(net, any_quantizer=True)
    return [node.op for node in net.nodes], net.arrays


def _warn_of_idle_overriders(subject: Subject) -> None:
    idle = []
    for link in subject.links:
        site = link.site(subject.read(link.blobs))
        if link.kind != "gradient" and link.overrider.waits(link.kind) and site.enabled and not site.updated:
            idle.append(link.name)
    if idle:
        message = f"{', '.join(idle)}: never updated, and so without effect. Call compression.update before export."
        warnings.warn(message, NetBuilderWarning, stacklevel=3)


def _read(archive: Archive, path: str, threads: int | None) -> TrainedNet:
    if archive.version > VERSION:
        raise CheckpointError(f"{path!r} has format version {archive.version}, from a newer netbuilder. Upgrade.")
    try:
        size = max(1, int(archive.description["manifest_bytes"]))
        reserve(size, f"The description in {path!r}")
        manifest = json.loads(zlib.decompressobj().decompress(archive.arrays["manifest"].tobytes(), size))
        payload, start, arrays = archive.arrays["payload"].tobytes(), 0, {}
        for name, length, description in manifest["arrays"]:
            arrays[name] = unpack(description, payload[start : start + length])
            start += length
        operators = [from_plain(op, OperatorDef) for op in manifest["operators"]]
        inputs = {name: (tuple(shape), np.dtype(dtype)) for name, (shape, dtype) in manifest["inputs"].items()}
        outputs, metadata = manifest["outputs"], dict(manifest["metadata"])
    except (AttributeError, LookupError, OverflowError, RecursionError, TypeError, ValueError, zlib.error) as error:
        raise CheckpointError(f"{path!r} is not a whole exported net: {error!r:.200}") from error
    operators = without_file_access(operators, path)
    try:
        net = TrainedNet(operators, arrays, outputs=outputs, threads=threads, metadata=metadata)
    except (ArgumentError, UnknownOperatorError) as error:
        raise CheckpointError(f"The net in {path!r} cannot run here: {error}") from error
    net.input_types.update(inputs)
    return net


loading.READERS[KIND] = _read
