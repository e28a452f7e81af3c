"""A GAN learns to draw points on a ring. Each half has an optimizer context of its own, and one step trains both."""

import argparse

import numpy as np

from netbuilder import ModelHelper, Trainer, UseOptimizer, brew
from netbuilder.optimizer import AdamOptimizer

NOISE, UNITS, RADIUS = 4, 64, 2.0


def make_data(rows=16384, seed=0):
    rng = np.random.default_rng(seed)
    angle, radius = rng.uniform(0, 2 * np.pi, rows), rng.normal(RADIUS, 0.1, rows)
    points = np.stack([radius * np.cos(angle), radius * np.sin(angle)], axis=1)
    return {"real": points.astype(np.float32), "noise": rng.normal(size=(rows, NOISE)).astype(np.float32)}


def add_perceptron(model, x, name, sizes):
    for layer in range(1, len(sizes)):
        x = brew.fc(model, model.net.Relu(x) if layer > 1 else x, f"{name}{layer}", sizes[layer - 1], sizes[layer])
    return x


def apply_again(net, x, params):
    """A perceptron on the weights and biases of another."""
    for layer, (weight, bias) in enumerate(zip(params[::2], params[1::2], strict=True)):
        x = net.FC([net.Relu(x) if layer else x, weight, bias])
    return x


def cross_entropy(net, logits, target):
    return net.AveragedLoss(net.SigmoidCrossEntropyWithLogits([logits, net.ConstantFill(logits, value=target)]))


def build_model():
    """The model and its loss. Its inputs are `real` and `noise`, and its prediction is `fake`."""
    model = ModelHelper("gan")
    net = model.net
    with UseOptimizer(AdamOptimizer(5e-4, beta1=0.5)):
        fake = net.Copy(add_perceptron(model, "noise", "generator", [NOISE, UNITS, UNITS, 2]), "fake")
    with UseOptimizer(AdamOptimizer(2e-3, beta1=0.5)):
        on_real = add_perceptron(model, "real", "critic", [2, UNITS, UNITS, 1])
    critic = [param for param in model.params if str(param).startswith("critic")]

    # Each loss trains one half, because the other half lies behind a StopGradient.
    on_fixed_fake = apply_again(net, net.StopGradient(fake), critic)
    by_fixed_critic = apply_again(net, fake, [net.StopGradient(param) for param in critic])
    critic_loss = net.Add([cross_entropy(net, on_real, 1.0), cross_entropy(net, on_fixed_fake, 0.0)], "critic_loss")
    return model, net.Add([critic_loss, cross_entropy(net, by_fixed_critic, 1.0)], "loss")


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=20)
    options = parser.parse_args(argv)

    model, loss = build_model()
    print(model.summary())
    trainer = Trainer(model, loss, seed=0)
    trainer.fit(make_data(), batch_size=128, epochs=options.epochs, metrics=["critic_loss"])
    points = trainer.predict({"noise": make_data(2000, seed=1)["noise"]}, "fake")
    radii = np.linalg.norm(points, axis=1)
    print(f"The drawn points lie {radii.mean():.2f} from the centre, give or take {radii.std():.2f}. Wanted: {RADIUS}.")
    return points


if __name__ == "__main__":
    main()
