"""Layers, activations and cells with no exporter, against ONNX Runtime."""

import runpy
from pathlib import Path

import attrs
import numpy as np
import pytest

import tapeloom as tl
from support import chain, forward_only, normal
from support.array_functions import CASES, Function, function_of
from support.onnx_exports import assert_exports, export_model, session

FREE = ("batch", "time", 4)
SIZES = [(1, 1), (3, 1), (1, 2), (2, 9), (5, 5), (2, 150)]


def assert_exports_at_every_size(layer, dtype="float32"):
    x = tl.Input("x", FREE)
    feeds = [normal(*sizes, 4, dtype=dtype) for sizes in SIZES]
    return assert_exports(x, layer(x), *feeds, dtype=dtype)


@attrs.frozen
class Keeping(Function):
    """A function that keeps the shape of x."""

    def output(self, x):
        return x


@pytest.mark.parametrize("case", CASES, ids=lambda case: getattr(case, "__name__", case).strip())
def test_every_operation(case):
    x = tl.Input("x", (2, 3, 4))
    assert_exports(x, Function(function_of(case))(x), normal(2, 3, 4))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    "layer",
    [
        *(forward_only.Gated(3), forward_only.Swish(), forward_only.Attending()),
        *(forward_only.Noisy(), tl.layers.Activation(forward_only.Softplus())),
        *(cell(4) for cell in forward_only.CELLS),
    ],
    ids=repr,
)
def test_forward_only_code(layer, dtype):
    assert_exports_at_every_size(layer, dtype)


def rotated(xp, x, w):
    angles = xp.arange(x.shape[1])[:, None] / 100 ** (xp.arange(0, 4, 2) / 4)
    y = xp.empty_like(x)
    y[..., ::2], y[..., 1::2] = x[..., 1::2] * xp.cos(angles), x[..., ::2] * xp.sin(angles)
    return y


@pytest.mark.parametrize(
    "case",
    [
        rotated,
        "x - x.mean(1, keepdims=True) + x.mean((0, 1)) / x.shape[1] ** 0.5",
        "x[:, ::-1] + x[:, -1:] + x[:, x.shape[1] // 2, None] + xp.roll(x, 1, 1)",
        "x + x[:, -3:].sum(1, keepdims=True) + x[:, :100:2].max(1, keepdims=True)",
        "xp.pad(x, ((0, 0), (2, 0), (0, 0)))[:, :-2]",
        "(x.reshape(-1, 2, 2) * w[:2]).reshape(x.shape)",
        "xp.cumsum(x, 1) / np.arange(1, x.shape[1] + 1)[:, None]",
        "np.sin(np.arange(len(x)))[:, None, None] + np.tril(np.ones((x.shape[1],) * 2)) @ x / 9",
        "x + x[:, -5000:].sum(1, keepdims=True) - x[:, :3].mean(1, keepdims=True)",
        "x[:, -4::-2].sum(1, keepdims=True) + xp.pad(x, ((0,), (3,), (0,)), 'reflect')[:, :-6]",
        "xp.triu(xp.tril(x @ x.mT), -70) @ x / 70",
        "x + xp.take_along_axis(x, x.argmax(1)[:, None] - x.shape[1], 1)",
    ],
    ids=lambda case: getattr(case, "__name__", case),
)
def test_what_depends_on_free_axes(case):
    assert_exports_at_every_size(Keeping(function_of(case)))


@pytest.mark.parametrize(
    ("case", "reason"),
    [
        ("xp.stack([x[:, t] * t for t in range(x.shape[1])], 1)", "'time' as a plain number"),
        ("x / min(x.shape[1], 1000)", "depends on whether 'time' >= 1001"),
        ("x if x.shape[1] > 1 else -x", "depends on whether 'time' >= 2"),
        ("x if x.shape[1] < 10**6 else -x", "depends on whether 'time' >= 1000000"),
    ],
)
def test_what_would_be_wrong_at_some_size_is_refused(case, reason):
    layer = Keeping(function_of(case))
    with pytest.raises(tl.UsageError, match=f"l0 .*line .*{reason}"):
        export_model(chain(FREE, layer))
    x = tl.Input("x", ("batch", 6, 4))
    assert_exports(x, layer(x), normal(1, 6, 4), normal(3, 6, 4))


@pytest.mark.parametrize(
    "case",
    [
        *("1 / (1 + xp.exp(-x))", "xp.log(1 + xp.exp(x))", "x - xp.log(xp.exp(x).sum())"),
        *("xp.log1p(abs(x))", "xp.expm1(x / 2)", "xp.rint(x)", "x % -0.75", "x // 0.75"),
        *("x.astype(int) // -3 + x.astype(int) % -3", "xp.arctan2(x, x[::-1])"),
        "xp.where(x > 1, x > 2, (x < 0) > (x < -1))",
    ],
)
def test_extremes_and_ties(case):
    x = np.array([-100, -2.5, -1.5, -1e-10, 0, 1e-10, 1e-5, 0.5, 1.5, 2.5, 100], "float32")
    function = function_of(case)
    loaded = session(export_model(chain(x.shape, Keeping(function))))
    near_zero = 0 if "1p" in case or "m1" in case else 1e-7
    expected = function(np, x.astype(float), None)
    np.testing.assert_allclose(loaded.run(None, {"x": x})[0], expected, 1e-5, near_zero)


