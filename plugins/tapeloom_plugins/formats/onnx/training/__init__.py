"""Writing a trainer's step, or its gradients, as an ONNX graph of standard operators."""

from typing import Any

import tapeloom as tl


def export_training(snapshot: tl.Snapshot, kind: str, example: tl.Batch | None) -> Any:
    """Return the file for a saved trainer."""
    raise tl.UsageError(f"graph={kind!r} cannot be written yet.")
