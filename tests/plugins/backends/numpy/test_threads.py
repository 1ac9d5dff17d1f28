"""How many threads a backend takes, and what it leaves behind."""

import os
import subprocess
import sys
import types

import pytest

import tapeloom as tl
from support import chain, normal
from tapeloom_plugins.backends.numpy import backend as numpy_backend
from tapeloom_plugins.backends.numpy import host


def dense(**options):
    return chain(("batch", 2), tl.layers.Dense(1), **options)


@pytest.fixture
def cgroups(monkeypatch, tmp_path):
    """The control groups of a made-up host, which lets this process use 8 of its 16 cores."""
    monkeypatch.setattr(os, "cpu_count", lambda: 16)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)), raising=False)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr(host, "_CGROUPS", tmp_path)
    monkeypatch.setattr(host, "_own_cgroup", lambda: "pod/job")
    return tmp_path


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, 8),
        ({"cpu.max": "max 100000"}, 8),
        ({"cpu.max": "1200000 100000"}, 8),
        ({"cpu.max": "250000 100000"}, 2),
        ({"cpu.max": "50000 100000"}, 1),
        ({"pod/cpu.max": "300000 100000", "pod/job/cpu.max": "500000 100000"}, 3),
        ({"other/cpu.max": "100000 100000"}, 8),
        ({"cpu/cpu.cfs_quota_us": "400000", "cpu/cpu.cfs_period_us": "100000"}, 4),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 8),
    ],
)
def test_the_default_count_follows_affinity_and_quotas(cgroups, backend, files, expected):
    for name, text in files.items():
        (cgroups / name).parent.mkdir(parents=True, exist_ok=True)
        (cgroups / name).write_text(text + "\n")
    assert dense(backend=backend).backend.threads == expected


@pytest.mark.parametrize(("value", "expected"), [("3", 3), ("99", 8), ("", 8)])
def test_the_environment_can_lower_the_default_but_not_a_given_count(
    cgroups, monkeypatch, value, expected
):
    monkeypatch.setenv("OMP_NUM_THREADS", value)
    assert dense().backend.threads == expected
    assert dense(threads=12).backend.threads == 12


def test_ctrl_c_on_the_way_into_a_pass_puts_blas_back(monkeypatch):
    counts = [4]

    def set_count(count):
        counts.append(count)
        if len(counts) == 2:
            raise KeyboardInterrupt

    blas = types.SimpleNamespace(get_num_threads=lambda: counts[-1], set_num_threads=set_count)
    monkeypatch.setattr(numpy_backend, "_blas_libraries", lambda: [blas])
    model = dense(backend="numpy", threads=1)
    with pytest.raises(KeyboardInterrupt):
        model.predict(normal(1, 2))
    model.predict(normal(1, 2))
    assert counts == [4, 1, 4, 1, 4]


FORK = """
import os, signal, numpy as np, tapeloom as tl
from tapeloom_plugins.backends.numpy.backend import _blas
x = tl.Input("x", ("batch", 2))
model = tl.Model(x, tl.layers.Dense(1)(x), backend="numpy")
_blas._lock.acquire()  # As another thread would, on its way into a pass.
if not os.fork():
    signal.alarm(60)
    model.predict(np.ones((1, 2)))
    os._exit(0)
assert os.wait()[1] == 0
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system cannot fork")
def test_a_child_forked_while_another_thread_starts_a_pass_can_run():
    result = subprocess.run([sys.executable, "-c", FORK], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
