"""Exact resume, and files that are damaged, foreign or old."""

import copy
import os
import pickle
import signal
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import netbuilder
from netbuilder import Trainer, UseOptimizer, brew
from netbuilder.errors import ArgumentError, CheckpointError, MemoryLimitError
from netbuilder.optimizer import OPTIMIZERS, AdagradOptimizer, AdamOptimizer, Frozen, LambOptimizer
from netbuilder.training.archive import Archive
from netbuilder.training.files.container import read_archive, write_archive
from tests.support.training import (
    assert_close,
    assert_same_bits,
    bag_model,
    bags,
    classifier,
    classifier_trainer,
    interrupt_at,
    points,
    run_python,
)

pytestmark = pytest.mark.usefixtures("reference_engine")

NOISY = {"dropout": 0.25, "batch_norm": True}


def stopped_in_the_second_epoch(trainer, data):
    with pytest.raises(KeyboardInterrupt):
        trainer.fit(data, batch_size=8, epochs=3, callbacks=[interrupt_at(4)])
    return trainer


def make(name):
    return OPTIMIZERS[name](
        *([0.01] if name == "SgdOptimizer" else []), **({"momentum": 0.9} if name == "SgdOptimizer" else {})
    )


@pytest.mark.parametrize("name", [name for name in OPTIMIZERS if name != "Frozen"])
def test_every_optimizer_resumes_to_the_same_bits_from_mid_epoch(name, tmp_path):
    def trainer(seed):
        return classifier_trainer(make(name), net=NOISY, seed=seed)

    whole = trainer(1)
    whole.fit(points(), batch_size=8, epochs=3)
    stopped_in_the_second_epoch(trainer(1), points()).save(tmp_path / "run")
    resumed = trainer(2)
    resumed.load(tmp_path / "run")
    resumed.fit(points(), batch_size=8, epochs=2)
    assert_same_bits(resumed.get_params(), whole.get_params())
    assert resumed.history == whole.history


RESUME = """
import sys, netbuilder
from netbuilder.optimizer import AdamOptimizer
from tests.support.training import classifier_trainer, points

noisy = {"dropout": 0.25, "batch_norm": True}
built = classifier_trainer(AdamOptimizer(0.01), net=noisy, seed=5, accumulate=int(sys.argv[2]))
built.load(sys.argv[1])
for name, trainer in ("built", built), ("loaded", netbuilder.load(sys.argv[1])):
    trainer.fit(points(), batch_size=8, epochs=2)
    trainer.save(sys.argv[1] + name)
"""


@pytest.mark.parametrize("accumulate", [1, 3])
def test_a_new_process_resumes_to_the_same_bits(engine, tmp_path, accumulate):
    whole = classifier_trainer(AdamOptimizer(0.01), net=NOISY, accumulate=accumulate)
    stopped_in_the_second_epoch(copy.deepcopy(whole), points()).save(tmp_path / "run")
    whole.fit(points(), batch_size=8, epochs=3)
    result = run_python(RESUME, tmp_path / "run", str(accumulate))
    assert result.returncode == 0, result.stderr
    for name in ("runbuilt", "runloaded"):
        assert_same_bits(netbuilder.load(tmp_path / name).get_state(), whole.get_state())


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda trainer: pickle.loads(pickle.dumps(trainer))])
def test_a_copy_goes_on_alone_even_amid_an_accumulation(engine, clone):
    data = bags([2] * 28)
    whole = Trainer(bag_model(), "loss", optimizer=AdagradOptimizer(0.1), seed=0, accumulate=3, average=0.9)
    whole.freeze("logits_b")
    original = clone(whole)
    with pytest.raises(KeyboardInterrupt):
        original.fit(data, batch_size=4, epochs=1, callbacks=[interrupt_at(5)])
    twin, before = clone(original), original.get_state()
    for trainer in (whole, twin):
        trainer.fit(data, batch_size=4, epochs=1)
    assert_same_bits(twin.get_state(), whole.get_state())
    assert_same_bits(original.get_state(), before)


def test_the_file_predicts_alone_and_other_tools_read_its_parameters(engine, tmp_path):
    trainer = classifier_trainer(net=NOISY)
    trainer.fit(points(), batch_size=8, epochs=1)  # Compiling lays weights out as the kernels like them.
    trainer.metadata["classes"] = np.array(["a", "b", "é"])
    trainer.save(tmp_path / "run")
    loaded, x = netbuilder.load(tmp_path / "run"), {"data": points()["data"]}
    np.testing.assert_array_equal(loaded.predict(x, "softmax"), trainer.predict(x, "softmax"))
    assert loaded.metadata == {"classes": ["a", "b", "é"]}
    stored = load_file(tmp_path / "run")
    assert_same_bits({name: stored[name] for name in trainer.get_params()}, trainer.get_params())
    trainer.metadata["code"] = print
    with pytest.raises(ArgumentError, match="metadata"):
        trainer.save(tmp_path / "run")


