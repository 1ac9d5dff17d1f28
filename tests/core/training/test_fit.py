import numpy as np
import pytest

import tapeloom as tl
from support import chain, normal
from support.training import as_bytes, assert_close, mlp, regression
from tapeloom.extend import fingerprint


class Events(tl.Callback):
    def __init__(self):
        self.seen, self.losses = [], []

    def on_start(self, trainer):
        self.seen.append("start")

    def on_step(self, trainer, loss):
        self.seen.append("step")
        self.losses.append(loss)

    def on_record(self, trainer, record):
        self.seen.append("record")

    def on_end(self, trainer):
        self.seen.append("end")

    def close(self):
        self.seen.append("close")


class Pairs(tl.Source):
    def __init__(self, rows=20):
        self.arrays = regression(rows)

    def batches(self, epoch, random):
        for start in range(0, len(self.arrays[0]), 8):
            yield tuple(array[start : start + 8] for array in self.arrays)


def trained(data, backend=None, **options):
    trainer = tl.Trainer(mlp(backend=backend), "mse", tl.optimizers.Adam(0.01))
    trainer.fit(data, **{"batch_size": 8, "max_epochs": 2} | options)
    return as_bytes(trainer.model.parameters)


def test_fit_learns(backend):
    trainer = tl.Trainer(mlp(backend=backend), "mse", tl.optimizers.Adam(0.03))
    history = trainer.fit(regression(256), max_epochs=30, validation=regression(64, seed=1))
    losses = history.column("validation_loss")
    assert losses[-1] < losses[0] / 2


def test_without_shuffling_fit_is_a_loop_of_steps(backend):
    trainer = tl.Trainer(mlp(backend=backend), "mse", tl.optimizers.Adam(0.01))
    for batch in [*Pairs().batches(0, None)] * 2:
        trainer.step(*batch)
    expected = as_bytes(trainer.model.parameters)
    assert trained(regression(), backend, shuffle=False) == expected
    assert trained(Pairs(), backend) == expected


def test_memory_maps_and_lists_train_as_arrays_do(tmp_path):
    for name, array in zip("xy", regression(), strict=True):
        np.save(tmp_path / name, array)
    mapped = tuple(np.load(tmp_path / f"{name}.npy", mmap_mode="r") for name in "xy")
    assert trained(mapped) == trained(regression()) == trained([a.tolist() for a in regression()])


def test_each_epoch_visits_every_row_once_in_an_order_of_its_own():
    def visits(seed):
        model, events = chain(("batch", 1), tl.layers.Dense(1, bias=False), seed=seed), Events()
        data = np.zeros((12, 1)), np.arange(12)  # Each step's loss is its row's number.
        tl.Trainer(model, "mae").fit(data, batch_size=1, max_epochs=2, callbacks=[events])
        return events.losses

    order = visits(0)
    assert sorted(order[:12]) == sorted(order[12:]) == list(range(12))
    assert order[:12] != order[12:]
    assert order == visits(0) != visits(1)


def test_the_history_weighs_uneven_batches_and_samples():
    trainer = tl.Trainer(mlp(dtype="float64"), "mse", tl.optimizers.SGD(0), metrics=["mae"])
    (inputs, targets), weights, validation = regression(), normal(20) ** 2, regression(70, seed=1)
    errors = trainer.model.predict(inputs) - targets
    held_out = trainer.model.predict(validation[0]) - validation[1]
    history = trainer.fit(
        (inputs, targets, weights), batch_size=8, max_epochs=1, validation=validation
    )
    expected = {
        "step": 3,
        "epoch": 1,
        "loss": np.average((errors**2).mean(axis=1), weights=weights),
        "mae": np.average(np.abs(errors).mean(axis=1), weights=weights),
        "validation_loss": np.mean(held_out**2),
        "validation_mae": np.abs(held_out).mean(),
    }
    assert_close(history[0], expected)
    assert "validation_mae" in str(history)


