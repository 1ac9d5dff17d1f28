"""Cells that are not shaped like an LSTM give what a Python loop gives, however they are run."""

import attrs
import numpy as np
import pytest

import tapeloom as tl
from support import assert_gradients_match_differences, normal


def cell_of(following, *, keep=(), own=("k",), **members):
    """Return a cell's class from h = following(h, x, gates, parameters)."""

    def step_parameters(self, features):
        usual = tl.Cell.step_parameters(self, features)
        start = tl.initializers.Uniform(0.2, 0.8)
        kept = {role: each for role, each in usual.items() if role in keep}
        return kept | {role: tl.Parameter((self.units,), start) for role in own}

    def step(self, step):
        step.next[0] = following(step.previous[0], step.input, step.gates, step.parameters)

    members |= {"step": step, "step_parameters": step_parameters}
    return attrs.frozen(type("Odd", (tl.Cell,), members | {"following": staticmethod(following)}))


def decay(h, x, gates, p):
    return p["k"] * h + x[:, :1]


ALL = "weight_ih", "weight_hh", "bias_ih", "bias_hh"
CELLS = {
    "only its own": cell_of(decay),
    "none at all": cell_of(lambda h, x, gates, p: h / 2 + x[:, :1], own=()),
    "no gates": cell_of(decay, keep=ALL, gates=0),
    "no weight_ih": cell_of(lambda h, x, g, p: np.tanh(g[0] + x[:, :1]), keep=ALL[1:], own=()),
    "no weight_hh": cell_of(lambda h, x, g, p: np.tanh(g[0] + h), keep=ALL[::2], own=()),
    "its own weight_hh": cell_of(
        lambda h, x, gates, p: np.tanh(gates[0] + p["weight_hh"] * h + p["bias_hh"]),
        keep=ALL,
        own=ALL[1::2],
        recurrent_gates=0,
    ),
    "divides": cell_of(lambda h, x, g, p: h / 2 + p["k"] / x[:, :1] + g[0] / 9, keep=ALL),
    "skips": cell_of(
        lambda h, x, gates, p: np.where(np.isnan(x[:, :1]), h, np.tanh(gates[0])), keep=ALL, own=()
    ),
}


def wired(name, units, **options):
    x, lengths = tl.Input("x", ("batch", "time", 2)), tl.Input("n", ("batch",), "int64")
    y = CELLS[name](units, bidirectional=True)(x, lengths=lengths, name="c")
    y = y * tl.Parameter((), 1.0, name="gain")
    data = {"x": 1 + abs(normal(3, 9, 2, dtype="float64")), "n": np.array([9, 2, 5])}
    if name == "skips":
        data["x"][:, 1::3, 0] = np.nan
    return tl.Model([x, lengths], y, **options), data


def by_hand(name, model, data, units):
    found, cell = np.zeros((*data["x"].shape[:2], 2, units)), CELLS[name](units)
    for way, suffix in enumerate(("", "_reverse")):
        p = {role: model.parameters[f"c.{role}{suffix}"] for role in cell.step_parameters(2)}
        for row, length in enumerate(data["n"]):
            h = np.zeros((1, units))
            for t in range(length)[:: 1 - 2 * way]:
                x = data["x"][[row], t]
                gates = p.get("bias_ih", 0) + (x @ p["weight_ih"].T if "weight_ih" in p else 0)
                if cell.recurrent_gates and "weight_hh" in p:
                    gates = gates + h @ p["weight_hh"].T + p["bias_hh"]
                found[row, t, way] = h = cell.following(h, x, [gates], p)
    return found.reshape(*found.shape[:2], -1)


@pytest.mark.parametrize("name", CELLS)
def test_outputs_and_gradients(name, backend):
    units = 20 if name in ("skips", "no weight_ih", "no gates", "its own weight_hh") else 3
    exact, data = wired(name, units, dtype="float64", backend="numpy")
    model = exact.clone(dtype="float32", backend=backend)
    expected = by_hand(name, exact, data, units)
    np.testing.assert_allclose(model.predict(data), expected, rtol=1e-4, atol=1e-5)
    if backend == "numpy":
        assert_gradients_match_differences(exact, data, probes=1)
    found, wanted = (tl.Trainer(m, "mse").gradients(data, 0 * expected)[1] for m in (model, exact))
    for key, gradient in wanted.items():
        np.testing.assert_allclose(found[key], gradient, rtol=1e-3, atol=1e-5, err_msg=key)


@pytest.mark.parametrize("name", CELLS)
def test_an_export_gives_the_same(name, register, tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    register(layers={"Odd": CELLS[name]})
    model, data = wired(name, 3, backend="numpy")
    tl.save(model, tmp_path / "cell.onnx")
    session = runtime.InferenceSession(tmp_path / "cell.onnx")
    (found,) = session.run(None, data | {"x": data["x"].astype("float32")})
    np.testing.assert_allclose(found, by_hand(name, model, data, 3), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("role", ALL[:2])
def test_a_weight_of_the_gates_in_another_shape_is_refused(role):
    with pytest.raises(tl.UsageError, match=rf"a {role} of shape \(3, .\), but .* declares \(3,\)"):
        cell_of(decay, own=(role,))(3)(tl.Input("x", ("batch", "time", 2)))


def test_the_advice_on_random_numbers_fits_a_step():
    noisy, x = cell_of(lambda h, *_: h + np.random.normal()), tl.Input("x", ("batch", "time", 1))
    with pytest.raises(tl.UsageError, match="set the cell's noise"):
        tl.Trainer(tl.Model(x, noisy(2)(x)), "mse").step(np.ones((1, 3, 1)), np.ones((1, 3, 2)))
