"""`NetClassifier` beside scikit-learn's `MLPClassifier`, with the same settings and the same data."""

from __future__ import annotations

import statistics
import time
import warnings
from typing import Any

from benchmarks.report import Report
from benchmarks.settings import Settings

_HEADINGS = {"data": "data", "label": "estimator", "seconds": "s", "speed": "speed", "accuracy": "test accuracy"}
_ROUNDS = 3


def _problems() -> dict[str, tuple[list[Any], dict[str, Any]]]:
    from sklearn.datasets import load_digits
    from sklearn.model_selection import train_test_split

    from netbuilder.data import load_fashion_mnist

    x, y = load_digits(return_X_y=True)
    images, labels = zip(*((part["data"], part["label"]) for part in load_fashion_mnist()), strict=True)
    # float32 is the faster type for scikit-learn too.
    pixels = [part.reshape(len(part), -1).astype("float32") / 255 for part in images]
    return {
        "digits": (train_test_split((x / 16).astype("float32"), y, random_state=0), {"batch_size": 32, "max_iter": 50}),
        "Fashion-MNIST": ([*pixels, *labels], {"max_iter": 5}),
    }


def estimators(settings: Settings) -> Report:
    """A whole `fit`, checks and planning included, for the same number of epochs."""
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.neural_network import MLPClassifier
    from threadpoolctl import threadpool_limits

    from netbuilder.sklearn import NetClassifier

    report = Report("scikit-learn", _HEADINGS)
    warnings.simplefilter("ignore", ConvergenceWarning)
    for name, ((x, test_x, y, test_y), options) in _problems().items():
        options |= {"random_state": 0, "n_iter_no_change": options["max_iter"]}
        rivals = [MLPClassifier(**options), NetClassifier(threads=settings.threads, **options)]
        times: list[list[float]] = [[], []]
        with threadpool_limits(settings.threads):
            for _ in range(_ROUNDS):
                for rival, taken in zip(rivals, times, strict=True):
                    time.sleep(0.2)  # The other's threads spin for a while after their work.
                    started = time.perf_counter()
                    rival.fit(x, y)
                    taken.append(time.perf_counter() - started)
        for rival, seconds in zip(rivals, map(statistics.median, times), strict=True):
            speed, accuracy = statistics.median(times[0]) / seconds, rival.score(test_x, test_y)
            report.rows.append(
                dict(zip(_HEADINGS, (name, type(rival).__name__, seconds, speed, accuracy), strict=True))
            )
    return report
