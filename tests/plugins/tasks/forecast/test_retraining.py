import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import tapeloom as tl
from support.forecasting import trained, wave

OLD = wave()
CHANGED = np.concatenate([OLD, wave(400, 1, period=5)])


def forecast(model):
    return model.predict(CHANGED).prediction.tolist()


class Pause(tl.Callback):
    """Holds the worker after its third step."""

    def __init__(self):
        self.reached, self.released, self.steps = threading.Event(), threading.Event(), 0

    def on_step(self, trainer, loss):
        self.steps = trainer.progress.steps
        if self.steps == 3:
            self.reached.set()
            assert self.released.wait(120)


def test_retraining_starts_from_the_current_weights():
    model = trained(OLD, steps=50)
    weights = model.model.parameters.flat.copy()
    assert model.retrain(CHANGED, max_steps=0).replaced  # The ridge has learned the new cycle.
    np.testing.assert_array_equal(model.model.parameters.flat, weights)


def test_both_models_are_judged_on_the_new_validation_rows():
    model = trained(OLD)
    before = model.backtest(CHANGED, 544).errors
    result = model.retrain(CHANGED, max_steps=50)
    assert result.replaced and result.old == before and "Took the new" in str(result)
    assert result.new == model.evaluation


def test_rows_that_the_old_model_learned_from_do_not_judge_it():
    model, longer = trained(OLD), np.concatenate([OLD, wave(20, 1)])
    before = model.backtest(longer, 250).errors
    assert model.retrain(longer, max_steps=1).old == before
    assert "too hopeful" in trained(OLD).retrain(OLD, max_steps=1).new.notes[0]


def test_a_worse_model_is_dropped():
    model = trained(OLD)
    before, noise = forecast(model), np.random.default_rng(0).normal(20, 9, 600)
    result = model.retrain(np.concatenate([OLD, noise, wave(200)]), max_steps=10)
    assert not result.replaced and result.new.mae["model"] > result.old.mae["model"]
    assert forecast(model) == before and "Kept the old" in str(result)


@pytest.mark.parametrize("cancelled", [False, True])
def test_the_old_model_answers_while_a_thread_retrains(backend, cancelled):
    model, pause, cancel = trained(OLD, backend=backend), Pause(), threading.Event()
    before, answers = forecast(model), []
    with ThreadPoolExecutor(1) as worker:
        job = worker.submit(model.retrain, CHANGED, max_steps=40, cancel=cancel, callbacks=[pause])
        try:
            assert pause.reached.wait(120) and forecast(model) == before
            if cancelled:
                cancel.set()
        finally:
            pause.released.set()
        while not job.done():
            answers.append(forecast(model))
    assert job.result().replaced is not cancelled and pause.steps == (3 if cancelled else 40)
    after = forecast(model)
    assert (after == before) is cancelled and all(each in (before, after) for each in answers)


def test_the_time_limit_ends_retraining():
    pause = Pause()
    pause.released.set()
    assert trained(OLD).retrain(CHANGED, max_seconds=0, callbacks=[pause]).new is not None
    assert pause.steps == 0


def test_a_failure_leaves_the_old_model():
    model = trained(OLD)
    before = forecast(model)
    with pytest.raises(tl.UsageError, match="nothing to train on"):
        model.retrain(OLD[:14])
    assert forecast(model) == before and model.retrain(CHANGED, max_steps=1).replaced


def test_the_example_runs(tmp_path):
    script = Path(__file__).parents[4] / "contrib/examples/retrain_in_background.py"
    command = [sys.executable, script, "--max-steps", "50"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "Took the new model" in result.stdout and "cancelled" in result.stdout
