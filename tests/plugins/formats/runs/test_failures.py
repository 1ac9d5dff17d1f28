"""Failing disks and killed processes. `TAPELOOM_KILLS=200` asks for the long run."""

import builtins
import errno
import itertools
import os
import random
import signal
import stat
import subprocess
import sys
import time
import warnings

import pytest
from click.testing import CliRunner

import tapeloom as tl
from support import PROGRAM
from support.checkpoints import (
    DATA,
    exactly,
    rich_fit,
    rich_trainer,
    small_fit,
    small_trainer,
    state,
)
from tapeloom.extend import read_snapshot
from tapeloom_plugins.command_line.program import program
from tapeloom_plugins.formats.runs.versions import versions

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals and permissions")


class Disk:
    """Fails I/O call number `first`, and if `lasting` every later one too."""

    def __init__(self, patch, code=0, first=float("inf"), lasting=False):
        self.code, self.first, self.lasting, self.calls = code, first, lasting, []
        for name in ("open", "fsync", "replace", "unlink", "listdir", "mkdir", "chmod"):
            patch.setattr(os, name, self.failing(name, getattr(os, name)))
        real_open = self.failing("open", open)
        patch.setattr(builtins, "open", lambda *a, **k: File(real_open(*a, **k), self))

    def failing(self, name, function):
        def call(*arguments, **options):
            self.calls.append(name)
            if len(self.calls) == self.first or (self.lasting and len(self.calls) > self.first):
                if name == "write":  # A disk that fills up takes part of a write.
                    function(arguments[0][: len(arguments[0]) // 2])
                raise OSError(self.code, os.strerror(self.code))
            return function(*arguments, **options)

        return call


class File:
    def __init__(self, file, disk):
        self.file = file
        for name in ("read", "readinto", "write", "flush"):
            setattr(self, name, disk.failing(name, getattr(file, name)))
        self.closing = disk.failing("close", lambda: None)

    def __getattr__(self, name):
        return getattr(self.file, name)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.file.close()
        self.closing()


@pytest.fixture
def quick_sync(monkeypatch):
    """Thousands of real syncs are slow, and change nothing that a test could see."""
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


@pytest.mark.parametrize("lasting", [False, True])
@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EIO])
def test_a_failure_at_any_call_leaves_the_old_file_or_the_new(tmp_path, quick_sync, code, lasting):
    old, new = small_trainer().model, small_trainer(seed=1).model
    for first in itertools.count(1):
        (folder := tmp_path / str(first)).mkdir()
        tl.save(old, path := folder / "a.tape")
        with pytest.MonkeyPatch.context() as patch:
            disk, error = Disk(patch, code, first, lasting), None
            try:
                tl.save(new, path, backup=True)
            except tl.FileError as caught:
                error = caught
        found = state(tl.load(path, backend="numpy"))
        if found != state(old):
            assert found == state(new)
            assert state(tl.load(folder / "a.tape.bak", backend="numpy")) == state(old)
        if len(disk.calls) < first:
            break
        if disk.calls[first - 1] != "unlink":  # Clearing up is the one call that may fail unheard.
            assert os.strerror(code) in str(error)
        assert error or found == state(new)
        assert lasting or not list(folder.glob(".*.tmp"))
    assert first > 20


@pytest.mark.parametrize(("code", "lasting"), [(errno.ENOSPC, True), (errno.EIO, False)])
def test_a_failure_at_any_call_of_a_run_loses_nothing(tmp_path, quick_sync, code, lasting):
    def run(folder, total):
        saving = tl.callbacks.Checkpoints(folder, keep=1)
        return small_fit(small_trainer("sgd"), None, total, validation=DATA, callbacks=[saving])

    unbroken = state(run(tmp_path / "unbroken", 3))
    for first in itertools.count(1):
        run(folder := tmp_path / str(first), 1)
        with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings(action="ignore"):
            disk, reached = Disk(patch, code, first, lasting), 3
            try:
                run(folder, 3)
            except tl.FileError:
                reached = 1
        assert read_snapshot(folder)["trainer"]["progress"]["steps"] >= reached
        assert state(run(folder, 3)) == unbroken
        assert len((folder / "history.jsonl").read_text().splitlines()) == 1
        if len(disk.calls) < first:
            break
    assert first > 40


@posix_only
def test_the_file_and_the_folder_are_synced_before_anything_is_pruned(tmp_path, monkeypatch):
    small_fit(small_trainer(), tmp_path, 1)
    disk = Disk(monkeypatch)
    small_fit(small_trainer(), None, 2, callbacks=[tl.callbacks.Checkpoints(tmp_path, keep=1)])
    order = [call for call in disk.calls if call in ("write", "fsync", "replace", "unlink")]
    assert order[-6:] == ["write", "fsync", "replace", "fsync", "unlink", "unlink"]
    assert versions(tmp_path) == [2]


@posix_only
def test_permissions_are_the_usual_ones_and_links_are_followed(tmp_path):
    model, path = small_trainer().model, tmp_path / "a.tape"
    (tmp_path / "usual").touch()
    tl.save(model, path)
    assert path.stat().st_mode == (tmp_path / "usual").stat().st_mode
    path.chmod(0o600)
    (tmp_path / "link.tape").symlink_to(path)
    tl.save(model, tmp_path / "link.tape", backup=True)
    assert (tmp_path / "link.tape").is_symlink()
    assert {stat.S_IMODE(p.stat().st_mode) for p in tmp_path.glob("a.tape*")} == {0o600}
    os.mkfifo(tmp_path / "pipe.tape")
    with pytest.raises(tl.FileError, match="folder or a device"):
        tl.save(model, tmp_path / "pipe.tape")


