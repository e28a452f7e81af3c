"""Decides whether `train` and `search` begin a run or go on with one, and never loses an earlier run by it."""

from __future__ import annotations

import contextlib
import itertools
import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from netbuilder.cli.runs import RECORD, Run
from netbuilder.cli.sources import Sources
from netbuilder.cli.workers import Crew
from netbuilder.config import Experiment, transfer, yaml_text
from netbuilder.config.merging import assign, read_files
from netbuilder.config.tree import Node
from netbuilder.errors import ArgumentError, DataError
from netbuilder.training import Trainer

_MAY_CHANGE = (
    *("train.epochs", "train.threads", "search.max_steps"),
    *("data.path", "data.folder", "data.validation", "data.test"),
)
"""What a resumed run may do differently. Data may move, since its checksum is compared."""

_ALONE = Crew()


@dataclass
class Job:
    """An experiment, its trainer, and the folder that it is kept in."""

    command: str
    experiment: Experiment
    trainer: Trainer
    run: Run
    cleanup: contextlib.ExitStack
    resumes: bool = False
    replaces: bool = False
    is_numbered: bool = False
    """Whether the folder's name is ours to choose."""
    has_begun: bool = False

    @property
    def resume_line(self) -> str:
        return f"netbuilder {self.command} {shlex.quote(str(self.run.folder))}"

    def begin(self) -> None:
        """Make the folder. This comes as late as it can, so that a config or data that is refused leaves no trace."""
        if self.is_numbered:
            self.run = Run(_new_folder(self.run.folder))
        if not self.resumes:
            self.run.lock(self.cleanup)
            if self.replaces:
                self.run.clear()
            elif self.run.own_files():
                raise ArgumentError(f"Another process has just written {self.run.folder}. Choose another --out.")
        self.run.write_record(command=self.command, finished=False, data_checksum=self.experiment.data.checksum())
        self.run.write_config(self.experiment.to_yaml())
        self.run.save(self.trainer)
        self.has_begun = True


def _new_folder(first: Path) -> Path:
    first.parent.mkdir(parents=True, exist_ok=True)
    folder = first
    for number in itertools.count(2):
        with contextlib.suppress(FileExistsError):
            folder.mkdir()
            break
        folder = first.with_name(f"{first.name}-{number}")
    return folder


@contextlib.contextmanager
def started(command: str, sources: Sources, out: Path | None, force: bool, crew: Crew = _ALONE) -> Iterator[Job]:
    """The job that the command line asks for.

    A run by itself is resumed. With configs, a table or another `out`, it lends its config and parameters to a new one.
    """
    base = sources.run
    if (
        base is not None
        and out is None
        and base.record["command"] == command
        and not (sources.configs or sources.table)
    ):
        out = base.folder
    is_in_place = base is not None and out is not None and out.resolve() == base.folder.resolve()
    tree = sources.tree(resumes=is_in_place)
    if is_in_place and force:
        raise ArgumentError(f"--force would replace {out}, which is this command's source. Choose another --out.")
    with contextlib.ExitStack() as cleanup:
        if out is not None and (out / RECORD).exists() and not force:
            yield _resumed(command, tree, Run.open(out), cleanup, crew)
            return
        if out is not None:
            _require_usable(out)
        if crew.seed is not None and tree.get("train").get("seed").value is None:
            tree = assign(tree, ["train", "seed"], Node.of(crew.seed, tree.mark))
        experiment = Experiment(tree)
        init = experiment.settings.init
        if command == "search" and init is None:
            raise ArgumentError("A search starts from a trained net. Name its run first, or pass --init RUN.")
        if out is not None and init is not None and out.resolve() in (init.resolve(), init.resolve().parent):
            raise ArgumentError(f"{out} holds the parameters that this run starts from. Choose another --out.")
        run = Run(out or Path("runs", sources.name))
        trainer = experiment.new_trainer(crew.strategy)
        yield Job(command, experiment, trainer, run, cleanup, replaces=force, is_numbered=out is None)


def _require_usable(out: Path) -> None:
    if out.exists() and not out.is_dir():
        raise ArgumentError(f"{out} is a file, and a run is a folder. Choose another --out.")
    if (out / RECORD).exists():
        Run.open(out)
    elif taken := Run(out).own_files():
        raise ArgumentError(f"{out} is not a run's folder, and a run would replace {taken[0]}. Choose another --out.")


def _resumed(command: str, tree: Node, run: Run, cleanup: contextlib.ExitStack, crew: Crew) -> Job:
    if crew.is_first:
        run.lock(cleanup)
    way_out = "Choose another --out; or, to replace the run, name its configs or data and pass --force."
    if run.record["command"] != command:
        raise ArgumentError(f"{run.folder} holds a run of netbuilder {run.record['command']}. {way_out}")
    stored = read_files([run.config])
    if tree.get("train").get("seed").value is None:
        tree = assign(tree, ["train", "seed"], stored.get("train").get("seed"))
    saved = transfer.load_net(run.checkpoint) if run.checkpoint.exists() else None
    experiment = Experiment(tree, transfer.encoding_of(saved), resumes=saved is not None)
    wanted = yaml_text.parse(experiment.to_yaml(), stored.mark)
    for path, before, after in _differences(stored.plain(), wanted.without("version").plain(), ""):
        if not path.startswith(_MAY_CHANGE):
            raise ArgumentError(
                f"{run.folder} holds a run whose {path} is {before!r:.60}, not {after!r:.60}. {way_out}"
            )
    if experiment.data.checksum() != run.record["data_checksum"]:
        raise DataError(f"{run.folder} holds a run on other data, or the data has changed since. {way_out}")
    trainer = experiment.new_trainer(crew.strategy)
    if saved is not None:
        trainer.load(run.checkpoint)
    return Job(command, experiment, trainer, run, cleanup, resumes=True)


def _differences(before: Any, after: Any, path: str) -> Iterator[tuple[str, Any, Any]]:
    if isinstance(before, dict) and isinstance(after, dict):
        for key in {**before, **after}:
            yield from _differences(before.get(key), after.get(key), f"{path}.{key}" if path else key)
    elif before != after:
        yield path, before, after
