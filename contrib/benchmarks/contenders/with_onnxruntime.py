"""The stream row in ONNX Runtime, on the smallest graph that does the job."""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnxruntime
from onnx import TensorProto, helper, numpy_helper
from rows import CLASSES, FEATURES, Row


def prepare(row: Row, weights: Any, threads: int) -> Callable[[Any], Any]:
    """Return one step of an LSTM and its head."""
    (units,) = row.sizes

    def reordered(role: str) -> np.ndarray:  # ONNX's gates come as i, o, f, g.
        return np.concatenate([np.split(weights[f"l0.{role}"], 4)[gate] for gate in (0, 3, 1, 2)])[
            None
        ]

    constants = {
        "W": reordered("weight_ih"),
        "R": reordered("weight_hh"),
        "B": np.concatenate([reordered("bias_ih"), reordered("bias_hh")], axis=1),
        "head": weights["head.weight"].T.copy(),
        "bias": weights["head.bias"],
    }
    nodes = [
        helper.make_node(
            "LSTM", ["x", "W", "R", "B", "", "h", "c"], ["", "next_h", "next_c"], hidden_size=units
        ),
        helper.make_node("MatMul", ["next_h", "head"], ["product"]),
        helper.make_node("Add", ["product", "bias"], ["y"]),
    ]
    inputs, outputs = (
        [
            helper.make_tensor_value_info(name, TensorProto.FLOAT, (1, 1, size))
            for name, size in sizes.items()
        ]
        for sizes in (
            {"x": FEATURES, "h": units, "c": units},
            {"y": CLASSES, "next_h": units, "next_c": units},
        )
    )
    initializers = [numpy_helper.from_array(array, name) for name, array in constants.items()]
    graph = helper.make_graph(nodes, "stream", inputs, outputs, initializers)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    hidden = cell = np.zeros((1, 1, units), np.float32)

    def step(batch: Any) -> Any:
        nonlocal hidden, cell
        y, hidden, cell = session.run(
            ["y", "next_h", "next_c"], {"x": batch["x"][None], "h": hidden, "c": cell}
        )
        return y

    return step
