"""Random expressions have NumPy's values and PyTorch's gradients, however and wherever they run."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tapeloom as tl
from support import BACKENDS, normal
from support.front_ends import Traced, gradient, wired

# Each form keeps the shape (batch, 4). After a #, it is spelled for PyTorch if that differs.
# The first kind is exact on small multiples of 1/2, so a tie is a tie in every precision.
EXACT = """
A + B
A - 2 * B
A * B
-A / 4
abs(A)
A ** 2
np.maximum(A, B)
np.minimum(A, 0.5) # np.minimum(A, np.tensor(0.5))
np.clip(A, -1, 1)
np.where(A > B, A, 1 - B)
np.where((A >= 0) & ~np.isinf(B), B, 0)
np.where(np.equal(A, B), 1, A) # np.where(A == B, 1, A)
np.floor(A) + B
np.round(A) * np.sign(B)
np.trunc(A) - np.ceil(B)
A % 1.5
np.fmod(A, -2)
A + B // 2 # A + np.floor(B / 2).detach() + 0 * B.detach()
A * (B > 0).sum(1, keepdims=True)
A + (np.clip(B, -9, 9) > 1).astype("int8") * 3 # A + (B > 1) * 3
(A.astype("float64") - B).astype(x.dtype) # A - B
A * tl.stop_gradient(B) # A * B.detach()
A - np.amax(B, axis=1, keepdims=True)
A + np.amin(B, axis=0)
A + B.sum(axis=-1, keepdims=True)
A - B.mean(axis=1, keepdims=True)
A + np.clip(B, -2, 2).prod(axis=1, keepdims=True)
np.cumsum(A, 1)
np.cumsum(A, 0)
np.cumprod(np.clip(A, -1, 2), 1)
np.cumprod(np.clip(A, -1, 2), 0)
A[:, ::-1] # A.flip(1)
np.roll(A, 1, 0) - np.roll(B, -1, 1)
A[:, [2, 0, 0, 3]]
A * B[:, 2:3]
np.concatenate([A[:, 1::2], B[:, :2]], axis=1)
np.stack([A, B], -1).reshape(-1, 2, 4)[:, 1]
A.reshape(-1, 2, 2).mT.reshape(-1, 4)
A.ravel(order="F").reshape(-1, 4) # A.T.reshape(-1, 4)
np.tile(A[:, :2], (1, 2))
np.diff(A, axis=1, prepend=B[:, :1])
np.tril(A, 1)
np.pad(A, ((0, 0), (2, 0)), "reflect")[:, :4] # A[:, [2, 1, 0, 1]]
windows(A, 2, axis=1)[:, ::2].reshape(-1, 4) # A
np.take_along_axis(A, (B > 0).cumsum(1) % 4, 1) # A.gather(1, (B > 0).cumsum(1) % 4)
(A.reshape(-1, 2, 2) @ B.reshape(-1, 2, 2)).reshape(-1, 4)
np.einsum("bi,bj->bj", np.clip(A, -9, 9), np.clip(B, -9, 9))
"""
ROUNDED = """
A + B
A * B
A / (1 + B * B)
np.tanh(A)
np.sin(np.clip(A, -9, 9))
np.exp(-A * A)
np.arctan(A)
np.log1p(A * A)
1 / (1 + np.exp(-A))
np.log(1 + np.exp(A))
np.logaddexp(A, B)
np.hypot(A, 1 + B * B)
np.exp(np.tanh(A)) / np.exp(np.tanh(A)).sum(axis=1, keepdims=True)
"""
# These have poles or kinks, so they too take only exact operands.
SINGULAR = """
A / abs(B)
np.sqrt(A)
np.log(A)
np.hypot(A, B)
np.arctan2(A, B + 0.25)
abs(A) ** 1.5
np.where(A > 0, np.log(A), B)
A + np.linalg.norm(B, axis=1, keepdims=True)
A + B.std(axis=1, ddof=1, keepdims=True) # A + B.std(1, keepdims=True)
abs(A + 1j * np.where(B > -9, B, 0)) # np.hypot(A, np.where(B > -9, B, 0))
"""


def forms(table, operands):
    """Return a strategy for pairs of spellings: NumPy's, and PyTorch's."""

    def fill(line, a, b):
        spellings = (line.split(" # ") * 2)[:2]
        return tuple(
            "(" + text.translate({ord("A"): a[at], ord("B"): b[at]}) + ")"
            for at, text in enumerate(spellings)
        )

    return st.builds(fill, st.sampled_from(table.strip().splitlines()), operands, operands)


leaves = st.sampled_from([("x", "x"), ("(1 - x)", "(1 - x)"), ("x[:, [1, 2, 3, 0]]",) * 2])
exact = forms(EXACT, leaves | forms(EXACT, leaves))
inexact = exact | forms(SINGULAR, leaves | exact)
expressions = inexact | forms(ROUNDED, inexact | forms(ROUNDED, inexact))


def arrays(*extremes):
    rows = st.lists(
        st.sampled_from([0, 0, 1, 1, -1, 0.5, 2, -2.5, *extremes]), min_size=4, max_size=4
    )
    return st.lists(rows, min_size=1, max_size=3).map(lambda rows: np.array(rows, float))


def function_of(text, module=np):
    names = {"np": module, "tl": tl, "windows": np.lib.stride_tricks.sliding_window_view}
    return eval(f"lambda x: {text}", names)


def models(text, **options):
    x, function = tl.Input("x", ("batch", 4)), function_of(text)
    yield wired(function, (1, 4), **options)
    yield tl.Model(x, Traced(function, keeps_shape=True)(x), **options)


def assert_agrees(found, expected, tolerance, where=True):
    scale = 1 + abs(expected[np.isfinite(expected)]).max(initial=0)
    found, expected = (np.where(where, each, 0) for each in (found, expected))
    np.testing.assert_allclose(found, expected, tolerance, tolerance * scale)


@settings(max_examples=50)
@given(expressions, arrays() | arrays(np.inf, -np.inf))
def test_every_route_agrees(torch, spellings, x):
    pytest.importorskip("onnxruntime")
    from support.onnx_exports import export_model, session

    text, seed = spellings[0], normal(*x.shape, dtype="float64")
    with np.errstate(all="ignore"):
        expected = function_of(text)(x)
        # A rewrite may remove an overflow, and so may give a number where NumPy does not.
        is_sure = np.isfinite(expected) | ("exp" not in text)
    given = torch.tensor(x, requires_grad=True)
    (slopes,) = torch.autograd.grad(
        function_of(spellings[1], torch)(given), given, torch.tensor(seed)
    )
    # PyTorch gives NaN where a gradient of zero meets an infinite slope.
    has_slope = slopes.isfinite().numpy() & np.isfinite(expected).all() & np.isfinite(x).all()
    for dtype, tolerance in (("float64", 1e-10), ("float32", 1e-4)):
        for backend in BACKENDS:
            for model in models(text, dtype=dtype, backend=backend):
                assert_agrees(model.predict(x), expected, tolerance, is_sure)
                assert_agrees(gradient(model, x, seed), slopes.numpy(), tolerance, has_slope)
    for model in models(text, backend="numpy"):
        (found,) = session(export_model(model)).run(None, {"x": x.astype("float32")})
        assert_agrees(found, expected, 1e-4, is_sure)
