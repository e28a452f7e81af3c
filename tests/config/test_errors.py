"""Each fault is reported with its file, its line and the nearest right name."""

import sys
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from netbuilder import NetBuilderError, config
from tests.support.commands import NET

pytestmark = pytest.mark.filterwarnings("ignore::netbuilder.NetBuilderWarning")


def layer(text):
    return f"model:\n  layers:\n    extra: {text}\n"


def context(key, text):
    return f"model:\n  {key}:\n    {text}\n"


FAULTS = [
    ("\ntrian: {}", 2, "'train'"),
    ("train:\n  epochs: 1\n  batchsize: 3", 3, "'batch_size'"),
    ("model:\n  layer: {}", 2, "'layers'"),
    ("data:\n  taget: x", 2, "'target'"),
    ("data:\n  target: Knid", 2, "'Kind'"),
    ("data:\n  ignore:\n  - id\n  - Cost", 4, "'Coat'"),
    ("data:\n  path: pest.csv", 2, "no such file"),
    ("data:\n  delimiter: semicolon", 2, "one character"),
    ("data:\n  validation: 500", 2, "Leave some"),
    ("train:\n  init: absent", 2, "absent"),
    ("data:\n  type: cvs", 2, "'csv'"),
    ("data:\n  task: regresion", 2, "Did you mean 'regression'"),
    ("train:\n  epochs: many", 2, "whole number"),
    ("train:\n  epochs: 2.5", 2, "whole number"),
    ("train:\n  epochs: true", 2, "whole number"),
    ("train:\n  epochs: .inf", 2, "whole number"),
    ("train:\n  batch_size: 0", 2, "at least 1"),
    ("train:\n  shuffle: no", 2, "true or false"),
    ("train:\n  epochs: ${vars.n}", 2, "$(name)"),
    ("train: {epochs: ${vars.n}}", 1, "$(name)"),
    ("train:\n  max_gradient_norm: -1", 2, "max_gradient_norm"),
    ("train:\n  class_weights: {dgo: 2}", 2, "'dog'"),
    ("train:\n  epochs: 1\n  epochs: 2", 3, "first on line 2"),
    ("train:\n\tepochs: 1", 2, "tabs"),
    ("version:\xa01\ntrain: {}", 2, "no-break space"),
    ("train:\n  epochs: '2'", 2, "quotes"),
    ("train: [1", 1, "not valid YAML"),
    ("train: 3", 1, "mapping"),
    ("- train", 1, "mapping"),
    ("train: {}\n---\nmodel: {}", 2, "single document"),
    ("# a bell\n\x07", 2, "U+0007"),
    ("version: 2", 1, "Upgrade"),
    ("version: one", 1, "must be 1"),
    ("include: bad.yaml", 1, "cycle"),
    ("include: [absent.yaml]", 1, "absent.yaml"),
    ("vars:\n  a: $(vars.b)\n  b: $(vars.a)", 2, "cycle"),
    ("vars:\n  a:\n    b: $(vars.a)", 3, "cycle"),
    ("vars:\n  a: &a [*a]", 2, "cycle"),
    ("vars: {width: 3}\ntrain:\n  epochs: $(vars.widht)", 3, "'width'"),
    ("vars: {width: 3}\ntrain:\n  epochs: $(width)", 3, "'vars.width'"),
    ("vars:\n  n: few\ntrain:\n  epochs: $(vars.n)", 4, "from bad.yaml, line 2"),
    ("train:\n  epochs: $(auto.total_steps)", 2, "total_steps"),
    ("train:\n  epochs: $(1 / 0)", 2, "division"),
    ("train:\n  epochs: $(9 ** 9 ** 9)", 2, "formula"),
    ("train:\n  epochs: $(2", 2, "closing"),
    ("train:\n  optimizer:\n    type: Adam", 3, "'AdamOptimizer'"),
    ("train:\n  optimizer:\n    lr: 0.1", 3, "'alpha'"),
    ("train:\n  optimizer:\n    beta: 0.1", 3, "'beta"),
    ("train:\n  optimizer:\n    alpha: fast", 3, "number"),
    ("train:\n  optimizer:\n    beta1: 7", 3, "beta1"),
    ("train:\n  optimizer:\n    policy: stepp", 3, "'step'"),
    ("train:\n  optimizer:\n    policy: step\n    step_size: 3", 4, "'stepsize'"),
    ("train:\n  optimizer:\n    WEIGHT: Frozen", 3, "model.optimizer"),
    ("train:\n  callbacks:\n  - {type: EarlyStoping}", 3, "'EarlyStopping'"),
    ("search:\n  targets:\n  - {setting: density, to: 0, stepp: 1}", 3, "'step'"),
    (context("optimizer", "WIEGHT: {type: Frozen}"), 3, "'WEIGHT'"),
    (context("regularizer", "WEIGHT: {type: L2Norm}"), 3, "'reg_lambda'"),
    (context("initializer", "WEIGHT: {type: GausianFill}"), 3, "'GaussianFill'"),
    (context("initializer", "WEIGHT: {type: GaussianFill, sdt: 1}"), 3, "'std'"),
    (context("overrider", "WEIGHT: {type: MagnitudePruner, density: 2}"), 3, "density"),
    (context("overrider", "WEIGHT: {tpye: MagnitudePruner, density: 1}"), 3, "'type'"),
    (context("overrider", "WEIGHT: [{type: Int8Quantizer, _priority: 1}]"), 3, "mapping"),
    (context("overrider", "WEIGHT: {type: IncrementalQuantizer, quantizer: {type: NMPruner}}"), 3, "no quantizer"),
    (layer("{type: rellu}"), 3, "'relu'"),
    (layer("{type: Sigmod}"), 3, "'Sigmoid'"),
    (layer("{tpye: relu}"), 3, "'type'"),
    (layer("{type: fc, dim_ot: 2}"), 3, "'dim_out'"),
    (layer("{type: fc}"), 3, "needs the key 'dim_out'"),
    (layer("{type: fc, dim_out: -2}"), 3, "at least 1"),
    (layer("{type: fc, dim_out: 2, dim_in: 7}"), 3, "7"),
    (layer("{type: fc, dim_out: 5}"), 3, "auto.outputs"),
    (layer("{type: dropout, ration: 0.1}"), 3, "'ratio'"),
    (layer("{type: relu, form: fc2}"), 3, "'from'"),
    (layer("{type: relu, from: fc22}"), 3, "'fc2'"),
    (layer("{type: relu, from: extra}"), 3, "cycle"),
    (layer("{type: sum, from: [fc1, fc2]}"), 3, "Sum"),
    ("model:\n  layers:\n    fc_1: {dim_out: 3}", 3, "'fc1'"),
    ("model:\n  layers:\n    fc1_w: {type: relu}", 3, "already"),
    ("model:\n  layers:\n    data: {type: relu}", 3, "input"),
    ("model:\n  layers:\n  - {type: relu}", 2, "dash"),
    ("model:\n  metrics: [relu2]", 2, "'relu1'"),
    ("model:\n  modules:\n    m: {layers: {a: m}}\n  layers: {x: m}", 3, "m -> m"),
    (
        "model:\n  modules:\n    m: {arguments: {size: 1}, layers: {a: relu}}\n  layers: {x: {type: m, szie: 2}}",
        4,
        "'size'",
    ),
    ("model:\n  modules:\n    m: {arguments: {size: }, layers: {a: relu}}\n  layers: {x: m}", 4, "needs the argument"),
]


