"""The forms that data may come in, and the faults that it may have."""

import gc
import weakref

import numpy as np
import pytest

from netbuilder import ModelHelper, NetBuilderError, NetBuilderWarning, Trainer, brew, core
from netbuilder.errors import ArgumentError, DataError
from netbuilder.optimizer import AdagradOptimizer
from netbuilder.training import OnStep
from netbuilder.training.feeding import tables as data_module
from tests.support.training import (
    assert_close,
    assert_same_bits,
    bag_model,
    bags,
    classifier_trainer,
    interrupt_at,
    plain_sgd,
    points,
    rows_of,
)

pytestmark = pytest.mark.usefixtures("reference_engine")

PIXELS = np.random.default_rng(0).integers(0, 4, (20, 4))
LABELS = points()["label"]


def fitted(data, **arguments):
    trainer = classifier_trainer()
    trainer.fit(data, **{"batch_size": 8, "epochs": 2, **arguments})
    return trainer.get_params()


def unaligned(x):
    return np.frombuffer(b"\0" + x.astype(np.float32).tobytes(), np.float32, offset=1).reshape(x.shape)


LAYOUTS = {
    "fortran": lambda x: np.asfortranarray(x, np.float32),
    "negative strides": lambda x: x[::-1, ::-1].astype(np.float32)[::-1, ::-1],
    "every other": lambda x: np.repeat(x.astype(np.float32), 2, 0)[::2],
    "big-endian": lambda x: x.astype(">f4"),
    "unaligned": unaligned,
    "lists": np.ndarray.tolist,
    **{name: lambda x, name=name: x.astype(name) for name in ("uint8", "int64", "float16", "float64", "longdouble")},
}


@pytest.mark.parametrize("large", [False, True])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout_and_type_trains_to_the_same_bits(layout, large, monkeypatch):
    expected = fitted({"data": PIXELS.astype(np.float32), "label": LABELS})
    if large:
        monkeypatch.setattr(data_module, "_LARGEST_COPY", 0)
    assert_same_bits(fitted({"data": LAYOUTS[layout](PIXELS), "label": LAYOUTS[layout](LABELS[:, None])}), expected)


def test_compiled_epochs_read_a_memory_map_in_place_and_let_go_of_it(engine, tmp_path, monkeypatch):
    monkeypatch.setattr("netbuilder.training.loop.picking.COPIED_BYTES", 0)
    np.save(tmp_path / "x.npy", PIXELS.astype(np.uint8))
    trainer, mapped = classifier_trainer(), np.load(tmp_path / "x.npy", mmap_mode="r")
    trainer.fit({"data": mapped, "label": LABELS}, batch_size=8, epochs=2)
    assert_close(trainer.get_params(), fitted({"data": PIXELS.astype(np.float32), "label": LABELS}), 1e-6)
    alive = weakref.ref(mapped)
    del mapped
    gc.collect()
    assert alive() is None


def test_pandas_frames_serve_as_arrays_and_as_the_whole_data():
    pd = pytest.importorskip("pandas")
    expected = fitted({"data": PIXELS, "label": LABELS})
    frame = pd.DataFrame(PIXELS, index=range(20, 0, -1)).astype({0: "Int64", 1: "float32"})
    assert_same_bits(fitted({"data": frame, "label": pd.Series(LABELS)}), expected)
    assert_same_bits(fitted(pd.DataFrame({"data": list(PIXELS), "label": LABELS, "note": "unused"})), expected)
    frame.iloc[7, 0] = pd.NA
    with pytest.raises(DataError, match=r"'data' has .* in row 7"):
        fitted({"data": frame, "label": LABELS})


def test_lists_generators_and_functions_of_batches():
    data = points()
    batches = [rows_of(data, slice(start, start + 8)) for start in (0, 8, 16)]
    expected = fitted(data, shuffle=False)
    assert_same_bits(fitted(batches), expected)
    assert_same_bits(fitted(lambda: iter(batches), batch_size=None), expected)
    assert_same_bits(fitted(iter(batches * 2), epochs=1), expected)
    with pytest.raises(ArgumentError, match="used up"):
        fitted(iter(batches))
    with pytest.warns(NetBuilderWarning, match="batch_size=3"):
        fitted(batches, batch_size=3)
    with pytest.raises(DataError, match="In batch 1: 'data' has NaN in row 0"):
        fitted([batches[0], {**batches[1], "data": np.full((8, 4), np.nan)}])

    trainer = classifier_trainer()
    with pytest.raises(KeyboardInterrupt):
        trainer.fit(batches, epochs=2, callbacks=[interrupt_at(2)])
    trainer.fit(batches, epochs=2)
    assert_same_bits(trainer.get_params(), expected)