def test_a_subset_loads_into_another_net(tmp_path):
    source = classifier_trainer(seed=1, net=NOISY)
    source.save(tmp_path / "run")
    with UseOptimizer({"BIAS": Frozen()}):
        target = classifier_trainer(AdamOptimizer(), seed=2)
    before = target.get_state()
    target.load(tmp_path / "run", names="fc1_*")
    assert_same_bits(target.get_state(), {**before, **source.get_params("fc1_*")})
    with pytest.raises(CheckpointError, match=r"run.*'fc1_w'"):
        classifier_trainer(net={"hidden": 5}).load(tmp_path / "run", names="fc1_w")


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"net": {"hidden": 5}}, r"'fc1_w' is float32 \(5, 4\)"),
        ({"net": {"batch_norm": True}}, "'bn_s'"),
        ({"net": {"activation": brew.relu}}, "other operators"),
        ({"optimizer": AdamOptimizer()}, "'fc1_w_first_moment'"),
    ],
)
def test_a_mismatched_file_is_refused_by_name(other, message, tmp_path):
    classifier_trainer(seed=1, **other).save(tmp_path / "other")
    trainer = classifier_trainer()
    before = trainer.get_state()
    with pytest.raises(CheckpointError, match=rf"other' does not match.*{message}"):
        trainer.load(tmp_path / "other")
    assert_same_bits(trainer.get_state(), before)


def test_any_cut_or_flipped_file_is_refused_by_name(tmp_path):
    path, trainer = tmp_path / "run", classifier_trainer()
    classifier_trainer(seed=1).save(path)
    whole, before, rng = path.read_bytes(), trainer.get_state(), np.random.default_rng(0)
    damaged = [whole[:size] for size in (0, 5, 100, len(whole) - 1)] + [whole + b"x", pickle.dumps({})]
    for place in [*range(12), *rng.integers(len(whole), size=200), len(whole) - 1]:
        damaged.append(whole[:place] + bytes([whole[place] ^ 1 << rng.integers(8)]) + whole[place + 1 :])
    for content in damaged:
        path.write_bytes(content)
        with pytest.raises(CheckpointError, match="run'"):
            trainer.load(path)
    assert_same_bits(trainer.get_state(), before)


def test_foreign_newer_missing_and_huge_files_are_refused(tmp_path, monkeypatch):
    save_file({"fc1_w": np.zeros(3)}, tmp_path / "foreign")
    write_archive(tmp_path / "newer", Archive("checkpoint", 99, {}, {}))
    write_archive(tmp_path / "hollow", Archive("checkpoint", 1, {}, {}))
    for name, message in [
        ("foreign", "did not write"),
        ("newer", "Upgrade"),
        ("hollow", "not a whole"),
        ("", "regular"),
    ]:
        with pytest.raises(CheckpointError, match=message):
            netbuilder.load(tmp_path / name)
    with pytest.raises(FileNotFoundError, match="absent"):
        netbuilder.load(tmp_path / "absent")
    with open(tmp_path / "huge", "wb") as file:
        file.truncate(2**25)  # Windows writes every byte, so it is the memory that is made small.
    monkeypatch.setattr("netbuilder.limits.available_memory", lambda: 2**24)
    with pytest.raises(MemoryLimitError, match=r"huge.*32\.0 MiB"):
        netbuilder.load(tmp_path / "huge")
    (tmp_path / "huge").unlink()


def test_a_loaded_net_does_not_reach_other_files(tmp_path):
    model = classifier()
    model.net.Save(["fc1_w"], [], db=str(tmp_path / "planted"), db_type="minidb", absolute_path=True)
    Trainer(model, "loss", optimizer=AdamOptimizer()).save(tmp_path / "run")
    with pytest.warns(netbuilder.NetBuilderWarning, match="Save operator"):
        netbuilder.load(tmp_path / "run").step(points())
    assert os.listdir(tmp_path) == ["run"]


def test_arrays_of_any_layout_come_back_as_they_were(tmp_path):
    x = np.arange(24.0).reshape(4, 6)
    arrays = {
        "f": np.asfortranarray(x),
        "back": x[::-1, ::2],
        "big": x.astype(">i4"),
        "one": np.array(True),
        "none": x[:0],
    }
    write_archive(tmp_path / "file", Archive("test", 1, {}, arrays))
    assert_same_bits(read_archive(tmp_path / "file").arrays, {**arrays, "big": x.astype(np.int32)})