@pytest.mark.parametrize(("text", "line", "words"), FAULTS)
def test_a_fault_names_its_place_and_the_way_out(text, line, words):
    Path("bad.yaml").write_text(text, encoding="utf-8")
    with pytest.raises(config.ConfigError) as caught:
        config.load("net.yaml", "bad.yaml").new_trainer()
    assert str(caught.value).startswith(f"bad.yaml, line {line}")
    assert words in str(caught.value)


@pytest.mark.parametrize(
    ("setting", "words"),
    [
        ("train.batchsize=3", "'batch_size'"),
        ("epochs=3", "'train.epochs'"),
        ("vars.width=3", "no key 'width'"),
        ("train.epochs.x=3", "has no key"),
        ("train.epochs=[", "not valid YAML"),
        ("train..epochs=1", "a path and a value"),
    ],
)
def test_a_faulty_override_is_quoted(setting, words):
    with pytest.raises(config.ConfigError) as caught:
        config.load("net.yaml", overrides=[setting])
    assert setting in str(caught.value) and words in str(caught.value)


def doubling(first, template, levels=30):
    return first + "".join(template.format(this=level + 1, last=level) for level in range(levels))


BOMBS = {
    "aliases": doubling("vars:\n  a0: &a0 [x]\n", "  a{this}: &a{this} [*a{last}, *a{last}]\n"),
    "merge keys": doubling("vars:\n  a0: &a0 {x: 1}\n", "  a{this}: &a{this} {{<<: *a{last}, k{this}: *a{last}}}\n"),
    "deep aliases": doubling("vars:\n  a0: &a0 [x]\n", "  a{this}: &a{this} [*a{last}]\n", 200),
    "brackets": "vars: " + "[" * 100_000,
    "indents": "".join(" " * depth + "a:\n" for depth in range(500)),
    "references": doubling("vars:\n  a0: [x]\n", "  a{this}: [$(vars.a{last}), $(vars.a{last})]\n"),
    "text": doubling("vars:\n  a0: x\n", "  a{this}: $(vars.a{last})$(vars.a{last})\n"),
    "squares": doubling("vars:\n  a0: 9\n", "  a{this}: $(vars.a{last} * vars.a{last})\n"),
    "chain": doubling("vars:\n", "  a{last}: $(vars.a{this})\n", 2000),
    "modules": doubling(
        "model:\n  layers: {x: m30}\n  modules:\n    m0: {layers: {a: relu}}\n",
        "    m{this}: {{layers: {{a: m{last}, b: m{last}}}}}\n",
    ),
    "deep modules": doubling(
        "model:\n  layers: {x: m500}\n  modules:\n    m0: {layers: {a: relu}}\n",
        "    m{this}: {{layers: {{a: m{last}}}}}\n",
        500,
    ),
    "repeats": layer("{type: relu, repeat: 1e12}"),
    "bytes": "#" * 2_000_000,
}


