"""scikit-learn estimators: two that take the place of `MLPClassifier` and `MLPRegressor`, and two for frames."""

from netbuilder.errors import require

require("sklearn", "sklearn")

from netbuilder.sklearn.estimators import NetClassifier, NetRegressor  # noqa: E402
from netbuilder.sklearn.tables import TableClassifier, TableRegressor  # noqa: E402

__all__ = ["NetClassifier", "NetRegressor", "TableClassifier", "TableRegressor"]
