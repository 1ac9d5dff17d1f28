"""Discrete Fourier transforms, as products with small fixed matrices.

A short transform is one product with the DFT matrix. A longer one of n = rows · columns points is
Cooley and Tukey's: transforms down the columns, a factor for each element, and transforms along the
rows. A large prime length becomes a convolution, as Bluestein showed. So the work is O(n log n).
"""

import math
from typing import Any, Literal, TypeAlias

import numpy as np

import tapeloom as tl
from tapeloom_plugins.formulas.library.arranging import axis_of
from tapeloom_plugins.formulas.library.complex_numbers import as_complex
from tapeloom_plugins.formulas.pairs import Complex
from tapeloom_plugins.formulas.tracer import FUNCTIONS, ON_COMPLEX, Tracer, Value, call, tracer

_Norm: TypeAlias = Literal["backward", "ortho", "forward"] | None
_LONGEST_PRODUCT = 128
_LONGEST_PRIME_PRODUCT = 512


def _roots(rows: int, columns: int, n: int) -> tl.Array:
    """Return exp(-2πi·row·column / n), with the zeros that its parts should have."""
    roots = np.exp(-2j * np.pi * (np.outer(range(rows), range(columns)) % n) / n)
    roots.real[abs(roots.real) < 1e-15] = roots.imag[abs(roots.imag) < 1e-15] = 0
    return roots


def _padded(z: Any, n: int) -> Any:
    spare = n - z.shape[-1]
    return call("pad", z, [(0, 0)] * (z.ndim - 1) + [(0, spare)]) if spare else z


def _transform(z: Any, n: int, count: int) -> Any:
    """Return the first `count` frequencies along the last axis, which zeros fill to `n` points."""
    *lead, given = z.shape
    rows = max(d for d in range(1, math.isqrt(n) + 1) if n % d == 0)
    if n <= (_LONGEST_PRODUCT if rows > 1 else _LONGEST_PRIME_PRODUCT):
        return z @ _roots(given, count, n)
    if rows == 1:
        return _by_convolution(z, n, count)
    columns, filled, kept = n // rows, -(-given * rows // n), -(-count // rows)
    table = _padded(z, filled * columns).reshape(*lead, filled, columns)
    down = _transform(table.mT, rows, rows) * _roots(columns, rows, n)
    return _transform(down.mT, columns, kept).mT.reshape(*lead, kept * rows)[..., :count]


def _by_convolution(z: Any, n: int, count: int) -> Any:
    """Use j·k = (j² + k² - (k - j)²) / 2, and convolve by transforms of a power of 2."""
    chirp = np.exp(-1j * np.pi * (np.arange(n) ** 2 % (2 * n)) / n)
    size = 1 << (2 * n - 2).bit_length()
    kernel = np.concatenate([chirp, np.zeros(size - 2 * n + 1), chirp[:0:-1]]).conj()
    spectrum = _transform(z * chirp[: z.shape[-1]], size, size) * (np.fft.fft(kernel) / size)
    return _transform(spectrum.conj(), size, count).conj() * chirp[:count]


def _last(x: Any, axis: int, count: int | None) -> Complex:
    """Return an axis as the last one, cut to at most `count` places."""
    z = as_complex(x)
    z = z.swapaxes(axis_of(z.ndim, axis), -1)
    int(z.shape[-1])  # The matrices depend on it.
    return as_complex(z[..., :count])


def _scale(n: int, norm: _Norm, *, inverse: bool) -> float:
    exponents = {None: 0, "backward": 0, "ortho": 0.5, "forward": 1}
    if n < 1 or norm not in exponents:
        raise ValueError(
            f"expected 1 point or more and a norm in {list(exponents)}, but got {n} and {norm!r}"
        )
    return float(n ** -(1 - exponents[norm] if inverse else exponents[norm]))


def _forward(x: Any, n: int | None, axis: int, norm: _Norm, *, halved: bool) -> Complex:
    z = _last(x, axis, n)
    n = z.shape[-1] if n is None else int(n)
    scale = _scale(n, norm, inverse=False)
    return (_transform(z, n, n // 2 + 1 if halved else n) * scale).swapaxes(axis, -1)  # type: ignore[no-any-return]


def _fft(a: Any, n: int | None = None, axis: int = -1, norm: _Norm = None) -> Complex:
    return _forward(a, n, axis, norm, halved=False)


def _rfft(a: Value, n: int | None = None, axis: int = -1, norm: _Norm = None) -> Complex:
    return _forward(tracer(a), n, axis, norm, halved=True)


def _ifft(a: Any, n: int | None = None, axis: int = -1, norm: _Norm = None) -> Complex:
    z = _last(a, axis, n)
    n = z.shape[-1] if n is None else int(n)
    scale = _scale(n, norm, inverse=True)
    return (_transform(z.conj(), n, n).conj() * scale).swapaxes(axis, -1)  # type: ignore[no-any-return]


def _irfft(a: Any, n: int | None = None, axis: int = -1, norm: _Norm = None) -> Tracer:
    z = _last(a, axis, None if n is None else n // 2 + 1)
    n = 2 * (z.shape[-1] - 1) if n is None else int(n)
    scale = _scale(n, norm, inverse=True)
    # Each frequency also stands for its mirror image, but for those that are their own.
    weights = np.where(2 * np.arange(z.shape[-1]) % n, 2 * scale, scale)
    mirrored = Complex(z.real * weights, z.imag * -weights)
    return _transform(mirrored, n, n).real.swapaxes(axis, -1)  # type: ignore[no-any-return]


_TAKING_COMPLEX = {"fft.fft": _fft, "fft.ifft": _ifft, "fft.irfft": _irfft}
FUNCTIONS.update({**_TAKING_COMPLEX, "fft.rfft": _rfft})
ON_COMPLEX.update(_TAKING_COMPLEX)
