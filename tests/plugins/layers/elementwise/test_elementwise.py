import math

import numpy as np
import pytest

import tapeloom as tl
from support import assert_gradients_match_differences, chain, normal
from support.operations import applied, assert_computes

layers = tl.layers


def draw(shape, seed=0):
    return normal(*shape, seed=seed, dtype="float64")


@pytest.mark.parametrize(
    "shapes", [((2, 3), (2, 3)), ((4, 1, 3), (2, 1)), ((), (3,)), ((3,), (1, 3)), ((), ())]
)
@pytest.mark.parametrize(
    ("layer", "reference"),
    [
        (layers.Subtract(), np.subtract),
        (layers.Multiply(), np.multiply),
        (layers.Divide(), np.divide),
        (layers.Power(), np.power),
        (layers.Remainder(), np.remainder),
        (layers.Remainder(truncated=True), np.fmod),
        (layers.Maximum(), np.maximum),
        (layers.Minimum(), np.minimum),
        (layers.Equal(), np.equal),
        (layers.Greater(), np.greater),
        (layers.GreaterOrEqual(), np.greater_equal),
        (layers.Less(), np.less),
        (layers.LessOrEqual(), np.less_equal),
    ],
)
def test_functions_of_two_broadcast(layer, reference, shapes):
    a, b = abs(draw(shapes[0])) + 0.5, draw(shapes[1], seed=3)
    assert_computes(layer, [a, b], reference(a, b))


@pytest.mark.parametrize(
    ("layer", "reference"),
    [
        (layers.Abs(), np.abs),
        (layers.Negate(), np.negative),
        (layers.Reciprocal(), np.reciprocal),
        (layers.Sqrt(), np.sqrt),
        (layers.Exp(), np.exp),
        (layers.Log(), np.log),
        (layers.Sin(), np.sin),
        (layers.Cos(), np.cos),
        (layers.Erf(), np.vectorize(math.erf)),
        (layers.Floor(), np.floor),
        (layers.Ceil(), np.ceil),
        (layers.IsNaN(), np.isnan),
        (layers.Clip(-0.5, 0.3), lambda x: np.clip(x, -0.5, 0.3)),
        (layers.Clip(maximum=0.3), lambda x: np.minimum(x, 0.3)),
        (layers.Cast("int32"), lambda x: x.astype("int32")),
        (layers.PReLU((3, 1)), lambda x: np.where(x > 0, x, x / 4)),
    ],
)
def test_functions_of_one(layer, reference, backend):
    x = draw((2, 3, 4))
    x = abs(x) if isinstance(layer, layers.Sqrt | layers.Log) else x
    assert_computes(layer, [x], reference(x), backend)


@pytest.mark.parametrize("name", ["elu", "hard_sigmoid", "hard_swish"])
def test_activations_match_pytorch(name, torch, backend):
    x = 3 * draw((5, 8))
    reference = getattr(torch.nn.functional, name.replace("_", ""))
    assert_computes(layers.Activation(name), [x], reference(torch.tensor(x)).numpy(), backend)


@pytest.mark.parametrize(
    "shapes",
    [
        ((3, 4), (4, 2)),
        ((5, 3, 4), (4, 2)),
        ((3, 4), (5, 4, 2)),
        ((2, 1, 3, 4), (5, 4, 2)),
        ((4,), (5, 4, 2)),
        ((5, 3, 4), (4,)),
        ((4,), (4,)),
    ],
)
def test_matmul_follows_numpy(shapes):
    a, b = draw(shapes[0]), draw(shapes[1], seed=1)
    assert_computes(layers.MatMul(), [a, b], a @ b)


def test_where_and_logic():
    first, second = draw((3, 1)) > 0, draw((4,), seed=3) > 0
    a, b = draw((2, 1, 4)), draw(())
    assert_computes(layers.Where(), [first, a, b], np.where(first, a, b))
    assert_computes(layers.And(), [first, second], first & second)
    assert_computes(layers.Or(), [first, second], first | second)
    assert_computes(layers.Not(), [first], ~first)


def test_integers_divide_toward_zero_and_never_by_zero():
    assert_computes(layers.Divide(), [[7, -7, 7, -7], [2, 2, -2, -2]], np.array([3, -3, -3, 3]))
    model, inputs = applied(layers.Divide(), [1], [0])
    with pytest.raises(tl.UsageError, match="by zero"):
        model.predict(inputs)


def test_numbers_stand_for_inputs_and_free_axes_keep_their_names():
    x = tl.Input("x", ("batch", 3))
    y = layers.Subtract()(1, layers.Multiply()(layers.Power()(x, 2), 0.5))
    assert y.shape == ("batch", 3)
    found = tl.Model(x, y).predict(normal(2, 3))
    np.testing.assert_allclose(found, 1 - normal(2, 3) ** 2 / 2, rtol=1e-6, strict=True)


def test_one_value_can_be_both_operands():
    x = tl.Input("x", (2, 2), "float64")
    model = tl.Model(x, layers.MatMul()(y := layers.Multiply()(x, x), y))
    assert_gradients_match_differences(model, draw((2, 2)))


def test_shapes_that_do_not_broadcast_are_named():
    with pytest.raises(tl.UsageError, match=r"cannot broadcast the shapes \[\(2,\), \(3,\)\]"):
        applied(layers.Multiply(), draw((2,)), draw((3,)))


def test_rounding_has_a_slope_of_zero():
    model = chain(("batch", 2), layers.Dense(2), layers.Floor())
    _, gradients = tl.Trainer(model, loss="mse").gradients(normal(3, 2), normal(3, 2))
    assert not gradients["l0.weight"].any()
