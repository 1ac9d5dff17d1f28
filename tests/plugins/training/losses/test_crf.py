import itertools

import numpy as np
import pytest

import tapeloom as tl
from support import normal
from support.training import loss_and_gradient

MASK = np.array([[1, 1, 1, 1], [1, 0, 0, 0], [0, 1, 0, 1], [0, 0, 0, 0]], bool)
TAGS = np.where(MASK, [[0, 2, 2, 1], [1, 0, 0, 0], [0, 2, 0, 0], [0, 0, 0, 0]], -1)


def tagger(backend, transitions):
    x = tl.Input("x", ("batch", "time", 3))
    model = tl.Model(x, tl.layers.CRFScores()(x, name="crf"), dtype="float64", backend=backend)
    model.parameters["crf.transitions"] = transitions
    return model


def paths(emissions, transitions):
    """Return the score of every path."""
    return {
        path: emissions[range(len(path)), path].sum() + transitions[(3, *path), (*path, 3)].sum()
        for path in itertools.product(range(3), repeat=len(emissions))
    }


def brute_force(emissions, transitions):
    total = 0
    for row, real, tags in zip(emissions[:3], MASK, TAGS, strict=False):
        scores = paths(row[real], transitions)
        total += np.logaddexp.reduce(list(scores.values())) - scores[tuple(tags[real])]
    return total / MASK.sum()


@pytest.mark.parametrize("size", [1, 300])
@pytest.mark.parametrize("forbidden", [(), ((0, 1), (3, 3))])
def test_the_loss_gradient_and_best_path_are_those_of_brute_force(size, forbidden, backend):
    emissions = size * normal(4, 4, 3, dtype="float64")
    transitions, direction = (normal(4, 4, seed=seed, dtype="float64") for seed in (1, 2))
    for move in forbidden:
        transitions[move] = -np.inf
    emissions[~MASK] = np.nan
    model = tagger(backend, transitions)
    value, gradients = tl.Trainer(model, "crf").gradients(emissions, TAGS, mask=MASK)
    assert value == pytest.approx(brute_force(emissions, transitions), rel=1e-10)
    above, below = (brute_force(emissions, transitions + by * direction) for by in (1e-5, -1e-5))
    slope = (gradients["crf.transitions"] * direction).sum()
    assert slope == pytest.approx((above - below) / 2e-5, rel=1e-6)
    scores = [paths(row[real], transitions) for row, real in zip(emissions, MASK, strict=True)]
    expected = [list(max(row, key=row.get)) for row in scores]
    assert tl.losses.CRF().decode(model.predict(emissions), MASK) == expected


def test_without_transitions_it_is_cross_entropy(backend):
    emissions, model = normal(4, 4, 3, dtype="float64"), tagger(backend, np.zeros((4, 4)))
    expected, _ = loss_and_gradient("cross_entropy", emissions, TAGS, backend, mask=MASK)
    found = tl.Trainer(model, "crf").evaluate((emissions, np.ma.masked_less(TAGS, 0)))
    assert found["loss"] == pytest.approx(expected)


def test_the_transitions_train_and_are_saved_with_the_model(backend, tmp_path):
    nothing, tags = np.zeros((8, 5, 3)), np.tile([2, 0, 1, 2, 0], (8, 1))
    trainer = tl.Trainer(tagger(backend, np.zeros((4, 4))), "crf", tl.optimizers.Adam(0.1))
    trainer.fit((nothing, tags), max_epochs=20)
    tl.save(trainer, tmp_path / "run.tape")
    scores = tl.load(tmp_path / "run.tape", backend=backend).predict(nothing)
    assert tl.losses.CRF().decode(scores) == tags.tolist()


@pytest.mark.parametrize(
    ("tags", "weighting", "message"),
    [
        ([0, 3], {}, "tags from 0 to 2, but row 1 has 3"),
        ([0, -1], {}, "row 1 has -1. Leave padding out with a mask"),
        ([0, 1], {}, "row 1 that a score of -inf forbids"),
        ([0, 0.5], {}, "integer tags"),
        ([0, 0], {"weights": [[1, 1], [1, 2]]}, "row 1 have different weights"),
    ],
)
def test_bad_rows_are_named(tags, weighting, message, backend):
    scores = normal(2, 2, 4, 4)
    scores[..., 0, 1] = -np.inf
    with pytest.raises(tl.UsageError, match=message):
        loss_and_gradient("crf", scores, np.array([[0, 0], tags]), backend, **weighting)


def test_scores_without_transitions_name_the_missing_layer():
    with pytest.raises(tl.UsageError, match="CRFScores"):
        loss_and_gradient("crf", normal(2, 2, 3), np.zeros((2, 2), int))


def test_the_sums_of_scores_and_transitions_are_never_stored(backend):
    x, layers = tl.Input("x", ("batch", "time", 3)), tl.layers
    scores = layers.CRFScores()(layers.Dense(3)(x), name="crf")
    found = []
    for output in scores, scores + 0.0 * scores:
        model = tl.Model(x, {"y": output}, backend=backend, dtype="float64")
        model.parameters["crf.transitions"][...] = normal(4, 4)
        found.append(tl.Trainer(model, "crf").gradients(normal(4, 4, 3), TAGS, mask=MASK))
        layers_run = [n.layer for n in tl.Trainer(model, "crf")._objective.graph.pruned().nodes]
        assert (layers.CRFScores() in layers_run) == (output is not scores)
    assert found[0][0] == pytest.approx(found[1][0], rel=1e-12)
    for name, gradient in found[1][1].items():
        np.testing.assert_allclose(found[0][1][name], gradient, atol=1e-12)
    with pytest.raises(tl.UsageError, match="nothing to train"):
        tl.Trainer(tl.Model(x, scores), "crf", plan=tl.Plan(stop_gradient="crf"))
