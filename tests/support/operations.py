"""Checking a layer without parameters against NumPy and finite differences."""

import numpy as np

import tapeloom as tl
from support import assert_gradients_match_differences
from tapeloom.extend import model_from_snapshot, take_snapshot


def applied(layer, *arrays, backend="numpy"):
    """Return a float64 model of one layer, and its inputs. None is an omitted input."""
    named = {f"x{at}": np.array(array) for at, array in enumerate(arrays) if array is not None}
    sources = {name: tl.Input(name, array.shape, array.dtype) for name, array in named.items()}
    operands = [sources.get(f"x{at}") for at in range(len(arrays))]
    for at in layer.value_inputs:
        if at < len(arrays) and arrays[at] is not None:
            operands[at] = tl.layers.Constant(named.pop(f"x{at}"))()
            del sources[f"x{at}"]
    model = tl.Model(list(sources.values()), layer(*operands), dtype="float64", backend=backend)
    return model, named


def assert_computes(layer, arrays, expected, backend="numpy"):
    """Check the values, the gradients, and that the layer's settings survive a snapshot."""
    model, inputs = applied(layer, *arrays, backend=backend)
    for each in (model, model_from_snapshot(take_snapshot(model), backend=backend)):
        found = each.predict(inputs)
        if isinstance(expected, list):
            pairs = zip(found.values(), expected, strict=True)
        else:
            pairs = [(found, expected)]
        for got, wanted in pairs:
            np.testing.assert_allclose(got, np.asarray(wanted), rtol=1e-12, atol=1e-13, strict=True)
    if layer.differentiable and got.dtype.kind == "f":
        assert_gradients_match_differences(model, inputs, probes=2)
