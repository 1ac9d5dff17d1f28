import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, mutually_broadcastable_shapes

import tapeloom as tl
from support import assert_gradients_match_differences, chain, normal
from support.training import assert_close

SHAPES = array_shapes(min_dims=1, max_dims=3, max_side=4)


def check(layer, shapes, formula):
    inputs = [tl.Input(f"x{index}", shape) for index, shape in enumerate(shapes)]
    arrays = {x.name: normal(*x.shape, seed=at, dtype="float64") for at, x in enumerate(inputs)}
    model = tl.Model(inputs, layer(*inputs), dtype="float64")
    assert_close(model.predict(arrays), formula(list(arrays.values())))
    assert_gradients_match_differences(model, arrays, probes=2)


@given(mutually_broadcastable_shapes(num_shapes=3, min_dims=1, max_dims=3, max_side=3))
def test_add(shapes):
    check(tl.layers.Add(), shapes.input_shapes, sum)


@given(SHAPES, st.lists(st.integers(1, 3), min_size=1, max_size=3), st.data())
def test_concatenate(shape, sizes, data):
    axis = data.draw(st.integers(-len(shape), len(shape) - 1))
    at = axis % len(shape)
    shapes = [(*shape[:at], size, *shape[at + 1 :]) for size in sizes]
    check(tl.layers.Concatenate(axis), shapes, lambda arrays: np.concatenate(arrays, axis))


@given(SHAPES)
def test_flatten(shape):
    check(tl.layers.Flatten(), [shape], lambda arrays: arrays[0].reshape(shape[0], -1))


@pytest.mark.parametrize("layer", [tl.layers.Add(), tl.layers.Concatenate(0)])
def test_shapes_that_cannot_be_joined_are_named(layer):
    with pytest.raises(tl.UsageError, match=r"\(2, 3\).*\(2, 4\)"):
        layer(tl.Input("a", (2, 3)), tl.Input("b", (2, 4)))


@given(shape=SHAPES, vocabulary=st.integers(1, 5), width=st.integers(1, 4))
def test_embedding(shape, vocabulary, width, backend):
    layer = tl.layers.Embedding(vocabulary, width)
    model = chain(shape, layer, input_dtype="int64", dtype="float64", backend=backend)
    ids = np.random.default_rng(0).integers(vocabulary, size=shape, dtype="uint8")
    assert_close(model.predict(ids), model.parameters["l0.weight"][ids])
    assert_gradients_match_differences(model, ids, probes=2)


@pytest.mark.parametrize("bad", [-1, 5, 2**40])
@pytest.mark.parametrize("after", [tl.layers.Dense(2), tl.layers.LSTM(2)], ids=["dense", "lstm"])
def test_a_token_id_out_of_range_is_an_error(bad, after, backend):
    layers = tl.layers.Embedding(5, 3), after
    model = chain(("batch", "time"), *layers, input_dtype="int64", backend=backend)
    ids = np.array([[0, bad]])
    for action in (
        lambda: model.predict(ids),
        lambda: model.stream().step(ids[:, 1]),
        lambda: tl.Trainer(model, "mse").step(ids, normal(1, 2, 2)),
    ):
        with pytest.raises(tl.UsageError, match=f"ids from 0 to 4, but got {bad}"):
            action()


def test_fractional_ids_are_an_error():
    model = chain(("batch",), tl.layers.Embedding(5, 3), input_dtype="int64")
    with pytest.raises(tl.UsageError, match="expects int64, but got float64"):
        model.predict(np.array([1.5]))


def test_dropout_acts_only_in_training_and_keeps_the_mean(backend):
    model = chain(("batch", 100), tl.layers.Dropout(0.2), backend=backend)
    ones, tape = np.ones((100, 100), "float32"), model.tape()
    first, second = tape.forward(ones), tape.forward(ones)
    assert np.unique(first).tolist() == [0, 1.25]
    assert first.mean() == pytest.approx(1, abs=0.02)
    assert (first != second).any()
    assert_close(tape.backward(ones).inputs["x"], second)
    assert_close(model.predict(ones), ones)


@given(SHAPES)
def test_dropout_gradients(shape):
    model = chain(shape, tl.layers.Dropout(0.4), dtype="float64")
    assert_gradients_match_differences(model, normal(*shape, dtype="float64"), probes=2)


def test_dropout_refuses_ids_and_a_rate_of_one():
    with pytest.raises(tl.UsageError, match="expects floats"):
        tl.layers.Dropout()(tl.Input("ids", ("batch",), "int64"))
    with pytest.raises(tl.UsageError, match="below 1"):
        tl.layers.Dropout(1)


def test_narrow_ids_reach_the_right_rows_of_a_wide_embedding(backend):
    model = chain(("batch",), tl.layers.Embedding(200, 300), input_dtype="uint8", backend=backend)
    tape, expected = model.tape(), np.zeros((200, 300))
    tape.forward(np.array([199, 3, 199], "uint8"))
    expected[3], expected[199] = 1, 2
    assert_close(tape.backward(np.ones((3, 300))).parameters["l0.weight"], expected, 0)


@pytest.mark.parametrize("axes", [1, (-1, 2)])
def test_dropout_has_one_mask_along_shared_axes(axes, backend):
    layer = tl.layers.Dropout(0.75, shared_axes=axes)
    tape = chain(("batch", 5, 4, 3), layer, backend=backend).tape()
    ones = np.ones((200, 5, 4, 3), "float32")
    found = tape.forward(ones)
    assert set(np.unique(found)) == {0, 4}
    assert found.mean() == pytest.approx(1, abs=0.2)
    varying = [bool(np.ptp(found, axis=axis).any()) for axis in range(4)]
    assert varying == [axis not in np.mod(axes, 4).reshape(-1) for axis in range(4)]
    np.testing.assert_array_equal(tape.backward(ones).inputs["x"], found)


def test_dropout_refuses_an_axis_that_is_not_there():
    with pytest.raises(tl.UsageError, match="distinct axes"):
        chain(("batch", 5), tl.layers.Dropout(shared_axes=2))


def test_a_gaussian_sample_has_the_given_moments_and_their_gradients(backend):
    x, spread = tl.Input("x", ("batch", 2)), tl.Parameter((2,), np.log([4, 0.25]), name="spread")
    model = tl.Model(x, tl.layers.GaussianSample()(x, spread), backend=backend)
    mean, tape = np.tile(np.float32([1, -3]), (20000, 1)), model.tape()
    sample = tape.forward(mean)
    np.testing.assert_allclose([sample.mean(0), sample.std(0)], [[1, -3], [2, 0.5]], atol=0.05)
    gradients = tape.backward(sample - mean)
    np.testing.assert_allclose(gradients.inputs["x"], sample - mean)
    expected = ((sample - mean) ** 2).sum(0) / 2
    np.testing.assert_allclose(gradients.parameters["spread"], expected, rtol=1e-3)
    np.testing.assert_array_equal(model.predict(mean), mean)
