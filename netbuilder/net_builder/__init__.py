"""Builds nets with branches and loops from `with` blocks: Caffe2's `net_builder`."""

from netbuilder.net_builder.builder import NetBuilder
from netbuilder.net_builder.operations import Operations, ops

__all__ = ["NetBuilder", "Operations", "ops"]
