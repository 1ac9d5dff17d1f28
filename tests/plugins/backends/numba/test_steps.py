"""Compiled steps give the bits of steps that Python takes, and are transactions as those are."""

import contextlib

import numpy as np
import pytest

import tapeloom as tl
from support import chain, normal
from tapeloom.extend import differences, take_snapshot

pytest.importorskip("numba")
from tapeloom_plugins.backends.numba import steps

L = tl.layers
IDS = np.random.default_rng(0).integers(0, 40, (203, 6))
CLASSES = IDS[:, 0] % 3


def dense(dtype="float32", **options):
    layers = L.Dense(9, "tanh"), L.Dense(3)
    model = chain(("batch", 5), *layers, backend="numba", threads=2, dtype=dtype)
    return tl.Trainer(model, "cross_entropy", tl.optimizers.Adam(0.01), **options)


def embedded(optimizer):
    x = tl.Input("x", ("batch", "time"), "int64")
    y = L.Dense(3)(L.Embedding(40, 19)(x).mean(1))
    return tl.Trainer(tl.Model(x, y, backend="numba", seed=0), "cross_entropy", optimizer)


def recurrent():
    model = chain(("batch", "time", 2), L.GRU(3), L.Dense(1), backend="numba", dtype="float64")
    return tl.Trainer(
        model, tl.losses.MSE(reduction="sum", scale=0.5), tl.optimizers.SGD(0.01, 0.9)
    )


def bounded():
    x = tl.Input("x", ("batch", 5))
    y = x * tl.Parameter((5,), 0.0, bounds=(-0.01, 0.02), name="gain")
    return tl.Trainer(tl.Model(x, y, backend="numba", dtype="float64", seed=0), "mse")


X = normal(203, 5).astype("float64")
CASES = {
    "dense": (dense, (X, CLASSES)),
    "tuned": (
        lambda: dense(
            clip_norm=0.2,
            schedule=tl.schedules.WarmUp(50),
            plan=tl.Plan(groups={"*.bias": {"lr": 0.1}}),
        ),
        (np.asfortranarray(X), CLASSES.astype("uint8")),
    ),
    "measured": (lambda: dense(metrics=["accuracy", "perplexity", "f1"]), (X, CLASSES)),
    "float64": (lambda: dense("float64"), (X, CLASSES)),
    "rows": (lambda: embedded(tl.optimizers.SGD(0.5)), (IDS, CLASSES)),
    "table": (lambda: embedded(tl.optimizers.SGD(0.5, weight_decay=0.1)), (IDS, CLASSES)),
    "recurrent": (recurrent, (normal(203, 4, 2), normal(203, 4, 1, seed=1))),
    "bounded": (bounded, (X, X)),
}


@pytest.fixture
def calls(monkeypatch):
    """The names of the compiled methods that are called."""
    found = []

    def watch(name, method):
        monkeypatch.setattr(steps.Steps, name, lambda *a: found.append(name) or method(*a))

    for name in ("passes", "update", "take"):
        watch(name, getattr(steps.Steps, name))
    return found


