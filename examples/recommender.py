"""A click model in the manner of DLRM: embedding tables, their dot products, and perceptrons below and above."""

import argparse

import numpy as np

from netbuilder import ModelHelper, Trainer, UseOptimizer, brew
from netbuilder.optimizer import AdagradOptimizer, AdamOptimizer

TABLES = {"user": 200, "item": 200, "tags": 50}
DENSE, TAGS_PER_ROW = 4, 3


def make_data(rows=40_000, seed=0):
    """A user clicks on the items that suit a hidden taste, and more so with the right tags and context."""
    world, rng = np.random.default_rng(42), np.random.default_rng(seed)
    taste, style, appeal = (world.normal(size=(count, 2)) for count in TABLES.values())
    user, item = (rng.integers(TABLES[name], size=rows) for name in ("user", "item"))
    tags, dense = rng.integers(TABLES["tags"], size=(rows, TAGS_PER_ROW)), rng.normal(size=(rows, DENSE))
    score = 2 * (taste[user] * style[item]).sum(1) + appeal[tags, 0].mean(1) + dense[:, 0] / 2
    bags = {"tags": tags, "tag_count": np.full(rows, TAGS_PER_ROW, np.int32)}
    return {
        "dense": dense.astype(np.float32),
        "user": user,
        "item": item,
        **bags,
        "label": (score > 0).astype(np.int32),
    }


def build_model(width=16):
    """The model and its loss. Its inputs are the keys of `make_data`, and its prediction is `softmax`."""
    model = ModelHelper("recommender")
    net = model.net
    # A table's update touches only the rows that the batch read.
    with UseOptimizer({"EMBEDDING": AdagradOptimizer(0.1), "DEFAULT": AdamOptimizer(3e-3)}):
        context = brew.relu(model, brew.fc(model, "dense", "bottom", DENSE, width), "context")
        features = [context, *(brew.embedding(model, x, f"{x}_table", TABLES[x], width) for x in ("user", "item"))]
        tags = net.FlattenToVec("tags", "all_tags")
        features.append(brew.embedding(model, tags, "tag_table", TABLES["tags"], width, lengths="tag_count"))

        stacked, _ = net.Concat(features, ["stacked", "stacked_sizes"], axis=1, add_axis=True)
        products = net.Flatten(net.BatchMatMul([stacked, stacked], "products", trans_b=True), "flat_products")
        count = len(features)
        pairs = net.Const([i * count + j for i in range(count) for j in range(i)], "pairs", np.int32)
        joined = brew.concat(model, [context, net.BatchGather([products, pairs], "interactions")], "joined")
        hidden = brew.relu(model, brew.fc(model, joined, "top", width + count * (count - 1) // 2, 64), "hidden")
        logits = brew.fc(model, hidden, "logits", 64, 2)
    softmax, loss = net.SoftmaxWithLoss([logits, "label"], ["softmax", "loss"])
    brew.accuracy(model, [softmax, "label"], "accuracy")
    return model, loss


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=3)
    options = parser.parse_args(argv)

    model, loss = build_model()
    print(model.summary())
    trainer = Trainer(model, loss, seed=0)
    test = make_data(2000, seed=1)
    history = trainer.fit(make_data(), batch_size=128, epochs=options.epochs, validation=test, metrics=["accuracy"])
    print(f"Accuracy on new clicks: {history['val_accuracy'][-1]:.1%}")
    return history


if __name__ == "__main__":
    main()
