import numpy as np
import pytest

from netbuilder import visualize
from netbuilder.errors import ShapeError

matplotlib = pytest.importorskip("matplotlib")
matplotlib.use("Agg")


def test_patches_are_tiled_and_scaled():
    patches = np.arange(3.0).reshape(3, 1, 1, 1) * np.ones((3, 1, 1, 2))
    expected = [[0, 0, 0.5, 0.5, 0.5], [0.5] * 5, [1, 1, 0.5, 0.5, 0.5]]
    np.testing.assert_array_equal(visualize.NCHW.ShowMultiple(patches), expected)
    np.testing.assert_array_equal(visualize.NCHW.ShowChannels(patches[:, 0]), expected)
    with pytest.raises(ShapeError, match="ShowChannels"):
        visualize.NHWC.ShowSingle(np.ones((2, 2, 5)))
