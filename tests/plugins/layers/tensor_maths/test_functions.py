"""Each expression runs on tensors and on arrays, and the two must agree at every size."""

import numpy as np
import pytest

import tapeloom as tl
from support import assert_gradients_match_differences, normal

SIZES = [(3, 5), (1, 1), (2, 70), (4, 2)]
MATRIX = normal(4, 3, seed=7, dtype="float64")

# h is (batch, time, 4) floats, and n is (batch, time) integers from -4 to 3.
SMOOTH = """
2 * h[:, -1, :3] - np.exp(-abs(h.mean(1)[:, ::2]))[:, :1]
(0.1 + h) * (h - 1) / (3 + h**2) + (1 - h) + 2 / (h * h + 1) + 2**h + abs(h) ** 1.5 - +h
MATRIX[:, 0] * h + np.float32(3) * h - [1, 2, 3, 4] + h % 0.7 + h**3
h @ MATRIX + (MATRIX.T @ h.swapaxes(1, 2)).transpose(0, 2, 1)
h * n[..., None] + (h > 0) * h + h / (n[:, :, None] + 9)
np.log1p(h * h) + np.expm1(h) + np.tanh(h) + np.sqrt(np.square(h) + 1) + np.log2(h * h + 1)
np.sin(h) + np.cos(h) + np.tan(h / 9) + np.sinh(h) + np.cosh(h) + np.exp2(h) + np.hypot(h, 2)
np.maximum(h, 0.1) + np.minimum(0.2, h) + np.clip(h, -0.5, 0.5) + h.clip(max=MATRIX[:, 0])
np.where((h > 0) & ~(h >= 1) | (h < -1) ^ (h <= -2), h, 0.1) + np.sign(h) * np.nan_to_num(h)
np.logaddexp(h, h[:, ::-1]) + np.logaddexp(0, h) + np.logaddexp.reduce(h, 1, keepdims=True)
1 / (1 + np.exp(-h)) + np.exp(h) / (np.exp(h) + 1) + h / (1 + np.exp(h)) + 3 / (2 + np.exp(h))
np.log(np.exp(h).mean(1)) + np.log(np.exp(h).sum(1) + 1) + np.log(np.cosh(h[:, 0]))
np.exp(h) / np.exp(h).sum(1, keepdims=True) + np.exp(h) / np.exp(h).sum(-1)[..., None]
h * np.exp(h) / (1 + np.exp(h)) + np.exp(h) / (1 + np.exp(h)) ** 2 + (h - 1) / np.exp(h)
h[:, ::-1] + h[::-1, :, ::-1]
h[:, 1:]
h[:, -3:, None, 3:0:-2]
h[:, ::-2][..., -1]
h[0, -1, 2]
h[None, ..., None, 1]
h[..., [3, 0, 0]] + h[..., np.array([True, False, True, True])]
h[0, :, [1, 2]]
h[:, 0, [[1], [2]]]
h[:, [0, -1], [1, 2]]
h[[0, -1], :, [1, 2]]
h[0, 0][n]
h[:, : h.shape[1]] / h.shape[1] + h[:, np.size(h, 1) - 1 :]
np.take(h, [1, -1], axis=2)
np.take_along_axis(h, n[..., None], -1)
np.take_along_axis(h, n.argmax(1)[:, None, None], 1)
h.sum() + h.mean((0, 1)) + h.max(1) + np.min(h, axis=1) + h.var(1) + h.std(1) + np.ptp(h, 1)
h.var((1, 2), ddof=1) + h[:, :2].std((1, 2), ddof=1) + h.prod(-1).sum(-1)
np.average(h, 2, [1, 2, 3, 4]) + np.average(h, -1, h * h)
np.linalg.norm(h, axis=-1) + np.linalg.norm(h, 1, 2) + np.linalg.norm(h, np.inf, 2)
np.linalg.norm(h) + np.linalg.norm(h, 3, axis=1, keepdims=True)
h.cumsum(1) + np.cumsum(h, -1) + np.flip(h, 1) + np.roll(h, 3, 1) + np.roll(h, -1, 2)
np.diff(h, axis=1, prepend=0) + np.diff(h, 2, append=h[..., :2])
h.reshape(-1, 2).T
h.reshape(h.shape[0], -1)
h.reshape(-1, 4).reshape(h.shape[1], h.shape[0], 2, 2)
np.reshape(h, (*h.shape[:2], 2, 2)).ravel()
np.moveaxis(np.expand_dims(h, (0, -1)), 2, -1).squeeze((0, 3))
np.concatenate([h, n[..., None], np.ones_like(h)], -1)
np.stack([h, np.zeros_like(h), np.full_like(h, 0.1)], axis=-2)
np.hstack([h, h]) + np.vstack([h[0], h[-1]])
np.subtract(*np.split(h, 2, -1)) + np.split(h, [1, 3], 2)[1]
np.array_split(h, 3, 1)[0]
np.split(np.tile(h, (2, 1)), 2, 1)[1]
np.repeat(h, 2, 1) + np.tile(h, (2, 1))
np.broadcast_to(h[:, :1], h.shape)
np.pad(h, ((0, 0), (2, 1), (0, 1)), constant_values=0.1)
np.pad(h, ((0, 0), (3, 0), (1, 0)), "edge")
np.tril(h @ h.swapaxes(1, 2)) + np.triu(np.einsum("bti,bsi->bts", h, h), 1)
np.einsum("...i,ij,...->j...", h, MATRIX, n).sum() + np.einsum("bti,btj", h, h)
np.dot(h, MATRIX) + np.tensordot(h, MATRIX, 1) + np.outer(h[0, 0], MATRIX[0]).sum(0)
np.dot(MATRIX.T, h.swapaxes(1, 2))
sum(h.T)
""".strip().splitlines()

