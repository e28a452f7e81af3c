"""The default net for tables beside gradient boosting and RealMLP: `python -m benchmarks.tables FOLDER`."""

from __future__ import annotations

import contextlib
import io
import json
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import click
import numpy as np
import pandas as pd
from sklearn import ensemble, metrics, preprocessing
from threadpoolctl import threadpool_limits

from benchmarks.report import Report
from netbuilder.cli import main as netbuilder

FEW_ROWS = 5000


@dataclass(frozen=True)
class Task:
    """A file and its target. Only the peers are told which columns are dates, counters or have many categories."""

    file: str | None
    target: str
    has_classes: bool
    options: dict[str, Any] = field(default_factory=dict)
    leaks: tuple[str, ...] = ()
    counters: tuple[str, ...] = ()
    dates: dict[str, str] = field(default_factory=dict)
    many: tuple[str, ...] = ()


TASKS = {
    "abalone": Task("abalone.csv", "column9", False, {"header": None}),
    "adult": Task("adult-train.csv", "column15", True, {"header": None}),
    "bank": Task("bank.csv", "y", True, {"sep": ";"}),
    "bike": Task("bike.csv", "cnt", False, {}, ("casual", "registered"), ("instant",), {"dteday": "%m/%d/%y"}),
    "concrete": Task("concrete.csv", "strength", False),
    "pollution": Task("pollution.csv", "pm2.5", False, counters=("No",)),
    "sex": Task("penguins.csv", "sex", True),
    "species": Task("penguins.csv", "species", True),
    "wine": Task("winequality-white.csv", "quality", True),
}
SHOPS = Task(None, "sold", True, dates={"day": "%Y-%m-%d"}, many=("shop",))


def shops(rows: int = 50_000, count: int = 2500) -> pd.DataFrame:
    """Sales that depend on the shop, the weekday, the season, a trend and the price."""
    random = np.random.default_rng(1)
    days = pd.Timestamp("2022-01-01") + pd.to_timedelta(elapsed := random.integers(0, 730, rows), "D")
    shop, price = random.integers(0, count, rows), random.lognormal(2, 0.6, rows).round(2)
    season = np.sin(2 * np.pi * days.day_of_year.to_numpy() / 365)
    odds = (
        random.normal(size=count)[shop] + (days.day_of_week >= 5) + 0.7 * season + elapsed / 730 - 0.8 * np.log(price)
    )
    sold = random.random(rows) < 1 / (1 + np.exp(-odds - 0.8))
    columns = {"day": days.strftime("%Y-%m-%d"), "shop": [f"S{each}" for each in shop], "price": price}
    return pd.DataFrame({**columns, "noise": random.normal(size=rows).round(3), "sold": sold.astype(int)})


