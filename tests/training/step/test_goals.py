"""Several losses on one set of weights, against PyTorch with an optimizer for each part."""

import pickle

import numpy as np
import pytest

from netbuilder import ModelHelper, Trainer, UseRegularizer, brew, regularizer
from netbuilder.errors import ArgumentError
from netbuilder.optimizer import AdamWOptimizer
from tests.support.training import assert_close, assert_same_bits, plain_sgd

pytestmark = pytest.mark.usefixtures("reference_engine")

RNG = np.random.default_rng(0)
DATA = {"x": RNG.normal(size=(6, 4)).astype(np.float32), "target": RNG.normal(size=(6, 1)).astype(np.float32)}


def actor_and_critic(optimizer=None, **options):
    """The trainer's loss does not reach the critic."""
    model = ModelHelper("agent")
    body = brew.tanh(model, brew.fc(model, "x", "body", 4, 5), "hidden")
    model.net.AveragedLoss(model.net.Sqr(brew.fc(model, body, "actor", 5, 2)), "acting")
    brew.mse(model, brew.fc(model, body, "critic", 5, 1), "target", "judging")
    return Trainer(model, "acting", optimizer=optimizer or AdamWOptimizer(0.05), seed=0, **options)


def torch_losses(p, x=None):
    torch = pytest.importorskip("torch")
    hidden = torch.tanh((torch.tensor(DATA["x"]) if x is None else x) @ p["body_w"].T + p["body_b"])
    judging = ((hidden @ p["critic_w"].T + p["critic_b"] - torch.tensor(DATA["target"])) ** 2).mean()
    return {"acting": ((hidden @ p["actor_w"].T + p["actor_b"]) ** 2).mean(), "judging": judging, "hidden": hidden}


def in_torch(trainer):
    torch = pytest.importorskip("torch")
    return {name: torch.tensor(value, requires_grad=True) for name, value in trainer.get_params().items()}


STEPS = [(None, None)] * 2 + [("judging", "critic_*")] * 3 + [("judging", None), (None, "BIAS"), (None, None)] * 2


def test_each_parameter_counts_only_its_own_steps(engine, tmp_path):
    torch = pytest.importorskip("torch")
    trainer = actor_and_critic()
    params = in_torch(trainer)
    optimizer = torch.optim.AdamW(params.values(), 0.05)
    for number, (loss, only) in enumerate(STEPS):
        if number == 7:
            trainer.save(tmp_path / "half")
            (trainer := actor_and_critic()).load(tmp_path / "half")
        elif number == 9:
            trainer = pickle.loads(pickle.dumps(trainer))
        optimizer.zero_grad()
        (expected := torch_losses(params)[loss or "acting"]).backward()
        for name in params.keys() - trainer.get_params(only).keys():
            params[name].grad = None
        optimizer.step()
        batch = DATA if loss else {"x": DATA["x"]}
        assert trainer.step(batch, loss=loss, only=only) == pytest.approx(expected.item(), rel=1e-4)
    assert_close(trainer.get_params(), {name: value.detach().numpy() for name, value in params.items()})


def test_the_others_and_their_slots_keep_every_bit_and_outputs_are_from_before_the_update():
    trainer = actor_and_critic()
    trainer.step(DATA)
    for _ in range(3):
        before, hidden = trainer.get_state(), trainer.predict(DATA, "hidden")
        loss, (seen, again) = trainer.step(DATA, loss="judging", only=["critic_w"], outputs=["hidden", "judging"])
        others = [name for name in before if name.startswith(("body", "actor", "critic_b"))]
        assert_same_bits({name: trainer.get_state()[name] for name in others}, {name: before[name] for name in others})
        assert np.allclose(seen, hidden) and loss == again


def test_another_loss_keeps_the_penalties_and_reaches_a_table_by_other_ids():
    def build(loss):
        model = ModelHelper("tables")
        with UseRegularizer({"WEIGHT": regularizer.L2Norm(0.3)}):
            first = brew.fc(model, brew.embedding(model, "a", "words", 6, 2), "fc", 2, 1)
        model.net.AveragedLoss(model.net.Sqr(first), "first")
        model.net.AveragedLoss(model.net.FC([model.net.Gather(["words_w", "b"]), "fc_w", "fc_b"]), "second")
        return Trainer(model, loss, optimizer=plain_sgd(), seed=0)

    other, own = build("first"), build("second")
    assert other.step({"b": [4, 5, 5]}, loss="second") == own.step({"b": [4, 5, 5]})
    assert_close(other.get_params(), own.get_params())


def test_gradients_of_any_blob_by_any_blobs():
    torch = pytest.importorskip("torch")
    trainer = actor_and_critic()
    params, x = in_torch(trainer), torch.tensor(DATA["x"], requires_grad=True)
    blobs = torch_losses(params, x)
    wrt = {"x": x, "hidden": blobs["hidden"], "critic_w": params["critic_w"]}
    expected = dict(zip(wrt, torch.autograd.grad(blobs["judging"], list(wrt.values())), strict=True))
    assert_close(trainer.gradients(DATA, of="judging", wrt=list(wrt)), expected)
    assert sorted(trainer.gradients(DATA, of="judging")) == ["body_b", "body_w", "critic_b", "critic_w"]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: actor_and_critic().gradients(DATA, wrt="critic_w"), "No gradient of 'acting' reaches 'critic_w'"),
        (lambda: actor_and_critic().step(DATA, only="critic_*"), "would change nothing"),
        (lambda: actor_and_critic().step(DATA, loss="judgin"), "Did you mean 'judging'"),
        (lambda: actor_and_critic(accumulate=2).step(DATA, loss="judging"), "accumulate="),
    ],
)
def test_what_would_do_nothing_is_refused(call, message):
    with pytest.raises(ArgumentError, match=message):
        call()
