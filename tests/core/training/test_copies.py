"""A copied trainer or stream carries on as the original does, and apart from it."""

import copy
import pickle

import attrs
import numpy as np
import pytest

import tapeloom as tl
from support import chain, normal

X = normal(4, 6, 3)


def through_cloudpickle(thing):
    return pickle.loads(pytest.importorskip("cloudpickle").dumps(thing))


def through_joblib(thing, tmp_path):
    joblib = pytest.importorskip("joblib")
    joblib.dump(thing, tmp_path / "thing")
    return joblib.load(tmp_path / "thing", mmap_mode="r")


@pytest.fixture(params=["deepcopy", "pickle", "cloudpickle", "joblib"])
def copied(request, tmp_path):
    return {
        "deepcopy": copy.deepcopy,
        "pickle": lambda thing: pickle.loads(pickle.dumps(thing)),
        "cloudpickle": through_cloudpickle,
        "joblib": lambda thing: through_joblib(thing, tmp_path),
    }[request.param]


@attrs.frozen
class Unregistered(tl.Layer):
    def forward(self, call):
        call.output[...] = call.xp.tanh(call.input)


class Labelled(tl.Trainer):
    def __init__(self, label, *arguments, **settings):
        self.label = label
        super().__init__(*arguments, **settings)


def new_model(backend):
    layers = tl.layers.LSTM(8), tl.layers.Dropout(0.1), Unregistered(), tl.layers.Dense(3)
    return chain(("batch", "time", 3), *layers, backend=backend, threads=1)


@pytest.mark.parametrize("steps", [0, 3])
def test_a_trainer(copied, backend, steps):
    def fit(trainer, total):
        source = tl.sources.Streams(X.reshape(-1, 3), X.reshape(-1, 3), streams=2, interval=3)
        trainer.fit(source, max_steps=total, callbacks=[tl.callbacks.WeightAveraging()])

    trainer = Labelled(
        "mine", new_model(backend), lambda y, t: abs(y - t), accumulate=2, metrics=["mae"]
    )
    trainer.groups["default"].lr = 0.05
    fit(trainer, steps)
    model, twin = copied((trainer.model, trainer))
    assert twin.model is model is not trainer.model and twin.label == "mine"
    for each in (twin, trainer):
        assert each.progress.steps == steps
        fit(each, 9)
    np.testing.assert_array_equal(twin.model.parameters.flat, trainer.model.parameters.flat)
    np.testing.assert_array_equal(*(each.best_model().parameters.flat for each in (twin, trainer)))
    assert twin.progress.history == trainer.progress.history


def test_a_stream(copied, backend):
    stream = new_model(backend).stream()
    stream.feed(X[:, :2])
    stream.step(X[:, 2])
    twin = copied(stream)
    ahead = [twin.step(X[:, time]) for time in (3, 4)]
    np.testing.assert_array_equal(ahead, [stream.step(X[:, time]) for time in (3, 4)])


def test_a_tape_says_that_it_cannot_be_copied():
    with pytest.raises(tl.UsageError, match="Copy its model"):
        copy.deepcopy(new_model("numpy").tape())
