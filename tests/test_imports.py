"""Importing netbuilder is light: no extra, and no compiler until something has to be compiled."""

import pickle
import subprocess
import sys
from pathlib import Path

import pytest

import netbuilder
from tests.support.training import classifier_trainer, points, run_python

ROOT = Path(__file__).resolve().parent.parent
HEAVY = {
    *("numba", "llvmlite", "scipy", "pandas", "torch", "jax"),
    *("matplotlib", "onnx", "onnxruntime", "google.protobuf", "lmdb", "sklearn", "mpi4py", "tensorboardX"),
}


def heavy_modules_after(code):
    script = f"{code}\nimport sys\nprint(*sys.modules)"
    result = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return HEAVY & set(result.stdout.split())


def test_the_public_names_load_no_extra_and_no_numba():
    modules = "brew, cli, core, data, optimizer, workspace"
    assert heavy_modules_after(f"from netbuilder import *\nfrom netbuilder import {modules}") == set()


def test_a_step_on_a_warm_cache_loads_no_numba():
    step = """
import numpy as np
from netbuilder import ModelHelper, Trainer, brew, optimizer
model = ModelHelper("warm")
_, loss = model.net.SoftmaxWithLoss([brew.fc(model, "data", "fc", 4, 3), "label"], ["softmax", "loss"])
trainer = Trainer(model, loss, optimizer=optimizer.SgdOptimizer(0.1))
trainer.step({"data": np.ones((2, 4), np.float32), "label": np.zeros(2, np.int32)})
"""
    heavy_modules_after(step)
    assert heavy_modules_after(step) <= {"llvmlite"}


def test_compression_is_imported_only_when_a_script_or_a_file_needs_it(tmp_path, reference_engine):
    with netbuilder.UseOverrider({"WEIGHT": netbuilder.compression.FixedPointQuantizer(width=4, point=2)}):
        trainer = classifier_trainer()
    trainer.save(tmp_path / "checkpoint")
    netbuilder.compression.export(trainer, tmp_path / "export", "softmax", points())
    (tmp_path / "pickle").write_bytes(pickle.dumps(trainer))
    script = """
import pickle, sys
import netbuilder
assert "netbuilder.compression" not in sys.modules
path = sys.argv[1]
net = pickle.load(open(path, "rb")) if path.endswith("pickle") else netbuilder.load(path)
print(net.predict({"data": [[1, 2, 3, 4]]}, "softmax")[0, 0])
"""
    expected = trainer.predict({"data": [[1, 2, 3, 4]]}, "softmax")[0, 0]
    for name in ("checkpoint", "export", "pickle"):
        result = run_python(script, tmp_path / name)
        assert result.returncode == 0, result.stderr
        assert float(result.stdout) == pytest.approx(expected)
