"""A small ResNet tells the direction of stripes in noisy colour images, which are made here."""

import argparse

import numpy as np

from netbuilder import ModelHelper, Trainer, UseOptimizer, brew
from netbuilder.models.resnet import ResNetBuilder
from netbuilder.optimizer import SgdOptimizer

DIRECTIONS = 10


def make_data(rows=2048, side=32, seed=0):
    rng = np.random.default_rng(seed)
    label = rng.integers(DIRECTIONS, size=rows, dtype=np.int32)
    angle, phase = (np.pi * label / DIRECTIONS).reshape(-1, 1, 1, 1), rng.uniform(0, 7, (rows, 3, 1, 1))
    y, x = np.mgrid[:side, :side]
    images = np.sin(x * np.cos(angle) + y * np.sin(angle) + phase) + rng.normal(0, 1, (rows, 3, side, side))
    return {"data": images.astype(np.float32), "label": label}


def build_model(channels=16):
    """The model and its loss. Its inputs are `data` and `label`, and its prediction is `softmax`."""
    model = ModelHelper("resnet")
    with UseOptimizer(SgdOptimizer(0.05, momentum=0.9)):
        stem = brew.conv(model, "data", "stem", 3, channels, 3, pad=1, no_bias=True)
        stem = brew.relu(model, brew.spatial_bn(model, stem, "stem_bn", channels, is_test=False), "stem_relu")
        builder = ResNetBuilder(model, stem, no_bias=True, is_test=False)
        builder.add_simple_block(channels, channels)
        builder.add_simple_block(channels, 2 * channels, down_sampling=True)
        builder.add_simple_block(2 * channels, 4 * channels, down_sampling=True)
        pooled = brew.average_pool(model, builder.prev_blob, "pooled", global_pooling=True)
        logits = brew.fc(model, pooled, "logits", 4 * channels, DIRECTIONS)
    softmax, loss = model.net.SoftmaxWithLoss([logits, "label"], ["softmax", "loss"])
    brew.accuracy(model, [softmax, "label"], "accuracy")
    return model, loss


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--channels", type=int, default=16)
    parser.add_argument("--side", type=int, default=32, help="of the square images")
    options = parser.parse_args(argv)

    trainer = Trainer(*build_model(options.channels), seed=0)
    train, test = make_data(side=options.side), make_data(256, options.side, seed=1)
    history = trainer.fit(train, batch_size=64, epochs=options.epochs, validation=test, metrics=["accuracy"])
    print(f"Accuracy on new images: {history['val_accuracy'][-1]:.1%}")
    return history


if __name__ == "__main__":
    main()
