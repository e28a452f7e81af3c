"""Small tables and configs, and a way to run the command in the test's own process."""

import contextlib
import io
import json
from pathlib import Path
from typing import NamedTuple

import numpy as np

from netbuilder.cli import main

ROOT = Path(__file__).resolve().parents[2]

NET = """\
version: 1
data: {type: csv, path: pets.csv, target: Kind}
model:
  layers:
    fc1: {type: fc, dim_out: 8}
    relu1: {type: relu}
    fc2: {type: fc, dim_out: $(auto.outputs)}
train:
  epochs: 3
  batch_size: 32
  seed: 1
  optimizer: {type: AdamOptimizer, alpha: 3e-2}
"""


def write_pets(path="pets.csv", rows=120, kinds=("cat", "dog")):
    """Dogs are the heavy ones, and the price follows from the weight and the coat."""
    random = np.random.default_rng(0)
    lines = ["id,Weight,Coat,Price,Kind"]
    for row in range(rows):
        weight, coat = random.normal(5 + 15 * (row % 2), 1.5), random.integers(2)
        lines.append(
            f"{row},{weight:.2f},{['short', 'long'][coat]},{900 + 10 * weight + 50 * coat:.2f},{kinds[row % 2]}"
        )
    Path(path).write_text("\n".join(lines) + "\n", encoding="utf-8")


class Outcome(NamedTuple):
    code: int
    out: str
    err: str


def run(line):
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        code = main(line.split() if isinstance(line, str) else line)
    return Outcome(code, out.getvalue(), err.getvalue())


def succeed(line):
    outcome = run(line)
    assert outcome.code == 0, outcome.err
    return outcome.out


def result_of(line):
    return json.loads(succeed(f"{line} --json"))


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}
