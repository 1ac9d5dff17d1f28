"""The rules of the maths, each with its right value, on tensors and in traced code."""

import attrs
import numpy as np
import pytest

import tapeloom as tl
from support import assert_gradients_match_differences, chain, normal
from support.front_ends import Traced, front_ends, gradient, traced, wired
from tapeloom_plugins.formulas import joining

INF, NAN = np.inf, np.nan
TINY = float(np.finfo("float32").tiny)

VALUES = [
    ("np.floor(x / x.max(1, keepdims=True))", [41, 20, 47, 47], [0, 0, 1, 1]),
    ("np.floor(x / 41)", [41, 82, 40, 0], [1, 2, 0, 0]),
    ("x.cumsum(1)", [1, 2, -INF, 3], [1, 3, -INF, -INF]),
    ("x / (np.exp(x) + 1e-8)", [1, 0, -30, 200], [1 / np.e, 0, -30 / (np.exp(-30) + 1e-8), 0]),
    ("1 / (np.exp(x) + TINY)", [0, 1, 100, -1], [1, 1 / np.e, 0, np.e]),
    ("(x.astype('float64') + 2**30 - 2**30).astype(x.dtype)", [1, 2, 3, 4], [1, 2, 3, 4]),
    ("x.astype('float16').astype(x.dtype)", [2049, 1, 1e5, 0], [2048, 1, INF, 0]),
    ("(x.astype('int8') * 2 // 3) * 1.0", [100, -128, 63, 1], [-19, 0, 42, 0]),
    ("np.sign(x)", [NAN, -0.0, -3, INF], [NAN, 0, -1, 1]),
    ("np.hypot(x, x[:, ::-1])", [INF, 3e30, 4e30, NAN], [INF, 5e30, 5e30, INF]),
    ("np.arctan2(x, x[:, ::-1])", [INF, 0, -1, -INF], np.pi * np.array([0.75, 1, -0.5, -0.25])),
    ("x[0].reshape(2, 2).ravel('F')[None]", [1, 2, 3, 4], [1, 3, 2, 4]),
    ("np.linalg.norm(x, -np.inf, 1, True)", [3, -2, 5, 4], [2]),
    ("np.vecdot(x.reshape(-1, 2, 2), x[0, :2], axis=-1)", [1, 2, 3, 4], [5, 11]),
    ("np.einsum('bi,bi->b', x, x[:, :1])[None]", [2, 3, 4, 5], [28]),
    ("np.concatenate([x[:, -8::-1], x[:, :1]], 1)", [1, 2, 3, 4], [1]),
    ("np.pad(x[:, :2], ((0, 0), (3, 0)), 'reflect')", [1, 2, 3, 4], [2, 1, 2, 1, 2]),
]


def function_of(text):
    return eval(f"lambda x: {text}")


@front_ends
@pytest.mark.parametrize(("text", "x", "expected"), VALUES, ids=[case[0] for case in VALUES])
def test_a_value_is_numpys(text, x, expected, build, backend):
    model, rows = build(function_of(text), (8, 4), backend=backend), np.tile(x, (8, 1))
    np.testing.assert_allclose(model.predict(rows)[0, : len(expected)], expected, 1e-5, 1e-30)


@front_ends
@pytest.mark.parametrize(("text", "x", "expected"), VALUES, ids=[case[0] for case in VALUES])
def test_an_exported_value_is_numpys(text, x, expected, build):
    from support.onnx_exports import export_model, session

    exported = session(export_model(build(function_of(text), (1, 4), backend="numpy")))
    (found,) = exported.run(None, {"x": np.array([x], "float32")})
    np.testing.assert_allclose(found, [expected], 1e-5, 1e-30)


@front_ends
@pytest.mark.parametrize(
    ("text", "x", "expected"),
    [
        ("np.where(x > 0, np.sqrt(x), x)", [-1, 0, 4, 1], [1, 1, 0.25, 0.5]),
        ("np.where(x > 9, np.log(x.min(1, keepdims=True)), x)", [0, 1, 2, 3], [1, 1, 1, 1]),
        ("np.log(x)[:, 2:]", [0, -1, 1, 2], [0, 0, 1, 0.5]),
        ("np.sqrt(np.clip(x, 0, None))", [-1, 0, 4, 1], [0, 0, 0.25, 0.5]),
        ("x.std(1)", [2, 2, 2, 2], [0, 0, 0, 0]),
        ("np.linalg.norm(x, axis=1) + np.hypot(x, x).sum(1)", [0, 0, 0, 0], [0, 0, 0, 0]),
        ("abs(np.fft.rfft(x))", [0, 0, 0, 0], [0, 0, 0, 0]),
        ("np.round(x) + np.floor(x) + x // 2 + x", [0.5, 1, 2, 3], [1, 1, 1, 1]),
        ("x.reshape(-1, 4, 1).max(1)", [3, 3, 1, 3], [1 / 3, 1 / 3, 0, 1 / 3]),
        ("np.maximum(x, 0) + 3 * np.clip(x, 1, 2)", [0, 1, 2, 3], [0.5, 4, 4, 1]),
        ("x.prod(1)", [2, 0, 3, 4], [0, 24, 0, 0]),
    ],
)
def test_slopes_at_kinks_and_past_gradients_of_zero(text, x, expected, build, backend):
    model = build(function_of(text), (8, 4), backend=backend)
    np.testing.assert_allclose(gradient(model, np.tile(x, (8, 1))), [expected] * 8, 1e-6)


@front_ends
@pytest.mark.parametrize(
    "text",
    [
        *("x.sum(1, where=x > 0)", "np.max(x, initial=0)", "x.ravel('K')"),
        *(
            "np.interp(x, [0, 1], [0, 1], period=2)",
            "np.emath.sqrt(x).real",
            "np.tanh(x + 1j).real",
        ),
    ],
)
def test_what_is_not_honoured_is_refused(text, build):
    with pytest.raises(tl.UsageError):
        gradient(build(function_of(text), (1, 2), backend="numpy"), np.ones((1, 2)))


