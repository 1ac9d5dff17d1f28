"""Writing a task's model as one ONNX file, and running that in plain ONNX Runtime."""

import numpy as np
import pytest

import tapeloom as tl


def whole_file(model, folder, **options):
    """Return a function from columns to outputs by name, which has the `session`."""
    pytest.importorskip("onnx")
    tl.save(model, folder / "whole.onnx", whole_task=True, **options)
    return runner(folder / "whole.onnx")


def runner(path):
    runtime = pytest.importorskip("onnxruntime")
    settings = runtime.SessionOptions()
    settings.intra_op_num_threads, settings.log_severity_level = 1, 4
    session = runtime.InferenceSession(path, settings)
    names = [each.name for each in session.get_outputs()]

    def run(columns):
        feed = {each.name: _as(each.type, columns[each.name]) for each in session.get_inputs()}
        return dict(zip(names, session.run(None, feed), strict=True))

    run.session = session
    return run


def _as(kind, column):
    if kind == "tensor(string)":
        return np.array(["" if cell is None else str(cell) for cell in column], object)
    if (column := np.asarray(column)).dtype.kind == "M":
        return (column - np.datetime64(0, "s")) / np.timedelta64(1, "s")
    return column.astype({"tensor(float)": "f4", "tensor(double)": "f8"}.get(kind, "u1"))
