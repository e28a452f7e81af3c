"""Models in and out, as ONNX. These functions need the `interop` extra."""

from netbuilder.interop.exporting import export_onnx
from netbuilder.interop.importing import import_onnx, load_onnx, onnx_operators

__all__ = ["export_onnx", "import_onnx", "load_onnx", "onnx_operators"]
