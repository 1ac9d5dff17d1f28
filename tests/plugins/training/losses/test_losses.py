import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes

import tapeloom as tl
from support import normal
from support.training import assert_close
from support.training import loss_and_gradient as measure

L = tl.losses


def probabilities(shape):
    positive = np.exp(normal(*shape, seed=2, dtype="float64"))
    return positive / positive.sum(axis=-1, keepdims=True)


def ids(shape):
    return np.random.default_rng(2).integers(shape[-1], size=shape[:-1])


def reals(shape):
    return 2 * normal(*shape, seed=2, dtype="float64")


CASES = {
    "ids": (L.CrossEntropy, ids, "cross_entropy"),
    "probabilities": (L.CrossEntropy, probabilities, "cross_entropy"),
    "binary": (L.BinaryCrossEntropy, probabilities, "binary_cross_entropy_with_logits"),
    "mse": (L.MSE, reals, "mse_loss"),
    "mae": (L.MAE, reals, "l1_loss"),
    "huber": (L.Huber, reals, "huber_loss"),
}
each_loss = pytest.mark.parametrize(("loss", "make", "peer"), CASES.values(), ids=CASES)


@each_loss
@settings(max_examples=8)
@given(
    leading=array_shapes(max_dims=2, max_side=4),
    width=st.integers(2, 5),
    reduction=st.sampled_from(["mean", "sum"]),
    weighted=st.booleans(),
)
def test_gradients(loss, make, peer, leading, width, reduction, weighted, backend):
    shape, loss = (*leading, width), loss(reduction=reduction, scale=0.7)
    prediction, direction = (normal(*shape, seed=seed, dtype="float64") for seed in (0, 1))
    weighting = (
        {"weights": reals(leading[:1]) ** 2, "mask": reals(leading) > -1} if weighted else {}
    )
    (_, gradient), (above, _), (below, _) = (
        measure(loss, prediction + step * direction, make(shape), backend, **weighting)
        for step in (0, 1e-6, -1e-6)
    )
    assert (gradient * direction).sum() == pytest.approx((above - below) / 2e-6, rel=1e-5, abs=1e-7)


@each_loss
@pytest.mark.parametrize("reduction", ["mean", "sum"])
@pytest.mark.parametrize("size", [1, 1000])
def test_values_are_pytorchs_even_for_huge_logits(
    loss, make, peer, reduction, size, backend, torch
):
    prediction, target = size * normal(6, 4, dtype="float64"), make((6, 4))
    theirs = torch.tensor(prediction, requires_grad=True)
    expected = getattr(torch.nn.functional, peer)(theirs, torch.tensor(target), reduction=reduction)
    expected.backward()
    value, gradient = measure(loss(reduction=reduction), prediction, target, backend)
    assert value == pytest.approx(expected.item(), rel=1e-10)
    assert_close(gradient, theirs.grad.numpy())


@each_loss
def test_masked_items_count_for_nothing_whatever_they_hold(loss, make, peer, backend):
    prediction, target = normal(3, 4, 5, dtype="float64"), make((3, 4, 5))
    mask = np.arange(4) < np.array([[4], [0], [2]])
    expected, expected_gradient = measure(loss(), prediction[mask], target[mask], backend)
    prediction[~mask], target[~mask] = np.nan, np.nan if target.dtype.kind == "f" else -100
    value, gradient = measure(loss(), prediction, target, backend, mask=mask)
    assert value == pytest.approx(expected)
    assert_close(gradient[mask], expected_gradient)
    assert not gradient[~mask].any()
    value, gradient = measure(loss(), prediction, target, backend, mask=np.zeros(3, bool))
    assert (value, gradient.any()) == (0, False)


@each_loss
def test_a_sample_weight_is_a_number_of_repeats(loss, make, peer, backend):
    prediction, target, counts = normal(3, 4, dtype="float64"), make((3, 4)), np.array([2, 0, 3])
    repeated = (np.repeat(array, counts, axis=0) for array in (prediction, target))
    value, _ = measure(loss(), prediction, target, backend, weights=counts)
    assert value == pytest.approx(measure(loss(), *repeated, backend)[0])


