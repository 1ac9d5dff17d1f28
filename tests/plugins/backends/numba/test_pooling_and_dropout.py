"""The kernels for pooling without winners and for dropout, against the layers' own code."""

import numpy as np
import pytest

import tapeloom as tl
from support import chain, normal

pytest.importorskip("numba")
L = tl.layers


@pytest.mark.parametrize(
    "layer",
    [
        L.AveragePool2d(2),
        L.AveragePool2d(3, 2, 1),
        L.AveragePool2d((2, 3), (3, 1), "same", count_include_pad=False),
        L.AveragePool1d(3, 2, ceil_mode=True, count_include_pad=False),
        L.AveragePool1d(4, padding="causal"),
        L.MaxPool2d(2),
        L.MaxPool2d(3, 2, 1, ceil_mode=True),
        L.MaxPool1d(2, 3, 1, dilation=2),
    ],
    ids=repr,
)
def test_pooling(agree, layer):
    rank = 1 if "1d" in type(layer).__name__ else 2
    for batch, *shape in [(1, 1, 4, 3), (3, 7, 9, 14), (1, 2, 40, 3)]:
        x = normal(batch, *shape[: 1 + rank])
        model = chain(x.shape, layer, backend="numba", threads=2)
        agree(model, x, training=False)
        x.flat[x.size // 2] = np.nan
        agree(model, x, training=False)


@pytest.mark.parametrize("shape", [(3, 5), (4, 50)])
def test_dropout_drops_the_same_elements_and_leaves_the_same_draws(agree, shape):
    layers = L.Dropout(0.3), L.Dense(6), L.Dropout(0.5), L.Dense(1), L.Dropout(0.1)
    agree(chain(shape, *layers, backend="numba", threads=2), normal(*shape))
