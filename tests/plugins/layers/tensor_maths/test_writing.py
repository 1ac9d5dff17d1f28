"""Assignment, on tensors and in traced code, beside NumPy and finite differences."""

import attrs
import numpy as np
import pytest

import tapeloom as tl
from support import assert_gradients_match_differences, normal

AT = np.array([4, 0, -2])


def rows_of(b):
    return np.arange(np.size(b, 0), like=b)


def column(b, x, at):
    b[:, 2] = x[:, 0] * 2
    b[:, ::-2] *= x[:, :3]
    b[:, -1] += 1
    b[:, [3, 0, 3]] = x[:, 1:4]


def each_row(b, x, at):
    b[rows_of(b), at] = x[:, 1] ** 2
    b[rows_of(b), (at + 1) % 5] += x[:, 2]


def several_in_each_row(b, x, at):
    b[rows_of(b)[:, None], np.stack([at, at % 2, at], 1)] = x[:, :3]


def along_an_axis(b, x, at):
    np.put_along_axis(b, at[:, None], x[:, :1] * 3, 1)
    np.put_along_axis(b, at[:, None] % 2, 7.0, 1)


def as_many_as_there_are_rows(b, x, at):
    b[at % 2, at] = x[:, 0]
    b[:, at % 2] = x[:, 1]


def by_a_traced_number(b, x, at):
    b[1:, at[0]] = x[1:, 0]
    b[at[1], None, 1:3] = x[0, :2]


def by_a_mask(b, x, at):
    b[x > 0] = 0.5
    b[...] += x
    np.multiply(b, x, out=b)


def by_a_mask_on_some_axes(b, x, at):
    b[at > 0, 1] = 2
    b[1:, x[0] > 0] = x[0, 0]
    b[..., at < 0, 3:] = 3


def through_new_arrays(b, x, at):
    total = same = np.zeros_like(x)
    total += x / x.size
    b[...] = same * np.ones((np.size(x, 0), 1), like=x)
    b[...] += np.pad(x, ((0, np.size(x, 0) % 2), (0, 0)), "edge").sum(0)


def through_views(b, x, at):
    before, turned, windows = b[:, 1] * 1, b.T, np.lib.stride_tricks.sliding_window_view(b, 2, 1)
    first, fixed = b[:, 1], b[:, 1].astype(b.dtype)
    turned[1] = x[:, 4]
    first += 1
    b[0][3] = 9
    b[:, 0] = before + first + fixed + windows[:, 1].sum(1)
    b[:, 1:] = b[:, :-1]


WRITES = [
    column,
    each_row,
    several_in_each_row,
    along_an_axis,
    as_many_as_there_are_rows,
    by_a_traced_number,
    by_a_mask,
    by_a_mask_on_some_axes,
    through_new_arrays,
    through_views,
]


def written(write, x, at):
    b = np.sin(x).copy()
    write(b, x, at)
    return b


@attrs.frozen
class Writing(tl.Layer):
    write: object

    def output(self, x, at):
        return x

    def forward(self, call):
        call.output[...] = written(self.write, *call.inputs)


@pytest.mark.parametrize("is_traced", [False, True])
@pytest.mark.parametrize("write", WRITES)
def test_writes_have_numpys_values_and_their_gradients(write, is_traced):
    x, at = tl.Input("x", ("batch", 5)), tl.Input("at", ("batch",), "int64")
    y = Writing(write)(x, at) if is_traced else written(write, x, at)
    model = tl.Model([x, at], y, dtype="float64", backend="numpy")
    given = {"x": normal(3, 5, dtype="float64"), "at": AT}
    np.testing.assert_allclose(model.predict(given), written(write, *given.values()), 1e-12)
    assert_gradients_match_differences(model, given)


@pytest.mark.parametrize("write", WRITES)
def test_writes_are_exported(write, tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    x, at = tl.Input("x", ("batch", 5)), tl.Input("at", ("batch",), "int64")
    tl.save(tl.Model([x, at], written(write, x, at), backend="numpy"), tmp_path / "model.onnx")
    given = {"x": normal(3, 5), "at": AT}
    (found,) = runtime.InferenceSession(tmp_path / "model.onnx").run(None, given)
    np.testing.assert_allclose(found, written(write, *given.values()), 1e-5, 1e-6)


def test_an_index_out_of_range_is_an_error():
    x, at = tl.Input("x", ("batch", 5)), tl.Input("at", ("batch",), "int64")
    model = tl.Model([x, at], written(each_row, x, at), backend="numpy")
    with pytest.raises(tl.UsageError, match="from -5 to 4, but got 5"):
        model.predict({"x": normal(2, 5), "at": np.array([1, 5])})


def test_a_layer_keeps_the_value_that_it_was_called_on():
    x, array = tl.Input("x", ("batch", 2)), normal(3, 2)
    b = x * 2
    before = tl.layers.Activation("tanh")(b)
    b[:, 0] = 0
    found = tl.Model(x, np.stack([before, b]), backend="numpy").predict(array)
    np.testing.assert_allclose(found, [np.tanh(array * 2), array * [0, 2]], 1e-6)


def test_adding_to_a_plain_tensor_gives_a_new_one():
    skip = h = tl.Input("x", ("batch", 2)) * 2
    h += 1
    assert h is not skip


def test_complex_tensors_can_be_assigned_to():
    def function(x):
        z = np.zeros_like(x * 1j)
        z[:, 0] = x[:, 1] + 2j
        z[:, 1] += z[:, 0] * 1j
        return np.stack([z.real, z.imag])

    x, array = tl.Input("x", ("batch", 2)), normal(3, 2)
    np.testing.assert_allclose(tl.Model(x, function(x)).predict(array), function(array), 1e-6)


def test_what_cannot_change_says_so():
    x = tl.Input("x", ("batch", "time", 2))
    outside = x[:, 0] * 2
    for target in (x, x[:, 0], tl.Parameter((2, 2))):
        with pytest.raises(tl.UsageError, match=r"x\.copy\(\)"):
            target[0] = 1
    with pytest.raises(tl.UsageError, match="read-only"):
        np.broadcast_to(outside[0], (3, 2))[0] = 1
    with pytest.raises(tl.UsageError, match=r"np\.size\(x, 0\)"):
        len(x)
    for choose in (lambda state: state, lambda state: state.T, lambda state: outside):

        def step(state, now, choose=choose):
            choose(state)[0] = 1
            return state, now

        with pytest.raises(tl.UsageError, match=r"test_writing\.py, line .*x\.copy\(\)"):
            tl.scan(step, np.zeros(2), x)
