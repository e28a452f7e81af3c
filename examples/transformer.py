"""A small causal transformer learns to repeat a random sequence, which it can do only by attention."""

import argparse

import numpy as np

from netbuilder import ModelHelper, Trainer, UseOptimizer, brew
from netbuilder.modeling.initializers import Initializer
from netbuilder.optimizer import AdamOptimizer

TOKENS = 64


def make_data(rows=2048, length=64, seed=0):
    """Each row holds a sequence twice. Its second half can be predicted, and its first cannot."""
    half = np.random.default_rng(seed).integers(TOKENS, size=(rows, length // 2), dtype=np.int32)
    tokens = np.concatenate([half, half, half[:, :1]], axis=1)
    return {"data": tokens[:, :-1], "label": tokens[:, 1:]}


def add_attention(model, x, name, units, heads):
    net = model.net
    mixed = brew.fc(model, x, f"{name}_qkv", units, 3 * units, axis=2)
    split, _ = net.Reshape(mixed, 2, shape=[0, 0, 3 * heads, units // heads])
    queries, keys, values = net.Split(net.Transpose(split, axes=[0, 2, 1, 3]), 3, axis=1)
    scores = net.Scale(net.BatchMatMul([queries, keys], trans_b=True), scale=(units // heads) ** -0.5)
    weights = net.Softmax(net.SequenceMask(scores, mode="upper", batch=1, axis=3), f"{name}_weights", axis=3)
    joined, _ = net.Reshape(net.Transpose(net.BatchMatMul([weights, values]), axes=[0, 2, 1, 3]), 2, shape=[0, 0, -1])
    return brew.fc(model, joined, f"{name}_out", units, units, axis=2)


def add_block(model, x, name, units, heads):
    """Attention, then a perceptron. Each normalizes its input, and adds its output to it."""
    normalized, _, _ = brew.layer_norm(model, x, f"{name}_norm1", units, axis=2)
    x = model.net.Add([x, add_attention(model, normalized, name, units, heads)])
    normalized, _, _ = brew.layer_norm(model, x, f"{name}_norm2", units, axis=2)
    hidden = model.net.Gelu(brew.fc(model, normalized, f"{name}_up", units, 4 * units, axis=2))
    return model.net.Add([x, brew.fc(model, hidden, f"{name}_down", 4 * units, units, axis=2)], name)


def build_model(units=128, depth=2, heads=4, length=64):
    """The model and its loss. `data` and `label` hold rows of `length` tokens, and the prediction is `softmax`."""
    model = ModelHelper("transformer")
    with UseOptimizer(AdamOptimizer(3e-3)):
        positions = model.create_param("positions", [length, units], Initializer("XavierFill"))
        x = model.net.Add([brew.embedding(model, "data", "embedding", TOKENS, units), positions])
        for number in range(depth):
            x = add_block(model, x, f"block{number}", units, heads)
        normalized, _, _ = brew.layer_norm(model, x, "norm", units, axis=2)
        logits = brew.fc(model, normalized, "logits", units, TOKENS, axis=2)
    _, loss = model.net.SoftmaxWithLoss([logits, "label"], ["softmax", "loss"], axis=2)
    return model, loss


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--units", type=int, default=128)
    parser.add_argument("--length", type=int, default=64)
    options = parser.parse_args(argv)

    trainer = Trainer(*build_model(options.units, length=options.length), seed=0)
    trainer.fit(make_data(length=options.length), batch_size=16, epochs=options.epochs)
    test = make_data(64, options.length, seed=1)
    is_right = trainer.predict({"data": test["data"]}, "softmax").argmax(2) == test["label"]
    accuracy = is_right[:, options.length // 2 :].mean()
    print(f"Repeated correctly in new sequences: {accuracy:.1%}")
    return accuracy


if __name__ == "__main__":
    main()
