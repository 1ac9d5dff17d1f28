"""Tapeloom trains small neural networks, recurrent ones first, on the machine that uses them.

This module has what applications and most plugins need. `tapeloom.extend` has the rest.
"""

from tapeloom import (
    activations,
    callbacks,
    initializers,
    layers,
    losses,
    metrics,
    optimizers,
    schedules,
    sources,
    tasks,
    testing,
)
from tapeloom._call import Array, Call, Scratch, Shape, Site, Spec
from tapeloom._callback import Callback
from tapeloom._cell import Cell, Step
from tapeloom._data import Batch, Source
from tapeloom._discovery import Lazy
from tapeloom._errors import (
    FileError,
    NonFiniteError,
    PluginError,
    TapeloomError,
    TapeloomWarning,
    UsageError,
)
from tapeloom._functions import Activation, Initializer, Metric
from tapeloom._hooks import hookimpl
from tapeloom._layer import Composite, Layer
from tapeloom._loss import Loss
from tapeloom._migration import Migrator
from tapeloom._model import Model
from tapeloom._optimizer import Optimizer, Schedule, Update
from tapeloom._plan import Plan
from tapeloom._progress import History
from tapeloom._registry import register
from tapeloom._serializer import Serializer
from tapeloom._settings import Fraction, NonNegative, Positive
from tapeloom._storage import load, load_stream, load_trainer, load_weights, save
from tapeloom._stream import Stream
from tapeloom._symbolic import Input, Parameter, Tensor
from tapeloom._trainer import Trainer
from tapeloom._upgrade import Snapshot

__version__ = "0.1.0"

__all__ = [
    "Activation",
    "Array",
    "Batch",
    "Call",
    "Callback",
    "Cell",
    "Composite",
    "FileError",
    "Fraction",
    "History",
    "Initializer",
    "Input",
    "Layer",
    "Lazy",
    "Loss",
    "Metric",
    "Migrator",
    "Model",
    "NonFiniteError",
    "NonNegative",
    "Optimizer",
    "Parameter",
    "Plan",
    "PluginError",
    "Positive",
    "Schedule",
    "Scratch",
    "Serializer",
    "Shape",
    "Site",
    "Snapshot",
    "Source",
    "Spec",
    "Step",
    "Stream",
    "TapeloomError",
    "TapeloomWarning",
    "Tensor",
    "Trainer",
    "Update",
    "UsageError",
    "activations",
    "callbacks",
    "hookimpl",
    "initializers",
    "layers",
    "load",
    "load_stream",
    "load_trainer",
    "load_weights",
    "losses",
    "metrics",
    "optimizers",
    "register",
    "save",
    "schedules",
    "sources",
    "tasks",
    "testing",
]
