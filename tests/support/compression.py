"""Small models for the tests of compression."""

import numpy as np

from netbuilder import ModelHelper, Trainer, UseOverrider, brew, compression
from netbuilder.brew.layer import record
from netbuilder.modeling.initializers import Initializer
from netbuilder.optimizer import SgdOptimizer


class Probe:
    """One parameter `w` behind a chain. The loss is sum(y * seed), so that `seed` is the gradient at y."""

    def __init__(self, chain, x, key="WEIGHT"):
        self.x = np.asarray(x, np.float32)
        model = ModelHelper("probe")
        with UseOverrider({key: chain}):
            w = model.create_param("w", self.x.shape, Initializer("ConstantFill"), "WEIGHT")
            y = record(model, "Copy", w, "y")[0]
        rows = model.net.Mul(["seed", y], "rows", broadcast=1)
        model.net.SumElements(rows, "loss")
        self.trainer = Trainer(model, "loss", optimizer=SgdOptimizer(0.1, momentum=0.9), seed=0)
        self.set(x)

    def set(self, x):
        self.trainer.set_params({"w": np.asarray(x, np.float32)})
        return self

    def update(self, **settings):
        compression.configure(self.trainer, **settings)
        compression.update(self.trainer)
        return self

    @property
    def y(self):
        return self.trainer.predict({"seed": np.ones((1, *self.x.shape), np.float32)}, "rows")[0]

    @property
    def state(self):
        return next(iter(compression.get_state(self.trainer).values()))

    def gradients(self, seed):
        return self.trainer.gradients({"seed": np.broadcast_to(np.float32(seed), self.x.shape)[None]})


def classifier(build, contexts, optimizer=None, seed=0):
    """A trainer of `build(model)`, which returns the logits, with the blobs "softmax", "loss" and "accuracy"."""
    model = ModelHelper("net")
    with UseOverrider(contexts):
        logits = build(model)
    softmax, loss = model.net.SoftmaxWithLoss([logits, "label"], ["softmax", "loss"])
    brew.accuracy(model, [softmax, "label"], "accuracy")
    return Trainer(model, loss, optimizer=optimizer or SgdOptimizer(0.05, momentum=0.9), seed=seed)


def mlp(model):
    hidden = brew.relu(model, brew.fc(model, "data", "fc1", 12, 16), "relu1")
    return brew.fc(model, hidden, "fc2", 16, 3)


def blobs(rows=96, shape=(12,), seed=0):
    """Three classes that lie well apart."""
    centres = np.random.default_rng(99).normal(size=(3, *shape))
    rng = np.random.default_rng(seed)
    label = rng.integers(3, size=rows).astype(np.int32)
    return {"data": (centres[label] + 0.5 * rng.normal(size=(rows, *shape))).astype(np.float32), "label": label}
