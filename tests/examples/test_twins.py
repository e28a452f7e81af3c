"""Each example's model computes what its PyTorch twin does, in no more lines."""

import inspect
from importlib import import_module

import numpy as np
import pytest

from benchmarks.suites.examples import twins
from examples import pinn, wgan

torch = pytest.importorskip("torch")

RANDOM = np.random.default_rng(0)
TOKENS = {"tokens": RANDOM.integers(0, 256, (2, 5))}
GAME = {"state": RANDOM.random((4, 4), np.float32), "action": np.arange(4)}
GAME |= {name: RANDOM.standard_normal(4, np.float32) for name in ("old_log", "advantage", "return")}
BATCHES = {"gpt": TOKENS, "char_lstm": TOKENS, "pinn": pinn.make_data(4), "wgan": wgan.make_data(4), "ppo": GAME}


@pytest.mark.usefixtures("reference_engine")
@pytest.mark.parametrize("name", BATCHES)
def test_the_twin_has_the_same_loss(name):
    trainer, _, loss, _ = twins(name, units=8)
    theirs = (loss[-1] if name == "wgan" else loss)(*map(torch.tensor, BATCHES[name].values()))
    assert trainer.evaluate(BATCHES[name])["loss"] == pytest.approx(theirs.item(), rel=1e-4)


def lines_of(*definitions):
    lines = (line.strip() for each in definitions for line in inspect.getsource(each).splitlines())
    return sum(bool(line) and not line.startswith('"""') for line in lines)


@pytest.mark.parametrize("name", BATCHES)
def test_the_example_is_no_longer(name):
    twin = import_module(f"benchmarks.twins.{name}")
    parts = [each for each in vars(twin).values() if getattr(each, "__module__", None) == twin.__name__]
    assert lines_of(import_module(f"examples.{name}").build_model) <= lines_of(*parts)