def test_class_weights_are_pytorchs(backend, torch):
    logits, labels, weights = normal(9, 3, dtype="float64"), ids((9, 3)), [0.2, 1.0, 5.0]
    theirs = torch.tensor(logits, requires_grad=True)
    expected = torch.nn.functional.cross_entropy(
        theirs, torch.tensor(labels), torch.tensor(weights, dtype=torch.float64)
    )
    expected.backward()
    for target in (labels, np.eye(3)[labels], np.eye(3, dtype=int)[labels], labels[:, None]):
        value, gradient = measure(L.CrossEntropy(weights), logits, target, backend)
        assert value == pytest.approx(expected.item())
        assert_close(gradient, theirs.grad.numpy())


@pytest.mark.parametrize("make", [ids, probabilities])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_label_smoothing_is_pytorchs(make, dtype, backend, torch):
    logits, target = normal(9, 4, dtype=dtype), make((9, 4))
    theirs = torch.tensor(logits, dtype=torch.float64, requires_grad=True)
    expected = torch.nn.functional.cross_entropy(theirs, torch.tensor(target), label_smoothing=0.2)
    expected.backward()
    value, gradient = measure(L.CrossEntropy(label_smoothing=0.2), logits, target, backend)
    assert value == pytest.approx(expected.item())
    np.testing.assert_allclose(gradient, theirs.grad.numpy(), atol=1e-7)


def test_binary_label_smoothing_moves_targets_toward_a_half(backend):
    logits, labels = normal(9, dtype="float64"), np.arange(9) % 3 == 0
    found = measure(L.BinaryCrossEntropy(label_smoothing=0.2), logits, labels, backend)
    expected = measure("binary_cross_entropy", logits, np.where(labels, 0.9, 0.1), backend)
    assert_close(dict(enumerate(found)), dict(enumerate(expected)))


def test_binary_class_weights_are_sample_weights_by_label(backend):
    logits, labels = normal(9, dtype="float64"), np.arange(9) % 3 == 0
    found = measure(L.BinaryCrossEntropy((1, 4)), logits, labels, backend)
    expected = measure("binary_cross_entropy", logits, labels, backend, weights=1 + 3 * labels)
    assert_close(dict(enumerate(found)), dict(enumerate(expected)))


@pytest.mark.parametrize("loss", ["mse", "mae", "huber", "binary_cross_entropy"])
def test_a_column_never_broadcasts_against_a_row(loss, backend):
    prediction, target = normal(5, dtype="float64"), np.linspace(0, 1, 5)
    expected, _ = measure(loss, prediction, target, backend)
    assert measure(loss, prediction[:, None], target, backend)[0] == pytest.approx(expected)
    assert measure(loss, prediction, target[:, None], backend)[0] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("loss", "target", "weighting", "message"),
    [
        ("cross_entropy", [0, 1, 3], {}, "ids from 0 to 2, but got 3"),
        ("cross_entropy", [0, -1, 2], {}, "ids from 0 to 2, but got -1"),
        ("cross_entropy", [0, 1, 3], {"mask": [0, 1, 1]}, "ids from 0 to 2, but got 3"),
        ("cross_entropy", [0.0, 1.5, 2.0], {}, "integer class ids"),
        ("cross_entropy", -np.eye(3), {}, "expects probabilities"),
        (L.CrossEntropy([1, 2]), [0, 1, 2], {}, "2 class weights for 3 classes"),
        ("binary_cross_entropy", 2 * np.eye(3), {}, "from 0 to 1, but got 2"),
        ("mse", np.ones(3), {}, r"shape \(3, 3\), but got \(3,\)"),
        ("mse", np.ones((3, 1)), {}, r"shape \(3, 3\), but got \(3, 1\)"),
        ("mse", np.eye(3), {"weights": [1, -1, 1]}, "0 or more"),
        ("mse", np.eye(3), {"weights": [1, np.nan, 1]}, "0 or more"),
        ("mse", np.eye(3), {"mask": [1, 1]}, "a mask of shape"),
    ],
)
def test_bad_targets_and_weights_are_errors(loss, target, weighting, message, backend):
    with pytest.raises(tl.UsageError, match=message):
        measure(loss, normal(3, 3), target, backend, **weighting)


def test_one_logit_is_not_silently_a_loss_of_zero():
    with pytest.raises(tl.UsageError, match="use binary_cross_entropy"):
        measure("cross_entropy", normal(3, 1), [0, 0, 0])
