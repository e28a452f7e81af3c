"""Whole architectures through `from_torch`, against PyTorch. Too slow for the suite, so name this file to run it."""

import numpy as np
import pytest
import torch
import transformers as hf
from torch import nn
from torch.nn import functional

from netbuilder import Trainer
from netbuilder.interop import from_torch, to_torch
from netbuilder.interop.torch_tracing import evaluating, tensors_in
from netbuilder.optimizer import SgdOptimizer


def tokens(rows, length):
    return {"input_ids": torch.randint(0, 50, (rows, length))}


def masked(rows, length):
    return {**tokens(rows, length), "attention_mask": (torch.arange(length) < length - torch.arange(rows)[:, None]) * 1}


def pairs(rows, length):
    return {**masked(rows, length), "decoder_input_ids": torch.randint(0, 50, (rows, length + 1))}


def images(side=None):
    return lambda rows, size: {"pixel_values": torch.randn(rows, 3, side or 32 * size, side or 32 * size - 32)}


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Conv2d(a, b, 3, padding=1), nn.BatchNorm2d(b), nn.SiLU(), nn.GroupNorm(2, b))
            for a, b in ((3, 4), (4, 8), (8, 8), (24, 8), (8, 4))
        )
        self.up = nn.ConvTranspose2d(8, 4, 2, 2)

    def forward(self, pixel_values):
        a = self.blocks[0](pixel_values)
        b = self.blocks[1](functional.max_pool2d(a, 2))
        c = self.blocks[2](functional.avg_pool2d(b, 3))
        ups = [functional.interpolate(c, b.shape[2:], mode=mode) for mode in ("bilinear", "nearest")]
        return self.blocks[4](torch.cat([a, self.up(self.blocks[3](torch.cat([b, *ups], 1)))], 1))


class Tagger(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.words, self.head = nn.Embedding(50, 8, padding_idx=1), nn.Linear(12, 5)
        self.layers = kind(8, 6, 2, batch_first=True, bidirectional=True)

    def forward(self, input_ids):
        return self.head(self.layers(self.words(input_ids))[0])


BLOCKS = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
TEXT = {**BLOCKS, "vocab_size": 50, "intermediate_size": 32, "max_position_embeddings": 40}
PATCHES = {**BLOCKS, "intermediate_size": 32, "image_size": 16, "patch_size": 4}
GPT2 = {**BLOCKS, "vocab_size": 50, "n_positions": 40, "bos_token_id": 0, "eos_token_id": 0}
T5 = {"vocab_size": 50, "d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 2, "num_heads": 2}
STAGES = {"hidden_sizes": [8, 16], "depths": [1, 2]}
SWIN = {"image_size": 32, "patch_size": 2, "embed_dim": 8, "depths": [2, 1], "num_heads": [1, 2], "window_size": 4}


def of(name, **settings):
    return lambda: (kind := getattr(hf, name))(kind.config_class(**settings))


MODELS = {
    "bert": (of("BertForSequenceClassification", **TEXT), masked),
    "distilbert": (of("DistilBertForMaskedLM", **BLOCKS, vocab_size=50, hidden_dim=32), masked),
    "gpt2": (of("GPT2LMHeadModel", **GPT2), masked),
    "llama": (of("LlamaForCausalLM", **TEXT, num_key_value_heads=1), tokens),
    "t5_encoder": (of("T5EncoderModel", **T5), masked),
    "vit": (of("ViTForImageClassification", **PATCHES), images(16)),
    "resnet": (of("ResNetForImageClassification", embedding_size=8, **STAGES), images()),
    "mobilenet": (of("MobileNetV2ForImageClassification", depth_multiplier=0.25), images(64)),
    "convnext": (of("ConvNextForImageClassification", num_stages=2, **STAGES), images()),
    "unet": (UNet, images()),
    "lstm": (lambda: Tagger(nn.LSTM), tokens),
    "gru": (lambda: Tagger(nn.GRU), tokens),
    "t5": (of("T5ForConditionalGeneration", **T5), pairs),
    "roberta": (of("RobertaModel", **TEXT), masked),
    "mpnet": (of("MPNetModel", **TEXT), masked),
    "deberta": (of("DebertaV2Model", **TEXT, relative_attention=True, pos_att_type=["p2c", "c2p"]), masked),
    "qwen3": (of("Qwen3ForCausalLM", **TEXT, num_key_value_heads=1, head_dim=8), masked),
    "gpt_neox": (of("GPTNeoXForSequenceClassification", **TEXT, pad_token_id=3), masked),
    "swin": (of("SwinForImageClassification", **SWIN), images(32)),
}


@pytest.mark.filterwarnings("ignore:.*gradient")
@pytest.mark.parametrize("name", MODELS)
def test_outputs_gradients_and_the_way_back(name):
    torch.manual_seed(0)
    build, batch_of = MODELS[name]
    module = build().eval()
    for layer in module.modules():
        layer.training = isinstance(layer, nn.BatchNorm2d)
    with torch.no_grad():
        for x in module.parameters():
            x += 0.05 * torch.randn_like(x)

    def run(batch):
        return next(iter(tensors_in(module(**batch)).items()))

    def assert_predicts_alike(batch):
        with evaluating(module):
            want = run(batch)[1].detach().numpy()
        got = trainer.predict({name: x.numpy() for name, x in batch.items()}, output)
        np.testing.assert_allclose(got, want, atol=1e-4 * abs(want).max())

    output, _ = run(example := batch_of(2, 3))
    model = from_torch(module, example, outputs=[output])
    assert model.params == [name for name, _ in module.named_parameters()]
    loss = model.net.ReduceMean(model.net.Sin(output, "sines"), "loss", keepdims=0)
    trainer = Trainer(model, loss, optimizer=SgdOptimizer(0.01), seed=0)
    assert_predicts_alike(batch_of(1, 2))

    batch = batch_of(3, 5)
    run(batch)[1].sin().mean().backward()
    wanted = {name: x.grad.numpy() for name, x in module.named_parameters() if x.grad is not None}
    floor = 1e-2 * max(abs(x).max() for x in wanted.values())
    gradients = trainer.gradients(data := {name: x.numpy() for name, x in batch.items()})
    for name, want in wanted.items():
        np.testing.assert_allclose(gradients[name], want, atol=5e-3 * max(abs(want).max(), floor), err_msg=name)

    trainer.step(data)
    to_torch(trainer, module)
    assert_predicts_alike(batch)
