"""Compiled formulas on disk."""

import os
from pathlib import Path

import numpy as np
import pytest

pytest.importorskip("numba")
from tapeloom_plugins.backends.numba.blocks import cache
from tapeloom_plugins.backends.numba.nests.keeping import kept
from tapeloom_plugins.formulas import operations, scans
from tapeloom_plugins.formulas.expressions import FLOAT, constant, leaf
from tapeloom_plugins.formulas.reusing import TIME


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "_formula_folder", lambda: tmp_path / "formulas")
    return tmp_path / "formulas"


def test_code_is_made_once_for_each_key(folder):
    assert cache.cached_code("a", lambda: b"first") == b"first"
    assert cache.cached_code("b", lambda: b"second") == b"second"
    assert cache.cached_code("a", lambda: b"again") == b"first"


@pytest.mark.parametrize(
    "damage",
    [
        lambda own, other: own[:-1],
        lambda own, other: own.replace(b"mine", b"mime"),
        lambda own, other: other,
    ],
    ids=["cut short", "changed", "another key's"],
)
def test_a_damaged_file_is_made_again(folder, damage):
    cache.cached_code("a", lambda: b"mine")
    (path,) = folder.iterdir()
    cache.cached_code("b", lambda: b"theirs")
    (other,) = set(folder.iterdir()) - {path}
    path.write_bytes(damage(path.read_bytes(), other.read_bytes()))
    assert cache.cached_code("a", lambda: b"mended") == b"mended"
    assert cache.cached_code("a", lambda: b"again") == b"mended"


def test_a_full_disk_costs_only_the_caching(folder, monkeypatch):
    def fill(path, content):
        path.touch()
        raise OSError("No space left on device")

    monkeypatch.setattr(Path, "write_bytes", fill)
    assert cache.cached_code("a", lambda: b"code") == b"code"
    assert not list(folder.iterdir())


def test_the_oldest_files_make_room(folder, monkeypatch):
    monkeypatch.setattr(cache, "_MOST_FORMULAS", 4)
    for number in range(10):
        cache.cached_code(str(number), lambda: b"kept")
        os.utime(max(folder.iterdir(), key=os.path.getmtime), (number, number))
        assert len(list(folder.iterdir())) <= 4
    assert cache.cached_code("8", lambda: b"new") == b"kept"
    assert cache.cached_code("0", lambda: b"new") == b"new"


def test_assembly_is_kept_by_all_that_a_formula_computes(folder):
    def steps(factor=2.0, cut=slice(1, 4), dtype=FLOAT, reverse=False):
        x = operations.cut(leaf("x", (5, TIME), dtype), 0, cut)

        def step(states, entries):
            scaled = operations.elementwise("multiply", states[0], constant(factor, dtype))
            return [operations.elementwise("add", scaled, entries[0])], states

        return tuple(scans.scan(step, [leaf("h", (TIME,), dtype)], [x], 3, reverse=reverse).outputs)

    changes = {"factor": 3.0, "cut": slice(2, 5), "dtype": np.dtype("int64"), "reverse": True}
    assert kept(steps(), lambda: TIME // 2) == TIME // 2
    for name, value in changes.items():
        assert kept(steps(**{name: value}), lambda name=name: name) == name
    assert kept(steps(), lambda: "again") == TIME // 2


def test_assembly_is_not_kept_for_what_may_hold_code(folder):
    assert [kept((np.tanh,), lambda n=n: n) for n in (1, 2)] == [1, 2]
