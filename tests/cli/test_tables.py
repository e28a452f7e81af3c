"""The default net for tables, its ensemble over folds, and what the release stored of a table."""

import csv
import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest

import netbuilder
from netbuilder import config
from netbuilder.data import TableEncoding
from tests.support.commands import result_of, run, succeed

SMALL = "model.layers.fc1.dim_out=8 model.layers.fc2.dim_out=8"
RELEASED = Path(__file__).with_name("table_run_version_1")


def column(text, name):
    return [row[name] for row in csv.DictReader(text.splitlines())]


def write_shops(path, rows, seed):
    """Sales follow from the shop, the weekday and one word of the note."""
    random, lines = np.random.default_rng(seed), ["No,day,shop,note,sales"]
    sizes = np.random.default_rng(0).normal(size=1200)
    for row in range(rows):
        day, shop, words = np.datetime64("2023-01-02") + random.integers(364), row % 1200, random.integers(40, size=5)
        sales = sizes[shop] + 2 * (day.item().weekday() >= 5) + 2 * (words < 4).any()
        lines.append(f"{row},{day},S{shop},{' '.join(f'w{word}' for word in words)},{sales:.3f}")
    Path(path).write_text("\n".join(lines) + "\n")


def test_the_default_net_learns_from_dates_many_categories_and_words(monkeypatch):
    monkeypatch.delenv("NETBUILDER_ENGINE")
    write_shops("shops.csv", 6000, 1)
    write_shops("new.csv", 1200, 2)
    outcome = run("train shops.csv --target sales --epochs 8 --seed 0 --out run")
    for line in ("day: a date (trend, month", "categories, embedded", "note: free text", "No: left out"):
        assert line in outcome.err
    assert result_of("eval run new.csv")["r2"] > 0.9  # each of the three explains over a quarter


def test_gaps_and_totals_are_skipped_in_training_and_stay_in_place_in_predictions():
    rows = [f"{2000 + row % 9},{'NA' if row == 3 else 10 + row}" for row in range(30)]
    Path("sales.csv").write_text("\n".join(["year,y", *rows, "Total,722"]))
    assert result_of(f"train sales.csv --target y --epochs 1 {SMALL} --out run")["train"]["rows"] == 29
    assert result_of("eval run sales.csv")["rows"] == 29
    predicted = [row["y"] for row in result_of("predict run sales.csv")["predictions"]]
    assert [value is None for value in predicted] == [False] * 30 + [True]


def test_a_rare_damaged_row_is_not_learnt_and_keeps_its_place():
    rows = ["5,a" if row == 7 else f"{row % 9},{row % 5},{'ab'[row % 2]}" for row in range(200)]
    Path("bank.csv").write_text("\n".join(["u,v,y", *rows]))
    outcome = run(f"train bank.csv --target y data.validation=0 --epochs 1 {SMALL} --out run")
    assert "line 9 has 2 cells" in outcome.err and "199 train" in outcome.err
    assert len(result_of("predict run bank.csv")["predictions"]) == 200
    Path("bank.csv").write_text("\n".join(["u,v,y", *rows[:100]]))
    assert "error: bank.csv, line 9 has 2 cells" in run("predict run bank.csv").err


def test_flags_overrule_what_columns_become():
    flags = "--numeric id --text coat --categorical weight --ignore price --keep-totals"
    described = result_of(f"train pets.csv --target kind --epochs 1 {SMALL} {flags} --out run")["columns"]
    assert described["id"] == "a number" and "words" in described["Coat"] and "categories" in described["Weight"]
    assert "ignored" in described["Price"] and "keep_totals: true" in Path("run/config.yaml").read_text()


def test_a_stated_optimizer_trains_the_embeddings_too():
    assert "EMBEDDING: {type: AdamW" in succeed("info pets.csv --target kind --config")
    assert "AdamW" not in succeed("info pets.csv --target kind train.optimizer.type=SgdOptimizer --config")


def test_the_default_net_can_be_compressed():
    Path("small.yaml").write_text("model: {overrider: {WEIGHT: {type: MagnitudePruner, density: 0.5}}}")
    succeed(f"train pets.csv small.yaml --target price --epochs 2 {SMALL} --out run")
    succeed("export run --out small.safetensors")
    assert result_of("info small.safetensors")["total"]["density"] < 0.6
    assert result_of("eval small.safetensors run")["rmse"] == pytest.approx(result_of("eval run")["rmse"], rel=1e-4)


