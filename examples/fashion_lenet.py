"""Train LeNet on Fashion-MNIST: Adam for the weights, and momentum SGD for the biases."""

import argparse
import math

from netbuilder import ModelHelper, Trainer, UseOptimizer, brew, core
from netbuilder.data import load_fashion_mnist
from netbuilder.optimizer import AdamOptimizer, SgdOptimizer


def build_model(total_steps=4690):
    """The model and its loss. Its inputs are uint8 images `data` and `label`, and its prediction is `softmax`."""
    model = ModelHelper("fashion_lenet")
    pixels = model.net.Scale(model.net.Cast("data", "pixels", to=core.DataType.FLOAT), "scaled", scale=1 / 255)
    decay = {"policy": "poly", "power": 1.0, "max_iter": total_steps + 1}  # a straight line down to zero
    with UseOptimizer({"WEIGHT": AdamOptimizer(2e-3, **decay), "BIAS": SgdOptimizer(0.01, momentum=0.9, **decay)}):
        features = brew.conv(model, pixels, "conv1", 1, 20, kernel=5)
        features = brew.relu(model, brew.max_pool(model, features, "pool1", kernel=2, stride=2), "relu1")
        features = brew.conv(model, features, "conv2", 20, 50, kernel=5)
        features = brew.relu(model, brew.max_pool(model, features, "pool2", kernel=2, stride=2), "relu2")
        hidden = brew.relu(model, brew.fc(model, features, "fc3", 50 * 4 * 4, 500), "relu3")
        logits = brew.fc(model, hidden, "logits", 500, 10)
    softmax, loss = model.net.SoftmaxWithLoss([logits, "label"], ["softmax", "loss"])
    brew.accuracy(model, [softmax, "label"], "accuracy")
    return model, loss


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", metavar="FOLDER", help="where the four IDX files are, or are downloaded to")
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--batch-size", type=int, default=64)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args(argv)

    train, test = load_fashion_mnist(options.data)
    model, loss = build_model(options.epochs * math.ceil(len(train["label"]) / options.batch_size))
    print(model.summary())
    trainer = Trainer(model, loss, seed=options.seed)
    history = trainer.fit(
        train, batch_size=options.batch_size, epochs=options.epochs, validation=test, metrics=["accuracy"]
    )
    print(f"Test accuracy: {history['val_accuracy'][-1]:.1%}")
    return history


if __name__ == "__main__":
    main()
