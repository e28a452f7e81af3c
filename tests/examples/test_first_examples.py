"""The first examples run from their command line, and learn."""

import pytest

from examples import fashion_lenet, fashion_mlp, spirals
from tests.support.idx import write_fashion_files


def test_the_spirals_are_told_apart(capsys):
    history = spirals.main(["--epochs", "4"])
    assert history["val_accuracy"][-1] > 0.95
    assert "Muon" in capsys.readouterr().out


@pytest.mark.usefixtures("reference_engine")
@pytest.mark.parametrize("example", [fashion_mlp, fashion_lenet])
def test_the_fashion_examples_learn_from_a_named_folder(example, tmp_path, capsys):
    write_fashion_files(tmp_path, rows=20)
    history = example.main(["--data", str(tmp_path), "--epochs", "8", "--batch-size", "10"])
    assert history["val_accuracy"][-1] >= 0.9
    printed = capsys.readouterr().out
    assert "Adam" in printed and "Sgd" in printed
