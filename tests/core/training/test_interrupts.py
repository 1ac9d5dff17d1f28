"""Ctrl-C anywhere in `fit`, then the same call: the unbroken run, or a refusal."""

import contextlib
import itertools
import linecache
import os
import re
import sys

import numpy as np
import pytest

import tapeloom as tl
import tapeloom_plugins
from support import chain, normal
from tapeloom.extend import differences, read_snapshot, take_snapshot

X, Y = normal(12, 3), normal(12, 2, seed=1)
RELEASE = re.compile(r"with .*(lock|delaying_forks\(\)):")
OURS = tuple(os.path.dirname(package.__file__) for package in (tl, tapeloom_plugins))


def new_trainer():
    layers = tl.layers.BatchNorm(), tl.layers.Dropout(0.2), tl.layers.Dense(2)
    model = chain(("batch", 3), *layers, backend="numpy", threads=1)
    schedule = tl.schedules.ReduceOnPlateau(patience=0)
    return tl.Trainer(
        model, "cross_entropy", tl.optimizers.Adam(0.5), schedule=schedule, accumulate=2
    )


def fit(trainer, folder, callbacks=None):
    if callbacks is None:
        callbacks = [tl.callbacks.EarlyStopping(None), tl.callbacks.WeightAveraging()]
    data = X, Y.argmax(1)
    trainer.fit(
        data,
        batch_size=4,
        max_epochs=3,
        validation=(-X, data[1]),
        callbacks=callbacks,
        checkpoints=folder,
    )


def run_until_line(count, action):
    """Interrupt at that line of Tapeloom's own code. Return the count of lines, and the error."""
    lines = itertools.count(1)

    def trace(frame, event, _):
        if not frame.f_code.co_filename.startswith(OURS):
            return None
        # Python delivers no signal between a block and its lock's release. Later tests would hang.
        line = linecache.getline(frame.f_code.co_filename, frame.f_lineno or 0)
        if event == "line" and not RELEASE.search(line) and next(lines) == count:
            raise KeyboardInterrupt
        return trace

    sys.settrace(trace)
    try:
        action()
    except KeyboardInterrupt as error:
        return next(lines), error  # Kept alive with its frames, as a notebook keeps it.
    finally:
        sys.settrace(None)
    return next(lines), None


@pytest.mark.usefixtures("no_collection")
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("saving", [False, True])
def test_an_interrupt_at_any_line(tmp_path, saving):
    def folder(name):
        return tmp_path / str(name) if saving else None

    fit(whole := new_trainer(), folder("whole"))
    counted = new_trainer()
    total, _ = run_until_line(0, lambda: fit(counted, folder("counted")))
    places = (
        np.random.default_rng(0).choice(
            total - 1, int(os.environ.get("TAPELOOM_INTERRUPTS", 150)), False
        )
        + 1
    )
    refused = 0
    for line in places:
        trainer = new_trainer()
        kept = run_until_line(line, lambda: fit(trainer, folder(line)))  # noqa: B023
        try:
            fit(trainer, folder(line))
        except tl.UsageError as error:
            assert "no checkpoint to go back to" in str(error), kept
            assert not saving or not list(folder(line).glob("*.tape")), kept
            refused += 1
            continue
        assert not differences(take_snapshot(whole), take_snapshot(trainer)), kept
        for version in ("latest", "best") if saving else ():
            saved = [read_snapshot(folder(name), version=version) for name in ("whole", line)]
            assert not differences(*(each | {"run": None} for each in saved)), kept
    assert refused < len(places) / 3


class Once(tl.Callback):
    def __init__(self, error):
        self.errors = [error]

    def on_step(self, trainer, loss):
        if trainer.progress.steps == 5 and self.errors:
            raise self.errors.pop()


def test_an_interrupt_between_steps_needs_no_checkpoint():
    fit(whole := new_trainer(), None)
    trainer, once = new_trainer(), Once(KeyboardInterrupt)
    for expected in (pytest.raises(KeyboardInterrupt), contextlib.nullcontext()):
        with expected:
            fit(
                trainer,
                None,
                [once, tl.callbacks.EarlyStopping(None), tl.callbacks.WeightAveraging()],
            )
    assert not differences(take_snapshot(whole), take_snapshot(trainer))


def test_a_half_done_step_is_named_when_saved_and_can_be_carried_on(tmp_path, monkeypatch):
    fit(trainer := new_trainer(), tmp_path / "run")
    trainer.groups["default"].lr = 0.01  # Going back to the checkpoint would undo this.
    data, options = (
        (X, Y.argmax(1)),
        {"batch_size": 4, "max_epochs": 5, "checkpoints": tmp_path / "run"},
    )
    options["validation"] = -X, data[1]

    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(tl.optimizers.Adam, "update", interrupt)
        trainer.fit(data, **options)
    with pytest.warns(tl.TapeloomWarning, match="will not resume exactly"):
        tl.save(trainer, tmp_path / "torn.tape")
    with pytest.raises(tl.UsageError, match="halfway through a step"):
        trainer.fit(data, **options)
    assert len(trainer.fit(data, allow_changes=True, **options)) == 5