@pytest.mark.parametrize("name", BOMBS)
def test_a_bomb_is_refused(name):
    Path("bad.yaml").write_text(BOMBS[name])
    with pytest.raises(
        config.ConfigError, match=r"^(bad\.yaml, line|With bad\.yaml).*(more than|over|at most|too large)"
    ):
        config.load("net.yaml", "bad.yaml")


def test_includes_that_multiply_are_refused():
    for level in range(20):
        Path(f"{level}.yaml").write_text(f"include: [{level + 1}.yaml, {level + 1}.yaml]")
    Path("20.yaml").write_text("")
    with pytest.raises(config.ConfigError, match="more than 64 files"):
        config.load("0.yaml")


@pytest.mark.parametrize(
    "text",
    [
        "vars: {a: !!python/object/apply:os.mkdir [touched]}",
        "vars: {a: !!python/module:planted }",
        "vars: {a: \"$(__import__('planted'))\"}",
        "train: {optimizer: {type: planted.Rule}}",
        layer("{type: 'planted:layer'}"),
        layer("{type: Save, db: touched, db_type: minidb, absolute_path: 1}"),
        layer("{type: Python, token: x}"),
        layer("{type: db_input, db: touched}"),
    ],
)
def test_a_config_runs_no_code_and_writes_no_file(text, monkeypatch, folder):
    Path("planted.py").write_text("open('touched', 'w')")
    monkeypatch.syspath_prepend(folder)
    Path("bad.yaml").write_text(text)
    with pytest.raises(config.ConfigError):
        config.load("net.yaml", "bad.yaml")
    assert not Path("touched").exists() and "planted" not in sys.modules


PATHS = [
    *("data", "data.type", "data.target", "data.validation", "data.ignore", "data.delimiter", "data.seed"),
    *("model", "model.name", "model.loss", "model.output", "model.metrics", "model.modules", "model.layers"),
    *(f"model.layers.fc1{key}" for key in ("", ".type", ".from", ".outputs", ".repeat", ".axis", ".weight_init")),
    *(f"model.{key}{tag}" for key in ("optimizer", "regularizer", "overrider", "initializer") for tag in ("", ".BIAS")),
    *(
        f"train{key}"
        for key in ("", ".init", ".seed", ".optimizer", ".optimizer.policy", ".callbacks", ".class_weights")
    ),
    *("search", "search.targets", "vars"),
]
VALUES = [
    "",
    "0",
    "-1",
    "1.5",
    ".nan",
    "true",
    "x",
    "''",
    "[]",
    "{}",
    "[[]]",
    "[x, 1]",
    "{x: 1}",
    "{type: }",
    "{type: []}",
]


@settings(max_examples=120, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck))
@given(st.sampled_from(PATHS), st.sampled_from([*VALUES, "$(train)", "$(data.type)", "{type: $(auto.rows)}"]))
def test_any_value_anywhere_builds_or_is_refused_by_us(path, value):
    try:
        assert config.load("net.yaml", overrides=[f"{path}={value}"]).model.params
    except NetBuilderError as error:
        assert any(place in str(error) for place in ("net.yaml", "the override", "pets.csv"))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-32", "cp1252"])
@pytest.mark.filterwarnings("ignore:.*Windows-1252")
def test_files_from_windows_are_read(encoding):
    Path("net.yaml").write_bytes(f"# Größe\n{NET}".replace("\n", "\r\n").encode(encoding))
    assert config.load("net.yaml").settings.epochs == 3
