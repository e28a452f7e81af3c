"""A whole config, checked and built."""

from __future__ import annotations

import dataclasses
import math
import secrets
import warnings
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from netbuilder import compression
from netbuilder.config import tabular, transfer, yaml_text
from netbuilder.config.building import MODEL_KEYS, build_model
from netbuilder.config.merging import assign, merge, override, read_files
from netbuilder.config.objects import arguments_of, construct, convert, has_type, make_object
from netbuilder.config.references import Resolver, variables_used
from netbuilder.config.settings import SearchSettings, TrainSettings, items_of, make_callbacks, updates_overriders
from netbuilder.config.sources import Csv, Data, describe_source, located, make_source
from netbuilder.config.tree import VERSION, Mark, Node
from netbuilder.core.operators import recording_at
from netbuilder.data import TableEncoding
from netbuilder.data.files import FilePath
from netbuilder.errors import NetBuilderWarning, did_you_mean
from netbuilder.optimizer import Optimizer
from netbuilder.training import Callback, History, Trainer
from netbuilder.training.strategy import Strategy

_DEFAULTS = Mark("the defaults")


def load(*files: FilePath, overrides: Iterable[str] = (), frame: Any = None) -> Experiment:
    """Merge the files in order, apply overrides such as `"train.batch_size=64"`, read the data and build the model.

    A pandas or Polars `frame` stands in for the file at `data.path`, so that `data.target` is all that needs stating.
    """
    tree = read_files(files)
    for setting in [overrides] if isinstance(overrides, str) else overrides:
        tree = override(tree, setting)
    return Experiment(tree, frame=frame)


