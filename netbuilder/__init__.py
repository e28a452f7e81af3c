"""Build neural nets in Caffe2's way, and train them fast on a CPU."""

import importlib
import sys
from typing import TYPE_CHECKING, Any

from netbuilder import brew, compat, core, optimizer, regularizer, workspace
from netbuilder.errors import NetBuilderError, NetBuilderWarning
from netbuilder.model_helper import ModelHelper
from netbuilder.ops import registry as _registry
from netbuilder.optimizer_context import UseOptimizer
from netbuilder.regularizer_context import UseRegularizer
from netbuilder.training import Trainer, load
from netbuilder.training import loading as _loading

if TYPE_CHECKING:
    from netbuilder import compression
    from netbuilder.compression import UseOverrider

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

# What only old scripts need lies in a folder of its own, and keeps the import path that it has in Caffe2.
__path__.extend(compat.__path__)
sys.meta_path.append(compat.LeftOutFinder())

# Most scripts compress nothing, so they should not wait for this import. A stored net that needs it brings it in.
_COMPRESSION = "netbuilder.compression"
_registry.DEFERRED.update(Override=_COMPRESSION, ChannelMask=_COMPRESSION)
_loading.DEFERRED.update(export=_COMPRESSION)

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name == "compression":
            return importlib.import_module(_COMPRESSION)
        if name == "UseOverrider":
            return importlib.import_module(_COMPRESSION).UseOverrider
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
