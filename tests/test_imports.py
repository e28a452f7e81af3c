"""Importing netbuilder is light: no extra, and no compiler until something has to be compiled."""

import subprocess
import sys
from pathlib import Path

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
