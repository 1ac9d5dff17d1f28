import numpy as np
import pytest

import tapeloom as tl
from support import normal
from support.operations import applied, assert_computes

layers = tl.layers
X = normal(2, 3, 4, dtype="float64")


@pytest.mark.parametrize(
    ("layer", "others", "expected"),
    [
        (layers.Reshape((0, -1, 2)), [], X.reshape(2, 6, 2)),
        (layers.Reshape(), [[4, -1]], X.reshape(4, 6)),
        (layers.Unsqueeze((0, -1)), [], X[None, ..., None]),
        (layers.Unsqueeze(), [[1]], X[:, None]),
        (layers.Squeeze(), [], X),
        (layers.Transpose((2, 0, 1)), [], X.transpose(2, 0, 1)),
        (layers.Transpose(), [], X.T),
        (layers.Expand((5, 1, 1, 1)), [], np.broadcast_to(X, (5, 2, 3, 4))),
        (layers.Slice(1, 3, axes=-1), [], X[..., 1:3]),
        (layers.Slice(steps=-1, axes=1), [], X[:, ::-1]),
        (layers.Slice(), [[0, -1], [1, -(2**63)], None, [1, -2]], X[:1, ::-2]),
        (layers.Split(2, axis=1), [], [X[:, :2], X[:, 2:]]),
        (layers.Split(), [[1, 3]], [X[..., :1], X[..., 1:]]),
        (layers.Gather(1), [[[0, -1], [2, 1]]], X[:, [[0, -1], [2, 1]]]),
        (layers.Gather(-1), [2], X[..., 2]),
        (layers.Shape(1), [], np.array([3, 4])),
        (layers.Pad((1, -1), axes=1), [], np.pad(X[:, :2], [(0, 0), (1, 0), (0, 0)])),
        (layers.Pad(), [[1] * 6, None, 0.5], np.pad(X, 1, constant_values=0.5)),
        *[
            (layers.Pad((0, 2, 1, 1, 4, 2), mode=m), [], np.pad(X, [(0, 1), (2, 4), (1, 2)], m))
            for m in ("edge", "reflect", "wrap")
        ],
    ],
)
def test_layers_follow_numpy(layer, others, expected, backend):
    assert_computes(layer, [X, *others], expected, backend)


@pytest.mark.parametrize("reduction", [None, "add"])
def test_scatter(reduction):
    updates, expected = normal(2, 4, seed=1, dtype="float64"), X.copy()
    expected[[0, 1], [2, 0]] = updates + (X[[0, 1], [2, 0]] if reduction else 0)
    assert_computes(layers.ScatterND(reduction), [X, [[0, -1], [1, 0]], updates], expected)


def test_sizes_can_be_computed_from_shapes():
    x = tl.Input("x", ("batch", "time"))
    zero, one = layers.Constant(0)(), layers.Constant(1)()
    positions = layers.Range()(zero, layers.Gather()(layers.Shape()(x), one), one)
    model = tl.Model(x, layers.Multiply()(x, positions))
    for time in (3, 5):
        assert model.predict(np.ones((1, time))).tolist() == [list(range(time))]


@pytest.mark.parametrize("index", [3, -4])
def test_indices_out_of_range_are_errors(index, backend):
    for layer, others in [
        (layers.Gather(1), [[index]]),
        (layers.ScatterND(), [[[0, index]], X[0, :1]]),
    ]:
        model, inputs = applied(layer, X, *others, backend=backend)
        with pytest.raises(tl.UsageError, match=f"from -3 to 2, but got {index}"):
            model.predict(inputs)


@pytest.mark.parametrize(
    ("layer", "others", "message"),
    [
        (layers.Reshape((5, -1)), [], "cannot arrange"),
        (layers.Reshape((-1, -1)), [], "cannot arrange"),
        (layers.Reshape(), [], "needs its shape"),
        (layers.Reshape((24,)), [[24]], "both as a setting and as an input"),
        (layers.Squeeze(0), [], "expects size 1"),
        (layers.Transpose((0, 1)), [], "every axis"),
        (layers.Unsqueeze(5), [], "distinct axes"),
        (layers.Slice((0, 0), 1), [], "as many starts"),
        (layers.Split((1, 1)), [], "cannot cut"),
        (layers.Pad((1, 1)), [], "two pads"),
        (layers.Gather(), [[0.5]], "integer indices"),
    ],
)
def test_mistakes_are_explained(layer, others, message):
    with pytest.raises(tl.UsageError, match=message):
        applied(layer, X, *others)


def test_constants_compare_by_contents():
    assert len({layers.Constant([1, 2]), layers.Constant([1, 2]), layers.Constant([1.0, 2])}) == 2
    with pytest.raises(tl.UsageError, match="number or an array"):
        layers.Constant("text")
