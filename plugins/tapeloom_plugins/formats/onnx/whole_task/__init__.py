"""Whole-task files: a network with its task's encoding before it, and the decoding after it."""

from tapeloom_plugins.formats.onnx.whole_task.arrays import Value, concatenate, stack, where
from tapeloom_plugins.formats.onnx.whole_task.task_file import (
    TaskFile,
    export_task,
    warn_of_encoding,
)

__all__ = [
    "TaskFile",
    "Value",
    "concatenate",
    "export_task",
    "stack",
    "warn_of_encoding",
    "where",
]
