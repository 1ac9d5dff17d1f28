"""Loops that hand a trainer their own gradients."""

import runpy
from pathlib import Path

import numpy as np
import pytest

import tapeloom as tl
from support import chain, normal
from tapeloom.extend import differences, take_snapshot

INPUTS, TARGETS = normal(12, 4), normal(12, 2)


def noisy_trainer(**options):
    layers = tl.layers.Dense(6), tl.layers.BatchNorm(), tl.layers.Dropout(0.3), tl.layers.Dense(2)
    return tl.Trainer(chain(("batch", 4), *layers, backend="numpy"), "mse", **options)


def test_unchanged_gradients_give_an_ordinary_step():
    options = {"accumulate": 2, "clip_norm": 0.1, "schedule": tl.schedules.Linear(5)}
    plain, by_hand = noisy_trainer(**options), noisy_trainer(**options)
    for rows in (3, 12, 7, 5, 4):
        plain.step(INPUTS[:rows], TARGETS[:rows])
        by_hand.apply_gradients(by_hand.gradients(INPUTS[:rows], TARGETS[:rows])[1])
    assert not differences(take_snapshot(plain), take_snapshot(by_hand))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"l0.bias": np.full(6, np.nan)}, "'l0.bias' is not finite"),
        ({"l0.bias": np.full(6, 1e30)}, "not finite, in its norm"),
        ({"l0.bias": 1.0}, "must have shape"),
        ({"l0.bais": np.ones(6)}, "no parameter 'l0.bais'"),
        ({}, "running statistics"),
    ],
)
def test_refused_gradients_change_nothing(change, message):
    trainer = noisy_trainer()
    gradients = trainer.gradients(INPUTS, TARGETS)[1]
    statistics = gradients.statistics if change else None
    with pytest.raises(tl.TapeloomError, match=message):
        trainer.apply_gradients(gradients | change, statistics=statistics)
    assert not differences(take_snapshot(trainer), take_snapshot(noisy_trainer()))


def test_a_loop_on_tapes_draws_new_masks_and_resumes_exactly(tmp_path):
    def train(trainer):
        for _ in range(3):
            tape = trainer.model.tape()
            trainer.apply_gradients(tape.backward(tape.forward(INPUTS) - TARGETS))
        return take_snapshot(trainer)

    trainer = noisy_trainer(plan=tl.Plan(freeze="l0.bias"))
    tape = trainer.model.tape
    assert (tape().forward(INPUTS) != tape().forward(INPUTS)).any()
    assert (tape(noise=0).forward(INPUTS) == tape(noise=0).forward(INPUTS)).all()
    train(trainer)
    tl.save(trainer, tmp_path / "run.tape")
    resumed = tl.load_trainer(tmp_path / "run.tape", backend="numpy")
    assert not differences(train(trainer), train(resumed))


def test_the_sharpness_aware_example_learns(capsys, monkeypatch):
    monkeypatch.setattr("sys.argv", ["example"])
    script = Path(__file__).parents[3] / "contrib/examples/sharpness_aware.py"
    runpy.run_path(str(script), run_name="__main__")
    assert float(capsys.readouterr().out.split()[1].rstrip("%")) > 90
