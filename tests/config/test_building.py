import shutil
import warnings
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from netbuilder import ModelHelper, NetBuilderWarning, Trainer, UseOptimizer, UseOverrider, UseRegularizer, brew, config
from netbuilder import compression as c
from netbuilder.config import yaml_text
from netbuilder.config.tree import Mark, Node
from netbuilder.optimizer import AdagradOptimizer, AdamWOptimizer, SgdOptimizer
from netbuilder.regularizer import L2Norm
from tests.support.commands import ROOT
from tests.support.idx import write_fashion_files

pytestmark = pytest.mark.filterwarnings("ignore:.*only names the rows")


def load(text, *overrides):
    Path("more.yaml").write_text(text)
    return config.load("net.yaml", "more.yaml", overrides=overrides)


def trained(experiment):
    trainer = experiment.new_trainer()
    experiment.fit(trainer)
    return trainer


def bits(trainer):
    return {name: array.tobytes() for name, array in trainer.get_params().items()}


def by_hand(data):
    model, msra = ModelHelper("small"), ("MSRAFill", {})

    def unit(x, name, dim_in, kernel):
        with UseRegularizer({"WEIGHT": L2Norm(1e-3), "NORM": None}):
            x = brew.conv(model, x, f"{name}/conv", dim_in, 4, kernel, msra, pad=kernel // 2, no_bias=True)
            return brew.relu(model, brew.spatial_bn(model, x, f"{name}/norm", 4), f"{name}/relu")

    adam = AdamWOptimizer(0.01, policy="warmupCosine", num_iter=2, max_iter=6)
    with UseOptimizer({"WEIGHT": adam}), UseOverrider({"ACTIVATION": c.FixedPointQuantizer(12, 5)}):
        first = unit(model.net.Scale("data", "scaled", scale=0.25), "first", 2, 3)
        second = unit(unit(first, "second_1", 4, 1), "second_2", 4, 1)
        pool = brew.max_pool(model, brew.concat(model, [first, second], "joined"), "pool", kernel=2, stride=2)
        drop = brew.dropout(model, pool, "drop", ratio=0.25, is_test=False)
        chain = [c.MagnitudePruner(0.5), c.FixedPointQuantizer(6, 1)]
        with UseOptimizer({"WEIGHT": SgdOptimizer(0.01, momentum=0.9)}), UseOverrider({"WEIGHT": chain}):
            logits = brew.fc(model, drop, "logits", 32, 3, msra, ("ConstantFill", {"value": 1.0}))
    softmax, loss = model.net.SoftmaxWithLoss([logits, "label"], ["softmax", "loss"])
    brew.accuracy(model, [softmax, "label"], "accuracy")
    trainer = Trainer(model, loss, optimizer=AdagradOptimizer(0.05), seed=7, max_gradient_norm=2)
    trainer.fit(
        data, batch_size=8, epochs=2, metrics=["accuracy"], callbacks=[c.UpdateOverriders(every_steps=2, data=data)]
    )
    return trainer


@pytest.fixture
def images():
    data = {"data": np.random.default_rng(0).normal(size=(20, 2, 4, 4)).astype(np.float32), "label": np.arange(20) % 3}
    np.savez("images.npz", **data)
    shutil.copy(Path(__file__).with_name("version_1.yaml"), ".")
    return data


def test_yaml_and_python_train_to_the_same_bits(images, engine):
    ours, theirs = trained(config.load("version_1.yaml")), by_hand(images)
    assert bits(ours) == bits(theirs)
    assert ours.history == theirs.history
    assert bits(ours) != bits(config.load("version_1.yaml").new_trainer())


def test_the_resolved_config_gives_the_same_run_from_another_folder(images):
    first = config.load("version_1.yaml", overrides=["vars.channels=3", "train.seed="])
    Path("elsewhere").mkdir()
    Path("elsewhere/resolved.yaml").write_text(first.to_yaml())
    again = config.load("elsewhere/resolved.yaml")
    assert "vars" not in first.to_yaml()
    assert again.to_yaml() == first.to_yaml()
    assert bits(trained(again)) == bits(trained(first))


@pytest.mark.parametrize(
    ("text", "value"),
    [
        *[("1e-3", 0.001), ("1E3", 1000.0), ("-.5", -0.5), ("010", 10), ("0x10", 16), ("10_000", 10000)],
        *[("no", "no"), ("on", "on"), ("1:30", "1:30"), ("2020-01-01", "2020-01-01"), ("'1e-3'", "1e-3")],
        *[("True", True), ("~", None), ("-.inf", -np.inf), ("!!str 3", "3")],
    ],
)
def test_scalars_are_those_of_yaml_1_2(text, value):
    parsed = yaml_text.parse(text, Mark("test")).plain()
    assert parsed == value and type(parsed) is type(value)


TEXTS = st.text(max_size=8) | st.sampled_from(["1e3", "null", "no", "0o7", "1_000", "<<", "=", "\x85"])
LEAVES = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | TEXTS.filter(lambda x: "$(" not in x)


@settings(max_examples=50, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck))
@given(st.recursive(LEAVES, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXTS, inner, max_size=3)))
@example({"<<": "\x85"})
def test_what_is_written_is_read_back(value):
    assert yaml_text.parse(yaml_text.dump(Node.of(value, Mark("test"))), Mark("test")).plain() == value


