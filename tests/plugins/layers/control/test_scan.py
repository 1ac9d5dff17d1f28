"""`tl.scan` gives what a Python loop over NumPy arrays gives, and the gradient of that."""

import math

import numpy as np
import pytest

import tapeloom as tl
from support import normal
from tapeloom_plugins.formulas import reusing

X = tl.Input("x", ("batch", "time", 3))
LENGTHS, RESETS = tl.Input("n", ("batch",), "int64"), tl.Input("r", ("batch", "time"), "bool")
WEIGHTS = {"w": normal(9, 9, seed=1) / 3, "u": normal(3, 9, seed=2), "k": np.array(0.6)}


def garch(p, x):
    def step(state, now):
        variance = 0.1 + p["k"] * state["variance"] + 0.2 * state["shock"]
        return {"shock": now[:, 0] ** 2, "variance": variance}, np.log(variance)

    return step, {"variance": p["k"] + 1, "shock": 0}


def dense(p, x):
    def step(h, now):
        h = np.tanh(h @ p["w"] + now @ p["u"])
        return h, h * p["k"]

    return step, np.linspace(0, 1, 9)


def matrix_state(p, x):
    def step(memory, now):
        key = np.tanh(now @ p["u"])
        memory = p["k"] * memory + key[:, :, None] * now[:, None]
        return memory, (memory.swapaxes(1, 2) @ key[..., None])[..., 0] + memory.max(1)

    return step, np.zeros((9, 3))


def ring(p, x):
    def step(state, now):
        buffer, at = state
        old = np.take_along_axis(buffer, at[:, None], 1)[:, 0]
        buffer = np.where(
            np.equal(at[:, None], np.arange(4)), now[:, :1] + p["k"] * old[:, None], buffer
        )
        return (buffer, (at + 1) % 4), old * p["u"][0][at]

    return step, (np.zeros(4), 0)


def attending(p, x):
    memory = np.tanh(x @ p["u"])

    def step(h, now):
        scores = np.exp((memory * h[:, None]).sum(-1))
        h = ((scores / scores.sum(1, keepdims=True))[..., None] * memory).sum(1) @ p["w"]
        return h + now[:, :1], h

    return step, np.ones(9)


def mixing_rows(p, x):
    def step(h, now):
        h = p["k"] * (h - h.mean(0)) + np.cumsum(now, 1) ** 2
        return h, h

    return step, np.zeros(3)


RECURRENCES = [garch, dense, matrix_state, ring, attending, mixing_rows]


def each(function, *trees):
    if isinstance(trees[0], dict):
        return {key: function(*(tree[key] for tree in trees)) for key in trees[0]}
    return tuple(map(function, *trees)) if isinstance(trees[0], tuple) else function(*trees)


def by_hand(recurrence, p, x, n=None, r=None, reverse=False):
    (step, start), (batch, time, _) = recurrence(p, x), x.shape
    state = start = each(lambda a: np.broadcast_to(a, (batch, *np.shape(a))), start)
    n, outputs = np.full(batch, time) if n is None else n, {}
    r = np.zeros((batch, time), bool) if r is None else r & (np.arange(time) < n[:, None])
    r = np.pad(r[:, 1:], ((0, 0), (0, 1))) if reverse else r

    def choosing(flags):
        return lambda a, b: np.where(flags.reshape(-1, *[1] * (a.ndim - 1)), a, b)

    for t in range(time)[:: -1 if reverse else 1]:
        state = each(choosing(r[:, t]), start, state)
        new, output = step(state, x[:, t])
        state, outputs[t] = each(choosing(t < n), new, state), choosing(t < n)(output, 0)
    return np.stack([outputs[t] for t in range(time)], 1)


def wired(recurrence, backend, dtype="float64", **options):
    p = {name: tl.Parameter(w.shape, w, name=name) for name, w in WEIGHTS.items()}
    _, y = tl.scan(*recurrence(p, X), X, **options)
    inputs = [X, *(x for x in options.values() if isinstance(x, tl.Input))]
    return tl.Model(inputs, y, dtype=dtype, backend=backend)


def data_for(batch, time, bounded):
    generator, data = np.random.default_rng(3), {"x": normal(batch, time, 3).astype(float)}
    if bounded:
        data["n"] = generator.integers(time + 1, size=batch)
        data["r"] = generator.random((batch, time)) < 0.2
    return data


