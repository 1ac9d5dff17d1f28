import ctypes
import os
import platform
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support import normal
from support.guarded import framed

pytest.importorskip("numba")

from tapeloom_plugins.backends.numba.blocks import formulas, products, rows
from tapeloom_plugins.backends.numba.blocks.target import X86

sizes = st.integers(1, 40) | st.sampled_from([63, 64, 65, 129, 257, 300, 530])


@settings(max_examples=150)
@given(
    sizes,
    sizes,
    sizes,
    st.booleans(),
    st.booleans(),
    st.sampled_from([None, "row", "self"]),
    st.integers(1, 3),
)
def test_product_matches_numpy_and_stays_in_bounds(
    eager_threads, height, columns, depth, flip_a, flip_b, start, threads
):
    (_, a), (_, b) = (
        framed(normal(height, depth), flip_a),
        framed(normal(depth, columns, seed=1), flip_b),
    )
    frame, c = framed(normal(height, columns, seed=2), False)
    begin = {None: None, "row": normal(columns, seed=3), "self": c}[start]
    expected = a.astype(float) @ b + (0 if begin is None else begin)
    products.product(c, a, b, begin, threads)()
    np.testing.assert_allclose(c, expected, atol=2e-6 * depth + 1e-6)
    assert np.isnan(frame).sum() == frame.size - c.size


def _mapped(function, source, target):
    target[0] = function(source[0])


def compute(function, x):
    y = np.empty_like(x)
    rows.each_element(formulas.compiled(_mapped, function), x, y, threads=1)()
    return y


MAGNITUDES = np.geomspace(1e-30, 1e30, 100_001)
BOTH_SIGNS = np.concatenate([-MAGNITUDES, MAGNITUDES, np.linspace(-20, 20, 200_001)])


@pytest.mark.parametrize(
    ("function", "points"),
    [
        (np.exp, np.linspace(-87, 88, 300_001)),
        (np.expm1, BOTH_SIGNS[BOTH_SIGNS < 88]),
        (np.tanh, BOTH_SIGNS),
        (np.sin, BOTH_SIGNS),
        (np.cos, BOTH_SIGNS),
        (np.log, np.concatenate([MAGNITUDES, np.linspace(0.5, 2, 100_001)])),
        (np.log1p, BOTH_SIGNS[BOTH_SIGNS > -0.999]),
    ],
)
def test_approximations_keep_their_error_bound(function, points):
    x = points.astype(np.float32)
    np.testing.assert_allclose(compute(function, x), function(x.astype(float)), rtol=5e-7)


@pytest.mark.parametrize(
    "function",
    [
        *(np.exp, np.expm1, np.tanh, np.log, np.log1p, np.sqrt, np.sign, np.abs, np.sin, np.floor),
        lambda x: np.maximum(0, x),
        lambda x: np.minimum(x, -x),
        lambda x: np.clip(x, -2, 2),
        lambda x: x**3 + x**-1,
        lambda x: np.where((x > 0) & ~(x > 5), x, 0.5),
    ],
)
def test_special_values_come_out_as_in_numpy(function):
    x = np.array([np.nan, np.inf, -np.inf, 0, -1, 1, 3, 1e38, -1e38, 200, -200], np.float32)
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(compute(function, x), function(x), rtol=1e-6, atol=1e-37)


def test_kernels_flush_denormals_and_leave_the_hosts_mode():
    tiny = np.full(20, 1e-30, np.float32)
    result = compute(lambda x: x * 1e-10, tiny)
    if X86:
        assert not result.any()
    assert (tiny * np.float32(1e-10)).all()


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="sets the mode through glibc")
def test_a_host_that_rounds_its_own_way_still_does_afterwards():
    library = ctypes.CDLL("libm.so.6")
    toward_zero = 0xC00 if X86 else 0xC00000
    ones, threes = np.ones(20, np.float32), np.full(20, 3, np.float32)
    nearest = ones / threes
    if library.fesetround(toward_zero):
        pytest.skip("this processor numbers its rounding modes differently")
    try:
        compute(lambda x: x + 1, ones)
        afterwards = ones / threes
    finally:
        library.fesetround(0)
    assert (afterwards < nearest).all()


def test_other_vector_widths():
    """The narrowest target that any processor has, which is also the width of Arm's NEON."""
    settings = {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": ""}
    if os.environ.get("NUMBA_CPU_NAME"):
        pytest.skip("this is already the run for another processor")
    kernels = Path(__file__).with_name("test_kernels.py")
    result = subprocess.run(
        [
            sys.executable,
            "-m",
            "pytest",
            "-qx",
            __file__,
            kernels,
            "-k",
            "product or approx or dense or cells",
        ],
        env=os.environ | settings,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout
