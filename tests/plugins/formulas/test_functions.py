"""Traced code gives what NumPy does, and gradients that match differences."""

import numpy as np
import pytest

from support import assert_gradients_match_differences, chain, normal
from support.array_functions import CASES, Function, function_of


@pytest.mark.parametrize("case", CASES, ids=lambda case: getattr(case, "__name__", case).strip())
def test_a_function_and_its_gradient(case, backend):
    x, layer = normal(2, 3, 4, dtype="float64"), Function(function_of(case))
    model = chain(x.shape, layer, dtype="float64", backend="numpy")
    tape, single = model.tape(), model.clone(dtype="float32", backend=backend).tape()
    with np.errstate(all="ignore"):
        expected = layer.function(np, x, model.parameters["l0.w"])
    np.testing.assert_allclose(tape.forward(x), expected, rtol=1e-12, atol=1e-14)
    np.testing.assert_allclose(single.forward(x), expected, rtol=1e-4, atol=1e-5)
    assert_gradients_match_differences(model, x, probes=2)
    exact, found = (each.backward(normal(*np.shape(expected), seed=3)) for each in (tape, single))
    np.testing.assert_allclose(found.inputs["x"], exact.inputs["x"], rtol=1e-3, atol=1e-4)
    np.testing.assert_allclose(found.parameters["l0.w"], exact.parameters["l0.w"], 1e-3, 1e-4)