def split(task: Task, folder: Path, limit: int | None) -> tuple[pd.DataFrame, pd.DataFrame]:
    """At most `limit` rows in a fixed random order, of which the last fifth is for the test."""
    frame = pd.read_csv(folder / task.file, skipinitialspace=True, **task.options) if task.file else shops()
    if "header" in task.options:
        frame.columns = [f"column{index + 1}" for index in range(frame.shape[1])]
    frame = frame.dropna(subset=[task.target]).drop(columns=list(task.leaks))
    frame = frame.iloc[np.random.RandomState(0).permutation(len(frame))[:limit]].reset_index(drop=True)
    return frame[: len(frame) - len(frame) // 5], frame[len(frame) - len(frame) // 5 :]


def ours(task: Task, train: pd.DataFrame, test: pd.DataFrame, *flags: str) -> np.ndarray:
    """By the command, from files, with no word on any column but the target."""
    with tempfile.TemporaryDirectory() as folder:
        known, new, run, out = (f"{folder}/{name}" for name in ("train.csv", "test.csv", "run", "predicted.csv"))
        train.to_csv(known, index=False)
        test.drop(columns=task.target).to_csv(new, index=False)
        kind = "classification" if task.has_classes else "regression"
        _command("train", known, "--target", task.target, "--task", kind, "--seed", "0", "--out", run, *flags)
        _command("predict", run, new, "--out", out, *["--probabilities"] * task.has_classes)
        predicted = pd.read_csv(out)
    return predicted.iloc[:, -1 if task is SHOPS else 0].to_numpy()


def _command(*words: str) -> None:
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(errors := io.StringIO()):
        code = netbuilder([*words, "--threads", "1"])
    if code:
        raise click.ClickException(errors.getvalue())


def boosting(task: Task, train: pd.DataFrame, test: pd.DataFrame) -> np.ndarray:
    kind = ensemble.HistGradientBoostingClassifier if task.has_classes else ensemble.HistGradientBoostingRegressor
    return _peer(kind(random_state=0), task, train, test)


def realmlp(task: Task, train: pd.DataFrame, test: pd.DataFrame) -> np.ndarray:
    import pytabkit

    kind = pytabkit.RealMLP_TD_Classifier if task.has_classes else pytabkit.RealMLP_TD_Regressor
    return _peer(kind(random_state=0, n_threads=1, device="cpu"), task, train, test)


def _peer(model: Any, task: Task, train: pd.DataFrame, test: pd.DataFrame) -> np.ndarray:
    """The table as someone who knows it would prepare it."""
    x, y, rows = pd.concat([train, test]).drop(columns=[task.target, *task.counters]), train[task.target], len(train)
    for name, spelling in task.dates.items():
        dates = pd.to_datetime(x.pop(name), format=spelling)
        x[f"{name} day"], x[f"{name} trend"] = dates.dt.day, (dates - dates.min()).dt.days
        if task is SHOPS:  # the public table has these as columns already
            x["weekday"], x["month"], x["day of the year"] = dates.dt.day_of_week, dates.dt.month, dates.dt.day_of_year
    for name in task.many:
        encoder = preprocessing.TargetEncoder()
        x[name] = np.r_[encoder.fit_transform(train[[name]], y), encoder.transform(test[[name]])]
    for name, column in x.items():
        is_number = column.dtype.kind in "if"
        x[name] = (
            column.fillna(column[:rows].median()) if is_number else column.fillna("").astype(object).astype("category")
        )
    model.fit(x[:rows], y.to_numpy())
    return model.predict_proba(x[rows:])[:, 1] if task is SHOPS else model.predict(x[rows:])


def measured(run: Callable[..., np.ndarray], task: Task, parts: tuple[Any, Any], *flags: str) -> list[float]:
    """The test score, and the CPU seconds on one thread."""
    score = metrics.roc_auc_score if task is SHOPS else metrics.accuracy_score if task.has_classes else metrics.r2_score
    with threadpool_limits(1), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        start = time.process_time()
        predicted = run(task, *parts, *flags)
        seconds = time.process_time() - start
    return [float(score(parts[1][task.target], predicted)), seconds]


def compared(
    suite: str, tasks: dict[str, Task], folder: Path, kept: dict[str, list[float]]
) -> Iterator[dict[str, Any]]:
    peer, limit, flags = (realmlp, FEW_ROWS, ["--folds", "5"]) if suite == "folds" else (boosting, None, [])
    for name, task in tasks.items():
        parts, key = split(task, folder, limit), f"{peer.__name__} {name}"
        kept[key] = kept.get(key) or measured(peer, task, parts)
        figures = (*measured(ours, task, parts, *flags), *kept[key])
        yield {"table": name, **dict(zip(("ours", "seconds", "peer", "peer_seconds"), figures, strict=True))}


_TITLES = {
    "default": "The default beside HistGradientBoosting (accuracy or R²)",
    "folds": f"--folds 5 beside RealMLP_TD, on at most {FEW_ROWS:,} rows (accuracy or R²)",
    "shops": "Dates and 2,500 shops, beside HistGradientBoosting with date parts and target encoding (AUC)",
}


@click.command()
@click.argument("folder", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--suite", "suites", multiple=True, type=click.Choice(list(_TITLES)), help="Default: all.")
@click.option("--table", "names", multiple=True, type=click.Choice(list(TASKS)), help="Default: all in FOLDER.")
@click.option("--peers", type=click.Path(path_type=Path), help="Keep the peers' results here, and reuse those it has.")
def main(folder: Path, suites: tuple[str, ...], names: tuple[str, ...], peers: Path | None) -> None:
    """Score the default net on the public tables in FOLDER. benchmarks/README.md lists them."""
    kept = json.loads(peers.read_text()) if peers and peers.exists() else {}
    tasks = {name: TASKS[name] for name in names or TASKS if (folder / str(TASKS[name].file)).exists()}
    if not tasks:
        raise click.UsageError(f"{folder} holds none of the tables.")
    headings = {"table": "Table", "ours": "Ours", "peer": "Peer", "seconds": "CPU s", "peer_seconds": "Peer's CPU s"}
    for suite in suites or _TITLES:
        rows = list(compared(suite, {"shops": SHOPS} if suite == "shops" else tasks, folder, kept))
        means = {key: statistics.fmean(row[key] for row in rows) for key in headings if key != "table"}
        click.echo(Report(_TITLES[suite], headings, [*rows, {"table": "mean", **means}]).markdown())
        if peers:
            peers.write_text(json.dumps(kept, indent=1) + "\n")


if __name__ == "__main__":
    main(prog_name="python -m benchmarks.tables")