@pytest.mark.parametrize("name", ["1.50", "no", "null", "$(price)", "a: b"])
def test_a_column_may_have_any_name(name):
    Path("pets.csv").write_text(Path("pets.csv").read_text().replace("Kind", name))
    spelt = name if name in ("1.50", "no") else "'" + name.replace("$", "$$") + "'"
    Path("resolved.yaml").write_text(load(f"data: {{target: {spelt}}}").to_yaml())
    assert config.load("resolved.yaml").data.encoding.target_column == name


def test_files_merge_in_order_and_overrides_come_last():
    Path("parts").mkdir()
    Path("parts/base.yaml").write_text("train: {epochs: 5, batch_size: 5, accumulate: 5}\ndata: {path: ../pets.csv}")
    experiment = load("include: parts/base.yaml\ntrain: {epochs: 6, batch_size: 6}\nmodel:", "train.epochs=1e1")
    chosen = experiment.settings
    assert (chosen.seed, chosen.accumulate, chosen.batch_size, chosen.epochs) == (1, 5, 6, 10)


def test_another_type_replaces_an_object_and_null_removes_a_layer():
    experiment = load("train: {optimizer: {type: LionOptimizer}}\nmodel: {layers: {relu1: null}}")
    assert "optimizer: {type: LionOptimizer}" in experiment.to_yaml()
    assert [op.type for op in experiment.model.net.Proto().op] == ["FC", "FC", "SoftmaxWithLoss", "Accuracy"]


def test_a_later_file_can_put_a_layer_in_the_middle():
    experiment = load("""
model:
  layers:
    cost: {type: SoftmaxWithLoss, from: [fc2, label], outputs: [shares, cost]}
    norm: {type: layer_norm, from: fc1}
    relu1: {from: norm}
  output: shares
  loss: cost
""")
    assert [op.output[0] for op in experiment.model.net.Proto().op] == ["fc1", "norm", "relu1", "fc2", "shares"]
    assert trained(experiment).history["loss"][-1] < 0.2


def test_a_parameter_of_the_configs_own_is_shared_and_tagged():
    experiment = load("""
model:
  layers:
    gain: {type: parameter, shape: [8], tags: [GAIN], initializer: {type: ConstantFill, value: 2}}
    once: {type: Mul, from: [relu1, gain]}
    twice: {type: Mul, from: [once, gain]}
    last: {type: fc, dim_out: 2}
    fc2: null
  optimizer: {GAIN: Frozen}
""")
    assert trained(experiment).get_params()["gain"].tolist() == [2.0] * 8


