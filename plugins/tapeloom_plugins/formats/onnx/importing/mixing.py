"""The axes along which each layer mixes or moves elements, and which so cannot be a batch.

Only mixing that the output's shape does not reveal is listed. `batching` sees the rest.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

import tapeloom as tl
from tapeloom_plugins.layers.elementwise.broadcasting import Broadcasting
from tapeloom_plugins.layers.elementwise.unary import Unary
from tapeloom_plugins.layers.reductions.layers import Reduction

_layers = tl.layers
_ENDLESS = 2**31 - 1
VIEWS = (_layers.Reshape, _layers.Flatten, _layers.Squeeze, _layers.Unsqueeze)

# A product or a reduction that runs along an axis leaves no trace of it in the output's shape.
_UNMIXED = (
    *VIEWS,
    *(Broadcasting, Unary, Reduction, _layers.ArgMax, _layers.MatMul, _layers.Add),
    *(_layers.Activation, _layers.PReLU, _layers.Cast, _layers.Clip, _layers.Dropout),
    *(_layers.Identity, _layers.Transpose, _layers.Expand),
)
_BATCH_FIRST = (
    *(tl.Cell, _layers.Conv, _layers.ConvTranspose, _layers.BatchNorm),
    *(_layers.MaxPool, _layers.AveragePool, _layers.GlobalAveragePool),
)
_ALONG_AXIS = (_layers.Softmax, _layers.LogSoftmax, _layers.Concatenate, _layers.Split)


def mixed_axes(layer: tl.Layer, specs: Sequence[Any], position: int) -> set[int]:
    """Return the axes of one input that cannot be a batch. For an unknown layer, that is all."""
    ndim = specs[position].ndim
    axes: Any = range(ndim)
    if isinstance(layer, _UNMIXED):
        axes = ()
    elif isinstance(layer, _BATCH_FIRST):
        axes = range(1, ndim)
    elif isinstance(layer, _ALONG_AXIS):
        axes = layer.axis
    elif isinstance(layer, _layers.Dense):
        axes = -1
    elif isinstance(layer, _layers.LayerNorm):
        axes = layer.axes
    elif isinstance(layer, _layers.Gather):
        axes = () if position else layer.axis
    elif isinstance(layer, _layers.Slice):
        axes = _sliced_axes(layer, specs)
    elif isinstance(layer, _layers.Pad) and not position:
        padded = np.reshape(_numbers(layer.pads, specs, 1), (2, -1)).any(axis=0)
        axes = np.array(_numbers(layer.axes, specs, 2) or range(ndim))[padded]
    return {int(axis) % ndim for axis in np.ravel(axes)}


def _sliced_axes(layer: Any, specs: Sequence[Any]) -> list[int]:
    """Return the axes that a Slice cuts. Exporters write `x[:]` with a very large stop."""
    settings = enumerate((layer.starts, layer.stops, layer.axes, layer.steps), 1)
    starts, stops, axes, steps = (_numbers(setting, specs, at) for at, setting in settings)
    cuts = itertools.zip_longest(axes or range(len(starts or stops or steps)), starts, stops, steps)
    return [
        axis
        for axis, start, stop, step in cuts
        if start or step not in (None, 1) or (stop is not None and stop < _ENDLESS)
    ]


def _numbers(setting: Any, specs: Sequence[Any], position: int) -> list[int]:
    """Return a setting, or the input that stands for it."""
    if position < len(specs) and specs[position] is not None:
        setting = specs[position].value
    return [] if setting is None else list(np.ravel(setting))