class Experiment:
    """What a config describes. `load` makes one.

    Attributes:
        model: The `ModelHelper`, as the same calls in Python would have made it.
        loss: The name of the blob to lower; `output` is the one to predict, and `metrics` are those to report.
        splits: The arrays for "train" and, where there are any, for "validation" and "test".
        settings: The `train` section, with its defaults filled in.
    """

    def __init__(
        self, tree: Node, encoding: TableEncoding | None = None, resumes: bool = False, frame: Any = None
    ) -> None:
        """A run that `resumes` has its `encoding` already, and no need of the run that it once started from."""
        _check_before_reading_data(tree)
        if frame is not None:
            section = Node.of({"type": "csv", "path": "frame"}, _DEFAULTS, "data")
            tree = tree.holding(tree.mapping() | {"data": merge(section, tree.get("data"))})
        resolver = Resolver(tree)
        data_section, init_entry = resolver.resolve(tree.get("data")), resolver.resolve(tree.get("train").get("init"))
        source, init = make_source(data_section), convert(init_entry, Path | None)
        with init_entry.blamed():
            self._earlier = None if init is None or resumes else transfer.load_net(init)
        preferred = transfer.encoding_of(self._earlier)
        if isinstance(source, Csv) and _has_default_net(tree) and data_section.get("embed").value is None:
            # A net that goes on from one without embeddings keeps its shape.
            earlier = encoding or preferred
            source = dataclasses.replace(source, embed=earlier is None or earlier._embeds)
        with located(data_section):
            if frame is None:
                self.data = source.load(encoding, preferred)
            elif isinstance(source, Csv):
                self.data = source.prepare(frame, encoding, preferred)
            else:
                raise data_section.error("A frame stands in only for data of the type csv.")
        self.splits = self.data.splits

        stated = Node.of(describe_source(source), tree.get("data").mark, "data")
        tree = _with_defaults(tree.holding(tree.mapping() | {"data": stated}), self.data)
        resolver = Resolver(tree, _auto_values(tree, self.data))
        self._built = built = build_model(tree.get("model"), resolver, self.data)
        self.has_overriders = built.has_overriders
        self.model, self.loss, self.output, self.metrics = built.model, built.loss, built.output, built.metrics

        section = resolver.resolve(tree.get("train"))
        defaults = self._train_defaults(section) | ({"init": init.resolve()} if init else {})
        self._tree = assign(tree, ["train"], Node.of(defaults, _DEFAULTS))
        self._section = merge(section, Node.of(defaults, _DEFAULTS))
        self.settings: TrainSettings = construct(TrainSettings, self._section, "train")
        self._search_section = resolver.resolve(tree.get("search"))
        self._optimizer()
        self._class_weights()
        self._callbacks()
        if self._search_section.value is not None:
            self._search_settings().make_targets()

    def _train_defaults(self, section: Node) -> dict[str, Any]:
        """What is left to us, in a form that the resolved config can state."""
        settings: TrainSettings = construct(TrainSettings, section, "train")
        defaults: dict[str, Any] = {}
        if settings.seed is None:
            defaults["seed"] = secrets.randbits(31)
        if section.get("optimizer").value is None and not self._built.names_an_optimizer:
            defaults["optimizer"] = {"type": "AdamWOptimizer"}
        return defaults

    def _optimizer(self) -> Optimizer | None:
        node = self._section.get("optimizer")
        if node.is_mapping and (tag := next((key for key in node.value if key.isupper()), None)):
            raise node.get(tag).error("train.optimizer is one optimizer. Choose by tag under model.optimizer.")
        return None if node.value is None else make_object(Optimizer, node)

    def _class_weights(self) -> Any:
        weights, encoding = self.settings.class_weights, self.data.encoding
        if not isinstance(weights, Mapping):
            return weights
        names = (encoding and encoding.classes) or tuple(map(str, range(self.data.classes or 0)))
        self._section.get("class_weights").require_keys(names, "The target", "class")
        return {names.index(name): weight for name, weight in weights.items()}

    def _callbacks(self) -> list[Callback]:
        settings = self.settings
        callbacks = make_callbacks(settings.callbacks, self.data)
        if self.has_overriders and not any(map(updates_overriders, items_of(settings.callbacks))):
            # Without any update, most overriders would do nothing. The last epoch is left to fine-tune.
            start = 0 if settings.init or settings.epochs < 2 else 1
            stop = max(start, settings.epochs - 1)
            callbacks.insert(
                0, compression.UpdateOverriders(every_epochs=1, start=start, stop=stop, data=self.data.sample())
            )
        return callbacks

    def _search_settings(self) -> SearchSettings:
        if self._search_section.value is None:
            raise self._search_section.error("The config needs a search section, with the targets to move.")
        return construct(SearchSettings, self._search_section, "search")

    def new_trainer(self, strategy: Strategy | None = None) -> Trainer:
        """A trainer at its start: with fresh parameters, or with those of `train.init`."""
        settings, data = self.settings, self.data
        with self._section.blamed(), recording_at(self._section.mark.location):
            trainer = Trainer(
                self.model,
                self.loss,
                optimizer=self._optimizer(),
                seed=settings.seed,
                threads=settings.threads,
                max_gradient_norm=settings.max_gradient_norm,
                accumulate=settings.accumulate,
                label_smoothing=settings.label_smoothing,
                average=settings.average,
                strategy=strategy,
            )
        trainer.outputs = self.output
        trainer.metadata.update({transfer.TARGET: data.target, transfer.CLASSES: data.classes})
        if data.encoding is not None:
            trainer.metadata[transfer.ENCODING] = data.encoding.to_dict()
        if data.members > 1:
            trainer.metadata[transfer.MEMBERS] = data.members
        if self._earlier is not None:
            transfer.take_parameters(trainer, self._earlier, str(settings.init))
        return trainer

    def fit(self, trainer: Trainer, *, callbacks: Sequence[Callback] = (), progress: bool | None = None) -> History:
        """Train until the trainer has done `train.epochs` in all, with the config's callbacks and then `callbacks`."""
        settings = self.settings
        return trainer.fit(
            self._fed(trainer, "train"),
            batch_size=settings.batch_size,
            epochs=max(0, settings.epochs - trainer.epochs),
            shuffle=settings.shuffle,
            validation=self._fed(trainer, "validation") if "validation" in self.splits else None,
            metrics=self.metrics,
            callbacks=[*self._callbacks(), *callbacks],
            progress=progress,
            class_weights=self._class_weights(),
            gradient_norms=settings.gradient_norms,
        )

    def check_search(self) -> None:
        """Raise unless the config has all that a search needs."""
        self._search_settings()
        if "validation" not in self.splits:
            raise self._tree.get("data").error("A search judges by validation rows. Set data.validation.")
        if not self.has_overriders:
            raise self._search_section.error("A search moves the settings of overriders. Add model.overrider.")

    def search(
        self, trainer: Trainer, *, folder: FilePath | None = None, on_trial: Any = None
    ) -> compression.SearchResult:
        """Run the `search` section. It judges by the validation split, and never sees the test split."""
        self.check_search()
        settings = self._search_settings()
        options = {name: value for name, value in vars(settings).items() if name not in ("targets", "callbacks")}
        return compression.search(
            trainer,
            self._fed(trainer, "train"),
            self._fed(trainer, "validation"),
            targets=settings.make_targets(),
            batch_size=self.settings.batch_size,
            callbacks=make_callbacks(settings.callbacks, self.data),
            folder=folder,
            on_trial=on_trial,
            **options,
        )

    def _fed(self, trainer: Trainer, split: str) -> dict[str, Any]:
        return {name: array for name, array in self.splits[split].items() if name in trainer.inputs}

    def to_yaml(self) -> str:
        """The resolved config: one file that gives the same run again, from any folder.

        References stay only where they need a module's arguments or `auto`, so that more epochs stretch a schedule.
        """
        tree, resolver = self._tree, Resolver(self._tree)
        sections = {name: tree.get(name) for name in ("data", "model", "train", "search") if tree.get(name).value}
        modules = tree.get("model").get("modules")
        resolved = {name: resolver.resolve_known(x.without("modules")) for name, x in sections.items()}
        if modules.value:
            resolved["model"] = modules.holding({"modules": modules, **resolved["model"].value})
        variables = {name: resolver.resolve_known(each) for name, each in tree.get("vars").mapping().items()}
        used = {name for each in (*resolved.values(), *variables.values()) for name in variables_used(each)}
        kept = {name: each for name, each in variables.items() if name in used}
        return yaml_text.dump(Node.of({"version": VERSION, **({"vars": kept} if kept else {}), **resolved}, tree.mark))