def test_a_module_may_have_several_inputs_and_outputs_and_its_caller_wins():
    model = load("""
model:
  modules:
    pair:
      inputs: [a, b]
      outputs: [left, right]
      layers: {left: {type: fc, dim_out: 2}, right: {type: fc, dim_out: 2, from: b}}
      optimizer: {WEIGHT: LionOptimizer, BIAS: LionOptimizer}
  layers:
    both: {type: pair, from: [fc1, data], outputs: [p, q], optimizer: {BIAS: Frozen}}
    total: {type: sum, from: [p, q, fc2]}
""").model
    assert [model.get_param_info(f"both/{name}_w").shape for name in ("left", "right")] == [[2, 8], [2, 4]]
    chosen = [type(model.get_param_info(f"both/left_{name}").optimizer).__name__ for name in "wb"]
    assert chosen == ["LionOptimizer", "Frozen"]


def chain(text):
    experiment = load(f"model: {{layers: {{fc1: {{overrider: {{WEIGHT: {text}}}}}}}}}")
    return [name.split("/")[1] for name in c.get_state(experiment.new_trainer())]


def test_the_higher_priority_runs_first_and_several_without_one_get_a_warning():
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*_priority")
        assert chain("{a: {type: Int8Quantizer, _priority: -1}, b: NMPruner}") == ["NMPruner", "Int8Quantizer"]
        assert chain("[Int8Quantizer, NMPruner]") == ["Int8Quantizer", "NMPruner"]
    with pytest.warns(NetBuilderWarning, match="more.yaml, line 1: b and a have no _priority"):
        assert chain("{b: NMPruner, a: Int8Quantizer}") == ["NMPruner", "Int8Quantizer"]


def test_overriders_are_updated_without_being_asked():
    trainer = trained(load("model: {overrider: {WEIGHT: {type: MagnitudePruner, density: 0.25}}}"))
    assert c.get_state(trainer)["fc1_w/MagnitudePruner"]["mask"].mean() == 0.25


def test_early_stopping_that_could_undo_a_pruning_schedule_gets_a_warning():
    with pytest.warns(NetBuilderWarning, match="more.yaml, line 4: EarlyStopping"):
        load("""model: {overrider: {WEIGHT: {type: MagnitudePruner, density: 1}}}
train:
  callbacks:
    stop: EarlyStopping
    prune: {type: UpdateOverriders, every_epochs: 1, values: {density: [0.5, 0.1]}}
""")


def test_init_keeps_an_overriders_state_only_under_the_same_statement():
    pruned = "model: {overrider: {WEIGHT: {type: MagnitudePruner, density: 0.25}}}"
    first = trained(load(pruned))
    first.save("first.safetensors")
    same = load(pruned, "train.init=first.safetensors").new_trainer()
    other = load(pruned, "train.init=first.safetensors", "model.overrider.WEIGHT.density=0.5").new_trainer()
    assert bits(same) == bits(first) and same.steps == 0
    assert bits(other)["fc1_w"] == bits(first)["fc1_w"]
    assert c.get_state(other)["fc1_w/MagnitudePruner"]["density"] == 0.5


def test_init_does_not_overrule_the_choice_of_columns():
    trained(load("")).save("first.safetensors")
    with pytest.warns(NetBuilderWarning) as caught:
        experiment = load("data: {ignore: Price}\ntrain: {init: first.safetensors}")
        experiment.new_trainer()
    assert experiment.data.encoding.input_columns == ("Weight", "Coat")
    assert any("lacks fc1_w" in str(each.message) for each in caught)


def test_later_errors_name_the_configs_line():
    with pytest.raises(config.ConfigError, match=r"fc1_b.*net\.yaml:5"):
        load("model: {optimizer: {WEIGHT: LionOptimizer}}", "train.optimizer=").new_trainer()


def test_splits_are_disjoint_stratified_and_ignore_the_training_seed():
    labels = np.array([0] * 80 + [1] * 19 + [2])
    np.savez("rows.npz", data=np.arange(100.0)[:, None], label=labels)
    text = "data: {type: arrays, path: rows.npz, validation: 0.2, test: 10}"
    splits = load(text).splits
    assert sorted(np.concatenate([split["data"][:, 0] for split in splits.values()])) == list(range(100))
    assert [np.bincount(splits[name]["label"]).tolist() for name in splits] == [[56, 13, 1], [8, 2], [16, 4]]
    assert np.array_equal(load(text, "train.seed=9").splits["test"]["data"], splits["test"]["data"])
    assert not np.array_equal(load(text, "data.seed=9").splits["test"]["data"], splits["test"]["data"])


