"""A Wasserstein GAN with a gradient penalty learns to draw points on a ring. Its two halves train in turns."""

import argparse

import numpy as np

from netbuilder import ModelHelper, Trainer, UseOptimizer, brew
from netbuilder import graph as g
from netbuilder.optimizer import AdamWOptimizer

NOISE, RADIUS, PENALTY, CRITIC_STEPS = 4, 2.0, 0.1, 5


def make_data(rows=256, seed=0):
    """Real points, the generator's noise, and how far towards its fake point each real one moves for the penalty."""
    random = np.random.default_rng(seed)
    angle, radius = random.uniform(0, 2 * np.pi, rows), random.normal(RADIUS, 0.1, rows)
    real = np.stack([radius * np.cos(angle), radius * np.sin(angle)], axis=1)
    data = {"real": real, "noise": random.normal(size=(rows, NOISE)), "share": random.random((rows, 1))}
    return {name: array.astype(np.float32) for name, array in data.items()}


def build_model(units=64):
    """The model and the critic's loss. The generator has `generator_loss`, and draws `fake`."""

    def perceptron(x, name, outputs):  # Calls with one name share their parameters.
        for layer in range(2):
            x = g.relu(brew.linear(model, x, f"{name}{layer}", units))
        return brew.linear(model, x, f"{name}2", outputs)

    model, adam = ModelHelper("wgan"), AdamWOptimizer(lr=1e-3, betas=(0.5, 0.9), weight_decay=0)
    real, noise = model.input("real", ["batch", 2]), model.input("noise", ["batch", NOISE])
    with UseOptimizer({"WEIGHT": adam, "BIAS": adam}):
        fake = perceptron(noise, "generator", 2).named("fake")
        between = real + model.input("share", ["batch", 1]) * (fake - real)
        on_real, on_fake, on_between = (perceptron(x, "critic", 1) for x in (real, fake, between))
    slope = g.sqrt((brew.gradient(model, on_between, between) ** 2).sum(1) + 1e-12)
    (-on_fake.mean()).named("generator_loss")
    return model, (on_fake.mean() - on_real.mean() + PENALTY * ((slope - 1) ** 2).mean()).named("critic_loss")


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=1000)
    options = parser.parse_args(argv)

    trainer, random = Trainer(*build_model(), seed=0), np.random.default_rng(0)
    for _ in range(options.rounds):
        for _ in range(CRITIC_STEPS):
            trainer.step(make_data(seed=random), only="critic*")
        trainer.step({"noise": make_data(seed=random)["noise"]}, loss="generator_loss", only="generator*")
    points = trainer.predict({"noise": make_data(2000, seed=1)["noise"]}, "fake")
    radii = np.linalg.norm(points, axis=1)
    print(f"The drawn points lie {radii.mean():.2f} from the centre, give or take {radii.std():.2f}. Wanted: {RADIUS}.")
    return points


if __name__ == "__main__":
    main()
