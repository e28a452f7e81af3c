"""PyTorch modules in and out, against PyTorch. Its exporter takes seconds, so one module has all that is hard."""

import copy
import functools

import numpy as np
import pytest

pytest.importorskip("torch")
pytest.importorskip("onnxscript")

import torch
from torch import nn

from netbuilder import NetBuilderError, Trainer, UseOptimizer
from netbuilder.interop import from_torch, to_torch, torch_tracing
from netbuilder.optimizer import SgdOptimizer

pytestmark = pytest.mark.usefixtures("reference_engine")
RATE = 0.1


class Doubling(nn.Module):
    """Like stochastic depth, it does something else while training."""

    def forward(self, x):
        return 2 * x if self.training else x


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.lstm = nn.Embedding(9, 4, padding_idx=0), nn.LSTM(4, 4, batch_first=True)
        self.attention = nn.MultiheadAttention(4, 2, dropout=0.5, batch_first=True)
        self.norms, self.batch_norm = nn.ModuleList([nn.LayerNorm(4), nn.LayerNorm(4)]), nn.BatchNorm1d(4, momentum=0.3)
        self.head, self.unused, self.doubling = nn.Linear(4, 9, bias=False), nn.Linear(1, 1), Doubling()
        self.head.weight, self.gain = self.words.weight, nn.Parameter(torch.tensor(0.7))
        self.norms[0].bias.requires_grad = False
        self.register_buffer("offset", torch.randn(4))

    def forward(self, ids, scale=1.0):
        assert ids.shape[1] % 5
        x = self.norms[0](self.lstm(self.words(ids))[0]) + self.offset
        x = self.doubling(self.batch_norm(x.mT).mT) + x.detach()
        with torch.no_grad():
            fixed = x.sin()
        y = self.attention(x, x, x, key_padding_mask=ids == 0, need_weights=False)[0]
        return {"attended": y, "logits": self.head(self.norms[1](x + fixed)) * self.gain * scale}


def ids_of(rows, length):
    ids = torch.randint(1, 9, (rows, length), generator=torch.Generator().manual_seed(length))
    ids[0, 1:] = 0
    return ids


@functools.cache
def first_module():
    torch.manual_seed(0)
    return Mixed()


@pytest.fixture
def module(monkeypatch, traces=[]):  # noqa: B006
    """A new copy. All tests share one run of the exporter."""
    trace = torch_tracing.trace

    def once(*arguments):
        traces[:] = traces or [trace(*arguments)]
        return copy.deepcopy(traces[0])

    monkeypatch.setattr(torch_tracing, "trace", once)
    return copy.deepcopy(first_module())


def imported(module, **options):
    return from_torch(module, {"ids": ids_of(2, 3), "scale": 0.5}, **options)


def trainer_of(model, **options):
    return Trainer(model, model.net.ReduceMean(model.net.Sin("logits", "sines"), "loss", keepdims=0), seed=0, **options)


def test_the_parameters_are_the_modules_own(module):
    model = imported(module, tags={"lstm.weight_*": "MINE"})
    infos = {name: model.get_param_info(name) for name in map(str, model.params)}
    assert [(name, info.shape, info.is_frozen) for name, info in infos.items()] == [
        (name, tuple(x.shape), not x.requires_grad) for name, x in module.named_parameters()
    ]
    assert model.GetComputedParams() == ["batch_norm.running_mean", "batch_norm.running_var"]
    tags = {"words.weight": ("WEIGHT", "EMBEDDING"), "norms.1.bias": ("BIAS", "NORM"), "gain": ("WEIGHT",)}
    tags |= {"lstm.weight_hh_l0": ("MINE",), "lstm.bias_ih_l0": ("BIAS",), "batch_norm.weight": ("WEIGHT", "NORM")}
    assert {name: infos[name].tags for name in tags} == tags
    assert [blob.shape for blob in model.net.external_outputs] == [("batch", "time", 4), ("batch", "time", 9)]
    assert all(layer.training for layer in module.modules())
    assert module.batch_norm.num_batches_tracked == 0


@pytest.mark.filterwarnings("ignore:.*gradient")
def test_it_trains_as_pytorch_does_and_goes_back(module):
    with UseOptimizer(SgdOptimizer(RATE)):
        trainer = trainer_of(imported(module))
    twin = copy.deepcopy(module)
    optimizer = torch.optim.SGD(twin.parameters(), RATE)
    for ids in (ids_of(3, 7), ids_of(4, 2)):
        optimizer.zero_grad()
        (loss := twin(ids, 0.5)["logits"].sin().mean()).backward()
        optimizer.step()
        assert trainer.step({"ids": ids.numpy()}) == pytest.approx(loss.item(), abs=1e-5)
    to_torch(trainer, module)
    for name, want in twin.state_dict().items():
        if want.is_floating_point():
            np.testing.assert_allclose(module.state_dict()[name], want, atol=1e-5, err_msg=name)
    for ids in (ids_of(1, 1), ids_of(5, 4)):
        for name, want in module.eval()(ids, 0.5).items():
            np.testing.assert_allclose(trainer.predict({"ids": ids.numpy()}, name), want.detach(), atol=1e-5)


@pytest.mark.filterwarnings("ignore:.*gradient")
def test_attention_drops_out_only_in_training(module):
    model = imported(module)
    trainer = Trainer(model, model.net.SumSqrElements("attended", "loss"), optimizer=SgdOptimizer(0.0), seed=0)
    data = {"ids": ids_of(3, 7).numpy()}
    assert trainer.step(data) != trainer.step(data)
    assert trainer.evaluate(data) == trainer.evaluate(data)


@pytest.mark.filterwarnings("ignore:.*gradient")
def test_a_size_that_takes_another_branch_is_refused(module):
    trainer = trainer_of(imported(module), optimizer=SgdOptimizer(RATE))
    with pytest.raises(NetBuilderError, match=r"traced for .*ids.shape\[1\], 5"):
        trainer.predict({"ids": ids_of(2, 10).numpy()}, "logits")


def test_a_trace_that_differs_from_eval_mode_is_refused(module):
    imported(module)
    module.doubling.forward = lambda x: 3 * x
    with pytest.raises(NetBuilderError, match="another 'attended' in eval mode"):
        imported(module)


class Rounding(torch.autograd.Function):
    forward, backward = staticmethod(lambda context, x: x.round()), staticmethod(lambda context, dy: dy)


def test_mistakes_are_named_before_the_slow_export(module):
    with pytest.raises(NetBuilderError, match=r"returns attended, logits. Did you mean 'logits'"):
        imported(module, outputs=["logit"])
    with pytest.raises(NetBuilderError, match=r"'weight' is torch.bfloat16.*float\(\)"):
        from_torch(nn.Linear(2, 2).bfloat16(), {"input": torch.ones(1, 2)})
    module.doubling.forward = Rounding.apply
    with pytest.raises(NetBuilderError, match="gradient of its own, RoundingBackward"):
        imported(module)
