"""What the importer concludes about free axes holds at all of their sizes."""

import numpy as np
import pytest

import tapeloom as tl
from support import normal
from support.onnx_files import assert_matches_runtime, runtime_outputs, write_model


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"


@pytest.mark.parametrize("size", [8, 9, 15])
def test_scales_that_are_computed_from_shapes_follow_them(path, size):
    text = """(float[N,1,H,W] x) => (float[N,1,H,W] y) {
        small = MaxPool<kernel_shape=[2,2], strides=[2,2]>(x)
        wanted = Shape(x)
        given = Shape(small)
        above = Cast<to=1>(wanted)
        below = Cast<to=1>(given)
        scales = Div(above, below)
        y = Resize<mode="nearest">(small, scales)
    }"""
    model = tl.load(write_model(path, text, opset=10), backend="numpy")
    assert_matches_runtime(model, path, {"x": normal(2, 1, size, size + 2)})


def test_maps_that_are_alike_on_small_images_are_resized_on_large_ones(path):
    text = """(float[N,1,H,W] x) => (float[N,1,P,Q] y) {
        fine = MaxPool<kernel_shape=[1,1], strides=[64,64]>(x)
        coarse = MaxPool<kernel_shape=[1,1], strides=[2,2]>(fine)
        sizes = Shape(fine)
        y = Resize<mode="linear">(coarse, , , sizes)
    }"""
    model = tl.load(write_model(path, text), backend="numpy")
    assert_matches_runtime(model, path, {"x": normal(2, 1, 256, 330)})


def test_a_batch_is_not_freed_if_its_size_matters_only_when_large(path):
    text = """(float[1,3] x) => (float[1,3] y) {
        rows = Shape<end=1>(x)
        dozens = Div(rows, twenty)
        shift = Cast<to=1>(dozens)
        y = Add(x, shift)
    }"""
    model = tl.load(write_model(path, text, twenty=np.int64([20])), backend="numpy")
    x = normal(45, 3)
    np.testing.assert_array_equal(model.predict(x), x)


def test_a_batch_is_freed_whatever_lengths_the_model_needs(path):
    text = """(float[1,1,T] x) => (float[1,2,U] y) { y = Conv<strides=[500]>(x, w) }"""
    model = tl.load(write_model(path, text, w=normal(2, 1, 2000) / 50), backend="numpy")
    assert (model.graph.inputs[0].shape[0], model.graph.one_at_a_time) == ("batch", False)
    x = normal(3, 1, 3000, seed=1)
    expected = np.concatenate([runtime_outputs(path, {"x": row[None]})["y"] for row in x])
    np.testing.assert_allclose(model.predict(x), expected, atol=1e-5)


@pytest.mark.parametrize("length", [1, 5, 100])
def test_a_rank_that_a_branch_decides_is_not_assumed(path, length):
    text = """(float[N,3,T] x) => (float y) {
        steps = Shape<start=2>(x)
        is_single = Equal(steps, one)
        z = If(is_single) <
            then_branch = a () => (float[N,3] p) { p = Squeeze(x, two) },
            else_branch = b () => (float[N,3,T] q) { q = Identity(x) }>
        shape = Shape(z)
        rank = Shape(shape)
        is_flat = Equal(rank, two)
        y = If(is_flat) <
            then_branch = c () => (float r) { r = ReduceMax<keepdims=0>(z) },
            else_branch = d () => (float s) { s = ReduceMin<keepdims=0>(z) }>
    }"""
    model = tl.load(write_model(path, text, one=np.int64([1]), two=np.int64([2])), backend="numpy")
    x = normal(2, 3, length)
    assert model.predict(x) == (x.max() if length == 1 else x.min())


def test_a_state_that_grows_only_from_the_second_step_is_not_taken_as_fixed(path):
    text = """(float[1] x) => (float y) {
        a, b, y = Loop(four, , x, x, zero) <body = step (
            int64 i, bool going, float[A] long, float[B] late, float total
        ) => (bool on, float[C] longer, float[D] later, float sum) {
            on = Identity(going)
            longer = Concat<axis=0>(long, x)
            later = Neg(long)
            size = Size(late)
            is_long = Greater(size, one)
            term = If(is_long) <
                then_branch = c () => (float r) { r = ReduceSum<keepdims=0>(late) },
                else_branch = d () => (float s) { s = Constant<value_float=100.0>() }>
            sum = Add(total, term)
        }>
    }"""
    stored = {"four": np.int64(4), "one": np.int64(1), "zero": np.float32(0)}
    model = tl.load(write_model(path, text, **stored), backend="numpy")
    assert model.predict(np.float32([2])) == 100 + 100 - 4 - 6


@pytest.mark.parametrize("equation", ["...ii, ...ij -> ...ij", "bii,bjk", "bij,bji->b"])
def test_einsum_holds_on_free_axes(path, equation):
    text = f'(float[N,T,T] x) => (float[] y) {{ y = Einsum<equation="{equation}">(x, x) }}'
    model, x = tl.load(write_model(path, text), backend="numpy"), normal(2, 3, 3)
    np.testing.assert_allclose(model.predict(x), np.einsum(equation, x, x), atol=1e-5)
