"""scikit-learn estimators that take the place of `MLPClassifier` and `MLPRegressor`."""

from netbuilder.errors import require

require("sklearn", "sklearn")

from netbuilder.sklearn.estimators import NetClassifier, NetRegressor  # noqa: E402

__all__ = ["NetClassifier", "NetRegressor"]
