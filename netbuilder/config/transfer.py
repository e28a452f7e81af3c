"""Starts a new net from the parameters of an earlier run."""

from __future__ import annotations

import warnings
from pathlib import Path

from netbuilder.compression.subject import Subject
from netbuilder.data import TableEncoding
from netbuilder.errors import CheckpointError, NetBuilderWarning
from netbuilder.training import TrainedNet, Trainer, load

CHECKPOINT = "checkpoint.safetensors"
"""Its name in a run's folder."""

ENCODING, TARGET, CLASSES, MEMBERS = "table_encoding", "target", "classes", "members"
"""The keys of a net's metadata that say how to feed it and how to read its output."""


def load_net(path: Path, threads: int | None = None) -> TrainedNet:
    """The net in a file, or in a run's folder."""
    return load(path / CHECKPOINT if path.is_dir() else path, threads=threads)


def encoding_of(net: TrainedNet | None) -> TableEncoding | None:
    return TableEncoding.from_dict(net.metadata[ENCODING]) if net and ENCODING in net.metadata else None


def take_parameters(trainer: Trainer, source: TrainedNet, shown: str) -> None:
    """Copy the parameters that both nets have. An overrider keeps its state only if it was stated the same way."""
    ours, theirs = trainer.get_params(), source.get_params(evaluation=True)
    earlier = {link.name: link.overrider for link in Subject(source).links}
    fresh = {blob for link in Subject(trainer).links if earlier.get(link.name) != link.overrider for blob in link.blobs}
    wanted = [name for name in ours if name not in fresh]
    taken = {name: theirs[name] for name in wanted if name in theirs and theirs[name].shape == ours[name].shape}
    if not taken:
        raise CheckpointError(f"{shown} has no parameter with the name and the shape of one of this net's.")
    if left := [name for name in wanted if name not in taken]:
        message = f"{shown} lacks {', '.join(left[:8])}{', ...' * (len(left) > 8)} in this shape, so they start afresh."
        warnings.warn(message, NetBuilderWarning, stacklevel=2)
    trainer.set_params(taken)