STEPPED = """
n // 3 + 7 // (2 * n + 1) + n % -3 + n**2 + abs(n) + -n
n / 2 + n * 0.5 + n // 1.5
n.astype("int32") + 1
n.astype("int32") + n
h // 0.3 + np.floor(h) + np.ceil(h) + np.trunc(h) + np.round(n / 2)[..., None]
(n > 0).sum(1) + np.count_nonzero(n, 1) + n.max(1) + n.cumsum(1)[:, -1]
n.mean(1) + (n > 0).mean(1) + np.exp(n).sum(1)
(n > 0).any(1) ^ (n > -4).all(1)
np.equal(n, 0) | np.not_equal(n, 1) * np.isfinite(h[..., 0]) + np.isinf(n)
h.argmax(1) + h.argmin(1) + np.argmax(h)
np.clip(n, -1, 2) + np.where(n, 1, 2) + h[..., 0].astype(int)
""".strip().splitlines()


def evaluate(expression, h, n):
    return eval(expression, {"np": np, "MATRIX": MATRIX, "h": h, "n": n})


def wired(expression, **options):
    h, n = tl.Input("h", ("batch", "time", 4)), tl.Input("n", ("batch", "time"), "int64")
    return tl.Model([h, n], evaluate(expression, h, n), **options)


def data(batch, time, dtype="float64"):
    n = np.random.default_rng(time).integers(-4, 4, (batch, time))
    return {"h": normal(batch, time, 4, dtype=dtype), "n": n}


@pytest.mark.parametrize("expression", SMOOTH + STEPPED)
def test_a_saved_model_gives_numpys_result_at_every_size(expression, tmp_path):
    tl.save(wired(expression, dtype="float64", backend="numpy"), tmp_path / "model.tape")
    model = tl.load(tmp_path / "model.tape", backend="numpy")
    for size in SIZES:
        expected = np.asarray(evaluate(expression, **data(*size)))
        np.testing.assert_allclose(model.predict(data(*size)), expected, 1e-12, 1e-13, strict=True)


@pytest.mark.parametrize("expression", SMOOTH)
def test_gradients_match_differences(expression):
    assert_gradients_match_differences(
        wired(expression, dtype="float64", backend="numpy"), data(3, 5)
    )


@pytest.mark.parametrize("expression", SMOOTH + STEPPED)
def test_onnx_runtime_gives_numpys_result(expression, tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    tl.save(wired(expression, backend="numpy"), tmp_path / "model.onnx")
    session = runtime.InferenceSession(tmp_path / "model.onnx")
    for size in SIZES:
        feed = data(*size, "float32")
        (got,), expected = session.run(None, feed), evaluate(expression, **feed)
        assert got.shape == expected.shape
        np.testing.assert_allclose(got, expected, 1e-4, 1e-4)
