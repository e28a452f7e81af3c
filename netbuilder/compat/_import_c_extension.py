"""Caffe2's C++ extension under its own name. It is the module that scripts also know as `workspace.C`."""

import sys

from netbuilder.workspace import native

sys.modules[__name__] = native
