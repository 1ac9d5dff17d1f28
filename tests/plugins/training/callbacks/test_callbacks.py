import threading

import numpy as np
import pytest

import tapeloom as tl
from support.training import as_bytes, assert_close, mlp, regression


class Script(tl.Callback):
    """Put given scores in the records, and keep the weights of each step."""

    def __init__(self, key="score", scores=()):
        self.key, self.scores, self.weights = key, scores, []

    def on_step(self, trainer, loss):
        self.weights.append(trainer.model.parameters.copied())

    def on_record(self, trainer, record):
        if self.scores:
            record[self.key] = self.scores[trainer.progress.epochs - 1]


def make_trainer(**options):
    return tl.Trainer(mlp(dtype="float64"), "mse", tl.optimizers.SGD(0.1), **options)


@pytest.mark.parametrize(
    ("settings", "scores", "best", "epochs"),
    [
        ({"monitor": "score"}, [3, 4, 2, 2, 5, 0], 3, 5),
        ({"monitor": "score", "min_delta": 0.5}, [3, 2.8, 2.6, 0, 0, 0], 1, 3),
        ({"monitor": "score"}, [3, np.nan, np.nan, 0, 0, 0], 1, 3),
        ({"monitor": "score", "best": "highest"}, [1, 2, 0, 0, 9, 9], 2, 4),
        ({"monitor": "validation_accuracy"}, [1, 2, 0, 0, 9, 9], 2, 4),
        ({"monitor": "score", "patience": None}, [1, 2, 3, 4, 5, 6], 1, 6),
    ],
)
@pytest.mark.parametrize("limits", [[6], [2, 4, 6]], ids=["unbroken", "in three calls"])
def test_early_stopping_keeps_the_best_beside_the_live(settings, scores, best, epochs, limits):
    trainer, script = make_trainer(), Script(settings["monitor"], scores)
    for limit in limits:
        stopping = tl.callbacks.EarlyStopping(**{"patience": 2} | settings)
        trainer.fit(regression(), max_epochs=limit, callbacks=[script, stopping])
    assert trainer.progress.epochs == epochs
    assert as_bytes(trainer.best_model().parameters) == as_bytes(script.weights[best - 1])
    assert as_bytes(trainer.model.parameters) == as_bytes(script.weights[-1])


def test_early_stopping_forgets_the_scores_of_another_figure():
    trainer, script = make_trainer(), Script("score", [-9] * 9)
    trainer.fit(regression(), callbacks=[script, tl.callbacks.EarlyStopping(1, "score")])
    trainer.fit(regression(), max_epochs=6, callbacks=[tl.callbacks.EarlyStopping(1, "loss")])
    assert trainer.progress.epochs == 6


def test_early_stopping_without_validation_fails_before_training():
    trainer = make_trainer()
    with pytest.raises(tl.UsageError, match="Give fit validation data"):
        trainer.fit(regression(), callbacks=[tl.callbacks.EarlyStopping()])
    assert trainer.progress.steps == 0
    with pytest.raises(tl.UsageError, match="Did you mean 'loss'"):
        trainer.fit(regression(), callbacks=[tl.callbacks.EarlyStopping(monitor="los")])


@pytest.mark.parametrize(
    ("settings", "shares"),
    [
        ({"decay": 1}, [1 / 4] * 4),
        ({"decay": 1, "start": 3}, [0, 0, 1 / 2, 1 / 2]),
        ({"decay": 1, "every": 2}, [0, 1 / 2, 0, 1 / 2]),
        ({"decay": 0.5}, [1 / 8, 1 / 8, 1 / 4, 1 / 2]),
    ],
)
def test_weight_averaging(settings, shares):
    trainer, script = make_trainer(), Script()
    for limit in (3, 4):
        callbacks = [script, tl.callbacks.WeightAveraging(**settings)]
        trainer.fit(regression(), max_steps=limit, callbacks=callbacks)
    expected = {
        name: np.tensordot(shares, [weights[name] for weights in script.weights], 1)
        for name in trainer.model.parameters
    }
    assert_close(trainer.best_model().parameters, expected)
    assert_close(trainer.model.parameters, script.weights[-1])


def test_averaging_leaves_an_infinite_frozen_weight_as_it_is():
    trainer = make_trainer(plan=tl.Plan(freeze="l0.bias"))
    trainer.model.parameters["l0.bias"][0] = -np.inf
    trainer.fit(regression(), max_steps=3, callbacks=[tl.callbacks.WeightAveraging()])
    assert trainer.best_model().parameters["l0.bias"][0] == -np.inf


@pytest.mark.parametrize("way", ["callback", "trainer"])
def test_another_thread_can_cancel(way):
    trainer, cancellation = make_trainer(), tl.callbacks.Cancellation()

    class Interrupt(tl.Callback):
        def on_step(self, trainer, loss):
            if trainer.progress.steps == 3:
                stop = cancellation.cancel if way == "callback" else trainer.stop
                thread = threading.Thread(target=stop)
                thread.start()
                thread.join()

    trainer.fit(regression(), batch_size=2, max_steps=9, callbacks=[Interrupt(), cancellation])
    assert trainer.progress.steps == 3
    trainer.fit(regression(), batch_size=2, max_steps=9)
    assert trainer.progress.steps == 9


def test_progress_goes_to_standard_error_and_only_when_asked(capsys):
    trainer, threads = make_trainer(), threading.active_count()
    trainer.fit(regression(), max_epochs=1)
    assert capsys.readouterr() == ("", "")
    history = trainer.fit(regression(), max_epochs=2, callbacks=[tl.callbacks.ProgressBar()])
    assert capsys.readouterr() == ("", f"step 2  epoch 2  loss {history[-1]['loss']:.4f}\n")
    assert threading.active_count() == threads


@pytest.mark.parametrize(
    ("name", "steps"), [("f1", 3), ("validation_roc_auc", 3), ("R2Score", 3), ("layer2", 1)]
)
def test_well_known_scores_are_better_high(name, steps):
    class Rising(tl.Callback):
        def on_record(self, trainer, record):
            record[name] = record["step"]

    trainer, stopping = tl.Trainer(mlp(), "mse"), tl.callbacks.EarlyStopping(None, name)
    trainer.fit(regression(), max_epochs=3, callbacks=[Rising(), stopping])
    assert abs(stopping.state()["score"]) == steps
