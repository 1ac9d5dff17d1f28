"""A run knows what it began from and what it was trained on, and keeps a long history cheaply."""

import logging
import shutil

import numpy as np
import pytest

import tapeloom as tl
from support import chain, normal
from tapeloom.extend import fingerprint, read_snapshot, write_snapshot

X = normal(8, 3)


def new_model(change=0.0):
    model = chain(("batch", 3), tl.layers.Dense(3), backend="numpy", threads=1)
    model.parameters["l0.bias"][0] += change
    return model


def fit(model, folder, epochs, data=(X, X), callbacks=(), **options):
    trainer = tl.Trainer(model, "mse")
    return trainer.fit(data, max_epochs=epochs, checkpoints=folder, callbacks=callbacks, **options)


class Crash(tl.Callback):
    def __init__(self, step):
        self.step = step

    def on_step(self, trainer, loss):
        if trainer.progress.steps == self.step:
            raise RuntimeError


def test_other_first_weights_are_a_named_difference(tmp_path):
    fit(new_model(), tmp_path, 2)
    with pytest.raises(tl.UsageError, match="first weights"):
        fit(new_model(0.01), tmp_path, 3)
    assert len(fit(new_model(0.01), tmp_path, 3, allow_changes=True)) == 3
    assert len(fit(new_model(0.01), tmp_path, 4)) == 4


def test_a_model_that_came_from_the_run_resumes_it(tmp_path):
    averaging = [tl.callbacks.WeightAveraging()]
    fit(model := new_model(), tmp_path, 3, callbacks=averaging)
    with pytest.raises(RuntimeError):
        fit(model, tmp_path, 9, callbacks=[Crash(5)])
    makers = (
        lambda: model,
        lambda: tl.load(tmp_path, version=3),
        lambda: tl.load(tmp_path),
        new_model,
    )
    for epochs, make in enumerate(makers, 5):
        made = make()
        made = (
            made
            if made.backend.name == "numpy"
            else tl.Model.from_graph(made.graph, made.parameters, backend="numpy", threads=1)
        )
        assert len(fit(made, tmp_path, epochs)) == epochs


@pytest.mark.parametrize("kind", ["arrays", "streams"])
def test_any_edit_to_data_in_memory_is_noticed(tmp_path, kind):
    data = np.zeros((400_000, 3), "float32")
    model = chain(("batch", "time", 3), tl.layers.Dense(3)) if kind == "streams" else new_model()

    def run():
        parts = np.split(data, 40)
        given = tl.sources.Streams(parts, parts) if kind == "streams" else (data, data)
        tl.Trainer(model.clone(), "mse").fit(given, max_steps=1, checkpoints=tmp_path)

    run()
    run()
    data[10_001, 1] = 1
    with pytest.raises(tl.UsageError, match="whole_hash"):
        run()


@pytest.mark.parametrize("kind", ["arrays", "streams"])
def test_an_edit_to_a_memory_map_is_noticed(tmp_path, kind):
    data = np.lib.format.open_memmap(tmp_path / "x.npy", "w+", "float32", (400_000, 3))
    model = chain(("batch", "time", 3), tl.layers.Dense(3)) if kind == "streams" else new_model()
    given = tl.sources.Streams(*[np.split(data, 40)] * 2) if kind == "streams" else (data, data)
    tl.Trainer(model.clone(), "mse").fit(given, max_steps=1, checkpoints=tmp_path / "run")
    data[10_001, 1] = 1
    with pytest.raises(tl.UsageError, match="whole_hash"):
        tl.Trainer(model.clone(), "mse").fit(given, max_steps=2, checkpoints=tmp_path / "run")


def test_a_sampled_hash_still_matches(tmp_path, monkeypatch):
    monkeypatch.setattr("tapeloom._execution.batches.most_mapped_bytes", lambda strategy: 1000)
    data = normal(400_000, 3)
    np.save(tmp_path / "data.npy", data)
    mapped = np.load(tmp_path / "data.npy", mmap_mode="r")
    assert set(fingerprint(data)) - set(fingerprint(mapped[:])) == {"whole_hash"}
    for steps, given in enumerate((mapped, data, mapped), 1):
        trainer = tl.Trainer(new_model(), "mse")
        trainer.fit((given, given), max_steps=steps, checkpoints=tmp_path / "run")
        assert trainer.progress.steps == steps


def test_a_limit_that_is_reached_says_so(caplog):
    trainer = tl.Trainer(new_model(), "mse")
    with caplog.at_level(logging.INFO, "tapeloom"):
        trainer.fit((X, X), max_epochs=1)
        assert not caplog.text
        trainer.fit((X, X), max_epochs=1)
    assert "max_epochs=1 is already reached. Limits are totals" in caplog.text


def test_a_long_history_is_written_once_and_read_whole(tmp_path, monkeypatch):
    monkeypatch.setattr("tapeloom_plugins.formats.tape_format.history.RECORDS_IN_A_FILE", 4)
    whole, run = fit(new_model(), None, 30), tmp_path / "run"
    with pytest.raises(RuntimeError):
        fit(new_model(), run, 30, callbacks=[Crash(24)])
    latest = max(run.glob("*.tape"))
    assert tl.load_trainer(latest, backend="numpy", threads=1).progress.history == whole[:23]
    write_snapshot(read_snapshot(latest), tmp_path / "converted.tape")
    assert len(read_snapshot(tmp_path / "converted.tape")["trainer"]["progress"]["history"]) == 23
    with pytest.warns(tl.TapeloomWarning, match="without the first records"):
        alone = read_snapshot(shutil.copy(latest, tmp_path))
    assert alone["trainer"]["progress"]["history"] == whole[20:23]

    assert fit(new_model(), run, 30) == whole
    assert len(list(run.glob("history/*.tape"))) == 7
    finished = read_snapshot(shutil.copy(max(run.glob("*.tape")), tmp_path))
    assert finished["trainer"]["progress"]["history"] == whole
