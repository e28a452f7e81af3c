import csv
import io
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import netbuilder
from tests.support.commands import ROOT, result_of, run, succeed, write_pets

COMMANDS = ("train", "eval", "predict", "info", "search", "export", "profile")


def rows_of(text):
    return list(csv.DictReader(io.StringIO(text)))


def start(line):
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    command = [sys.executable, "-m", "netbuilder", *line.split()]
    return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


@pytest.fixture
def jitted(monkeypatch):
    monkeypatch.delenv("NETBUILDER_ENGINE")


@pytest.mark.parametrize("name", ["", *COMMANDS])
def test_help_has_examples(name):
    assert f"Examples:\n    netbuilder {name}" in succeed(f"{name} --help")


def test_a_table_needs_no_config(jitted):
    result = result_of("train pets.csv --target kind --ignore price --seed 0 --out run")
    assert result["validation"]["accuracy"] == 1
    Path("new.csv").write_text("COAT;extra;weight\nlong;a;4,5\ncurly;b;21\n;c;19,5\nshort;d;\n")
    outcome = run("predict run new.csv --keep extra --probabilities")
    rows = rows_of(outcome.out)
    assert list(rows[0]) == ["extra", "Kind", "Kind=cat", "Kind=dog"]
    assert [row["Kind"] for row in rows[:3]] == ["cat", "dog", "dog"] and len(rows) == 4
    assert float(rows[0]["Kind=cat"]) > 0.9
    assert "warning: new.csv, line 3" in outcome.err and "line 5" in outcome.err


def test_a_regression_predicts_in_the_targets_unit(jitted):
    succeed("train pets.csv --target price --seed 0 --out run")
    predicted = np.array([float(row["Price"]) for row in rows_of(succeed("predict run pets.csv"))])
    errors = predicted - [float(row["Price"]) for row in rows_of(Path("pets.csv").read_text())]
    assert np.abs(errors).mean() < 5
    assert result_of("eval run pets.csv")["rmse"] == pytest.approx(np.sqrt(np.mean(errors**2)), rel=1e-2)


@pytest.mark.parametrize(("name", "least"), [("breast_cancer", 0.93), ("diabetes", 0.3)])
def test_the_default_net_is_good_on_rows_that_it_has_not_seen(name, least, jitted):
    x, y = getattr(pytest.importorskip("sklearn.datasets"), f"load_{name}")(return_X_y=True)
    header = ",".join([*(f"x{column}" for column in range(x.shape[1])), "y"])
    np.savetxt("table.csv", np.column_stack([x, y]), fmt="%.6g", delimiter=",", header=header, comments="")
    succeed("train table.csv --target y data.test=0.3 --seed 0 --out run")
    scores = result_of("eval run")
    assert scores["split"] == "test" and scores.get("accuracy", scores.get("r2")) > least


def test_a_table_of_four_rows_trains(jitted):
    Path("xor.csv").write_text("a,b,y\n0,0,no\n0,1,yes\n1,0,yes\n1,1,no\n")
    succeed("train xor.csv --target y --seed 0 --out run")
    assert succeed("predict run xor.csv").split() == ["y", "no", "yes", "yes", "no"]


def test_text_from_the_data_stays_text():
    write_pets(kinds=("=1+1", "@SUM(A1)"))
    Path("pets.csv").write_text(Path("pets.csv").read_text().replace("Kind", "+Kind"))
    succeed("train net.yaml --target +Kind --out run")
    rows = rows_of(succeed("predict run pets.csv --probabilities --keep +kind"))
    assert list(rows[0]) == ["'+Kind_given", "'+Kind", "'+Kind==1+1", "'+Kind=@SUM(A1)"]
    assert {row["'+Kind"] for row in rows} == {row["'+Kind_given"] for row in rows} == {"'=1+1", "'@SUM(A1)"}
    assert result_of("predict run pets.csv")["predictions"][0] == {"+Kind": "=1+1"}


@pytest.mark.parametrize("name", ["net.safetensors", "net.onnx"])
def test_an_exported_file_knows_the_tables_columns_and_unit(name):
    if name.endswith(".onnx"):
        pytest.importorskip("onnx")
    succeed("train net.yaml --target Price --out run")
    succeed(f"export run --out {name}")
    ours, theirs = ([float(row["Price"]) for row in rows_of(succeed(f"predict {x} pets.csv"))] for x in (name, "run"))
    assert ours == pytest.approx(theirs, rel=1e-5)
    assert result_of(f"eval {name} run")["rmse"] == pytest.approx(result_of("eval run")["rmse"], rel=1e-3)


