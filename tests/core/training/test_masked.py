"""A masked array's mask is never dropped."""

import numpy as np
import pytest

import tapeloom as tl
from support import chain, normal

X, KEPT = normal(6, 3), np.array([True, False, True, True, False, True])
IDS = np.arange(6) % 2


@pytest.mark.parametrize(
    ("loss", "units", "target"),
    [
        ("mse", 1, normal(6)),
        ("mse", 2, normal(6, 2)),
        ("cross_entropy", 2, IDS),
        ("cross_entropy", 2, IDS[:, None]),
        ("cross_entropy", 2, np.eye(2)[IDS]),
        (lambda y, t: ((y - t) ** 2).sum(-1), 2, normal(6, 2)),
    ],
)
def test_masked_targets_count_for_nothing(loss, units, target, backend):
    trainer = tl.Trainer(chain(("batch", 3), tl.layers.Dense(units), backend=backend), loss)
    masked = np.ma.array(target.copy())
    masked[~KEPT] = -9999
    masked[~KEPT] = np.ma.masked
    expected, gradients = trainer.gradients(X[KEPT], target[KEPT])
    for given in (masked, list(masked)):
        value, found = trainer.gradients(X, given if given is masked or target.ndim > 1 else masked)
        assert value == pytest.approx(expected)
        np.testing.assert_allclose(found["l0.weight"], gradients["l0.weight"], atol=1e-6)
    assert trainer.evaluate((X, masked), batch_size=4)["loss"] == pytest.approx(expected)
    both = KEPT & (np.arange(6) > 0)
    assert trainer.gradients(X, masked, mask=np.arange(6) > 0)[0] == pytest.approx(
        trainer.gradients(X[both], target[both])[0]
    )


def test_single_elements_of_a_target_can_be_masked():
    trainer = tl.Trainer(chain(("batch", 3), tl.layers.Dense(2)), "mse", metrics=["mae"])
    target = np.ma.masked_less(normal(6, 2), 0)
    errors = trainer.model.predict(X) - target
    assert trainer.evaluate((X, target)) == pytest.approx(
        {"loss": (errors**2).mean(), "mae": abs(errors).mean()}
    )


def test_masked_inputs_are_refused_with_advice():
    model, x = chain(("batch", 3), tl.layers.Dense(3)), np.ma.masked_less(X, 0)
    trainer = tl.Trainer(model, "mse")
    for action in (
        model.predict,
        lambda x: trainer.step(x, X),
        lambda x: trainer.fit((x, X), max_epochs=1),
    ):
        for given in (x, list(x)):
            with pytest.raises(tl.UsageError, match=r"masked elements.*filled"):
                action(given)
    np.testing.assert_array_equal(model.predict(np.ma.array(X)), model.predict(X))


def test_nullable_columns():
    pandas = pytest.importorskip("pandas")
    model = chain(("batch", 3), tl.layers.Dense(3))
    frame = pandas.DataFrame({"a": [1, 2], "b": [0.5, 1.5], "c": [True, False]})
    np.testing.assert_array_equal(
        model.predict(frame.convert_dtypes()), model.predict(frame.to_numpy(float))
    )
