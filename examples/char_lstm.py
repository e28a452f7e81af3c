"""A two-layer LSTM learns any text file, byte by byte, and then writes on. It trains and samples as gpt.py does."""

from netbuilder import ModelHelper, UseOptimizer, brew
from netbuilder.optimizer import AdamWOptimizer

if __package__:
    from examples import gpt
else:
    import gpt


def build_model(units=128, depth=2, embedding=64):
    """The model and its loss. `logits` scores the token that follows each of `tokens`."""
    model = ModelHelper("char_lstm")
    tokens = model.input("tokens", ["batch", "time"], "int32")
    with UseOptimizer({"EMBEDDING": AdamWOptimizer(lr=3e-2, weight_decay=0), "DEFAULT": AdamWOptimizer(lr=1e-2)}):
        x = brew.lstm(model, brew.embedding(model, tokens, "words", 256, embedding), "lstm", units, layers=depth)
        logits = brew.linear(model, x, "logits", 256)
    return model, brew.cross_entropy(model, logits[:, :-1], tokens[:, 1:], "loss")


def main(argv=None):
    return gpt.main(argv, build_model, __doc__)


if __name__ == "__main__":
    main()