def test_limits_are_totals_and_only_stop_the_run(backend):
    def make():
        layers = tl.layers.Dense(5), tl.layers.Dropout(0.3), tl.layers.Dense(2)
        model = chain(("batch", 3), *layers, backend=backend)
        return tl.Trainer(model, "mse", schedule=tl.schedules.Cosine(9), accumulate=2)

    options = {"batch_size": 8, "validation": regression(seed=1)}
    whole, parts = make(), make()
    expected = whole.fit(regression(), max_epochs=4, **options)
    for limit, steps in [("steps", 1), ("epochs", 3), ("steps", 7), ("seconds", 7), ("steps", 7)]:
        value = {"steps": steps, "epochs": 1, "seconds": 0}[limit]
        parts.fit(regression(), **{f"max_{limit}": value}, **options)
        assert parts.progress.steps == steps
    assert parts.fit(regression(), max_epochs=4, **options) == expected
    assert as_bytes(parts.model.parameters) == as_bytes(whole.model.parameters)


def test_a_time_limit_ends_an_endless_source():
    class Endless(tl.Source):
        def batches(self, epoch, random):
            while True:
                yield regression()

    trainer = tl.Trainer(mlp(backend="numpy"), "mse")
    trainer.fit(Endless(), max_seconds=0.02)
    assert trainer.progress.epochs == 0


def test_events_come_in_order_and_records_can_follow_steps():
    events = Events()
    history = tl.Trainer(mlp(), "mse").fit(
        Pairs(), max_steps=5, validate_every=2, callbacks=[events]
    )
    assert events.seen == ["start", *["step", "step", "record"] * 2, "step", "end", "close"]
    assert history.column("step") == [2, 4]


def test_after_an_error_callbacks_close_and_the_trainer_can_fit_again():
    trainer, events, (inputs, targets) = tl.Trainer(mlp(), "mse"), Events(), regression()
    with pytest.raises(tl.NonFiniteError):
        trainer.fit((inputs * np.nan, targets), max_epochs=1, callbacks=[events])
    assert events.seen == ["start", "close"]
    assert len(trainer.fit((inputs, targets), max_epochs=1)) == 1


def test_new_data_starts_an_epoch_afresh():
    trainer = tl.Trainer(mlp(), "mse")
    trainer.fit(regression(), batch_size=8, max_steps=2)
    trainer.fit(regression(seed=1), batch_size=8, max_epochs=1)
    assert trainer.progress.steps == 2 + 3


def test_a_fingerprint_sees_one_changed_value_in_a_modest_array():
    array = normal(1000, 100)
    before = fingerprint(array)
    assert fingerprint(np.asfortranarray(array)) == before
    array[503, 7] += 1
    assert fingerprint(array) != before


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (regression(), {"max_epochs": None}, "would never end"),
        (regression(), {"max_steps": -1}, "max_steps must be"),
        (regression(), {"batch_size": 0}, "batch_size must be"),
        (regression(), {"save_every": 5}, "needs a folder"),
        ((normal(5, 3), normal(4, 2)), {}, "same number of rows"),
        (regression(0), {}, "at least one"),
        (normal(5, 3), {}, "Expected \\(inputs, targets\\)"),
        (Pairs(0), {}, "Pairs gave no batches"),
    ],
)
def test_mistakes_are_named(data, options, message):
    with pytest.raises(tl.UsageError, match=message):
        tl.Trainer(mlp(), "mse").fit(data, **{"max_epochs": 1} | options)


def test_more_rows_than_can_be_shuffled_are_refused_at_once():
    x = tl.Input("x", ("batch", 1))
    rows = np.broadcast_to(np.ones((1, 1), "float32"), (10**13, 1))
    with pytest.raises(tl.UsageError, match="Shuffling"):
        tl.Trainer(tl.Model(x, tl.layers.Dense(1)(x)), "mse").fit((rows, rows), max_steps=1)