def assert_right(model, recurrence, data, tolerance=1e-7, **options):
    """Compare the outputs, and the slope along a random direction with finite differences."""
    tape, expected = model.tape(), by_hand(recurrence, WEIGHTS, **data, **options)
    np.testing.assert_allclose(tape.forward(data), expected, rtol=tolerance, atol=tolerance)
    np.testing.assert_allclose(model.predict(data), expected, rtol=tolerance, atol=tolerance)
    seeds = normal(*expected.shape, seed=7).astype(float)
    gradients = tape.backward(seeds)
    for name, gradient in (gradients.parameters | {"x": gradients.inputs["x"]}).items():
        direction, values = normal(*gradient.shape, seed=8).astype(float), []
        for step in (1e-6, -1e-6):
            moved = {name: (WEIGHTS | data)[name] + step * direction}
            p, given = (WEIGHTS, data | moved) if name == "x" else (WEIGHTS | moved, data)
            values.append((by_hand(recurrence, p, **given, **options) * seeds).sum())
        scale = 10 * tolerance * (1 + np.abs(gradient * direction).sum())
        assert (gradient * direction).sum() == pytest.approx(np.subtract(*values) / 2e-6, abs=scale)


@pytest.mark.parametrize("recurrence", RECURRENCES)
@pytest.mark.parametrize(("dtype", "tolerance"), [("float64", 1e-7), ("float32", 3e-5)])
def test_outputs_and_gradients(recurrence, dtype, tolerance, backend):
    model = wired(recurrence, backend, dtype)
    for batch, time in (1, 21), (3, 3), (37, 6):
        assert_right(model, recurrence, data_for(batch, time, False), tolerance)


@pytest.mark.parametrize("recurrence", [garch, dense, ring])
@pytest.mark.parametrize("reverse", [False, True])
def test_lengths_and_resets(recurrence, reverse, backend):
    model = wired(recurrence, backend, lengths=LENGTHS, resets=RESETS, reverse=reverse)
    assert_right(model, recurrence, data := data_for(11, 9, True), reverse=reverse)
    with pytest.raises(tl.UsageError, match="lengths from 0 to 9, but got 1"):
        model.predict(data | {"n": data["n"] + 10})


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("time", [16, 23])
def test_a_long_sequence_is_recomputed_in_chunks(reverse, time, backend, monkeypatch):
    monkeypatch.setattr(reusing, "_MOST_KEPT", 10)
    model = wired(matrix_state, backend, lengths=LENGTHS, resets=RESETS, reverse=reverse)
    assert_right(model, matrix_state, data_for(3, time, True), reverse=reverse)


def test_memory_grows_more_slowly_than_the_states_of_all_steps(backend):
    decay = tl.Parameter((64, 64), 0.5)
    _, y = tl.scan(lambda s, x: (np.tanh(decay * s + x[:, :1, None]), s.sum((1, 2))), decay, X)
    summary = tl.Model(X, y, backend=backend).summary(batch=4, time=10_000)
    assert summary.arena_bytes < 4 * 10_000 * decay.shape[0] ** 2 * 4 / 20


def test_a_skipped_observation_and_padding_spoil_no_gradient(backend):
    gain = tl.Parameter((3, 3), np.eye(3) / 2, name="gain")

    def step(level, now):
        level = np.where(np.isnan(now).any(1)[:, None], level, level + (now - level) @ gain)
        return level, level / (1 + level * level)

    y = tl.scan(step, np.zeros(3), X, lengths=LENGTHS)[1]
    final = y[:, 3]
    tape, x = (
        tl.Model([X, LENGTHS], final, dtype="float64", backend=backend).tape(),
        normal(2, 6, 3),
    )
    x[:, 1], x[:, 4:] = np.nan, np.inf
    found = tape.forward({"x": x, "n": np.array([4, 4])}), tape.backward(np.ones((2, 3)))
    clean = tape.forward({"x": x[:, [0, 0, 2, 3]], "n": np.array([4, 4])})
    assert np.isfinite([found[0], clean]).all()
    assert np.isfinite(found[1].parameters["gain"]).all()
    assert found[1].parameters["gain"].all()
    assert not found[1].inputs["x"][:, [1, 4, 5]].any()


def test_a_step_calls_layers_and_reads_tokens(backend, tmp_path):
    tokens, layers = tl.Input("tokens", ("batch", "time"), "int32"), tl.layers

    def step(h, now):
        h = layers.Dense(4, "tanh")(np.concatenate([h, layers.Embedding(5, 2)(now)], 1), name="mix")
        return h, {"p": layers.Dense(3, "softmax")(layers.LayerNorm()(h)), "best": h.argmax(1)}

    model = tl.Model(tokens, tl.scan(step, np.zeros(4), tokens, name="loop")[1], backend=backend)
    p, ids, h = dict(model.parameters), np.array([[0, 4, 2], [1, 1, 3]]), np.zeros((2, 4))
    for t in range(3):
        joined = np.concatenate([h, p["loop.embedding.weight"][ids[:, t]]], 1)
        h = np.tanh(joined @ p["loop.mix.weight"].T + p["loop.mix.bias"])
    normed = (h - h.mean(1, keepdims=True)) / np.sqrt(h.var(1, keepdims=True) + 1e-5)
    scores = np.exp(normed @ p["loop.dense.weight"].T + p["loop.dense.bias"])
    tl.save(model, tmp_path / "model.tape")
    found = tl.load(tmp_path / "model.tape", backend=backend).predict(ids)
    np.testing.assert_allclose(found["p"][:, -1], scores / scores.sum(1, keepdims=True), atol=1e-5)
    np.testing.assert_array_equal(found["best"][:, -1], h.argmax(1))
    with pytest.raises(tl.UsageError, match=r"to 4, but got [5-7]"):
        model.predict(ids + 3)


