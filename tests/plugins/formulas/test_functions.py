"""Traced code gives what NumPy does, and gradients that match differences and PyTorch."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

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


# Each keeps the shape (3, 6), and is spelled alike in NumPy and PyTorch.
FORMS = """
    ({0} + {1}) | ({0} - 0.5 * {1}) | ({0} * {1}) | ({0} / (2 + {1} ** 2)) | xp.tanh({0})
    xp.sin({0}) | (1 / (1 + xp.exp(-{0}))) | xp.log(1 + xp.exp({0})) | xp.sqrt(1 + {0} ** 2)
    xp.maximum({0}, {1} + 0.1) | xp.where({0} > 0.2, {1}, -{0}) | xp.clip({0}, -0.7, 0.9)
    ({0} - {1}.mean(axis=1, keepdims=True)) | ({0} * xp.amax({1}, axis=1, keepdims=True))
    ({0} + {1}.sum(axis=0)) | ({0} @ xp.outer(w, xp.cos(w))) | ({0} * {1}[:, 2:3])
    xp.concatenate([{0}[:, 4:], {1}[:, :4]], axis=1) | xp.stack([{0}, {1}]).mean(axis=0)
    ({0}.reshape(3, 2, 3) * {1}.reshape(3, 2, 3).sum(axis=2, keepdims=True)).reshape(3, 6)
    (xp.exp({0}) / xp.exp({0}).sum(axis=1, keepdims=True))
"""
expressions = st.recursive(
    st.sampled_from(["x", "(x * w)", "(x - w ** 2)", "xp.cos(3 * x)"]),
    lambda inner: st.builds(
        str.format, st.sampled_from(FORMS.strip().replace("\n   ", " |").split(" | ")), inner, inner
    ),
    max_leaves=10,
)


@settings(max_examples=60)
@given(expressions)
def test_random_expressions_against_differences(expression):
    model = chain((3, 6), Function(function_of(expression)), dtype="float64", backend="numpy")
    assert_gradients_match_differences(model, normal(3, 6, dtype="float64"), probes=2)


@settings(max_examples=60)
@given(expressions)
def test_random_expressions_against_pytorch(torch, backend, expression):
    function, x, seed = function_of(expression), normal(3, 6), normal(3, 6, seed=1)
    model = chain(x.shape, Function(function), backend=backend)
    tape = model.tape()
    output, found = tape.forward(x), tape.backward(seed)
    leaves = [
        torch.tensor(a, dtype=float, requires_grad=True) for a in (x, model.parameters["l0.w"])
    ]
    expected = function(torch, *leaves)
    slopes = torch.autograd.grad(expected, leaves, torch.tensor(seed), materialize_grads=True)
    ours = output, found.inputs["x"], found.parameters["l0.w"]
    for got, wanted in zip(ours, (expected.detach(), *slopes), strict=True):
        np.testing.assert_allclose(got, wanted, atol=1e-4 * (1 + float(wanted.abs().max())))
