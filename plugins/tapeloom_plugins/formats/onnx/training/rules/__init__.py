"""The gradient of each operator that the exporters write."""

from tapeloom_plugins.formats.onnx.training.backward import Rule
from tapeloom_plugins.formats.onnx.training.rules import bodies, elements, moving, sums, windows

RULES: dict[str, Rule] = elements.RULES | moving.RULES | sums.RULES | windows.RULES | bodies.RULES
