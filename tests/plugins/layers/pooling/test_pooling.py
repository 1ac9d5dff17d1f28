import itertools

import numpy as np
import pytest

import tapeloom as tl
from support import assert_gradients_match_differences, chain, normal
from support.references import assert_matches_torch

SHAPES = [(2, 3, 8), (2, 3, 7, 6), (1, 2, 5, 6, 7)]
WINDOWS = list(itertools.product((2, 3), (None, 1, 2), (0, 1), (False, True)))


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("dilation", [1, 2])
def test_max_pooling_matches_torch_among_ties(torch, shape, dilation):
    pool = getattr(torch.nn, f"MaxPool{len(shape) - 2}d")
    x = normal(*shape, dtype="float64").round()
    for *window, ceil_mode in WINDOWS:
        options = {"dilation": dilation, "ceil_mode": ceil_mode}
        layer = tl.layers.MaxPool(*window, **options)
        assert_matches_torch(torch, layer, shape, pool(*window, **options), x)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("count_include_pad", [False, True])
def test_average_pooling_matches_torch(torch, shape, count_include_pad):
    pool = getattr(torch.nn, f"AvgPool{len(shape) - 2}d")
    for *window, ceil_mode in WINDOWS:
        options = {"count_include_pad": count_include_pad, "ceil_mode": ceil_mode}
        layer = tl.layers.AveragePool(*window, **options)
        assert_matches_torch(torch, layer, shape, pool(*window, **options))


@pytest.mark.parametrize(
    "layer",
    [
        tl.layers.MaxPool2d(3, 2, "same"),
        tl.layers.MaxPool2d((2, 3), 1, ((0, 1), 2)),
        tl.layers.AveragePool2d(2, 1, "same_lower", dilation=2, count_include_pad=False),
        tl.layers.GlobalAveragePool(),
    ],
    ids=repr,
)
def test_gradients_match_differences(layer, backend):
    model = chain(("batch", 2, 6, 5), layer, dtype="float64", backend=backend)
    assert_gradients_match_differences(model, normal(2, 2, 6, 5, dtype="float64"))


def test_global_pooling_takes_any_size():
    model, x = chain(("batch", 3, None, None), tl.layers.GlobalAveragePool()), normal(2, 3, 4, 5)
    np.testing.assert_allclose(model.predict(x), x.mean((2, 3), keepdims=True), atol=1e-6)


def test_a_nan_survives_max_pooling():
    model = chain(("batch", 1, 2), tl.layers.MaxPool1d(2))
    assert np.isnan(model.predict(np.array([[[np.nan, 1.0]]]))).all()


def test_windows_of_padding_alone_are_refused():
    with pytest.raises(tl.UsageError, match="Pad by less"):
        chain(("batch", 1, 8), tl.layers.MaxPool1d(2, padding=2))