def with_value(name, dtype, value):
    array = points()[name].astype(dtype)
    array[13] = value
    return {name: array}


FAULTS = [
    (with_value("data", np.float32, np.nan), "'data' has NaN in row 13"),
    (with_value("data", np.float32, -np.inf), r"'data' has an infinity \(-inf\) in row 13"),
    (with_value("data", np.float64, 1e300), "'data' has 1e.300 in row 13.*infinite as float32"),
    (with_value("label", np.int64, 2**32), "4294967296 in row 13 of 'label'"),
    (with_value("label", np.int32, -1), "-1 in row 13 of 'label'"),
    (with_value("label", np.float32, 0.9), "'label' has 0.9.* in row 13"),
    (with_value("label", np.float32, 2**24), "'label' has .* in row 13.*Pass integers"),
    (with_value("label", np.uint64, 2**64 - 1), "'label'"),
    (with_value("label", object, None), "'label' has None in row 13"),
    ({"label": LABELS[:19]}, "'data' has 20, 'label' has 19"),
    ({"label": LABELS[:1]}, "'data' has 20, 'label' has 1"),
    ({"data": np.zeros((0, 4)), "label": LABELS[:0]}, "empty"),
    ({"label": np.array(list("abcd" * 5))}, "'label' must hold real numbers"),
    ({"data": np.zeros((20, 4), complex)}, "'data' must hold real numbers"),
    ({"data": [[1.0], [1.0, 2.0]]}, "'data' is no array"),
    ({"data": np.ma.masked_equal(np.arange(80).reshape(20, 4), 53)}, "masked in row 13"),
]


@pytest.mark.parametrize(("fault", "message"), FAULTS)
def test_bad_data_is_named_with_the_callers_row_before_anything_changes(fault, message):
    trainer, bad = classifier_trainer(), {**points(), **fault}
    trainer.step(points())
    before = trainer.get_state()
    for run in (
        lambda: trainer.fit(bad, batch_size=4, epochs=1),
        lambda: trainer.fit(points(), batch_size=4, epochs=1, validation=bad),
        lambda: trainer.step(bad),
        lambda: trainer.gradients(bad),
        lambda: trainer.evaluate(bad),
    ):
        with pytest.raises(NetBuilderError, match=message):
            run()
    assert_same_bits(trainer.get_state(), before)


def test_the_compiled_check_of_a_batch_finds_nan(engine):
    trainer = classifier_trainer()
    trainer.step(points())
    with pytest.raises(DataError, match="'data' has NaN in row 13"):
        trainer.step({**points(), **with_value("data", np.float32, np.nan)})
    assert trainer.steps == 1


@pytest.mark.parametrize("callbacks", [[], [OnStep(lambda *_: None)]])
def test_nan_late_in_a_large_array_undoes_the_steps_before_it(engine, monkeypatch, callbacks):
    monkeypatch.setattr("netbuilder.training.loop.picking.COPIED_BYTES", 0)
    monkeypatch.setattr("netbuilder.training.loop.rollback._LARGE_BYTES", 100)
    trainer, expected = classifier_trainer(), classifier_trainer()
    for fault in (np.nan, np.inf):  # tanh makes the infinity's loss finite.
        bad = points()
        bad["data"][13, 1] = fault
        with pytest.raises(DataError, match=r"'data' has .* in row 13, at \[1\]"):
            trainer.fit(bad, batch_size=4, epochs=2, shuffle=False, callbacks=callbacks)
    assert trainer.fit(points(), batch_size=4, epochs=1) == expected.fit(points(), batch_size=4, epochs=1)
    assert_same_bits(trainer.get_state(), expected.get_state())


def test_a_bad_label_deep_in_a_large_data_set_is_found_before_the_first_step(engine, monkeypatch):
    monkeypatch.setattr("netbuilder.training.feeding.checks._CHECK_ELEMENTS", 150_000)
    trainer, data = classifier_trainer(), points(300_001)
    data["label"][[222_222, 250_000]] = 7, 3
    with pytest.raises(DataError, match="label 7 in row 222222 of 'label'"):
        trainer.fit(data, batch_size=8, epochs=1)
    assert trainer.steps == 0


