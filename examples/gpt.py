"""A small GPT learns any text file, byte by byte, and then writes on from a prompt."""

import argparse
import pathlib

import numpy as np

from netbuilder import ModelHelper, Trainer, UseOptimizer, brew, core
from netbuilder import graph as g
from netbuilder.optimizer import AdamWOptimizer, MuonOptimizer

WORDS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]


def make_text(sentences=2000, seed=0):
    """Sums in words. Spelling is learned first, and arithmetic later."""
    pairs = np.random.default_rng(seed).integers(5, size=(sentences, 2))
    return "".join(f"{WORDS[a]} plus {WORDS[b]} is {WORDS[a + b]}. " for a, b in pairs).encode()


def make_data(text, length=64):
    """Overlapping pieces of the text."""
    tokens = np.frombuffer(text, np.uint8)
    return {"tokens": np.lib.stride_tricks.sliding_window_view(tokens, min(length + 1, len(text)))[:: length // 2]}


def build_model(units=96, depth=3, heads=4, words=256):
    """The model and its loss. `logits` scores the token that follows each of `tokens`."""
    model = ModelHelper("gpt")
    tokens = model.input("tokens", ["batch", "time"], "int32")
    with UseOptimizer(AdamWOptimizer(lr=3e-3)):
        x = brew.embedding(model, tokens, "words", words, units)
        for layer in range(depth):
            with core.NameScope(f"block{layer}"), UseOptimizer({"WEIGHT": MuonOptimizer(), "NORM": AdamWOptimizer()}):
                h = brew.rms_norm(model, x, "norm1")
                x = x + brew.attention(model, h, "attention", heads, causal=True, rope=True)
                h = brew.rms_norm(model, x, "norm2")
                gate, up = (brew.linear(model, h, name, units * 8 // 3, bias=False) for name in ("gate", "up"))
                x = x + brew.linear(model, g.silu(gate) * up, "down", units, bias=False)
        logits = brew.linear(model, brew.rms_norm(model, x, "norm"), "logits", words)
    return model, brew.cross_entropy(model, logits[:, :-1], tokens[:, 1:], "loss")


def write(trainer, prompt, count, temperature=0.5, seed=0):
    """`prompt` and `count` more bytes. The stream remembers what came before, so each step takes only the last byte."""
    stream, random, text = trainer.stream("logits"), np.random.default_rng(seed), list(prompt)
    for step in range(count):
        logits = stream({"tokens": np.array([text[-1:] if step else text])})[0, -1]
        text.append(np.argmax(logits + temperature * random.gumbel(size=len(logits))))
    return bytes(text).decode(errors="replace")


def main(argv=None, build=build_model, description=__doc__):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--text", type=pathlib.Path, help="a text file; by default, sums in words")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--units", type=int, default=96)
    parser.add_argument("--length", type=int, default=64, help="the bytes that it sees at once")
    options = parser.parse_args(argv)

    text = options.text.read_bytes() if options.text else make_text()
    if len(text) < 2:
        parser.error("the text is too short to learn from")
    trainer = Trainer(*build(options.units), seed=0, max_gradient_norm=1.0)
    history = trainer.fit(make_data(text, options.length), batch_size=16, epochs=options.epochs)
    print(write(trainer, text[: options.length // 4], options.length * 3 // 4))
    return history


if __name__ == "__main__":
    main()
