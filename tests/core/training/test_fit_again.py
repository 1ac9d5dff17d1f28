"""A second `fit`: on a live source, on one that repeats itself, and on other data."""

import itertools

import numpy as np
import pytest

import tapeloom as tl
from support import chain, normal


class Numbered(tl.Source):
    """Each batch's target is its number, which is the loss of the trainer below."""

    def __init__(self, numbers, name=None):
        self.numbers, self.name = numbers, name

    def batches(self, epoch, random):
        for number in self.numbers:
            yield np.zeros((1, 1)), np.full((1, 1), number)

    def identity(self):
        return self.name


class Seen(tl.Callback):
    def __init__(self):
        self.losses = []

    def on_step(self, trainer, loss):
        self.losses.append(loss)


def new_trainer():
    return tl.Trainer(chain(("batch", 1), tl.layers.Dense(1, bias=False)), "mae")


def seen(trainer, data, callbacks=(), **options):
    trainer.fit(data, callbacks=[watcher := Seen(), *callbacks], **options)
    return watcher.losses


def test_a_live_source_loses_no_batch():
    trainer, live = new_trainer(), Numbered(itertools.count())
    found = [seen(trainer, live, max_steps=total) for total in (3, 3, 4, 7)]
    assert found == [[0, 1, 2], [], [3], [4, 5, 6]]


@pytest.mark.parametrize("resumed", [False, True])
def test_a_live_source_that_is_opened_again_is_not_skipped(tmp_path, resumed):
    trainer, options = new_trainer(), {"checkpoints": tmp_path} if resumed else {}
    name = "microphone" if resumed else None
    seen(trainer, Numbered(itertools.count(), name), max_steps=5, **options)
    trainer = new_trainer() if resumed else trainer
    assert seen(trainer, Numbered(itertools.count(50), name), max_steps=7, **options) == [50, 51]


def test_a_source_that_repeats_itself_carries_on_from_the_same_batch():
    trainer = new_trainer()
    found = [seen(trainer, Numbered(range(4)), max_steps=total) for total in (1, 3, 6)]
    assert found == [[0], [1, 2], [3, 0, 1]]


def test_unseeded_noise_on_the_inputs_does_not_restart_an_epoch():
    noise = np.random.default_rng(0)

    class Augmented(tl.Source):
        def batches(self, epoch, random):
            for number in range(4):
                yield noise.normal(size=(2, 1)), np.array([[number], [-1]])

    trainer = new_trainer()
    trainer.fit(Augmented(), max_steps=3)
    trainer.fit(Augmented(), max_epochs=1)
    assert trainer.progress.steps == 4


@pytest.mark.parametrize("named", [False, True])
@pytest.mark.parametrize("limit", [{"max_epochs": 1}, {"max_steps": 2}])
def test_each_shard_gets_the_whole_limit(limit, named):
    trainer = new_trainer()
    for shard in ([1, 2], [3, 4], [5, 6]):
        source = Numbered(shard, shard if named else None)
        assert seen(trainer, source, **limit) == shard
        assert seen(trainer, source, **limit) == []


def test_a_limit_that_is_not_reached_is_still_a_total():
    trainer = new_trainer()
    trainer.fit((normal(4, 1), normal(4, 1)), max_epochs=2)
    trainer.fit((normal(3, 1), normal(3, 1)), max_epochs=3)
    assert trainer.progress.epochs == 3


def test_a_later_shard_resumes_from_its_folder(tmp_path):
    options = {"max_steps": 3, "checkpoints": tmp_path, "allow_changes": True}

    class Halt(tl.Callback):
        def should_stop(self, trainer):
            return trainer.progress.steps == 4

    seen(new_trainer(), Numbered([1, 2, 3], "first"), **options)
    assert seen(new_trainer(), Numbered([4, 5, 6], "second"), [Halt()], **options) == [4]
    assert seen(new_trainer(), Numbered([4, 5, 6], "second"), **options) == [5, 6]


def test_patience_starts_again_on_other_data():
    trainer, options = new_trainer(), {"validation": (np.zeros((1, 1)),) * 2, "max_epochs": 99}
    assert seen(trainer, Numbered([1], "a"), [tl.callbacks.EarlyStopping(2)], **options) == [1] * 3
    assert seen(trainer, Numbered([2], "b"), [tl.callbacks.EarlyStopping(2)], **options) == [2] * 2