CUT_SHORT = """
import resource, signal, sys, netbuilder
trainer = netbuilder.load(sys.argv[1])
trainer.set_params({"fc1_b": [1] * 8})
signal.signal(signal.SIGXFSZ, getattr(signal, sys.argv[2]))
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
trainer.save(sys.argv[1])
"""


@pytest.mark.skipif(sys.platform == "win32", reason="needs resource limits")
@pytest.mark.parametrize("fate", ["killed", "full disk"])
def test_a_save_that_is_cut_short_leaves_the_last_checkpoint_whole(fate, tmp_path):
    classifier_trainer().save(tmp_path / "run")
    before = (tmp_path / "run").read_bytes()
    result = run_python(CUT_SHORT, tmp_path / "run", "SIG_DFL" if fate == "killed" else "SIG_IGN")
    assert (tmp_path / "run").read_bytes() == before
    if fate == "killed":
        assert result.returncode == -signal.SIGXFSZ
        for left in tmp_path.iterdir():
            os.utime(left, (0, 0))
        classifier_trainer().save(tmp_path / "run")
    else:
        assert "CheckpointError: Cannot save" in result.stderr
    assert os.listdir(tmp_path) == ["run"]


@pytest.mark.skipif(sys.platform == "win32", reason="needs links and modes")
def test_saving_follows_a_link_keeps_the_mode_and_refuses_what_is_no_file(tmp_path):
    trainer = classifier_trainer()
    trainer.save(tmp_path / "run")
    (tmp_path / "run").chmod(0o640)
    (tmp_path / "link").symlink_to("run")
    trainer.save(tmp_path / "link")
    assert (tmp_path / "link").is_symlink() and (tmp_path / "run").stat().st_mode & 0o777 == 0o640
    for path in (tmp_path, tmp_path / "absent" / "run"):
        with pytest.raises(CheckpointError, match="Cannot save"):
            trainer.save(path)


def test_a_file_of_format_1_still_predicts_and_resumes():
    """It was saved after step 4 of `fit(points(), batch_size=8, epochs=3)`; its metadata holds what came next."""
    path = Path(__file__).parent / "formats" / "checkpoint-1.safetensors"
    built = Trainer(classifier(**NOISY), "loss", optimizer=AdagradOptimizer(0.1))
    built.load(path)
    for trainer in (built, netbuilder.load(path)):
        expected = trainer.metadata
        data = {name: np.array(values) for name, values in expected["data"].items()}
        np.testing.assert_allclose(trainer.predict(data, "softmax"), expected["softmax"], atol=1e-6)
        trainer.fit(data, batch_size=8, epochs=1)
        assert_close(trainer.get_params(list(expected["params"])), expected["params"], 1e-4)
        assert_close(trainer.history, expected["history"], 1e-4)


def test_the_size_of_the_first_batch_leaves_no_mark_on_later_bits(engine):
    """It must not pick the weights' layouts, which set the order in which an optimizer sums a norm."""
    trainer = classifier_trainer(LambOptimizer(0.1))
    trainer.step(points(40))
    resumed = copy.deepcopy(trainer)
    for seed in range(20):
        trainer.step(points(3, seed))
        resumed.step(points(3, seed))
    assert_same_bits(resumed.get_state(), trainer.get_state())


def test_slots_of_the_same_names_from_another_optimizer_are_refused(tmp_path):
    classifier_trainer(OPTIMIZERS["LionOptimizer"]()).save(tmp_path / "lion")
    with pytest.raises(CheckpointError, match=r"lion.* '\w+_momentum' comes from the update \w*Lion"):
        classifier_trainer(OPTIMIZERS["SgdOptimizer"](momentum=0.9)).load(tmp_path / "lion")


def test_a_file_of_some_parameters_gives_only_those(tmp_path):
    trainer, other = classifier_trainer(), classifier_trainer(seed=1)
    trainer.save(tmp_path / "head", names="logits_*")
    expected = other.get_params() | trainer.get_params("logits_*")
    other.load(tmp_path / "head")
    assert_same_bits(other.get_params(), expected)
    with pytest.raises(CheckpointError, match="fc1_b"):
        other.load(tmp_path / "head", names="BIAS")
    with pytest.raises(CheckpointError, match="no net"):
        netbuilder.load(tmp_path / "head")


def test_a_file_of_parameters_of_version_1_loads():
    trainer = classifier_trainer()
    trainer.load(Path(__file__).parent / "formats" / "parameters-1.safetensors", names="logits_b")
    assert trainer.get_params()["logits_b"].tolist() == [1, 2, 3]
