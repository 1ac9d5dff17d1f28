"""Real `mpiexec` jobs, on loopback."""

import importlib.util
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import support
import tapeloom as tl
from support import BACKENDS, PROGRAM, run_command
from support.ranks import CHECKS
from support.training import assert_close
from tapeloom.extend import read_snapshot

LOOPBACK = {
    "UCX_TLS": "self,sm",
    "UCX_NET_DEVICES": "lo",
    "FI_TCP_IFACE": "lo",
    "FI_SOCKETS_IFACE": "lo",
}
RANKS = [sys.executable, "-m", "support.ranks"]
MPIEXEC = shutil.which("mpiexec", path=Path(sys.executable).parent) or shutil.which("mpiexec")
needs_mpi = pytest.mark.skipif(
    not (MPIEXEC and importlib.util.find_spec("mpi4py")), reason="mpi4py or mpiexec is absent"
)


def start(ranks, *command):
    environment = os.environ | LOOPBACK | {"PYTHONPATH": str(Path(support.__file__).parents[1])}
    environment.pop("OMP_NUM_THREADS", None)
    return subprocess.Popen(
        [MPIEXEC, "-n", str(ranks), *map(str, command)],
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def finish(job):
    """Return a job's status and output. A job that hangs fails the test."""
    try:
        output, errors = job.communicate(timeout=600)
    finally:
        job.kill()
    return subprocess.CompletedProcess(job.args, job.returncode, output, errors)


def saved_steps(folder):
    return read_snapshot(folder)["trainer"]["progress"]["steps"]


def launch(ranks, *command):
    return finish(start(ranks, *command))


@needs_mpi
@pytest.mark.parametrize("ranks", [2, 3])
def test_every_check_passes_on_every_rank(ranks, tmp_path):
    result = launch(ranks, *RANKS, "run_checks", tmp_path, *BACKENDS)
    assert result.returncode == 0, result.stderr
    for rank in range(ranks):
        faults = json.loads((tmp_path / f"{rank}.json").read_text())
        assert len(faults) == len(CHECKS) * len(BACKENDS)
        assert not any(faults.values()), "\n".join(f"{k}: {v}" for k, v in faults.items() if v)


@needs_mpi
@pytest.mark.parametrize("mishap", ["raise", "kill", "outside", "stuck"])
def test_a_failed_rank_ends_the_job_and_the_run_resumes(mishap, tmp_path):
    result = launch(2, *RANKS, "train", tmp_path, mishap)
    assert result.returncode != 0
    assert mishap == "kill" or "the last rank gave up" in result.stderr
    assert saved_steps(tmp_path) == 6
    result = launch(2, *RANKS, "train", tmp_path)
    assert result.returncode == 0, result.stderr
    assert saved_steps(tmp_path) == 12


@pytest.fixture
def text_train(tmp_path):
    (tmp_path / "text.txt").write_text("the loom weaves a tape. the tape feeds the loom. " * 60)
    small = ["--units", 8, "--streams", 5, "--backend", "numpy"]
    return ["text", "train", tmp_path / "text.txt", *small]


@needs_mpi
def test_a_command_speaks_once_and_carries_on_with_other_ranks(text_train, tmp_path):
    alone = run_command(*text_train, "--run", tmp_path / "alone", "--max-steps", 8)
    shared = [*PROGRAM, *text_train, "--run", tmp_path / "shared", "--strategy", "mpi"]
    first = launch(2, *shared, "--max-steps", 4)
    assert first.returncode == 0, first.stderr
    assert len(first.stderr.splitlines()) == len(alone.stderr.splitlines())
    second = launch(3, *shared, "--max-steps", 8)
    assert second.returncode == 0, second.stderr
    assert second.stderr.count("ranks was 2 and is now 3") == 1
    found, expected = (tl.load(tmp_path / name).parameters for name in ("shared", "alone"))
    assert_close(found, expected, 1e-5)

    refused = launch(2, *shared, "--seed", 1)
    assert refused.returncode != 0
    assert refused.stderr.count("Error: This is not the run") == 1
    assert "Traceback" not in refused.stderr


@needs_mpi
def test_a_signal_to_the_launcher_saves_and_stops_every_rank(text_train, tmp_path):
    endless = ["--steps", 10**9, "--patience", 10**9, "--save-every", 10**9]
    job = start(2, *PROGRAM, *text_train, *endless, "--run", tmp_path / "run", "--strategy", "mpi")
    assert job.stderr.readline()
    job.send_signal(signal.SIGTERM)
    result = finish(job)
    assert result.stderr.count("Stopped.") == 1, result.stderr
    assert saved_steps(tmp_path / "run") < 10**9


@needs_mpi
def test_without_a_launcher_there_is_one_rank(text_train, tmp_path):
    arguments = [*text_train, "--max-steps", 3]
    run_command(*arguments, "--run", tmp_path / "a")
    run_command(*arguments, "--run", tmp_path / "b", "--strategy", "mpi", env=os.environ | LOOPBACK)
    assert_close(tl.load(tmp_path / "b").parameters, tl.load(tmp_path / "a").parameters, 0)


@needs_mpi
def test_another_librarys_launcher_is_an_error(text_train, tmp_path):
    environment = os.environ | LOOPBACK | {"SLURM_STEP_NUM_TASKS": "4"}
    arguments = [*text_train, "--run", tmp_path / "run", "--strategy", "mpi"]
    result = run_command(*arguments, env=environment, check=False)
    assert "4 ranks were launched, but each sees only itself" in result.stderr


def test_without_the_extra_the_message_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "mpi4py.MPI", None)
    with pytest.raises(tl.PluginError, match=r"pip install 'tapeloom\[mpi\]'"):
        tl.Trainer(support.chain(("batch", 2), tl.layers.Dense(1)), "mse", strategy="mpi")