@contextlib.contextmanager
def in_python(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(steps, "compile_steps", lambda *_: None)
        yield


def assert_same(*trainers):
    assert not differences(*map(take_snapshot, trainers))


class Watching(tl.Callback):
    def on_step(self, trainer, loss):
        pass


@pytest.mark.parametrize("case", CASES)
def test_fit_gives_the_same_bits(monkeypatch, eager_threads, calls, case):
    new, data = CASES[case]
    options = {"batch_size": 4, "max_steps": 130, "validate_every": 37, "shuffle": case != "table"}
    with in_python(monkeypatch):
        (plain := new()).fit(data, **options)
    (fast := new()).fit(data, **options)
    assert 0 < calls.count("take") < 60
    (watched := new()).fit(data, callbacks=[Watching()], **options)
    assert "update" in calls
    assert_same(plain, fast)
    assert_same(plain, watched)


@pytest.mark.parametrize("case", CASES)
def test_steps_and_gradients_give_the_same_bits(monkeypatch, calls, case):
    new, (x, y) = CASES[case]

    def run():
        trainer, found = new(), []
        for at in range(40):
            if at == 20:
                trainer.groups["default"].lr /= 2
            found.append(trainer.step(x[at : at + 4], y[at : at + 4]))
        for at in range(12):
            loss, gradients = trainer.gradients({"x": x[at : at + 4]}, y[at : at + 4])
            found += [loss, gradients.weight, *(each.tolist() for each in gradients.values())]
        return found

    with in_python(monkeypatch):
        expected = run()
    assert run() == expected
    assert "passes" in calls


def test_only_the_rows_in_a_batch_are_touched():
    trainer = embedded(tl.optimizers.SGD(0.5))
    for _ in range(10):
        trainer.step(IDS[:4] % 5, CLASSES[:4])
    (table,) = (array for array in trainer._buffers.gradients.values() if len(array) == 40)
    table[5:] = np.nan
    trainer.step(IDS[:4] % 5, CLASSES[:4])
    assert np.isnan(table[5:]).all()
    assert np.isfinite(trainer.model.parameters.flat).all()


@pytest.mark.parametrize(
    ("case", "part", "value", "error"),
    [
        ("dense", 0, 1e300, tl.NonFiniteError),
        ("dense", 0, np.nan, tl.NonFiniteError),
        ("dense", 1, 3, tl.UsageError),
        ("float64", 1, -1, tl.UsageError),
        ("rows", 0, 40, tl.UsageError),
    ],
)
def test_a_bad_batch_changes_nothing(monkeypatch, case, part, value, error):
    new, data = CASES[case]
    data = [array.copy() for array in data]
    data[part][150] = value

    def run():
        with pytest.raises(error) as caught:
            (trainer := new()).fit(data, batch_size=4, max_epochs=1, shuffle=False)
        assert trainer.progress.steps == 37
        return trainer, str(caught.value)

    with in_python(monkeypatch):
        plain, message = run()
    fast, same = run()
    assert same == message
    assert_same(plain, fast)


@pytest.mark.parametrize("error", [tl.UsageError, ZeroDivisionError])
def test_a_metric_that_fails_stops_the_run_at_its_step(error):
    class Picky(tl.Metric):
        def measure(self, xp, prediction, target):
            if (target == 2).any():
                raise error("refuses class 2.")
            return target

    classes = CLASSES % 2
    classes[150] = 2
    options = {"batch_size": 4, "shuffle": False}
    with pytest.raises(error, match="refuses class 2"):
        (failed := dense(metrics=[Picky()])).fit((X, classes), max_epochs=1, **options)
    (stopped := dense()).fit((X, classes), max_steps=37, **options)
    assert failed.progress.steps == 37
    np.testing.assert_array_equal(failed.model.parameters.flat, stopped.model.parameters.flat)


def test_an_interrupt_after_many_steps_needs_no_checkpoint(monkeypatch):
    (whole := dense()).fit((X, CLASSES), batch_size=4, max_epochs=3)
    take, trainer = steps.Steps.take, dense()

    def interrupted(*arguments):
        take(*arguments)
        raise KeyboardInterrupt

    for _ in range(4):
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(steps.Steps, "take", interrupted)
            trainer.fit((X, CLASSES), batch_size=4, max_epochs=3)
    trainer.fit((X, CLASSES), batch_size=4, max_epochs=3)
    assert_same(whole, trainer)


def test_checkpoints_come_at_their_steps(tmp_path, calls):
    saving = tl.callbacks.Checkpoints(tmp_path, every=23, keep=None)
    dense().fit((X, CLASSES), batch_size=4, max_steps=100, callbacks=[saving])
    saved = [
        tl.load_trainer(path, threads=2).progress.steps for path in sorted(tmp_path.glob("*.tape"))
    ]
    assert saved == [23, 46, 69, 92, 100]
    assert "take" in calls


def test_learning_from_a_stream_gives_the_same_bits(monkeypatch, calls):
    def run():
        stream, (x, y) = recurrent().stream(), CASES["recurrent"][1]
        return [(stream.feed(x[at, None]).tolist(), stream.learn(y[at, None])) for at in range(20)]

    with in_python(monkeypatch):
        expected = run()
    assert run() == expected
    assert "update" in calls
