"""The average of the weights follows those that are set by hand."""

import numpy as np
import pytest

import tapeloom as tl
from support.checkpoints import small_fit, small_trainer


class After(tl.Callback):
    def __init__(self, action):
        self.action, self.seen = action, []

    def on_step(self, trainer, loss):
        self.seen.append(trainer.model.parameters.flat.copy())
        self.action(trainer)


@pytest.mark.parametrize("steps", [1, 8])
@pytest.mark.parametrize("name", [None, "l1.bias"])
def test_the_average_does_not_undo_loaded_weights(tmp_path, steps, name):
    trainer = small_fit(small_trainer(), None, steps, callbacks=[tl.callbacks.WeightAveraging()])
    other = {k: a for k, a in small_trainer(seed=1).model.parameters.items() if name in (k, None)}
    expected = dict(trainer.best_model().parameters) | other
    tl.load_weights(trainer.model, other, partial=True)
    tl.save(trainer, tmp_path / "run.tape")
    for model in (trainer.best_model(), tl.load(tmp_path / "run.tape")):
        np.testing.assert_equal(dict(model.parameters), expected)


def test_a_plain_mean_starts_again_from_weights_that_a_callback_loads():
    other = small_trainer(seed=1).model
    loader = After(lambda t: t.progress.steps == 5 and tl.load_weights(t.model, other))
    callbacks = [loader, tl.callbacks.WeightAveraging(1)]
    trainer = small_fit(small_trainer(), None, 9, callbacks=callbacks)
    mean = np.mean(loader.seen[5:], axis=0)
    np.testing.assert_allclose(trainer.best_model().parameters.flat, mean, atol=1e-6)


def test_a_small_change_after_each_step_is_averaged_like_an_update():
    def decay(trainer):
        if trainer.progress.steps > 4:
            trainer.model.parameters.flat[...] *= 0.9999

    callbacks = [tl.callbacks.WeightAveraging(1), decaying := After(decay)]
    trainer = small_fit(small_trainer(), None, 20, callbacks=callbacks)
    mean = np.mean(decaying.seen, axis=0)
    np.testing.assert_allclose(trainer.best_model().parameters.flat, mean, atol=1e-6)
