import numpy as np
import pytest

import tapeloom as tl
from support import chain
from support.training import assert_close


@pytest.mark.parametrize(
    ("initializer", "mean", "variance"),
    [
        (tl.initializers.Uniform(1, 4), 2.5, 0.75),
        (tl.initializers.Normal(-1, 3), -1, 9),
        (tl.initializers.FanInUniform(), 0, 1 / (3 * 300)),
        (tl.initializers.Xavier(2), 0, 4 * 2 / (300 + 1200)),
        (tl.initializers.Kaiming(), 0, 2 / 300),
    ],
    ids=str,
)
def test_mean_and_variance_count_the_window_in_both_fans(initializer, mean, variance):
    sample = initializer.sample(np.random.default_rng(0), (200, 50, 2, 3))
    assert sample.shape == (200, 50, 2, 3)
    assert sample.mean() == pytest.approx(mean, abs=0.02 * variance**0.5)
    assert sample.var() == pytest.approx(variance, rel=0.02)


@pytest.mark.parametrize(("units", "features"), [(3, 7), (7, 3), (4, 4)])
def test_orthogonal(units, features):
    layer = tl.layers.Dense(units, initializer=tl.initializers.Orthogonal(2))
    weight = chain(("batch", features), layer, dtype="float64").parameters["l0.weight"]
    assert_close(np.linalg.svd(weight, compute_uv=False), np.full(min(units, features), 2))


def test_layers_start_within_pytorchs_bounds():
    model = chain(("batch", "time", 9), tl.layers.LSTM(100), tl.layers.Dense(200))
    for name, array in model.parameters.items():
        assert 0.09 < np.abs(array).max() <= 0.1, name