def test_hundreds_of_numbers_go_in_as_they_are():
    values = np.random.default_rng(0).normal(size=(10, 300))
    np.savetxt("wide.csv", values, delimiter=",", header=",".join(f"x{i}" for i in range(300)), comments="")
    outcome = run("info wide.csv --target x0 --json")
    assert json.loads(outcome.out)["parameters"]["fc1_w"] == [128, 299] and not outcome.err


def test_ids_reach_no_layer_but_their_embedding():
    assert "embed_columns" in run("train net.yaml data.embed=true").err
    assert "data.embed" in run("train pets.csv --target kind --out run model.layers.embed=embed_columns").err


@pytest.mark.parametrize("target", ["Kind", "Price"])
def test_each_member_is_blind_to_its_fold_and_is_scored_on_it(target):
    overrides = [f"data.target={target}", "data.folds=3"]
    experiment = config.load("net.yaml", overrides=overrides)
    train, validation = experiment.splits["train"], experiment.splits["validation"]
    trainer, folds = experiment.new_trainer(), validation["fold_weights"].argmax(1)
    assert np.bincount(folds).tolist() == [40] * 3
    gradients = trainer.gradients({name: array[folds == 0] for name, array in train.items()})
    assert [bool(gradients[f"fold{member}/fc2_b"].any()) for member in (1, 2, 3)] == [False, True, True]
    names = [f"fold{member}_softmax" if target == "Kind" else f"fold{member}/fc2" for member in (1, 2, 3)]
    members = np.array(trainer.predict({"data": train["data"]}, names))
    np.testing.assert_allclose(trainer.predict({"data": train["data"]}), members.mean(0), atol=1e-6)
    unseen, labels = members[folds, np.arange(120)], train["label"]
    loss = -np.log(unseen[np.arange(120), labels]) if target == "Kind" else (unseen - labels) ** 2 / 2
    assert trainer.evaluate(validation)["loss"] == pytest.approx(loss.mean(), rel=1e-5)


@pytest.mark.parametrize("name", ["net.safetensors", "net.onnx"])
def test_an_ensemble_resumes_and_is_exported_as_one_net(name):
    if name.endswith(".onnx"):
        pytest.importorskip("onnx")
    succeed(f"train pets.csv --target price --text coat --folds 2 --epochs 1 {SMALL} --out run")
    scores = result_of("train run --epochs 2")["validation"]
    deviation = netbuilder.load("run/checkpoint.safetensors").metadata["table_encoding"]["target"]["scale"]
    assert scores["rmse"] == pytest.approx(deviation * np.sqrt(2 * scores["loss"]), rel=1e-4)
    succeed(f"export run --out {name}")
    ours, theirs = (list(map(float, column(succeed(f"predict {x} pets.csv"), "Price"))) for x in (name, "run"))
    assert ours == pytest.approx(theirs, rel=1e-5)
    assert result_of(f"eval {name} pets.csv")["rmse"] == pytest.approx(result_of("eval run pets.csv")["rmse"], rel=1e-4)
    assert "training rows" in run(f"eval {name} run").err


@pytest.mark.filterwarnings("ignore")
def test_an_encoding_of_the_release_gives_the_same_inputs():
    stored = json.loads((RELEASED / "encoding.json").read_text())
    for encoding in (
        TableEncoding.from_dict(stored["encoding"]),
        pickle.loads((RELEASED / "encoding.pickle").read_bytes()),
    ):
        assert encoding.features(encoding.read(RELEASED / "new.csv")).tolist() == stored["features"]
        assert encoding.to_dict() == stored["encoding"]


def test_a_default_run_of_the_release_predicts_as_before_and_goes_on():
    shutil.copytree(RELEASED, "old")
    now, then = succeed("predict old/run old/new.csv --probabilities"), Path("old/predicted.csv").read_text()
    for name in ("kind=NA", "kind=a", "kind=b"):
        assert list(map(float, column(now, name))) == pytest.approx(list(map(float, column(then, name))), rel=1e-5)
    assert result_of("train old/run --epochs 4")["steps"] == 8
    assert result_of(f"train old/shops.csv --target kind --seed 1 {SMALL} --epochs 5 --out old/run")["steps"] == 10
    outcome = run(f"train old/shops.csv --target kind --init old/run {SMALL} --epochs 1 --out tuned")
    assert outcome.code == 0 and "afresh" not in outcome.err and "other columns" not in outcome.err
