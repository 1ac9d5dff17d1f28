"""Writing a trainer's step, or its gradients, as an ONNX graph of standard operators.

The model and its losses are traced as they train (`forward`), the one reverse mode gives their
gradients, the optimizer's traced code follows (`updating`), and all of it is translated.
"""

from tapeloom_plugins.formats.onnx.training.file import export_training

__all__ = ["export_training"]
