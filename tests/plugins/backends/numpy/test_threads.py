"""How many threads a backend takes, and what it leaves behind."""

import itertools
import os
import pickle
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import threadpoolctl

import tapeloom as tl
from support import chain
from tapeloom._base.memory import host_bytes
from tapeloom.extend import Backend
from tapeloom_plugins.backends.numpy import blas
from tapeloom_plugins.backends.numpy.backend import NumpyBackend


def dense(**options):
    return chain(("batch", 2), tl.layers.Dense(1), **options)


def quota_of_version_1(folder, quota):
    return {f"{folder}/cpu.cfs_quota_us": str(quota), f"{folder}/cpu.cfs_period_us": "100000"}


@pytest.fixture
def cgroups(monkeypatch, tmp_path):
    """The control groups of a made-up host, which lets this process use 8 of its 16 cores."""
    monkeypatch.setattr(os, "cpu_count", lambda: 16)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)), raising=False)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr("tapeloom._base.cgroups._ROOT", tmp_path)
    groups = {"": "pod/job", "cpu,cpuacct": "slurm/7"}
    monkeypatch.setattr("tapeloom._base.cgroups._own_groups", lambda: groups)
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
        (quota_of_version_1("cpu/slurm/7", 300000), 3),
        (quota_of_version_1("cpu,cpuacct/slurm", 200000), 2),
        (quota_of_version_1("cpu/other", 100000), 8),
    ],
)
def test_the_default_count_follows_affinity_and_quotas(cgroups, backend, files, expected):
    for name, text in files.items():
        (cgroups / name).parent.mkdir(parents=True, exist_ok=True)
        (cgroups / name).write_text(text + "\n")
    assert dense(backend=backend).backend.threads == expected


@pytest.mark.parametrize(("value", "expected"), [("3", 3), ("4,2", 4), ("99", 8), ("", 8)])
def test_the_environment_can_lower_the_default_but_not_a_given_count(
    cgroups, monkeypatch, value, expected
):
    monkeypatch.setenv("OMP_NUM_THREADS", value)
    assert dense().backend.threads == expected
    assert dense(threads=12).backend.threads == 12


@pytest.mark.parametrize(("threads", "expected"), [(None, 1), (3, 3)])
def test_blas_has_one_thread_unless_more_are_asked_for(cgroups, monkeypatch, threads, expected):
    counts, model = [8], dense(threads=threads)
    monkeypatch.setattr(
        blas, "_libraries", lambda: [blas.Library(lambda: counts[-1], counts.append, False)]
    )
    for each in (model, model.clone(backend="numpy"), pickle.loads(pickle.dumps(model))):
        with each.backend.running():
            assert counts[-1] == expected
        assert counts[-1] == 8


def in_another_thread(function, *arguments):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *arguments).result()


def test_the_limit_holds_from_any_thread_and_the_last_pass_restores_the_count():
    controller = threadpoolctl.ThreadpoolController().select(threading_layer="pthreads")
    if not controller.lib_controllers:
        pytest.skip("this BLAS has no count for the whole process")

    def count():
        return min(library.num_threads for library in controller.lib_controllers)

    with controller.limit(limits=3):  # This also makes it ignore every other thread.
        first, second = NumpyBackend(2).running(), NumpyBackend(1).running()
        first.__enter__()
        counts = [count()]
        in_another_thread(second.__enter__)
        counts.append(count())
        first.__exit__()
        counts.append(count())
        in_another_thread(second.__exit__)
        assert [*counts, count()] == [2, 1, 1, 3]


def test_a_count_for_each_thread_is_limited_and_restored_in_each(monkeypatch):
    counts = {}
    library = blas.Library(
        lambda: counts.get(threading.get_ident(), 4),
        lambda count: counts.update({threading.get_ident(): count}),
        per_thread=True,
    )
    monkeypatch.setattr(blas, "_libraries", lambda: [library])

    def seen():
        with NumpyBackend(2).running():
            inside = library.count()
        return inside, library.count()

    with NumpyBackend(1).running():
        assert (in_another_thread(seen), seen()) == ((2, 4), (2, 1))
    assert library.count() == 4


def is_interrupted(context, place):
    """Enter and leave `context`, with Ctrl-C at its call or line of this number."""
    places, tracer = itertools.count(), sys.gettrace()

    def interrupt(frame, event, _):
        if event in ("call", "line") and next(places) == place:
            raise KeyboardInterrupt
        return interrupt

    try:
        sys.settrace(interrupt)
        with context():
            pass
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(tracer)
    return False


@pytest.mark.usefixtures("no_collection")
@pytest.mark.parametrize("per_thread", [False, True])
@pytest.mark.parametrize("cls", [Backend, NumpyBackend])
def test_ctrl_c_at_any_point_of_a_pass_puts_blas_and_warnings_back(monkeypatch, cls, per_thread):
    counts, before = [4], np.geterr()
    library = blas.Library(lambda: counts[-1], counts.append, per_thread)
    monkeypatch.setattr(blas, "_libraries", lambda: [library])
    monkeypatch.setattr(blas.limits, "_lock", threading.RLock())  # A tracer can skip a release.
    place = 0
    while is_interrupted(cls(1).running, place):
        assert (counts[-1], np.geterr()) == (4, before), place
        place += 1
    assert place > 10


FORK = """
import os, signal, threading, numpy as np, tapeloom as tl
from tapeloom_plugins.backends.numpy.blas import limits
x = tl.Input("x", ("batch", 2))
model = tl.Model(x, tl.layers.Dense(1)(x), backend="numpy")
threading.Thread(target=limits._lock.acquire).start()  # As on its way into a pass.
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


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no control groups")
def test_a_parent_groups_memory_limit_counts(cgroups):
    (cgroups / "pod").mkdir()
    found = []
    for limit in (1000, 3000):
        (cgroups / "pod" / "memory.max").write_text(f"{limit}\n")
        found.append(host_bytes.__wrapped__())
    assert found[1] - found[0] == 2000
