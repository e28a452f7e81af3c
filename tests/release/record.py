"""Wrote the pickles in `files/`, at the release. A later release adds files under a name of its own."""

import pickle
import sys
import tempfile
from pathlib import Path

import numpy as np

import netbuilder
from netbuilder import ModelHelper, Trainer, brew, compression
from netbuilder.core.operators import recording_at
from netbuilder.optimizer import AdamOptimizer
from netbuilder.sklearn import NetClassifier, NetRegressor
from netbuilder.training import EarlyStopping


def record(folder):
    x = np.random.default_rng(0).normal(size=(40, 4)).astype(np.float32)
    data = {"data": x, "label": x[:, :3].argmax(1)}
    model = ModelHelper("released")
    hidden = brew.dropout(model, brew.relu(model, brew.fc(model, "data", "fc1", 4, 6), "relu"), "kept", is_test=False)
    model.net.SoftmaxWithLoss([brew.fc(model, hidden, "logits", 6, 3), "label"], ["softmax", "loss"])
    trainer = Trainer(model, "loss", optimizer=AdamOptimizer(0.01), seed=1, average=0.9, max_gradient_norm=1.0)
    trainer.metadata["classes"] = ["a", "b", "c"]
    trainer.fit(data, batch_size=16, epochs=2, callbacks=[EarlyStopping()])
    with tempfile.TemporaryDirectory() as scratch:
        compression.export(trainer, Path(scratch, "net"), "softmax", data)
        net = netbuilder.load(Path(scratch, "net"))
    classifier = NetClassifier((5,), random_state=0).partial_fit(x, data["label"], classes=[0, 1, 2])
    regressor = NetRegressor((5,), random_state=0).partial_fit(x, x[:, 0])
    for name, value in {"trainer": trainer, "net": net, "classifier": classifier, "regressor": regressor}.items():
        (folder / f"{name}.pickle").write_bytes(pickle.dumps(value, 4))
    np.savez(
        folder / "results.npz",
        **data,
        softmax=trainer.predict(data, "softmax"),
        losses=trainer.fit(data, batch_size=16, epochs=2)["loss"],
        classifier=classifier.predict_proba(x),
        classifier_next=classifier.partial_fit(x, data["label"]).predict_proba(x),
        regressor=regressor.predict(x),
        regressor_next=regressor.partial_fit(x, x[:, 0]).predict(x),
    )


if __name__ == "__main__":
    with recording_at("record.py:1"):  # Keeps this machine's folders out of the files.
        record(Path(sys.argv[1]))