def refusing(code):
    def call(*arguments, **options):
        raise OSError(code, os.strerror(code))

    return call


@posix_only
def test_a_file_system_without_modes_locks_or_folder_syncs(tmp_path, monkeypatch):
    def sync_files_only(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            refusing(errno.EINVAL)()

    monkeypatch.setattr(os, "fsync", sync_files_only)
    monkeypatch.setattr(os, "chmod", refusing(errno.EPERM))
    monkeypatch.setattr("fcntl.flock", refusing(errno.ENOLCK))
    for total in (2, 4):
        with pytest.warns(tl.TapeloomWarning, match="has no locks"):
            trainer = small_fit(small_trainer(), tmp_path, total)
    assert state(tl.load_trainer(tmp_path, backend="numpy")) == state(trainer)


@posix_only
def test_macos_is_asked_to_flush_the_drive_and_may_decline(tmp_path, monkeypatch):
    model, asked = small_trainer().model, []
    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.setattr("fcntl.F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr("fcntl.fcntl", lambda descriptor, request: asked.append(request))
    tl.save(model, tmp_path / "a.tape")
    assert asked == [51, 51]
    monkeypatch.setattr("fcntl.fcntl", refusing(errno.ENOTSUP))
    tl.save(model, tmp_path / "b.tape")
    monkeypatch.setattr("fcntl.fcntl", refusing(errno.EIO))
    with pytest.raises(tl.FileError, match=os.strerror(errno.EIO)):
        tl.save(model, tmp_path / "c.tape")
    assert sorted(os.listdir(tmp_path)) == ["a.tape", "b.tape"]


def test_ctrl_c_in_the_middle_of_a_save_leaves_the_old_file_alone(tmp_path, monkeypatch):
    def interrupt(descriptor):
        raise KeyboardInterrupt

    tl.save(small_trainer(), tmp_path / "a.tape")
    before = (tmp_path / "a.tape").read_bytes()
    monkeypatch.setattr(os, "fsync", interrupt)
    with pytest.raises(KeyboardInterrupt):
        tl.save(small_trainer(seed=1), tmp_path / "a.tape")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [before]


TRAIN = """
import sys
import tapeloom as tl
from support.checkpoints import rich_fit, rich_trainer

class Announce(tl.Callback):
    def on_settled(self, trainer):
        print(trainer.progress.steps, flush=True)

saving = tl.callbacks.Checkpoints(sys.argv[1], every=1, keep=1)
rich_fit(rich_trainer(), 10**6, callbacks=[saving, Announce()])
"""


def test_a_process_killed_at_random_moments_loses_nothing(tmp_path):
    chance, unbroken = random.Random(0), rich_trainer()
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    for _ in range(int(os.environ.get("TAPELOOM_KILLS", "4"))):
        command = [sys.executable, "-c", TRAIN, tmp_path]
        with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment) as process:
            try:
                announced = [process.stdout.readline()]
                with pytest.raises(tl.FileError, match="another run is writing"):
                    rich_fit(rich_trainer(), 1, checkpoints=tmp_path)
                time.sleep(chance.uniform(0, 0.05))
            finally:
                process.kill()
            announced += process.stdout.readlines()
        saved = tl.load_trainer(tmp_path, backend="numpy", threads=1)
        assert saved.progress.steps >= int(announced[-1])
        assert not saved.progress.history or read_snapshot(tmp_path, version="best")
        # One step more, since the checkpoint may be from either side of an epoch's end.
        total = saved.progress.steps + 1
        assert state(rich_fit(saved, total)) == state(rich_fit(unbroken, total))


@posix_only
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_makes_a_command_finish_its_step_and_save(tmp_path, number):
    (text := tmp_path / "a.txt").write_text("the quick brown fox jumps over the lazy dog. " * 200)
    command = ["text", "train", text, "--backend", "numpy", "--threads", "1", "--units", "16"]
    command += ["--save-every", "1000000", "--run"]
    endless = [*PROGRAM, *map(str, command), tmp_path / "run", "--max-steps", "1000000"]
    with subprocess.Popen(endless, stderr=subprocess.DEVNULL, stdout=subprocess.DEVNULL) as process:
        try:
            while not (tmp_path / "run" / "history.jsonl").exists():
                assert process.poll() is None
                time.sleep(0.02)
            time.sleep(0.3)
            process.send_signal(number)
            assert process.wait(120) == 0
        finally:
            process.kill()
    stopped = read_snapshot(tmp_path / "run")["trainer"]["progress"]["steps"]
    ends = []
    for folder in (tmp_path / "run", tmp_path / "unbroken"):
        arguments = [*map(str, [*command, folder, "--max-steps", stopped + 1])]
        assert CliRunner().invoke(program, arguments, catch_exceptions=False).exit_code == 0
        snapshot = read_snapshot(folder)
        ends.append(exactly([snapshot[key] for key in ("parameters", "optimizer", "carried")]))
    assert ends[0] == ends[1]
