"""Tell three spirals apart. The points are made here, so nothing is downloaded."""

import argparse

import numpy as np

from netbuilder import ModelHelper, Trainer, UseOptimizer, brew
from netbuilder.optimizer import AdamOptimizer, MuonOptimizer

ARMS = 3


def make_data(rows=3000, seed=0):
    rng = np.random.default_rng(seed)
    arm, radius = rng.integers(ARMS, size=rows), rng.uniform(0.1, 1, rows)
    angle = 2 * np.pi * (arm / ARMS + radius) + rng.normal(0, 0.2, rows)
    points = np.stack([radius * np.cos(angle), radius * np.sin(angle)], axis=1)
    return {"data": points.astype(np.float32), "label": arm.astype(np.int32)}


def build_model():
    """The model and its loss. Its inputs are `data` and `label`, and its prediction is `softmax`."""
    model = ModelHelper("spirals")
    with UseOptimizer(AdamOptimizer(0.01)):
        hidden = brew.relu(model, brew.fc(model, "data", "fc1", 2, 64), "relu1")
        # Contexts stack: this weight gets Muon, and its bias keeps the outer Adam.
        with UseOptimizer({"WEIGHT": MuonOptimizer(0.02)}):
            hidden = brew.relu(model, brew.fc(model, hidden, "fc2", 64, 64), "relu2")
        logits = brew.fc(model, hidden, "logits", 64, ARMS)
    softmax, loss = model.net.SoftmaxWithLoss([logits, "label"], ["softmax", "loss"])
    brew.accuracy(model, [softmax, "label"], "accuracy")
    return model, loss


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=10)
    options = parser.parse_args(argv)

    model, loss = build_model()
    print(model.summary())
    trainer = Trainer(model, loss, seed=0)
    history = trainer.fit(
        make_data(), batch_size=64, epochs=options.epochs, validation=make_data(1000, seed=1), metrics=["accuracy"]
    )
    print(f"Accuracy on new points: {history['val_accuracy'][-1]:.1%}")
    return history


if __name__ == "__main__":
    main()
