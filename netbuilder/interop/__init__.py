"""Models in and out, as ONNX files and PyTorch modules. They need the `interop` and `torch` extras."""

from netbuilder.interop.exporting import export_onnx
from netbuilder.interop.importing import import_onnx, load_onnx, onnx_operators
from netbuilder.interop.pytorch import from_torch, to_torch

__all__ = ["export_onnx", "from_torch", "import_onnx", "load_onnx", "onnx_operators", "to_torch"]
