"""Writing element-wise NumPy code as ONNX nodes, for arrays of any shapes."""

from collections.abc import Callable, Mapping
from typing import Any

from tapeloom_plugins.formats.onnx.exporting.translating import translate
from tapeloom_plugins.formats.onnx.exporting.writing import Export
from tapeloom_plugins.formulas.expressions import Expression, leaf
from tapeloom_plugins.formulas.recording import record
from tapeloom_plugins.formulas.tracer import Tracer, expression_of


def calculate(
    export: Export,
    function: Callable[..., Mapping[str, Any]],
    *inputs: str | tuple[str, tuple[int, ...]],
    like: Callable[..., Any] | None = None,
) -> dict[str, str]:
    """Trace a function of floats, and return the ONNX names of its results.

    Args:
        export: Where to write.
        function: It takes a tracer for each of `inputs`.
        inputs: ONNX names. One stands for a single element, unless it comes with its shape.
        like: The code that an error should name, if not `function`.
    """
    shaped = [(each, ()) if isinstance(each, str) else each for each in inputs]

    def run() -> dict[str, Expression]:
        results = function(*(Tracer(leaf(name, shape)) for name, shape in shaped))
        return {name: expression_of(result) for name, result in results.items()}

    outputs = record(like or function, export.dtype, run)
    return translate(export, outputs, {name: name for name, _ in shaped})
