"""A physics-informed net solves the heat equation u_t = k u_xx on a rod, from the equation alone and with no data."""

import argparse

import numpy as np

from netbuilder import ModelHelper, Trainer, UseOptimizer, brew
from netbuilder import graph as g
from netbuilder.optimizer import AdamWOptimizer

DIFFUSIVITY = 0.2


def make_data(rows=4096, seed=0):
    """Places and times from 0 to 1, at which the equation must hold."""
    return {"points": np.random.default_rng(seed).random((rows, 2), np.float32)}


def exact(points):
    return np.sin(np.pi * points[:, 0]) * np.exp(-DIFFUSIVITY * np.pi**2 * points[:, 1])


def build_model(units=32, depth=3):
    """The model and its loss. `u` starts as a sine and is zero at both ends, whatever the net gives."""
    model = ModelHelper("pinn")
    h = points = model.input("points", ["batch", 2])
    with UseOptimizer({"WEIGHT": AdamWOptimizer(lr=5e-3), "BIAS": AdamWOptimizer(lr=5e-3, weight_decay=0)}):
        for layer in range(depth):
            h = g.tanh(brew.linear(model, h, f"hidden{layer}", units))
        x, t, correction = points[:, 0], points[:, 1], brew.linear(model, h, "correction", 1)[:, 0]
    slopes = brew.gradient(model, (g.sin(np.pi * x) + t * x * (1 - x) * correction).named("u"), points)
    u_xx = brew.gradient(model, slopes[:, 0], points)[:, 0]
    return model, brew.mse(model, slopes[:, 1], DIFFUSIVITY * u_xx, "loss")


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=100)
    options = parser.parse_args(argv)

    trainer = Trainer(*build_model(), seed=0)
    trainer.fit(make_data(), batch_size=256, epochs=options.epochs)
    test = make_data(1000, seed=1)
    error = np.abs(trainer.predict(test, "u") - exact(test["points"])).max()
    print(f"The greatest distance from the exact solution: {error:.4f}")
    return error


if __name__ == "__main__":
    main()
