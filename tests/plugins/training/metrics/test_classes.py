"""Precision, recall, F1 and AUC over several batches, against scikit-learn."""

import numpy as np
import pytest

import tapeloom as tl

reference = pytest.importorskip("sklearn.metrics")
RANDOM = np.random.default_rng(0)
WEIGHTS = RANDOM.uniform(0, 2, 300) * (RANDOM.random(300) > 0.1)


def trainer_for(classes, loss, **options):
    x = tl.Input("x", ("batch", classes))
    model = tl.Model(x, x * tl.Parameter((), 1.0), backend="numpy")
    metrics = [
        getattr(tl.metrics, name)(**options) for name in ("Precision", "Recall", "F1", "AUC")
    ]
    return tl.Trainer(model, loss, tl.optimizers.SGD(0.0), metrics=metrics)


def assert_matches(figures, truths, said, scores, **options):
    options["sample_weight"] = WEIGHTS
    counted = reference.precision_recall_fscore_support(truths, said, **options)[:3]
    area = reference.roc_auc_score(truths, scores, sample_weight=WEIGHTS, multi_class="ovr")
    assert list(figures.values())[1:4] == pytest.approx(counted, abs=1e-9)
    assert list(figures.values())[4] == pytest.approx(area, abs=1e-4)


def test_one_logit():
    truths = RANDOM.random(300) < 0.1
    logits = RANDOM.normal(2 * truths - 1)[:, None]
    data = logits, truths[:, None] * 1.0, WEIGHTS
    figures = trainer_for(1, "binary_cross_entropy").evaluate(data, batch_size=7)
    assert list(figures) == ["loss", "precision", "recall", "f1", "auc"]
    assert_matches(figures, truths, logits[:, 0] > 0, logits[:, 0], average="binary")


def test_several_classes_and_one_of_them():
    truths = RANDOM.choice(4, 300, p=[0.7, 0.15, 0.1, 0.05])
    logits = RANDOM.normal(4 * np.eye(4)[truths], 3)
    shares, said = np.exp(logits) / np.exp(logits).sum(1, keepdims=True), logits.argmax(1)
    figures = trainer_for(4, "cross_entropy").evaluate((logits, truths, WEIGHTS), batch_size=7)
    assert_matches(figures, truths, said, shares, average="macro")
    figures = trainer_for(4, "cross_entropy", of=2).evaluate((logits, truths, WEIGHTS))
    assert_matches(figures, truths == 2, said == 2, shares[:, 2], average="binary")


def test_several_labels():
    truths = RANDOM.random((300, 3)) < 0.3
    data = (logits := RANDOM.normal(truths - 0.5)), truths * 1.0, WEIGHTS
    figures = trainer_for(3, "mse", multilabel=True).evaluate(data)
    assert_matches(figures, truths, logits > 0, logits, average="macro")
    with pytest.raises(tl.UsageError, match="multilabel=True"):
        trainer_for(3, "mse").evaluate(data)


def test_binary_cross_entropy_asks_about_each_label_though_no_item_has_two():
    random = np.random.default_rng(1)
    truths = np.eye(6)[random.integers(6, size=300), :3]
    logits = random.normal(truths - 0.5)
    figures = trainer_for(3, "binary_cross_entropy").evaluate((logits, truths, WEIGHTS))
    assert_matches(figures, truths, logits > 0, logits, average="macro")


def test_steps_on_the_last_axis_are_items_and_not_classes():
    random = np.random.default_rng(2)
    truths = random.random((10, 30)) < 0.2
    logits = random.normal(truths - 0.5).round(2)  # Each value then has a bin of its own.
    trainer = trainer_for("time", "binary_cross_entropy")
    data = logits, truths, WEIGHTS.reshape(10, 30)
    figures = trainer.evaluate(data, batch_size=3)
    assert_matches(figures, truths.ravel(), logits.ravel() > 0, logits.ravel(), average="binary")
    rows = [[row[: 5 + at] for at, row in enumerate(array)] for array in (logits, truths)]
    trainer = tl.Trainer(trainer.model, "binary_cross_entropy", metrics=["accuracy"])
    hits = (np.concatenate(rows[0]) > 0) == np.concatenate(rows[1])
    assert trainer.evaluate(tuple(rows))["accuracy"] == pytest.approx(hits.mean())


def test_large_scores_keep_their_order():
    random = np.random.default_rng(3)
    truths = random.random(300) < 0.3
    scores = 1000 + 200 * random.normal(truths)
    area = trainer_for(1, "mae").evaluate((scores[:, None], truths * 1.0))["auc"]
    assert area == pytest.approx(reference.roc_auc_score(truths, scores), abs=2e-3)


def test_counts_outlast_a_checkpoint_inside_an_epoch(tmp_path):
    data = RANDOM.normal(size=(40, 3)), RANDOM.integers(3, size=40)
    for steps in (3, 5):
        trainer = trainer_for(3, "cross_entropy")
        trainer.fit(data, batch_size=8, max_steps=steps, checkpoints=tmp_path / "run", save_every=1)
    whole = trainer_for(3, "cross_entropy").fit(data, batch_size=8, max_steps=5)
    assert trainer.progress.history[-1] == pytest.approx(whole[-1])
