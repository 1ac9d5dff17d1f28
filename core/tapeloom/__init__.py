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
from tapeloom._base.errors import (
    FileError,
    NonFiniteError,
    PluginError,
    TapeloomError,
    TapeloomWarning,
    UsageError,
)
from tapeloom._base.old_pickles import OldPathFinder as _OldPathFinder
from tapeloom._base.settings import Fraction, NonNegative, Positive
from tapeloom._contracts.activation import Activation
from tapeloom._contracts.cell import Cell, Step
from tapeloom._contracts.initializer import Initializer
from tapeloom._contracts.loss import Loss
from tapeloom._contracts.metric import Metric
from tapeloom._contracts.optimizer import Optimizer, Schedule, Update
from tapeloom._execution.batches import Batch, Source
from tapeloom._files.serializer import Serializer
from tapeloom._files.storage import load, load_stream, load_trainer, load_weights, save
from tapeloom._graph.call import Array, Call, Scratch, Shape, Site, Spec
from tapeloom._graph.layer import Composite, Layer
from tapeloom._graph.scanning import scan
from tapeloom._graph.tensors import Input, Parameter, Tensor, stop_gradient
from tapeloom._model.model import Model, Stream
from tapeloom._plugins.discovery import Lazy
from tapeloom._plugins.hooks import hookimpl
from tapeloom._plugins.migration import Migrator
from tapeloom._plugins.registry import register
from tapeloom._snapshots.sections import Snapshot
from tapeloom._training.plan import Plan
from tapeloom._training.progress import History
from tapeloom._training.stream import LearningStream
from tapeloom._training.trainer import Callback, Trainer

__version__ = "0.2.0"

_OldPathFinder().install()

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
    "LearningStream",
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
    "scan",
    "schedules",
    "sources",
    "stop_gradient",
    "tasks",
    "testing",
]
