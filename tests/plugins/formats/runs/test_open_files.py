"""Saving and resuming while a reader has the file open, which Windows does not allow."""

import builtins
import errno
import io
import json
import os
import threading
import time
import weakref

import pytest

import tapeloom as tl
from support.checkpoints import DATA, small_fit, small_trainer, state
from tapeloom._base import sharing
from tapeloom_plugins.formats.runs.versions import versions


def refuse(path):
    raise PermissionError(errno.EACCES, "Access is denied", os.fspath(path))


@pytest.fixture(autouse=True)
def windows_rules(monkeypatch):
    """An open file cannot be replaced or deleted. Windows itself needs no such imitation."""
    if os.name == "nt":
        return
    files, lock, real_open = weakref.WeakSet(), threading.RLock(), open

    def noting_open(*arguments, **options):
        with lock:
            files.add(file := real_open(*arguments, **options))
        time.sleep(0.001)  # As on a slow disk, so that other threads find it open.
        return file

    def unless_open(function):
        def call(*paths, **options):
            with lock:
                if os.fspath(paths[-1]) in [str(file.name) for file in files if not file.closed]:
                    refuse(paths[-1])
                return function(*paths, **options)

        return call

    for module in (builtins, io):
        monkeypatch.setattr(module, "open", noting_open)
    for name in ("replace", "unlink"):
        monkeypatch.setattr(os, name, unless_open(getattr(os, name)))


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(sharing, "SECONDS_FOR_A_READER", 0.05)


def loaded(path):
    return state(tl.load(path, backend="numpy"))


def beside_loading_threads(path, work):
    """Do `work` while three threads load `path` in a loop, and return all that they found."""
    found, done = [], threading.Event()

    def load():
        while not done.is_set():
            try:
                found.append(loaded(path))
            except Exception as error:
                found.append(error)

    threads = [threading.Thread(target=load) for _ in range(3)]
    for thread in threads:
        thread.start()
    try:
        work()
    finally:
        done.set()
        for thread in threads:
            thread.join()
    assert found and not [error for error in found if isinstance(error, Exception)]
    return found


@pytest.mark.parametrize("name", ["a.tape", "a.npz"])
def test_saves_succeed_beside_loading_threads(tmp_path, name):
    models, path = [small_trainer(seed=seed).model for seed in range(15)], tmp_path / name
    tl.save(models[0], path)
    found = beside_loading_threads(path, lambda: [tl.save(m, path, backup=True) for m in models])
    saved = [state(model)["parameters"] for model in models]
    assert all(snapshot["parameters"] in saved for snapshot in found)
    assert loaded(path)["parameters"] == saved[-1]


def test_a_run_saves_and_prunes_beside_loading_threads(tmp_path):
    trainer = small_fit(small_trainer(), tmp_path, 1)
    saving = [tl.callbacks.Checkpoints(tmp_path, every=1, keep=1)]
    beside_loading_threads(tmp_path, lambda: small_fit(trainer, None, 15, callbacks=saving))
    small_fit(trainer, None, 16, callbacks=saving)
    assert len(versions(tmp_path)) == 1 and loaded(tmp_path) == state(trainer.model)


def test_a_save_waits_for_another_programs_reader(tmp_path):
    tl.save(small_trainer().model, path := tmp_path / "a.tape")
    new = small_trainer(seed=1).model
    with open(path, "rb") as reader:
        threading.Timer(0.2, reader.close).start()
        tl.save(new, path)
    assert loaded(path) == state(new) and os.listdir(tmp_path) == ["a.tape"]


def test_a_reader_that_never_lets_go_costs_neither_the_old_nor_the_new(tmp_path, impatient):
    old, new = small_trainer().model, small_trainer(seed=1).model
    tl.save(old, path := tmp_path / "a.tape")
    with open(path, "rb"), pytest.raises(tl.FileError, match=r"has it open.*a\.tape\.new"):
        tl.save(new, path)
    assert loaded(path) == state(old) and loaded(tmp_path / "a.tape.new") == state(new)


def test_a_held_backup_costs_no_save(tmp_path, impatient):
    models, path = [small_trainer(seed=seed).model for seed in range(3)], tmp_path / "a.tape"
    for model in models[:2]:
        tl.save(model, path, backup=True)
    with open(f"{path}.bak", "rb"), pytest.warns(tl.TapeloomWarning, match=r"bak\.new"):
        tl.save(models[2], path, backup=True)
    assert loaded(path) == state(models[2]) and loaded(f"{path}.bak.new") == state(models[1])


@pytest.mark.parametrize("name", ["", "v000001.tape"])
def test_a_load_waits_while_a_file_is_being_replaced(tmp_path, monkeypatch, name):
    trainer, real_open, opened = small_fit(small_trainer(), tmp_path, 1), open, []

    def refusing_at_first(path, *arguments, **options):
        opened.append(path)
        return refuse(path) if len(opened) in (1, 2, 4) else real_open(path, *arguments, **options)

    for module in (builtins, io):
        monkeypatch.setattr(module, "open", refusing_at_first)
    assert loaded(tmp_path / name) == state(trainer.model)


def run(folder, steps):
    saving = tl.callbacks.Checkpoints(folder, keep=1)
    return small_fit(small_trainer(), None, steps, validation=DATA, callbacks=[saving])


def recorded(folder):
    lines = (folder / "history.jsonl").read_text().splitlines()
    return [json.loads(line)["validation_loss"] for line in lines]


def test_a_held_checkpoint_is_pruned_later_and_does_not_shield_others(tmp_path):
    run(tmp_path, 3)
    with open(tmp_path / "v000001.tape", "rb"):
        run(tmp_path, 12)
    assert versions(tmp_path) == [1, 4]
    run(tmp_path, 15)
    assert versions(tmp_path) == [5]


def test_a_run_resumes_while_its_history_is_open(tmp_path):
    unbroken = run(tmp_path / "unbroken", 9)
    run(folder := tmp_path / "run", 3)
    with open(folder / "history.jsonl", "ab") as file:
        file.write(b'{"half a li')
    with open(folder / "history.jsonl", "rb"):
        assert state(run(folder, 9)) == state(unbroken)
    assert recorded(folder) == recorded(tmp_path / "unbroken")
    assert sorted(path.name for path in folder.glob("*history*")) == ["history.jsonl"]


def test_a_reader_that_forbids_writing_the_history_costs_no_checkpoint(tmp_path, monkeypatch):
    unbroken, real_open = run(tmp_path / "unbroken", 9), open

    def exclusive(path, *arguments, **options):
        held = str(path).endswith("history.jsonl")
        return refuse(path) if held else real_open(path, *arguments, **options)

    run(folder := tmp_path / "run", 3)
    with open(folder / "history.jsonl", "rb"), monkeypatch.context() as patch:
        patch.setattr(builtins, "open", exclusive)
        with pytest.warns(tl.TapeloomWarning, match=r"history\.jsonl") as caught:
            run(folder, 9)
    assert len(caught) == 1
    assert state(run(folder, 9)) == state(unbroken)
    assert recorded(folder) == recorded(tmp_path / "unbroken")
