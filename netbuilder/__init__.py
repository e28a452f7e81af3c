"""Build neural nets in Caffe2's way, and train them fast on a CPU."""

from netbuilder import brew, compression, core, optimizer, regularizer, workspace
from netbuilder.compression import UseOverrider
from netbuilder.errors import NetBuilderError, NetBuilderWarning
from netbuilder.model_helper import ModelHelper
from netbuilder.optimizer_context import UseOptimizer
from netbuilder.regularizer_context import UseRegularizer
from netbuilder.training import Trainer, load

__version__ = "0.1.0"

__all__ = [
    "ModelHelper",
    "NetBuilderError",
    "NetBuilderWarning",
    "Trainer",
    "UseOptimizer",
    "UseOverrider",
    "UseRegularizer",
    "brew",
    "compression",
    "core",
    "load",
    "optimizer",
    "regularizer",
    "workspace",
]
