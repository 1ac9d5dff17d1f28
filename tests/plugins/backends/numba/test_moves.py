"""Composed moves against the layers run one by one."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tapeloom as tl
from support import normal

pytest.importorskip("numba")

layers = tl.layers


def constant(value):
    return layers.Constant(np.array(value))()


def drawn_move(draw, x):
    axis = draw(st.integers(0, len(x.shape) - 1))
    size, kind = x.shape[axis], draw(st.integers(0, 8))
    places = st.integers(-size, size - 1)
    if kind == 0:
        return [layers.Transpose(tuple(draw(st.permutations(range(len(x.shape))))))(x)]
    if kind == 1:
        step = draw(st.sampled_from([1, 2, -1]))
        return [layers.Slice((draw(places),), None, (axis,), (step,))(x)]
    if kind == 2 and size > 1:
        first = draw(st.integers(1, size - 1))
        parts = layers.Split((first, size - first), axis)(x)
        return [*parts, layers.Concatenate(axis)(*draw(st.permutations(parts)))]
    if kind == 3:
        return [layers.Concatenate(axis)(x, layers.Activation("tanh")(x), x)]
    if kind == 4:
        mode = draw(st.sampled_from(["constant", "edge", "reflect", "wrap"]))
        return [layers.Pad((draw(st.integers(0, 3)), 2), (axis,), mode)(x)]
    if kind == 5:
        return [layers.Gather(axis)(x, constant(draw(st.lists(places, min_size=1, max_size=4))))]
    if kind == 6:
        updates = layers.Activation("tanh")(layers.Slice((-1,))(x))
        return [layers.ScatterND()(x, constant([[0]]), updates)]
    if kind == 7 and len(x.shape) < 5:
        return [layers.Expand((*x.shape, 2))(layers.Unsqueeze((-1,))(x))]
    return [layers.Reshape((size, -1))(x)]


@settings(max_examples=120)
@given(st.lists(st.integers(1, 11), min_size=1, max_size=3), st.data())
def test_any_moves(agree, shape, data):
    values = [x := tl.Input("x", tuple(shape))]
    for _ in range(data.draw(st.integers(1, 6))):
        values += drawn_move(data.draw, data.draw(st.sampled_from(values[::-1])))
    kept = [value for value in values[1:-1] if data.draw(st.booleans())] + values[-1:]
    outputs = {f"y{at}": value for at, value in enumerate(kept)}
    array = normal(*shape)
    array.flat[0] = data.draw(st.sampled_from([1, 1, np.nan]))
    agree(tl.Model(x, outputs, backend="numba"), array)


def test_moves_that_undo_each_other_cost_nothing(agree):
    x = tl.Input("x", (6, 5))
    swapped = layers.Concatenate(0)(*layers.Split((2, 4), 0)(x)[::-1])
    restored = layers.Concatenate(0)(*layers.Split((4, 2), 0)(swapped)[::-1])
    model = tl.Model(x, layers.Dense(3)(restored), backend="numba")
    assert [type(layer).__name__ for layer in agree(model, normal(6, 5))] == ["Dense"]


def test_a_gradient_stops_between_moves():
    x = tl.Input("x", (4, 3))
    left, right = layers.Split(2)(layers.Dense(6)(x, name="dense"))
    y = layers.Concatenate()(layers.Identity()(left, name="stop"), right)
    trainer = tl.Trainer(tl.Model(x, y, backend="numba"), "mse", plan=tl.Plan(stop_gradient="stop"))
    gradient = trainer.gradients(normal(4, 3), normal(4, 6))[1]["dense.bias"]
    assert not gradient[:3].any() and gradient[3:].all()


def test_a_constant_index_out_of_range_is_refused():
    x = tl.Input("x", ("batch", "time"))
    model = tl.Model(x, layers.Gather(1)(x, constant([0, 3]), name="pick"), backend="numba")
    with pytest.raises(tl.UsageError, match=r"pick \(Gather\) expects indices from -3 to 2"):
        model.predict(normal(2, 3))


def test_a_scatter_beside_a_narrow_recurrence_stays_a_move(agree):
    x, cache = tl.Input("x", (1, 3, 2)), tl.Input("cache", (5, 3, 4))
    y = layers.ScatterND()(cache, constant([[1]]), layers.GRU(4)(x))
    model = tl.Model([x, cache], y, backend="numba")
    arrays = {"x": normal(1, 3, 2), "cache": normal(5, 3, 4)}
    agree(model, arrays)
    assert "ScatterND" in str(model.profile(arrays))
