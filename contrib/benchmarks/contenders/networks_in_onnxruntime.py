"""The untuned rows that predict, in ONNX Runtime on the file that Tapeloom writes."""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from untuned_rows import Row

import tapeloom as tl
from contenders.networks_in_tapeloom import build


def prepare(row: Row, weights: Any, threads: int) -> Callable[[Any], Any]:
    """Return a prediction, or one step of a stream. Rows of different lengths run one by one."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "network.onnx")
        tl.save(build(row, backend="numpy"), path, state=row.job == "stream")
        session = onnxruntime.InferenceSession(path, options)
    if None in row.shape:
        return lambda batch: [session.run(None, {"x": x[None]})[0] for x in batch["x"]]
    if row.job == "predict":
        return lambda batch: session.run(None, {"x": batch["x"]})[0]
    state = {
        port.name: np.zeros(
            [size if isinstance(size, int) else 1 for size in port.shape], "float32"
        )
        for port in session.get_inputs()
    }

    def step(batch: Any) -> Any:
        state["x"] = batch["x"]
        results = session.run(None, state)
        state.update(zip(state, results, strict=True))  # Each output stands where its input does.
        return results[0]

    return step
