import numpy as np
import pytest

import tapeloom as tl
from support import normal
from support.operations import applied, assert_computes

X = normal(2, 3, 4, dtype="float64")


@pytest.mark.parametrize("keepdims", [False, True])
@pytest.mark.parametrize("axes", [None, -1, (0, 2), ()])
@pytest.mark.parametrize("name", ["sum", "mean", "max", "min"])
def test_reductions_follow_numpy(name, axes, keepdims):
    layer = getattr(tl.layers, f"Reduce{name.title()}")(axes, keepdims)
    assert_computes(layer, [X], getattr(X, name)(axes, keepdims=keepdims))


def test_axes_can_be_an_input():
    assert_computes(tl.layers.ReduceSum(), [X, [1]], X.sum(1))


def test_argmax():
    assert_computes(tl.layers.ArgMax(1), [X], X.argmax(1))


def test_ties_share_the_gradient():
    model, inputs = applied(tl.layers.ReduceMax(), [2.0, 1.0, 2.0])
    tape = model.tape()
    tape.forward(inputs)
    assert tape.backward(np.ones(())).inputs["x0"].tolist() == [0.5, 0, 0.5]
