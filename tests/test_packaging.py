"""Installed outside the checkout, from a wheel or a git URL, netbuilder trains. No package index is asked."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent
OFFLINE = ["--quiet", "--no-index", "--no-deps", "--no-build-isolation", "--no-cache-dir"]
TRAIN = """
import numpy as np
import netbuilder
from netbuilder import ModelHelper, Trainer, brew, optimizer

x = np.random.default_rng(0).normal(size=(64, 4)).astype(np.float32)
model = ModelHelper("installed")
_, loss = model.net.SoftmaxWithLoss([brew.fc(model, "data", "fc", 4, 3), "label"], ["softmax", "loss"])
trainer = Trainer(model, loss, optimizer=optimizer.SgdOptimizer(0.5), seed=0)
losses = trainer.fit({"data": x, "label": x[:, :3].argmax(1)}, batch_size=16, epochs=10)["loss"]
assert losses[-1] < losses[0] / 2, losses
print(netbuilder.__file__)
"""


def run(*command, cwd, **variables):
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHONPATH", "GIT_"))}
    result = subprocess.run(command, cwd=cwd, env=environment | variables, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def pip(command, *arguments, cwd):
    run(sys.executable, "-m", "pip", command, *OFFLINE, *arguments, cwd=cwd)


def files_in(folder):
    return {path.relative_to(folder) for path in folder.rglob("*") if path.is_file()}


def assert_trains(site, cwd):
    output = run(sys.executable, "-B", "-c", TRAIN, cwd=cwd, PYTHONPATH=str(site))
    assert Path(output.strip()).is_relative_to(site)


@pytest.fixture
def source(tmp_path):
    """A copy of what a build reads, so that building leaves nothing in the checkout."""
    copy = tmp_path / "source"
    for folder in ("netbuilder", "benchmarks"):
        shutil.copytree(ROOT / folder, copy / folder, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("setup.cfg", "pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, copy)
    return copy


def test_a_wheel_is_whole_and_trains_when_read_only(source, tmp_path):
    expected, site = files_in(source / "netbuilder"), tmp_path / "site"
    pip("wheel", "--wheel-dir", "dist", source, cwd=tmp_path)
    pip("install", "--no-compile", "--target", site, *tmp_path.glob("dist/*-py3-none-any.whl"), cwd=tmp_path)
    assert files_in(site / "netbuilder") == expected
    assert not (site / "benchmarks").exists()

    installed, folders = files_in(site), [site, *(path for path in site.rglob("*") if path.is_dir())]
    for folder in folders:
        folder.chmod(0o555)
    try:
        assert_trains(site, tmp_path)
        usage = run(sys.executable, "-B", site / "bin" / "netbuilder", "--help", cwd=tmp_path, PYTHONPATH=str(site))
    finally:
        for folder in folders:
            folder.chmod(0o755)
    assert "train" in usage
    assert files_in(site) == installed  # permissions do not stop root, so look as well


@pytest.mark.skipif(not shutil.which("git"), reason="git is not installed")
def test_an_install_from_a_git_url_trains(source, tmp_path):
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
    for command in (["init"], ["add", "."], ["commit", "--no-verify", "-m", "Copy the source"]):
        run(*git, *command, cwd=source)
    pip("install", "--no-compile", "--target", tmp_path / "site", f"git+{source.as_uri()}", cwd=tmp_path)
    assert_trains(tmp_path / "site", tmp_path)
