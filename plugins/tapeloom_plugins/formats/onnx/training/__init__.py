"""Writing a trainer's step, or its gradients, as an ONNX graph of standard operators.

The model and its losses are written as they train (`passes`). Those operators are then
differentiated one by one (`backward`), and the optimizer's traced code follows (`updating`).
"""

from tapeloom_plugins.formats.onnx.training.file import export_training

__all__ = ["export_training"]