def test_other_slips_get_a_message():
    for data in ((PIXELS, LABELS), PIXELS, None):
        with pytest.raises(DataError, match="maps input blobs to arrays"):
            fitted(data)
    with pytest.raises(DataError, match="empty"):
        fitted([])
    with pytest.warns(NetBuilderWarning, match="'weight' is no input"):
        fitted({**points(), "weight": np.ones(20)})


def test_large_ids_never_pass_through_a_float():
    model = ModelHelper("ids")
    rows = brew.embedding(model, model.net.Mod("ids", "hashed", divisor=2), "rows", 2, 1)
    trainer = Trainer(model, model.net.AveragedLoss(rows, "loss"), optimizer=plain_sgd())
    assert trainer.predict({"ids": np.array([16_777_217])}, "hashed") == [1]


def bag_trainer(**arguments):
    return Trainer(bag_model(), "loss", optimizer=AdagradOptimizer(0.1), seed=0, **arguments)


@pytest.mark.parametrize("lengths", [[3] * 10, [2, 0, 5, 1, 0, 0, 0, 0, 7, 9]])
def test_bags_are_cut_by_their_lengths(engine, lengths):
    data, expected, ends = bags(lengths), bag_trainer(), np.cumsum([0, *lengths])
    for start in range(0, 10, 4):
        alone = bag_trainer()  # A trainer's first batch gets a plan of its own.
        alone.set_state(expected.get_state())
        batch = rows_of(data, slice(start, start + 4))
        alone.step({**batch, "ids": data["ids"][ends[start] : ends[min(start + 4, 10)]]})
        expected = alone
    table = np.zeros((10, max(lengths)), np.int64)
    table[np.arange(max(lengths)) < data["lengths"][:, None]] = data["ids"]
    for form in (data, {**data, "ids": table}):
        trainer = bag_trainer()
        trainer.fit(form, batch_size=4, epochs=1, shuffle=False)
        assert_close(trainer.get_state(), expected.get_state(), 1e-6)


@pytest.mark.parametrize("shape", [(30,), (10, 3)])
@pytest.mark.parametrize("flattens", [False, True])
@pytest.mark.parametrize("fills_lengths", [False, True])
def test_bags_of_one_size_may_be_flattened_and_measured_by_the_net(shape, flattens, fills_lengths):
    model, data = ModelHelper("bags"), bags([3] * 10)
    ids = model.net.FlattenToVec("ids", "flat") if flattens else "ids"
    sizes = model.net.ConstantFill("label", "sizes", value=3, dtype=core.DataType.INT32) if fills_lengths else "lengths"
    pooled = brew.embedding(model, ids, "bag", 12, 4, lengths=sizes)
    model.net.SoftmaxWithLoss([brew.fc(model, pooled, "logits", 4, 3), "label"], ["softmax", "loss"])
    trainer, expected = Trainer(model, "loss", optimizer=AdagradOptimizer(0.1), seed=0), bag_trainer()
    given = {name: data[name].reshape(shape) if name == "ids" else data[name] for name in trainer.inputs}
    assert trainer.fit(given, batch_size=4, epochs=1) == expected.fit(data, batch_size=4, epochs=1)
    given["ids"].reshape(-1)[22] = 12
    with pytest.raises(DataError, match="12 in row 7 of 'ids'"):
        trainer.fit(given, batch_size=4, epochs=1)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ({"ids": np.array([0, 1, 2, 3, 12, 5])}, "12 in row 2 of 'ids'"),
        ({"ids": np.array([0, 1, 2, 3, 4, -1])}, "-1 in row 2 of 'ids'"),
        ({"lengths": np.array([1, 2, 2])}, "add up to 5"),
        ({"lengths": np.array([4, -1, 3])}, "-1 in row 1"),
    ],
)
def test_bad_ids_and_lengths_are_errors_also_where_the_number_of_ids_is_free(fault, message):
    trainer, bad = bag_trainer(), {**bags([1, 2, 3]), **fault}
    trainer.step(bags([1, 1, 1]))
    before = trainer.get_state()
    for run in (lambda: trainer.fit(bad, batch_size=2, epochs=1), lambda: trainer.step(bad)):
        with pytest.raises(DataError, match=message):
            run()
    assert_same_bits(trainer.get_state(), before)
