"""Linear algebra, special functions, complex numbers and transforms, through both front ends."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import tapeloom as tl
from support import assert_gradients_match_differences, normal
from support.front_ends import Traced, front_ends, gradient, traced, wired

special = pytest.importorskip("scipy.special")
KNOTS = np.sort(normal(50, seed=5, dtype="float64"))
NAMES = {"np": np, "la": np.linalg, "special": special, "windows": sliding_window_view}

# x is (batch, 4, 4), z is complex and of that shape, and s is symmetric and positive definite.
CASES = """
la.solve(x, x.mT[..., :2]) + la.solve(x, np.arange(4.0))[..., None] + la.solve(s[0], x[..., :1])
la.inv(x)[:, :2, :2] + la.inv(x[:, :2, :2]) + la.inv(x[:, :1, :1])
la.det(x) + la.det(x[:, :3, 1:]) + la.det(x[:, 2:, :2]) + la.det(x[:, :1, :1])
la.slogdet(x).logabsdet * la.slogdet(x).sign + la.slogdet(x[:, :1, :1])[0]
la.cholesky(s + np.triu(x, 1)) + la.cholesky(s, upper=True)
np.diag(x[0, 0, :3], 1) + np.diag(x[0, 1, :2], -2) + np.diag(x[0]) + np.einsum("bii->i", x)
np.trace(x, 1, 1, 2) + la.trace(x) + la.diagonal(x, offset=-3)[:, 0] + x.trace().sum()
x.cumprod(1) + np.cumprod(x, 0) + np.cumprod(np.tile(np.tanh(3 * x), 10), -1)[..., -4:]
np.interp(x, [-1, 0, 0, 2], x[0, 0], right=5) + np.interp(x, KNOTS, np.sin(KNOTS), -3)
windows(x.reshape(-1, 16), 5, axis=1)[:, 1::3] + windows(x.reshape(-1, 16), 5, -1)[:, :8:2]
windows(x, (2, 3), (1, 2))[:, :, 0] + windows(x, 3, 1)[:, ::5, :2]
special.gammaln(7 * x) + special.gammaln(x * x) + special.erf(x)
abs(z * z.conj().mT - 2j / (z + 1) + (1 - 2j) * x + z**3 + z**-2 + 1j * x / 2)
np.angle(np.exp(z) + np.log(z) + np.sqrt(z) + z ** (0.5 + 1j) + 2**z + np.exp(1j * x))
(z @ z + x @ z + z @ np.full((4, 4), 1j) + np.einsum("bij,bkj,k->bik", z, z, np.arange(4))).imag
np.real(z.sum(1) * z[:, 0] + z.reshape(-1, 4, 2, 2).mean((2, 3)) * z.prod(2) + z.T[0].T)
np.imag(np.where(x > 0, z, 1j) * np.concatenate([z[:, 1:], x[:, :1]], 1) * np.cumsum(z, 1))
np.column_stack([x[:, 0, 0], np.append(x[:, 1], np.broadcast_arrays(x[0, 0], x[:, 2])[0], 1)])
z.cumprod(1).imag + la.solve(z, x).real + la.inv(z).imag
la.norm(z, axis=-1, keepdims=True) + z.std(0)
abs(np.fft.rfft(x, axis=1) + 1) + np.fft.rfft(x, 5, 1, "ortho").imag
np.fft.irfft(z, 4, 1) + np.fft.irfft(z)[..., :4] + np.fft.ifft(np.fft.fft(z, axis=1)).real
np.matvec(s, x[:, 0]) + np.vecmat(z[:, 1], x).imag + np.vdot(z[0], np.tri(4)).imag
np.cross(x[..., 1:], [0, 1, 2]) + np.cross(x[:, 1:], z[:, :3], axis=1).imag.mT
np.kron(x[:, :2], [[1, 2j]]).imag + np.kron(np.eye(2), x[:, :1])
la.matrix_power(x / 2, 5) + la.matrix_power(x, 0) + la.matrix_power(s + z / 9, -2).real
np.polyval(x[0, 0], x) + np.select([x > 1, x > 0], [x, 2], -x) + np.deg2rad(x) * np.degrees(x)
special.logit(np.sin(x) / 3 + 0.5) + special.xlogy(np.maximum(x, 0), x)
""".strip().splitlines()


def function_of(case):
    def function(x):
        z, s = x + 1j * np.cos(3 * x), x @ x.mT + np.eye(4)
        return eval(case, {**NAMES, "KNOTS": KNOTS, "x": x, "z": z, "s": s})

    return function


@front_ends
@pytest.mark.parametrize("case", CASES)
def test_values_and_gradients(case, build):
    function, x = function_of(case), normal(3, 4, 4, dtype="float64")
    model = build(function, x.shape, dtype="float64", backend="numpy")
    np.testing.assert_allclose(model.predict(x), function(x), 1e-11, 1e-11, strict=True)
    assert_gradients_match_differences(model, x, probes=2)


@pytest.mark.parametrize("case", CASES)
def test_saved_and_exported(case, tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    function, x = function_of(case), normal(3, 4, 4)
    for name in ("a.tape", "a.onnx"):
        tl.save(wired(function, x.shape, backend="numpy"), tmp_path / name)
    (exported,) = runtime.InferenceSession(tmp_path / "a.onnx").run(None, {"x": x})
    for found in (exported, tl.load(tmp_path / "a.tape", backend="numpy").predict(x)):
        np.testing.assert_allclose(found, function(x.astype(float)), 1e-3, 1e-3)


@pytest.mark.parametrize("n", [1, 2, 64, 257, 400, 521, 2048, 2 * 521, 40_000])
def test_transforms_of_any_length(n):
    def function(x):
        spectrum = np.fft.rfft(x)
        return np.concatenate([spectrum.real, spectrum.imag, np.fft.irfft(spectrum * 1j, n)], -1)

    x = normal(2, n, dtype="float64")
    model = wired(function, x.shape, dtype="float64", backend="numpy")
    np.testing.assert_allclose(model.predict(x), function(x), atol=1e-13 * n)
    constants = [node.layer for node in model.graph.nodes if type(node.layer) is tl.layers.Constant]
    assert sum(layer.value.size for layer in constants) < 300_000 + 10 * n


def test_solve_pivots_and_takes_32_rows():
    x = normal(2, 32, 32, dtype="float64") * (1 - np.eye(32))
    model = wired(np.linalg.inv, x.shape, dtype="float64", backend="numpy")
    np.testing.assert_allclose(model.predict(x), np.linalg.inv(x), atol=1e-10)
    with pytest.raises(tl.UsageError, match="up to 32 rows"):
        wired(np.linalg.inv, (1, 33, 33))


def test_the_gradient_of_a_singular_determinant_is_its_cofactors():
    x = normal(1, 4, 4, dtype="float64") * [0, 1, 1, 1]
    model = wired(np.linalg.det, x.shape, dtype="float64", backend="numpy")
    assert model.predict(x) == 0
    assert_gradients_match_differences(model, x)


@pytest.mark.parametrize("length", [5, 40])
def test_a_running_product_at_zeros(length):
    x = np.ones((1, length))
    x[0, :5] = 2, 3, 0, 5, 0
    model = wired(lambda x: x.cumprod(1), x.shape, backend="numpy")
    assert gradient(model, x).tolist() == [[4, 2, 36] + [0] * (length - 3)]


def test_gammaln_from_tiny_to_huge(backend):
    x = np.array([[0, 1e-30, 0.5, 1, 2, 7.99, 8, 1e3, 1e30, np.inf, -1e-20, -0.5, -3, -20.25]])
    for dtype, tolerance in (("float64", 1e-14), ("float32", 3e-6)):
        model = wired(special.gammaln, x.shape, dtype=dtype, backend=backend)
        np.testing.assert_allclose(model.predict(x), special.gammaln(x), tolerance, tolerance)
        smooth = [1, 2, 3, 4, 5, 6, 7, 8, 11, 13]
        found, expected = gradient(model, x)[0, smooth], special.digamma(x[0, smooth])
        np.testing.assert_allclose(found, expected, 10 * tolerance, 10 * tolerance)


def test_strided_windows_of_a_free_axis_are_the_only_ones_made(tmp_path):
    x = tl.Input("x", ("batch", "time"))
    model = tl.Model(x, sliding_window_view(x, 240, axis=1)[:, ::80], backend="numpy")
    assert [node.layer for node in model.graph.nodes] == [tl.layers.Windows(240, 80, 1)]
    tl.save(model, tmp_path / "a.onnx")
    session = pytest.importorskip("onnxruntime").InferenceSession(tmp_path / "a.onnx")
    for sound in (normal(2, 240), normal(1, 1013)):
        expected = sliding_window_view(sound, 240, axis=1)[:, ::80]
        np.testing.assert_array_equal(model.predict(sound), expected)
        np.testing.assert_array_equal(session.run(None, {"x": sound})[0], expected)


def test_a_complex_tensor_is_just_its_two_parts():
    inputs = [tl.Input(name, ("batch", 3)) for name in "ab"]
    z = np.sin(inputs[0]) + 1j * np.cos(inputs[1])
    assert z.shape == ("batch", 3)
    for part, layer in ((z.real, tl.layers.Sin()), (z.imag, tl.layers.Cos())):
        used = {node.layer for node in tl.Model(inputs, part).graph.nodes}
        assert used == {layer, tl.layers.Identity()}


@front_ends
def test_a_stopped_gradient(build):
    model = build(lambda x: x * tl.stop_gradient(x + 1j).real, (1, 2), backend="numpy")
    assert gradient(model, np.array([[2.0, 3.0]])).tolist() == [[2, 3]]


def test_assignment_at_computed_indices():
    def write(x):
        buffer, index = x.copy(), (x[:, :3] > 0).sum(1) - 2
        buffer[np.arange(len(x)), index] = 2 * x[:, 0]
        buffer[index, 1:] = x[:, :3] ** 2  # Some rows are written more than once.
        np.put_along_axis(buffer, x.argmax(1)[:, None], x[:, 1:2], 1)
        return buffer

    x = normal(6, 4, dtype="float64")
    model = traced(write, x.shape, dtype="float64", backend="numpy")
    np.testing.assert_array_equal(model.predict(x), write(x))
    assert_gradients_match_differences(model, x)
    from support.onnx_exports import assert_exports

    source = tl.Input("x", x.shape)
    assert_exports(source, Traced(write)(source), x.astype("float32"))
