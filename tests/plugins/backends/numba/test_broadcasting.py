"""The kernels that broadcast, reduce and multiply batches, against their layers."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tapeloom as tl
from support import chain, normal

pytest.importorskip("numba")

layers = tl.layers
shapes = st.builds(
    lambda leading, last: (*leading, last),
    st.lists(st.integers(1, 4), max_size=4),
    st.sampled_from([1, 3, 8, 37, 130]),
)
threads, hazards = st.integers(1, 3), st.sampled_from([1.0, 1.0, 0.0, np.nan])


def narrowed(draw, shape):
    """Draw a shape that broadcasts to this one."""
    sizes = [draw(st.sampled_from([size, 1])) for size in shape]
    return tuple(sizes[draw(st.integers(0, len(shape) - 1)) :])


def on_inputs(layer, arrays, threads):
    inputs = [tl.Input(name, array.shape) for name, array in arrays.items()]
    return tl.Model(inputs, layer(*inputs), backend="numba", threads=threads)


@pytest.mark.parametrize(
    "name", ["Add", "Subtract", "Multiply", "Divide", "Power", "Maximum", "Minimum"]
)
@settings(max_examples=6)
@given(shapes, st.data(), hazards, threads)
def test_arithmetic(agree, name, shape, data, hazard, threads):
    a, b = (normal(*narrowed(data.draw, shape), seed=seed) for seed in (0, 1))
    a.flat[0], b = hazard, np.round(b) + 3 * (name in ("Divide", "Power")) * (1 + (b < -1))
    arrays = {"a": abs(a) if name == "Power" else a, "b": b.astype("float32")}
    agree(on_inputs(getattr(layers, name)(), arrays, threads), arrays)


@pytest.mark.parametrize(
    "layer",
    [
        *(
            getattr(layers, name)()
            for name in ["Abs", "Negate", "Reciprocal", "Exp", "Expm1", "Sin", "Cos", "Erf"]
        ),
        *(layers.Sqrt(), layers.Log(), layers.Log1p(), layers.Clip(0.5, 2), layers.Clip(None, 1)),
    ],
    ids=repr,
)
def test_functions_of_one_tensor(agree, layer):
    x = 2 * normal(77)
    x = abs(x) if isinstance(layer, layers.Sqrt | layers.Log | layers.Log1p) else x
    model = chain(("batch",), layer, backend="numba")
    agree(model, x)
    agree(model, np.array([np.nan, 0.5, 2], np.float32))


@settings(max_examples=12)
@given(shapes, st.data(), hazards, threads)
def test_prelu(agree, shape, data, hazard, threads):
    model = chain(shape, layers.PReLU(narrowed(data.draw, shape)), backend="numba", threads=threads)
    model.parameters.flat[:] = normal(model.parameters.flat.size)
    x = normal(*shape)
    x.flat[-1] = hazard
    agree(model, x)


@settings(max_examples=30)
@given(shapes, st.data(), hazards, threads)
def test_sums_means_and_softmax(agree, shape, data, hazard, threads):
    axes = tuple(data.draw(st.sets(st.integers(-len(shape), -1), min_size=1)))
    choices = [layers.ReduceSum(axes, True), layers.ReduceMean(axes), layers.Softmax()]
    layer = data.draw(st.sampled_from(choices + [layers.GlobalAveragePool()] * (len(shape) > 2)))
    x = 30 * normal(*shape)
    x.flat[-1] = hazard
    agree(chain(shape, layer, backend="numba", threads=threads), x)


@settings(max_examples=25)
@given(shapes, st.integers(1, 20), st.integers(0, 40), st.booleans(), hazards, threads)
def test_matmul(agree, shape, rows, columns, is_batch, hazard, threads):
    right = (*shape, columns or 1) if is_batch else (shape[-1], columns)[: 1 + bool(columns)]
    arrays = {"a": normal(*shape[:-1], rows, shape[-1]), "b": normal(*right, seed=1)}
    arrays["a"].flat[0] = hazard
    agree(on_inputs(layers.MatMul(), arrays, threads), arrays)


@settings(max_examples=10)
@given(shapes, st.data(), st.booleans())
def test_batch_norm_in_prediction(shape, data, affine):
    norm = layers.BatchNorm(axis=data.draw(st.integers(-len(shape), -1)), affine=affine)
    models = [chain(shape, norm, layers.Clip(0, 1), backend=name) for name in ("numba", "numpy")]
    for model in models:
        model.parameters.flat[:] = abs(normal(model.parameters.flat.size)) + 0.1
    np.testing.assert_allclose(*(model.predict(normal(*shape)) for model in models), atol=1e-5)


def test_a_product_a_sum_and_an_activation_are_one_kernel(agree):
    x, bias = tl.Input("x", (5, 7)), tl.Input("bias", (9,))
    total = layers.Add()(layers.Negate()(bias), layers.Dense(9, bias=False)(x))
    model = tl.Model([x, bias], layers.Clip(0, 1)(total), backend="numba")
    kernels = agree(model, {"x": normal(5, 7), "bias": normal(9)})
    assert [type(kernel).__name__ for kernel in kernels] == ["Negate", "Dense"]