def test_views_and_copies_are_numpys():
    def function(x):
        y = x.copy()
        np.ascontiguousarray(y[:, ::2])[...] = 7
        y[:, 1::2] *= 2
        y[:, [0, 3]] = 0
        return y

    assert traced(function, (1, 4)).predict([[1, 2, 3, 4]]).tolist() == [[0, 4, 3, 0]]


def test_a_subclass_gets_the_gradient_of_its_own_forward_pass():
    @attrs.frozen
    class Squared(tl.layers.Dense):
        def forward(self, call):
            call.output[...] = (call.input @ call.parameters["weight"].T) ** 2

    model = chain(("batch", 3), Squared(2, bias=False), dtype="float64")
    assert_gradients_match_differences(model, normal(4, 3, dtype="float64"))


@attrs.frozen
class Spike(tl.Activation):
    surrogate_gradient = True

    def forward(self, xp, x):
        return xp.where(x > 0, 1.0, 0.0)

    def slope(self, xp, x, y):
        return 1 / (1 + abs(x)) ** 2


@attrs.frozen
class StraightThrough(tl.Layer):
    surrogate_gradient = True

    def forward(self, call):
        call.output[...] = call.input + tl.stop_gradient(call.xp.sign(call.input) - call.input)


@pytest.mark.parametrize("build", [wired, lambda f, shape, **o: chain(shape, Traced(f, True), **o)])
def test_an_activation_keeps_its_slope_wherever_it_is_called(build, backend):
    model = build(lambda x: 2 * Spike().forward(np, x), (1, 2), backend=backend)
    np.testing.assert_allclose(gradient(model, np.array([[1.0, -3.0]])), [[1 / 2, 1 / 8]])


def test_the_checks_pass_a_surrogate_gradient_only_if_it_is_declared(register):
    register(activations={"Spike": Spike}, layers={"StraightThrough": StraightThrough})
    for check in tl.testing.checks("local"):
        if "gradients" in check.name or "twice" in check.name:
            check()
    undeclared = attrs.frozen(type("Other", (StraightThrough,), {"surrogate_gradient": False}))
    register("other", layers={"Other": undeclared})
    with pytest.raises(Exception, match="surrogate_gradient = True"):
        next(check for check in tl.testing.checks("other") if check.name == "gradients")()


def test_code_is_traced_once_for_a_model_whatever_the_sizes(backend):
    outside, runs = {"factor": 2.0}, []

    def function(x):
        runs.append(x.shape)
        return outside["factor"] * (x - x.mean(1, keepdims=True)) * x.shape[1]

    model = chain(("batch", "time"), Traced(function, keeps_shape=True), backend=backend)
    gradient(model, normal(2, 3))
    count, outside["factor"] = len(runs), 5.0
    for x in (normal(7, 3), normal(1, 40)):
        expected = (x - x.mean(1, keepdims=True)) * x.shape[1]
        np.testing.assert_allclose(model.predict(x), 2 * expected, atol=1e-4)
    assert len(runs) == count
    new = chain(("batch", "time"), Traced(function, keeps_shape=True), backend=backend)
    np.testing.assert_allclose(new.predict(x), 5 * expected, atol=1e-4)


def test_code_that_needs_a_size_as_a_number_is_traced_at_each():
    def function(x):
        return x * sum(range(x.shape[1]))

    model = chain(("batch", "time"), Traced(function, keeps_shape=True), backend="numpy")
    assert [model.predict(np.ones((1, n)))[0, 0] for n in (2, 4, 3)] == [1, 6, 3]


def test_a_layer_that_is_not_differentiable_runs_in_every_pass():
    @attrs.frozen
    class Counting(Traced):
        differentiable = False

    runs = []
    model = chain((1, 2), Counting(lambda x: runs.append(1) or x * len(runs), keeps_shape=True))
    assert np.diff([model.predict(np.ones((1, 2)))[0, 0] for _ in range(3)]).tolist() == [1, 1]


def test_neighbouring_layers_are_one_formula_up_to_a_value_that_others_read(monkeypatch):
    found, plain = [], joining._region

    def noting(sites):
        found.append([type(site.node.layer).__name__ for site in sites])
        return plain(sites)

    monkeypatch.setattr(joining, "_region", noting)
    x, layers = tl.Input("x", ("batch", 2)), tl.layers
    softplus = layers.Log1p()(layers.Exp()(x))
    model = tl.Model(
        x, {"a": softplus, "b": layers.Sin()(layers.Negate()(softplus))}, backend="numpy"
    )
    np.testing.assert_allclose(model.predict([[200, 0]])["a"], [[200, np.log(2)]], 1e-6)
    assert sorted(found) == [["Exp", "Log1p"], ["Negate", "Sin"]]


@pytest.mark.parametrize("backend", ["numpy", "numba"])
def test_a_float32_model_trains_through_values_in_float64(backend):
    pytest.importorskip(backend)
    x, array = tl.Input("x", ("batch", "time", 4)), normal(2, 7, 4)
    h = x * tl.Parameter((4,), 1.0, name="gain")
    y = np.mean(h, 1, dtype=np.float64) + np.prod(h > -9, 1)
    model = tl.Model(x, np.sin(y).mean() + 0 * h.sum((1, 2)), backend=backend)
    _, found = tl.Trainer(model, "value").gradients(array, None)
    expected = (np.cos(array.mean(1) + 1) * array.mean(1)).mean(0) / 4
    np.testing.assert_allclose(found["gain"], expected, 1e-4, 1e-6)
