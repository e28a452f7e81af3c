"""`embed_columns` against its definition in NumPy."""

import numpy as np
import pytest

from netbuilder import ModelHelper, Trainer
from netbuilder.data import Table, TableEncoding, embed_columns
from netbuilder.errors import ModelError
from netbuilder.optimizer import SgdOptimizer

COLUMNS = {
    "note": [" ".join(f"w{word}" for word in range(row, row + row % 4)) for row in range(40)],
    "size": [str(1.3**row) for row in range(40)],
    "colour": ["red", "blue"] * 20,
    "rooms": ["1", "2", "2", "5"] * 10,
    "side": ["n", "e", "s", "w"] * 10,
    "y": ["a", "b"] * 20,
}
TABLE = Table(list(COLUMNS), list(COLUMNS.values()), range(40), source="homes")


def test_each_column_gives_its_vector(reference_engine):
    encoding = TableEncoding.fit(TABLE, "y", text=["note"], embed=True)
    model = ModelHelper("net")
    loss = model.net.AveragedLoss(embed_columns(model, "data", "embed", encoding, dim=3), "loss")
    trainer, x = Trainer(model, loss, optimizer=SgdOptimizer(0.1), seed=0), encoding.features(TABLE)
    weights, expected = trainer.get_params(), [4 * np.tanh(x[:, :2] / 4)]
    for place, column in enumerate(each for each in encoding.to_dict()["inputs"] if "knots" in each):
        steps = weights["embed_numbers"][place, : len(column["knots"]) - 1]
        heights = np.cumsum([-steps.sum(0) / 2, *steps], axis=0)
        expected += [np.interp(x[:, place], column["knots"], curve)[:, None] for curve in heights.T]
    expected += [weights["embed_categories"][x[:, 2].astype(int)], weights["embed_categories"][3 + x[:, 3].astype(int)]]
    bags = [ids[ids > 0] for ids in x[:, 4:].astype(int)]
    assert list(map(len, bags)) == [row % 4 for row in range(40)]
    expected += [[weights["embed_words1"][ids].sum(0) / np.sqrt(len(ids) or 1) for ids in bags]]
    np.testing.assert_allclose(trainer.predict({"data": x}, "embed"), np.hstack(expected), atol=1e-6)


def test_an_encoding_without_ids_is_refused():
    with pytest.raises(ModelError, match="embed=True"):
        embed_columns(ModelHelper("net"), "data", "embed", TableEncoding.fit(TABLE, "y"))