def test_fashion_mnist_validates_on_training_rows_and_feeds_bytes_to_any_layer():
    write_fashion_files(Path())
    layers = "model: {layers: {fc1: {from: flat}, flat: {type: Flatten, from: data}}}"
    experiment = load(f"data: {{type: fashion_mnist, folder: ., download: false, validation: 2}}\n{layers}")
    assert experiment.model.get_param_info("fc1_w").shape == [8, 784]
    assert len(experiment.splits["validation"]["label"]) == 2 and "test" in experiment.splits
    assert [op.output[0] for op in experiment.model.net.Proto().op][:5] == ["flat", "fc1", "relu1", "fc2", "softmax"]
    assert trained(experiment).epochs == 3


def test_a_layer_that_nothing_reads_gets_a_warning():
    with pytest.warns(NetBuilderWarning, match="net.yaml, line 6: Nothing reads 'relu1'"):
        load("model: {layers: {fc2: {from: fc1}}}")


def test_rare_values_of_a_regression_are_held_out_too():
    Path("pets.csv").write_text("x,Kind\n" + "".join(f"{n},{n if n < 60 else 99}\n" for n in range(200)))
    assert len(np.unique(load("data: {validation: 0.5}").splits["validation"]["label"])) > 20


def test_the_example_learns(monkeypatch):
    monkeypatch.delenv("NETBUILDER_ENGINE")
    assert trained(config.load(ROOT / "examples/spirals.yaml")).history["val_accuracy"][-1] > 0.9


def test_sequence_layers_bags_and_losses_are_those_of_python():
    random = np.random.default_rng(0)
    lengths = random.integers(1, 5, 12)
    data = {"data": random.integers(0, 9, (12, 4)), "real": np.arange(4) < lengths[:, None], "lengths": lengths}
    data |= {"tags": random.integers(0, 9, (12, 4)), "label": random.integers(0, 3, 12)}
    np.savez("rows.npz", **data)
    Path("sequences.yaml").write_text("""
data: {type: arrays, path: rows.npz}
model:
  layers:
    words: {type: embedding, num_embeddings: 9, dim: 4}
    states: {type: gru, units: 3, bidirectional: true, lengths: lengths}
    mixed: {type: attention, from: words, heads: 2, memory: states, mask: real}
    norm: {type: rms_norm}
    pooled: {type: reduce_sum, axes: [1], keepdims: false}
    bag: {type: embedding, from: tags, num_embeddings: 9, dim: 4, lengths: lengths, mode: mean}
    both: {type: sum, from: [pooled, bag]}
    logits: {type: linear, units: 3, bias: false}
    error: {type: cross_entropy, from: [logits, label], ignore: 0}
  loss: error
  output: logits
train: {optimizer: {type: AdamOptimizer, lr: 0.01, betas: [0.8, 0.9]}, epochs: 2, seed: 0}
""")
    model = ModelHelper("by_hand")
    words = brew.embedding(model, model.input("data", [None, "time"], int), "words", 9, 4)
    states = brew.gru(model, words, "states", 3, bidirectional=True, lengths=model.input("lengths", [None], int))
    mixed = brew.attention(model, words, "mixed", 2, memory=states, mask=model.input("real", [None, "time"], bool))
    both = brew.rms_norm(model, mixed, "norm").sum(1) + brew.embedding(model, "tags", "bag", 9, 4, "lengths", "mean")
    loss = brew.cross_entropy(model, brew.linear(model, both, "logits", 3, False, dim_in=4), "label", ignore=0)
    theirs, ours = trained(config.load("sequences.yaml")), Trainer(model, loss, optimizer=SgdOptimizer())
    ours.set_params(theirs.get_params())
    assert ours.evaluate(data)["loss"] == pytest.approx(theirs.evaluate(data)["loss"])
