"""Ctrl-C, threads, long runs and large nets, on the compiled engine."""

import gc
import signal
import sys
import threading
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from netbuilder import ModelHelper, NetBuilderWarning, Trainer, brew
from netbuilder.errors import MemoryLimitError
from netbuilder.optimizer import AdamOptimizer
from netbuilder.training import OnStep
from netbuilder.training.loop.interrupts import uninterrupted
from tests.support.training import (
    assert_same_bits,
    classifier_trainer,
    interrupt_at,
    plain_sgd,
    points,
    rows_of,
    run_python,
)


@pytest.fixture(autouse=True)
def compiled(monkeypatch):
    monkeypatch.delenv("NETBUILDER_ENGINE", raising=False)


def test_ctrl_c_lands_between_two_steps_and_the_epoch_goes_on(default_sigint):
    data, whole, trainer = points(1_600_000), classifier_trainer(AdamOptimizer()), classifier_trainer(AdamOptimizer())
    history = whole.fit(data, batch_size=8, epochs=1)
    finished = threading.Event()

    def press_once_it_runs():
        while trainer.steps < 100 and not finished.wait(0.001):
            pass
        if not finished.is_set():
            signal.raise_signal(signal.SIGINT)

    presser = threading.Thread(target=press_once_it_runs)
    try:
        with pytest.raises(KeyboardInterrupt):
            presser.start()
            trainer.fit(data, batch_size=8, epochs=1)
    finally:
        finished.set()
        presser.join()
    assert 100 <= trainer.steps < whole.steps and trainer.epochs == 0
    assert trainer.fit(data, batch_size=8, epochs=1) == history
    assert_same_bits(trainer.get_state(), whole.get_state())


def test_ctrl_c_waits_for_bookkeeping_unless_it_is_pressed_twice(default_sigint):
    for presses in (1, 2):
        survived = 0
        with pytest.raises(KeyboardInterrupt), uninterrupted():
            for _ in range(presses):
                signal.raise_signal(signal.SIGINT)
                survived += 1
        assert survived == 1 and signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_an_interrupted_epoch_starts_again_on_other_data():
    trainer = classifier_trainer()
    with pytest.raises(KeyboardInterrupt):
        trainer.fit(points(24), batch_size=8, epochs=1, callbacks=[interrupt_at(2)])
    with pytest.warns(NetBuilderWarning, match="starts again"):
        trainer.fit(points(16), batch_size=8, epochs=1)
    assert trainer.steps == 4


def test_trainers_in_two_threads_get_what_they_get_alone():
    def trained(seed):
        trainer = classifier_trainer(AdamOptimizer(), seed=seed)
        trainer.fit(points(8000, seed), batch_size=8, epochs=5)
        return trainer.get_params()

    with ThreadPoolExecutor(2) as pool:
        for seed, params in enumerate(pool.map(trained, [0, 1])):
            assert_same_bits(params, trained(seed))


def growth(action):
    """The bytes that stay allocated after a second run of `action`. NumPy reports its arrays too."""
    action()
    gc.collect()
    tracemalloc.start()
    try:
        action()
        gc.collect()
        return tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()


def test_memory_is_flat_over_100_000_steps():
    trainer, data = classifier_trainer(), points(80_000)
    batch = rows_of(data, slice(8))

    def train():
        trainer.fit(data, batch_size=8, epochs=9, callbacks=[OnStep(lambda *_: None, every_steps=100)])
        for _ in range(10_000):
            trainer.step(batch)

    assert growth(train) < 30_000


def test_trainers_with_rates_of_their_own_leave_nothing_behind():
    rates = iter(np.linspace(0.01, 0.1, 100))

    def sweep():
        for _ in range(10):
            trainer = classifier_trainer(plain_sgd(next(rates)))
            trainer.fit(points(8), batch_size=8, epochs=1)

    assert growth(sweep) < 200_000  # One trainer that stayed would hold half of that.


def test_a_dropped_trainer_frees_its_arrays_without_the_collector():
    gc.disable()
    try:
        trainer = classifier_trainer()
        trainer.fit(points(8), batch_size=8, epochs=1)
        trainer.predict(points(8), "softmax")
        memory = weakref.ref(trainer._state.memory)
        del trainer
        assert memory() is None
    finally:
        gc.enable()


def test_a_net_or_a_batch_beyond_memory_is_refused_with_its_size():
    with pytest.raises(MemoryLimitError, match=r"fc1_w.*GiB"):
        classifier_trainer(net={"hidden": 2**35})
    trainer = classifier_trainer(net={"hidden": 100_000})
    data = {"data": np.zeros((2_000_000, 4), np.float32), "label": np.zeros(2_000_000, np.int32)}
    with pytest.raises(MemoryLimitError, match=r"[GT]iB"):
        trainer.fit(data, batch_size=2_000_000, epochs=1)
    assert trainer.steps == 0


CAPPED = """
import resource, numpy as np
from netbuilder import NetBuilderError, Trainer, core
from tests.support.training import classifier, classifier_trainer, plain_sgd

def nested():
    model, inner = classifier(), core.Net("inner")
    for _ in range(33):
        outer = core.Net("outer")
        outer.If(["test"], [], then_net=inner.Proto())
        inner = outer
    model.net.AppendNet(inner)
    Trainer(model, "loss", optimizer=plain_sgd())

rows = {"data": np.broadcast_to(np.float32(0), (2**30, 4)), "label": np.broadcast_to(0, 2**30)}
held = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (held + 2**29, held + 2**29))
for attempt in (
    lambda: classifier_trainer(net={"hidden": 2**26}),
    lambda: classifier_trainer(net={"hidden": 2**40}),
    lambda: classifier_trainer().predict(rows, "softmax"),
    lambda: classifier_trainer().fit(rows, batch_size=8, epochs=1),
    nested,
):
    try:
        attempt()
    except NetBuilderError as error:
        print(type(error).__name__, str(error)[-200:])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs a limit on the address space")
def test_the_stated_limits_hold_under_a_memory_cap():
    result = run_python(CAPPED, NETBUILDER_ENGINE="reference")
    expected = ["1.0 GiB", "No tensor can have", "12.0 GiB", "16.0 GiB", "more than 32 deep"]
    assert result.returncode == 0, result.stderr
    for line, words in zip(result.stdout.splitlines(), expected, strict=True):
        assert words in line


def test_a_net_deeper_than_pythons_stack_trains_and_is_saved(tmp_path):
    depth = sys.getrecursionlimit() + 200
    model = ModelHelper("deep")
    x = brew.fc(model, "data", "fc", 4, 4)
    for layer in range(depth):
        x = model.net.Negative(x, f"x{layer}")
    trainer = Trainer(model, model.net.AveragedLoss(x, "loss"), optimizer=plain_sgd(1.0))
    trainer.step({"data": points(8)["data"]})
    trainer.save(tmp_path / "deep")
    np.testing.assert_allclose(trainer.get_params()["fc_b"], (-1) ** depth * -0.25)


def test_profiling_names_the_operators_and_changes_nothing():
    trainer = classifier_trainer()
    before = trainer.get_state()
    profile = trainer.profile(points(), batch_size=8, steps=5)
    assert any("FC -> fc1" in kernel.operators for kernel in profile)
    assert_same_bits(trainer.get_state(), before)
