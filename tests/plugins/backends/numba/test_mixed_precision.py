"""Products on 16-bit integers. Every x86 processor can run them, if not quickly."""

import os
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tapeloom as tl
from support import chain, forward_only, normal
from support.guarded import framed, guarded_arenas

pytest.importorskip("numba")

from tapeloom_plugins.backends.numba.blocks import products, target

pytestmark = pytest.mark.skipif(not target.X86, reason="16-bit products are only for x86")
sizes = st.integers(1, 40) | st.sampled_from([63, 65, 257, 530, 1100])


@pytest.fixture
def mixed(monkeypatch):
    from tapeloom_plugins.backends.numba.blocks.mixed_products import MIXED

    monkeypatch.setattr(target, "FAST_PAIRS", True)
    return MIXED._replace(repays=lambda *sizes: True)


@settings(max_examples=60)
@given(sizes, sizes, sizes, st.data())
def test_the_error_is_small_beside_each_row_and_column(
    mixed, eager_threads, rows, columns, depth, data
):
    flip_a, flip_b, adds = (data.draw(st.booleans()) for _ in range(3))
    down, across = 1e3 ** normal(rows, 1), 1e3 ** normal(columns, seed=4)
    _, a = framed(normal(rows, depth) * down, flip_a)
    _, b = framed(normal(depth, columns, seed=1) * across, flip_b)
    frame, c = framed(normal(rows, columns, seed=2) * down * across, False)
    expected = a.astype(float) @ b + adds * c
    products.product(c, a, b, c if adds else None, data.draw(st.integers(1, 3)), mixed)()
    # Each operand is within half of one step in 2,894 of the largest in its row or column.
    left, right = abs(a).max(1, keepdims=True) / 5780, abs(b).max(0) / 5780
    bound = left * abs(b).sum(0) + abs(a).sum(1, keepdims=True) * right + 1e-6 * abs(expected)
    assert (abs(c - expected) <= bound).all()
    assert np.isnan(frame).sum() == frame.size - c.size


@pytest.mark.parametrize("value", [1, -1, 0, 1e-25, 1e30, np.inf, np.nan])
def test_the_largest_sums_and_special_values(mixed, value):
    a, b, c = (np.ones(shape, np.float32) for shape in ((7, 512), (512, 20), (7, 20)))
    a[3] = value
    products.product(c, a, b, mixed=mixed)()
    np.testing.assert_allclose(np.delete(c, 3, 0), 512, rtol=1e-6)
    if np.isfinite(value):
        np.testing.assert_allclose(c[3], 512 * value, rtol=1e-6)
    else:
        assert not np.isfinite(c[3]).any()


def trainer(cell, **options):
    model = chain(("batch", "time", 37), cell, tl.layers.Dense(50), backend="numba", **options)
    return tl.Trainer(model, "mse")


@pytest.mark.parametrize(
    "cell", [tl.layers.LSTM(70), tl.layers.GRU(259, bidirectional=True), forward_only.CELLS[0](50)]
)
def test_gradients_are_near_those_of_float32(mixed, monkeypatch, eager_threads, cell):
    x, y = normal(7, 9, 37), normal(7, 9, 50, seed=1)
    with guarded_arenas(monkeypatch):
        found = trainer(cell, precision="mixed", threads=2).gradients(x, y)[1]
    for name, expected in trainer(cell).gradients(x, y)[1].items():
        assert 0 < np.linalg.norm(found[name] - expected) < 3e-3 * np.linalg.norm(expected), name


def test_a_run_resumes_bit_for_bit_in_its_own_precision(mixed, tmp_path):
    x, y = normal(7, 9, 37), normal(7, 9, 50, seed=1)
    whole, halved = (trainer(tl.layers.LSTM(70), precision="mixed") for _ in range(2))
    whole.fit((x, y), max_epochs=4, batch_size=4)
    halved.fit((x, y), max_epochs=2, batch_size=4, checkpoints=tmp_path)
    resumed = trainer(tl.layers.LSTM(70), precision="mixed")
    resumed.fit((x, y), max_epochs=4, batch_size=4, checkpoints=tmp_path)
    np.testing.assert_array_equal(resumed.model.parameters.flat, whole.model.parameters.flat)
    assert tl.load(tmp_path).precision == "mixed"


def test_without_the_instructions_it_says_so_and_runs_in_float32(monkeypatch):
    monkeypatch.setattr(target, "FAST_PAIRS", False)
    with pytest.warns(tl.TapeloomWarning, match="no fast 16-bit products") as caught:
        model = trainer(tl.layers.LSTM(70), precision="mixed").model
        found = model.predict(normal(7, 9, 37))
    assert len(caught) == 1
    np.testing.assert_array_equal(
        found, trainer(tl.layers.LSTM(70)).model.predict(normal(7, 9, 37))
    )


@pytest.mark.parametrize(
    ("large", "size"), [(280, 30), (280, 100), (280, 1e4), (slice(290), 1e4), (slice(299), 1e4)]
)
@pytest.mark.parametrize("layer", [tl.layers.Dense(64, "tanh"), tl.layers.LSTM(64)])
def test_large_columns_do_not_drown_the_others(mixed, layer, large, size):
    x, y, found = normal(32, 3, 300), normal(32, 3, 64, seed=1), []
    x[5:, :, large] *= size
    for precision in ("float32", "mixed"):
        model = chain(("batch", "time", 300), layer, backend="numba", precision=precision)
        next(iter(model.parameters.values()))[:, large] /= size
        found.append([model.predict(x), *tl.Trainer(model, "mse").gradients(x, y)[1].values()])
    for exact, rounded in zip(*found, strict=True):
        assert np.linalg.norm(rounded - exact) < 0.02 * np.linalg.norm(exact)


@pytest.mark.parametrize("has_lengths", [False, True])
def test_padding_sets_no_scale(mixed, has_lengths):
    x, n = tl.Input("x", ("batch", "time", 64)), tl.Input("n", ("batch",), "int64")
    y = tl.layers.GRU(64)(x, lengths=n if has_lengths else None)
    fitter = tl.Trainer(tl.Model([x, n], y, backend="numba", precision="mixed"), "mse")
    values, lengths = normal(32, 4, 64), np.arange(32) % 4 + 1
    mask = np.arange(4) < lengths[:, None]
    first, *others = (
        fitter.gradients(
            {"x": np.where(mask[..., None], values, filling), "n": lengths},
            values,
            mask=None if has_lengths else mask,
        )[1]["gru.weight_ih"]
        for filling in (0, -9999, np.nan)
    )
    for other in others:
        np.testing.assert_allclose(other, first, atol=1e-3 * abs(first).max())


def test_it_falls_back_when_numba_is_told_to_leave_avx_alone():
    program = f"from {target.__name__} import *; print(LANES, FAST_PAIRS)"
    settings = os.environ | {"NUMBA_ENABLE_AVX": "0"}
    printed = subprocess.check_output([sys.executable, "-c", program], env=settings, text=True)
    assert printed.split() == ["4", "False"]
