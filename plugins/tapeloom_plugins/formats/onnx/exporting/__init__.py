"""Writing ONNX: a new graph for any model, or new weights into a copy of its original file."""

from tapeloom_plugins.formats.onnx.exporting.folding import fold_layouts
from tapeloom_plugins.formats.onnx.exporting.model import export_model
from tapeloom_plugins.formats.onnx.exporting.weights import write_back
from tapeloom_plugins.formats.onnx.exporting.writing import Export

__all__ = ["Export", "export_model", "fold_layouts", "write_back"]
