import math

import numpy as np
import pytest

import tapeloom as tl
from support import chain

LOGITS = np.log([[0.5, 0.3, 0.2], [0.1, 0.6, 0.3], [0.2, 0.1, 0.7], [0.25, 0.7, 0.05]])
LABELS = np.array([0, 2, 1, 1])


def evaluate(loss, metrics, prediction, *others):
    width = prediction.shape[-1]
    model = chain(("batch", width), tl.layers.Dense(width, bias=False), dtype="float64")
    model.parameters["l0.weight"] = np.eye(width)
    return tl.Trainer(model, loss, metrics=metrics).evaluate((prediction, *others), batch_size=3)


@pytest.mark.parametrize("target", [LABELS, LABELS[:, None], np.eye(3)[LABELS]])
def test_class_metrics(target):
    metrics = ["accuracy", tl.metrics.TopKAccuracy(2), "perplexity"]
    perplexity = (0.5 * 0.3 * 0.1 * 0.7) ** -0.25
    expected = {"accuracy": 0.5, "top_2_accuracy": 0.75, "perplexity": perplexity}
    found = evaluate("cross_entropy", metrics, LOGITS, target)
    assert found == pytest.approx({"loss": math.log(perplexity), **expected})


def test_perplexity_follows_the_loss_for_soft_targets():
    found = evaluate("cross_entropy", ["perplexity"], LOGITS, np.exp(LOGITS[::-1]))
    assert found["perplexity"] == pytest.approx(math.exp(found["loss"]))


def test_metrics_follow_weights_and_masks():
    labels, weights, mask = [0, 2, -100, 1], [1, 4, 1, 3], [True, True, False, True]
    found = evaluate("cross_entropy", ["accuracy", "perplexity"], LOGITS, labels, weights, mask)
    assert found["accuracy"] == pytest.approx(4 / 8)
    assert found["perplexity"] == pytest.approx(math.exp(found["loss"]))


def test_one_logit_is_judged_by_its_sign():
    logits, labels = np.array([[0.2], [-1], [3], [-0.1]]), [1, 0, 0, 0]
    found = evaluate("binary_cross_entropy", ["accuracy", "binary_accuracy"], logits, labels)
    assert found["accuracy"] == found["binary_accuracy"] == 0.75


def test_regression_metrics_do_not_broadcast():
    found = evaluate("mse", ["mae", "mse", "rmse"], np.array([[1.0], [2], [3], [4]]), [1, 4, 0, 4])
    assert found == pytest.approx({"loss": 3.25, "mae": 1.25, "mse": 3.25, "rmse": 3.25**0.5})


def test_a_metric_that_does_not_fit_the_targets_is_an_error():
    with pytest.raises(tl.UsageError, match=r"targets of shape \(3, 3\)"):
        evaluate("cross_entropy", ["mae"], LOGITS, LABELS)
