"""Which steps `Streams` scores, and what a window with none does."""

import numpy as np
import pytest

import tapeloom as tl
from tapeloom import layers

RANDOM = np.random.default_rng(0)
INPUTS, TARGETS = ([RANDOM.standard_normal((n, 1)) for n in (13, 6, 9)] for _ in range(2))
WEIGHTS = [RANDOM.random(len(row)) for row in INPUTS]
MASKS = [RANDOM.random(len(row)) < 0.6 for row in INPUTS]
X = tl.Input("x", ("batch", "time", 1), "float64")


def build():
    return tl.Model(X, layers.Dense(1)(layers.GRU(3)(X)), backend="numpy")


def mean_error(model, weights):
    errors = np.concatenate(model.predict(INPUTS)) - np.concatenate(TARGETS)
    return np.average(errors[:, 0] ** 2, weights=np.concatenate(weights))


@pytest.mark.parametrize("depth", [4, 7])
@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({"weights": WEIGHTS, "mask": MASKS}, list(map(np.multiply, WEIGHTS, MASKS))),
        ({"weights": [1, 0, 3]}, [np.full(13, 1), np.full(6, 0), np.full(9, 3)]),
        ({"warm_up": 5}, [np.arange(len(row)) >= 5 for row in INPUTS]),
        (
            {"targets": [np.ma.array(t, mask=~m) for t, m in zip(TARGETS, MASKS, strict=True)]},
            MASKS,
        ),
    ],
)
def test_steps_count_by_their_weights(options, weights, depth):
    model, options = build(), {"targets": TARGETS} | options
    streams = tl.sources.Streams(INPUTS, **options, streams=2, interval=4, depth=depth)
    loss = tl.Trainer(model, "mse").evaluate(streams)["loss"]
    assert loss == pytest.approx(mean_error(model, weights))


@pytest.mark.parametrize("weights", [None, {"a": [2, 2, 2]}])
def test_a_mask_for_one_loss_leaves_the_other_to_its_real_steps(weights):
    steps = layers.GRU(1)(X)
    model = tl.Model(X, {"a": steps, "b": steps * 1}, backend="numpy")
    both = {"a": TARGETS, "b": TARGETS}
    streams = tl.sources.Streams(INPUTS, both, weights=weights, mask={"a": MASKS}, interval=4)
    scores, alone = tl.Trainer(model, "mse").evaluate(streams), tl.Model(X, steps, backend="numpy")
    assert scores["a_loss"] == pytest.approx(mean_error(alone, MASKS))
    assert scores["b_loss"] == pytest.approx(mean_error(alone, [m | True for m in MASKS]))


@pytest.mark.parametrize("targets", [None, {}])
def test_a_loss_that_the_graph_computes_needs_no_targets(targets):
    model = tl.Model(X, layers.GRU(1)(X) ** 2, backend="numpy")
    streams = tl.sources.Streams(INPUTS, targets, streams=2, interval=4)
    loss = tl.Trainer(model, "value").evaluate(streams)["loss"]
    assert loss == pytest.approx(np.concatenate(model.predict(INPUTS)).mean())


@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_window_with_nothing_to_score_moves_only_the_state(accumulate):
    trainer = tl.Trainer(build(), "mse", accumulate=accumulate)
    mask = np.arange(13) < 6
    streams = tl.sources.Streams(INPUTS[0], TARGETS[0], mask=mask, streams=1, interval=3)
    trainer.fit(streams, max_steps=2)
    weights, (state,) = trainer.model.parameters.flat.copy(), trainer.carried.values()
    trainer.fit(streams, max_steps=4)
    assert (trainer.model.parameters.flat == weights).all()
    assert (trainer.progress.steps, trainer.progress.updates) == (4, 2 // accumulate)
    assert (next(iter(trainer.carried.values())) != state).all()

    nothing = tl.Batch(INPUTS[0][None], TARGETS[0][None], mask=[False])
    trainer.apply_gradients(trainer.gradients(nothing)[1])
    assert (trainer.model.parameters.flat == weights).all()


def test_weights_masks_and_warm_up_are_part_of_the_identity():
    options = [{}, {"weights": WEIGHTS}, {"mask": MASKS}, {"warm_up": 1}]
    identities = {repr(tl.sources.Streams(INPUTS, TARGETS, **each).identity()) for each in options}
    assert len(identities) == len(options)


def test_a_warm_up_that_covers_everything_is_refused():
    with pytest.raises(tl.UsageError, match="nothing to score"):
        tl.sources.Streams(INPUTS[0], TARGETS[0], streams=4, warm_up=4)