def _check_before_reading_data(tree: Node) -> None:
    """Reading may take long, so what can be told without it is told first."""
    tree.get("model").require_keys(MODEL_KEYS, "model")
    for name, settings in (("train", TrainSettings), ("search", SearchSettings)):
        tree.get(name).require_keys(arguments_of(settings), name)
    Resolver(tree).resolve_known(tree.get("vars"))
    variables, used = tree.get("vars").mapping(), set(variables_used(tree))
    for name, node in variables.items():
        if name not in used and (hint := did_you_mean(name, used)):
            warnings.warn(f"{node.mark}: Nothing refers to vars.{name}.{hint}", NetBuilderWarning, stacklevel=4)


def _has_default_net(tree: Node) -> bool:
    """A config that only changes layers, as `model.layers.fc1.dim_out=32` does, changes those of the default net."""
    layers = tree.get("model").get("layers")
    return layers.value is None or (layers.is_mapping and not any(map(has_type, layers.children)))


def _with_defaults(tree: Node, data: Data) -> Node:
    layers = tree.get("model").get("layers")
    defaults: dict[str, Any] = {"train": {"epochs": TrainSettings.epochs, "batch_size": TrainSettings.batch_size}}
    if data.target and _has_default_net(tree):
        has_optimizer = any(tree.get(name).get("optimizer").value is not None for name in ("model", "train"))
        defaults = tabular.default_config(data, has_optimizer)
        layers.require_keys(defaults["model"]["layers"], "The default net", "layer")
    merged = merge(Node.of(defaults, _DEFAULTS), tree)
    return tree.holding({name: each.placed(tree.get(name).mark, name) for name, each in merged.mapping().items()})


def _auto_values(tree: Node, data: Data) -> dict[str, int]:
    """What `$(auto.NAME)` may name."""
    values = {"rows": data.rows, **({"outputs": data.outputs} if data.outputs else {})}
    sizes = tree.get("train").holding(
        {key: tree.get("train").get(key) for key in ("epochs", "batch_size", "accumulate")}
    )
    settings: TrainSettings = construct(TrainSettings, Resolver(tree, values).resolve(sizes), "train")
    steps = math.ceil(math.ceil(data.rows / settings.batch_size) / settings.accumulate)
    return values | {"steps_per_epoch": steps, "total_steps": steps * settings.epochs}