def test_arrays_train_and_predict():
    x = np.random.default_rng(0).normal(size=(80, 1, 2, 2))
    np.savez("arrays.npz", pixels=x, digit=(x[:, 0, 0, 0] > 0).astype(int))
    np.save("new.npy", x[:5, 0])
    succeed("train arrays.npz --target digit --epochs 2 --out run")
    expected = netbuilder.load("run/checkpoint.safetensors").predict({"pixels": x[:5]})
    assert succeed("predict run new.npy").split() == ["digit", *map(str, expected.argmax(1))]
    raw = np.loadtxt(io.StringIO(succeed("predict run new.npy --output softmax")), delimiter=",", skiprows=1)
    np.testing.assert_allclose(raw, expected, rtol=1e-5)
    assert result_of("eval run arrays.npz")["rows"] == 80


def test_info_counts_a_config_a_run_and_an_export():
    succeed("train net.yaml --out run")
    succeed("export run")
    for source in ("net.yaml", "run", "run/export.safetensors"):
        assert result_of(f"info {source}")["total"]["parameters"] == 4 * 8 + 8 + 8 * 2 + 2
    assert "net.yaml" not in succeed("info run") and "fc1_w" in succeed("info net.yaml")
    Path("printed.yaml").write_text(succeed("info pets.csv --target kind model.layers.fc1.dim_out=5 --config"))
    assert result_of("info printed.yaml")["parameters"]["fc1_w"] == [5, 3 * 8]


def test_profile_names_the_layers(jitted):
    kernels = result_of("profile net.yaml --steps 2")["kernels"]
    assert any("FC -> fc1" in kernel["operators"] for kernel in kernels)
    assert not Path("runs").exists()


def test_own_classes_need_the_flag(monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    Path("own_rules.py").write_text(
        "from netbuilder import graph, optimizer\n"
        "@optimizer.update_rule\n"
        "def SignDescent(param, grad, *, lr=0.01, gain=1.0):\n"
        "    return param - lr * gain * graph.sign(grad)\n"
    )
    Path("own.yaml").write_text("train: {optimizer: {type: SignDescent, gain: 3}}")
    assert run("train net.yaml own.yaml").code == 2
    assert result_of("train net.yaml own.yaml --import own_rules.py")["train"]["accuracy"] > 0.9


@pytest.mark.parametrize(
    ("line", "code", "words"),
    [
        ("trian", 2, "'train'"),
        ("train pets.csv --targt Kind", 2, "--target"),
        ("train pets.csv", 2, "Weight, Coat"),
        ("train pets.csv --target knid", 2, "'Kind'"),
        ("train absent.csv --target Kind", 1, "absent.csv"),
        ("train pets.csv --target Kind --seed -1", 2, "--seed"),
        ("train net.yaml train.epochs=x", 2, "whole number"),
        ("train net.yaml --import absent_module", 2, "absent_module"),
        ("train net.yaml train.optimizer.alpha=1e38 --epochs 9", 1, "finite"),
        ("train net.yaml --out pets.csv/run", 1, "pets.csv"),
        ("train net.yaml model.layers.fc1.dim_out=1e12", 2, "net.yaml:5"),
        ("train train.epochs=1", 2, "Name a CSV file"),
        ("predict . pets.csv", 1, "not a run's folder"),
        ("predict pets.csv pets.csv", 1, "pets.csv"),
        ("eval absent", 1, "absent"),
    ],
)
def test_a_failure_is_one_message_and_an_exit_code(line, code, words):
    outcome = run(f"{line} --json")
    assert outcome.code == code and words in outcome.err and "Traceback" not in outcome.err
    assert json.loads(outcome.out) == {"error": outcome.err.rpartition("error: ")[2].strip(), "exit_code": code}


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX pipes")
def test_a_closed_pipe_is_quiet():
    succeed("train net.yaml --out run")
    with start("predict run pets.csv") as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == ("", 141)


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
def test_a_signal_saves_the_run():
    with start("train net.yaml --epochs 1000000 --out run") as process:
        next(line for line in process.stderr if line.startswith("Training"))
        process.send_signal(signal.SIGTERM)
        last = process.stderr.read()
    assert process.returncode == 130 and "To resume" in last and "Traceback" not in last
    epochs = result_of("info run")["epochs"] + 1
    assert result_of(f"train run --epochs {epochs}")["steps"] == 4 * epochs
