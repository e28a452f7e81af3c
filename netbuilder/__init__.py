"""Build neural nets in Caffe2's way, and train them fast on a CPU."""

from netbuilder.errors import NetBuilderError, NetBuilderWarning

__version__ = "0.1.0"

__all__ = ["NetBuilderError", "NetBuilderWarning"]