@attrs.frozen
class RunningSum(tl.Layer):
    def state(self, x):
        return {"total": (x.shape[0], x.shape[2])}

    def forward(self, call):
        sums = call.xp.cumsum(call.input, 1)
        call.output[...] = sums + call.state["total"][:, None] if call.state else sums
        if call.state:
            call.next_state["total"][...] = call.output[:, -1]


@attrs.frozen
class Delayed(tl.Layer):
    """Adds the input of three steps before, so a short chunk leaves some of the old state."""

    def state(self, x):
        return {"past": (x.shape[0], 3, x.shape[2])}

    def forward(self, call):
        xp, x = call.xp, call.input
        past = call.state["past"] if call.state else xp.zeros(self.state(x)["past"])
        joined = xp.concatenate([past, x], 1)
        call.output[...] = x + joined[:, :-3]
        if call.state:
            call.next_state["past"][...] = joined[:, -3:]


@pytest.mark.parametrize(
    "layer", [RunningSum(), Delayed(), *(c(4) for c in forward_only.CELLS)], ids=repr
)
def test_state(layer):
    model, x = chain(FREE, layer, backend="numpy"), normal(2, 6, 4)
    loaded, chunks = session(export_model(model, state=True)), []
    state = {given.name: np.zeros((2, *given.shape[1:]), "f") for given in loaded.get_inputs()[1:]}
    for chunk in np.split(x, [1, 4], axis=1):
        y, *following = loaded.run(None, {"x": chunk, **state})
        state = dict(zip(state, following, strict=True))
        chunks.append(y)
    np.testing.assert_allclose(np.concatenate(chunks, 1), model.predict(x), atol=1e-5)


def test_what_depends_on_parameters_alone_is_outside_the_loop():
    nodes = export_model(chain(FREE, forward_only.Rotating(4))).graph.node
    (scan,) = (node for node in nodes if node.op_type == "Scan")
    body = next(attribute.g for attribute in scan.attribute if attribute.name == "body")
    assert not {node.op_type for node in body.node} & {"Exp", "Cos", "Sqrt", "MatMul"}


@pytest.mark.parametrize(("name", "settings"), [("MinGRU", (3,)), ("Scale", ())])
def test_plugins_with_their_own_backward_pass(name, settings):
    package = f"tapeloom-{name}/src/tapeloom_{name}/__init__.py".lower()
    layer = runpy.run_path(str(Path(__file__).parents[4] / "contrib" / package))[name]
    assert_exports_at_every_size(layer(*settings))


@attrs.frozen
class Pooling(tl.Layer):
    """Adds learned positions, of which there are 20, and gives a masked mean and the mask."""

    def output(self, x, lengths, other):
        return x.with_shape(x.shape[0], x.shape[2]), tl.Spec(x.shape[:2], bool)

    def parameters(self, x, lengths, other):
        return {"positions": forward_only.uniform(20, x.shape[2])}

    def forward(self, call):
        xp, (x, lengths, other), (mean, live) = call.xp, call.inputs, call.outputs
        live[...] = xp.arange(x.shape[1]) < lengths[:, None]
        placed = x + call.parameters["positions"][: x.shape[1]]
        mean[...] = (placed * live[..., None]).sum(1) / xp.maximum(lengths, 1)[:, None]
        mean += xp.concatenate([x, other], 1).mean(1)


def test_several_inputs_and_outputs_with_unnamed_axes():
    x, other = (tl.Input(name, (None, None, 4)) for name in ("x", "other"))
    lengths = tl.Input("lengths", (None,), "int32")
    feeds = [
        {"x": normal(len(n), time, 4), "other": normal(len(n), more, 4), "lengths": np.int32(n)}
        for n, time, more in [([1], 1, 1), ([9, 0, 4], 9, 30), ([20, 3], 20, 2)]
    ]
    outputs = [*Pooling()(x, lengths, other), *Pooling()(x, lengths, x)]
    assert_exports([x, lengths, other], outputs, *feeds)


def test_a_traced_file_can_be_imported_again(tmp_path, register):
    register(layers={"Gated": forward_only.Gated, "Attending": forward_only.Attending})
    layers = forward_only.Gated(3), forward_only.Attending(), tl.layers.Activation("rectified_log")
    model, x = chain(FREE, *layers, backend="numpy"), normal(2, 5, 4)
    tl.save(model, tmp_path / "m.onnx")
    again = tl.load(tmp_path / "m.onnx", backend="numpy")
    np.testing.assert_allclose(again.predict(x), model.predict(x), atol=1e-5)


def test_causal_attention():
    x, lengths = tl.Input("x", ("batch", "time", 6)), tl.Input("n", ("batch",), "int64")
    attended = tl.layers.MultiHeadAttention(3, causal=True)(x, lengths=lengths)
    feed = {"x": normal(2, 5, 6), "n": np.array([5, 3])}
    assert_exports([x, lengths], attended, feed)
