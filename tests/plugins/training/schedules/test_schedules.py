import numpy as np
import pytest

import tapeloom as tl
from support import chain
from support.training import mlp, regression

S = tl.schedules


def sliding_trainer(schedule, **options):
    """Return a trainer whose one weight, given inputs of 1, falls by the rate at each update."""
    model = chain(("batch", 1), tl.layers.Dense(1, bias=False), dtype="float64")
    return tl.Trainer(model, "value", tl.optimizers.SGD(1), schedule=schedule, **options)


def rates(trainer, action, count):
    weights = [trainer.model.parameters.flat[0]]
    for index in range(count):
        action(index)
        weights.append(trainer.model.parameters.flat[0])
    return (-np.diff(weights)).tolist()


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        ("constant", [1, 1]),
        (S.Constant(0.5), [0.5, 0.5]),
        (S.Step(2, 0.5), [1, 1, 0.5, 0.5, 0.25]),
        (S.Step([1, 4]), [1, 0.1, 0.1, 0.1, 0.01]),
        (S.Exponential(0.25, 2), [1, 0.5, 0.25, 0.125]),
        (S.Linear(4, 0.2), [1, 0.8, 0.6, 0.4, 0.2, 0.2]),
        (S.Cosine(3, 0.2), [1, 0.8, 0.4, 0.2, 0.2]),
        (S.Cosine(3, restart=True), [1, 0.75, 0.25, 1, 0.75]),
        (S.WarmUp(4), [0.25, 0.5, 0.75, 1, 1]),
        (S.WarmUp(2, S.Linear(2)), [0.5, 1, 1, 0.5, 0]),
    ],
    ids=str,
)
def test_the_rate_of_each_update(schedule, expected):
    trainer = sliding_trainer(schedule)
    assert rates(trainer, lambda _: trainer.step([[1]]), len(expected)) == pytest.approx(expected)


def test_a_schedule_counts_updates_and_not_batches():
    trainer = sliding_trainer(S.Linear(2), accumulate=2)
    assert rates(trainer, lambda _: trainer.step([[1]]), 4) == pytest.approx([0, 1, 0, 0.5])


@pytest.mark.parametrize("wrap", [lambda inner: inner, lambda inner: S.WarmUp(1, inner)])
def test_a_plateau_lowers_the_rate_down_to_a_floor(wrap):
    scores = iter([5, 6, 4, 4, 4, 7, 7, 7, 7, 7])

    class Score(tl.Callback):
        def on_record(self, trainer, record):
            record["score"] = next(scores)

    trainer = sliding_trainer(wrap(S.ReduceOnPlateau(0.5, patience=1, floor=0.2, monitor="score")))
    found = rates(
        trainer, lambda epoch: trainer.fit(([[1]],), max_epochs=epoch + 1, callbacks=[Score()]), 10
    )
    assert found == pytest.approx([1, 1, 1, 1, 1, 0.5, 0.5, 0.25, 0.25, 0.2])


def test_a_plateau_needs_its_figure():
    with pytest.raises(tl.UsageError, match="'validation_loss', which is not recorded"):
        tl.Trainer(mlp(), "mse", schedule="reduce_on_plateau").fit(regression(), max_epochs=1)


@pytest.mark.parametrize(("monitor", "factor"), [("accuracy", 1), ("loss", 0.25)])
def test_a_rising_accuracy_is_no_plateau(monitor, factor):
    schedule, state = S.ReduceOnPlateau(patience=0, monitor=monitor), {}
    for score in (0.1, 0.2, 0.3):
        schedule.observe({monitor: score}, state)
    assert schedule.factor(0, state) == factor