def test_noise_is_drawn_anew_at_each_step_and_for_each_layer(backend):
    def step(state, now):
        return state, tl.layers.Dropout(0.5)(now) + 2 * tl.layers.Dropout(0.5)(now)

    model, ones = tl.Model(X, tl.scan(step, 0.0, X)[1], backend=backend), np.ones((2, 400, 3))
    found = (tape := model.tape(training=True)).forward(ones)
    assert [(found[0, :, 0] == value).mean() for value in (0, 2, 4, 6)] == pytest.approx(
        [0.25] * 4, abs=0.08
    )
    np.testing.assert_array_equal(tape.backward(ones).inputs["x"], found)
    np.testing.assert_array_equal(model.predict(ones), 3 * ones)


def test_a_scan_inside_a_step(backend):
    def step(total, now):
        inner, _ = tl.scan(lambda s, x: (s * x + total, None), 1.0, now)
        return inner, inner

    x, total = normal(2, 4, 3), np.zeros(2)
    for a, b, c in x.transpose(1, 2, 0):
        total = ((a + total) * b + total) * c + total
    model = tl.Model(X, tl.scan(step, 0.0, X)[0], backend=backend)
    np.testing.assert_allclose(model.predict(x), total, rtol=1e-4)


@pytest.mark.parametrize("recurrence", RECURRENCES)
def test_an_export_runs_at_any_size(recurrence, tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    model = wired(recurrence, "numpy", "float32", lengths=LENGTHS, resets=RESETS, reverse=True)
    tl.save(model, tmp_path / "model.onnx")
    session = runtime.InferenceSession(tmp_path / "model.onnx")
    for data in data_for(1, 1, True), data_for(5, 12, True):
        (found,) = session.run(None, data | {"x": data["x"].astype("float32")})
        expected = by_hand(recurrence, WEIGHTS, **data, reverse=True)
        np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("step", "start", "message"),
    [
        (lambda s, x: s + x[:, 0], 0.0, r"test_scan.py, line \d+, must return a pair"),
        (
            lambda s, x: (x, x),
            0.0,
            r"shape of state, but gets \('batch',\) and returns \('batch', 3",
        ),
        (lambda s, x: ({"b": s["a"]}, x), {"a": 0.0}, r"as it gets it, \['a'\], but gives \['b'\]"),
        (lambda s, x: (s, tl.layers.BatchNorm()(x)), 0.0, "keeps statistics.*Use LayerNorm"),
    ],
)
def test_a_mistake_is_placed_and_explained(step, start, message):
    with pytest.raises(tl.UsageError, match=message):
        tl.scan(step, start, X)


@pytest.mark.parametrize("skips", [True, False])
def test_a_skipped_nan_spoils_no_gradient_of_an_inner_scan(skips):
    w = tl.Parameter((3, 3), normal(3, 3) / 3, name="w")

    def step(h, now):
        matrix = now[:, :, None] * w
        new, _ = tl.scan(lambda g, u: (np.tanh(np.vecmat(g, matrix) + u[:, None]), None), h, now)
        h = np.where(np.isnan(now), h, new) if skips else new
        return h, None

    final, _ = tl.scan(step, np.ones(3), X, lengths=LENGTHS)
    trainer = tl.Trainer(tl.Model([X, LENGTHS], final, backend="numpy"), "value")
    x = normal(2, 3, 3)
    _, expected = trainer.gradients({"x": x, "n": [3, 3]})
    gappy = np.insert(x, 1 if skips else 3, np.nan, axis=1)
    _, found = trainer.gradients({"x": gappy, "n": [3 + skips] * 2})
    np.testing.assert_allclose(found["w"], expected["w"], 1e-5, equal_nan=False)


def test_a_step_makes_arrays_from_its_shapes():
    def step(h, now):
        rows, made = np.arange(h.shape[0]), np.zeros(h.shape)
        made[rows, now.argmax(1)] = 1
        return h + made * np.broadcast_to([1, 2, 3], h.shape) + np.ones((h.shape[0], 1)), math.exp(
            h
        )

    x = normal(4, 5, 3)
    final, outputs = tl.scan(step, np.zeros(3), X)
    found = tl.Model(X, final * outputs[:, 0], backend="numpy").predict(x)
    np.testing.assert_allclose(found, np.diag([1, 2, 3])[x.argmax(2)].sum(1) + 5, 1e-6)
