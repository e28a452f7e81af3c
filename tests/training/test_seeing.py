"""The progress bar, the history and the confusion matrix."""

import io
import math
import re

import numpy as np
import pytest

from netbuilder.errors import DataError
from netbuilder.training import History, confusion_matrix
from tests.support.training import classifier_trainer, points

pytestmark = pytest.mark.usefixtures("reference_engine")


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.mark.parametrize(
    ("stream", "progress", "shown"),
    [(Terminal, None, True), (Terminal, False, False), (io.StringIO, None, False), (io.StringIO, True, True)],
)
def test_the_bar_shows_on_a_terminal_or_when_asked(stream, progress, shown, monkeypatch):
    monkeypatch.setattr("sys.stderr", screen := stream())
    monkeypatch.setenv("COLUMNS", "200")
    history = classifier_trainer().fit(points(), batch_size=8, epochs=2, validation=points(), progress=progress)
    if shown:
        line = screen.getvalue().split("\r")[-1]
        assert re.search(rf"epoch 2/2.* 6/6 \[.*<.*step.*loss={history['loss'][-1]:.4g} val_loss=.* lr=0.1", line)
    else:
        assert not screen.getvalue()


def test_the_bar_shows_on_a_terminal_that_reports_no_size(monkeypatch):
    screen, terminal = pytest.importorskip("pty").openpty()
    with open(screen, "rb", buffering=0) as shown, open(terminal, "w") as stream, monkeypatch.context() as patch:
        patch.setattr("sys.stderr", stream)
        classifier_trainer().fit(points(), batch_size=8, epochs=1)
        text = b""
        while b"\n" not in text:
            text += shown.read(4096)
    assert b"loss=" in text


def test_a_history_keeps_its_lists_aligned():
    history = History()
    for logs in ({"loss": 3.0}, {"loss": 2.0, "val_loss": 4.0}, {"loss": 1.0}):
        history.append(logs)
    np.testing.assert_equal(dict(history), {"loss": [3, 2, 1], "val_loss": [math.nan, 4, math.nan]})
    with pytest.raises(KeyError, match="Did you mean 'val_loss'"):
        history["valloss"]


def test_plots_draw_the_values(tmp_path):
    pytest.importorskip("matplotlib")
    values = {"loss": [2, 1], "val_loss": [3, 2], "gradient_norm": [5, 4], "gradient_norm/BIAS": [1, 1]}
    figure = History(values, first_epoch=3).plot(tmp_path / "history.svg")
    assert [[line.get_label() for line in axes.lines] for axes in figure.axes] == [list(values)[:2], list(values)[2:]]
    assert figure.axes[0].lines[1].get_xydata().tolist() == [[3, 3], [4, 2]]
    figure = confusion_matrix([0, 1, 1], [0, 0, 1], ["$a", "b$"]).plot(tmp_path / "matrix.svg")
    assert [text.get_text() for text in figure.axes[0].texts] == ["1", "0", "1", "1"]


def test_the_confusion_matrix_counts_true_classes_by_row():
    matrix = confusion_matrix([0, 0, 1, 2], [[0.9, 0.1, 0], [0, 1, 0], [0, 1, 0], [0, 1, 0]], ["cat", "dog", "eel"])
    assert matrix.counts.tolist() == [[1, 1, 0], [0, 1, 0], [0, 1, 0]] and matrix.accuracy == 0.5
    assert str(matrix).splitlines()[1].split() == ["cat", "1", "1", "0"]
    for labels, message in [([0, -1], "Row 1"), ([0.5, 1], "Row 0"), ([0], "1 labels but 2"), ([], "one class")]:
        with pytest.raises(DataError, match=message):
            confusion_matrix(labels, [0, 1])
    with pytest.raises(DataError, match="row 1 are NaN"):
        confusion_matrix([0, 0], [[1, 0], [float("nan"), 0]])
