"""Learn to continue a text, one character at a time, with a two-layer LSTM."""

import argparse
import pathlib

import numpy as np

from netbuilder import ModelHelper, Trainer, UseOptimizer, brew, rnn_cell
from netbuilder.optimizer import AdamOptimizer

ALPHABET, LENGTH = 128, 32
WORDS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]


def make_text(sentences=2000, seed=0):
    """Sums in words. Spelling is learned first, and arithmetic much later."""
    pairs = np.random.default_rng(seed).integers(5, size=(sentences, 2))
    return "".join(f"{WORDS[a]} plus {WORDS[b]} is {WORDS[a + b]}. " for a, b in pairs)


def encode(text):
    return np.frombuffer(text.encode("ascii", "replace"), np.uint8).astype(np.int32)


def make_data(text, length=LENGTH):
    """Pieces of the text, each with the characters that follow."""
    pieces = np.lib.stride_tricks.sliding_window_view(encode(text), length + 1)[:: length // 4]
    return {"data": pieces[:, :-1], "label": pieces[:, 1:]}


def build_model(units=128, depth=2, embedding=64):
    """The model and its loss. `data` and `label` hold rows of characters, and the prediction is `softmax`."""
    model = ModelHelper("char_lstm")
    net = model.net
    with UseOptimizer(AdamOptimizer(3e-3)):
        time_first = net.Transpose("data", "time_first")
        embedded = brew.embedding(model, time_first, "embedding", ALPHABET, embedding)
        zeros = net.ConstantFill([], "zeros", shape=[units], value=0.0)
        states = [zeros] * (2 * depth)
        hidden, *_ = rnn_cell.LSTM(model, embedded, None, states, embedding, [units] * depth, scope="lstm")
        logits = brew.fc(model, net.Transpose(hidden, "rows", axes=[1, 0, 2]), "logits", units, ALPHABET, axis=2)
    _, loss = net.SoftmaxWithLoss([logits, "label"], ["softmax", "loss"], axis=2)
    return model, loss


def continue_text(trainer, text, count):
    """The likeliest next `count` characters."""
    for _ in range(count):
        probabilities = trainer.predict({"data": encode(text[-LENGTH:])[None]}, "softmax")
        text += chr(probabilities[0, -1].argmax())
    return text


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=pathlib.Path, help="a text file; by default, sums in words")
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--units", type=int, default=128)
    options = parser.parse_args(argv)

    text = options.text.read_text(encoding="utf-8") if options.text else make_text()
    trainer = Trainer(*build_model(options.units), seed=0, max_gradient_norm=1.0)
    history = trainer.fit(make_data(text), batch_size=32, epochs=options.epochs)
    print(continue_text(trainer, text[:LENGTH], 80))
    return history


if __name__ == "__main__":
    main()
