"""A scan gets all that a cell gets: masks, ragged lists, carried state, resumes and exports."""

import math
import subprocess
import sys

import numpy as np
import pytest

import tapeloom as tl
from support import normal
from support.training import assert_close

X, KIND = tl.Input("x", ("batch", "time", 2)), tl.Input("kind", ("batch", 3))
LENGTHS = tl.Input("n", ("batch",), "int64")
ROWS = [1 + abs(normal(length, 2, seed=length)) for length in (9, 4, 13, 6, 4)]
KINDS, TARGETS = normal(5, 3), [np.sin(row.cumsum(0)) for row in ROWS]


def echo(*, lengths=None, noise=0.0, normalised=False, reverse=False, **options):
    """Return a model with a computed start, a ring buffer, a counter and each row's own gain."""
    gain = tl.layers.Dense(2, "sigmoid")(KIND)
    x = tl.layers.BatchNorm(axis=-1)(tl.layers.Dense(2)(X)) if normalised else X

    def step(state, now):
        old = np.take_along_axis(state["ring"], state["at"][:, None, None], 1)[:, 0]
        level = gain * state["level"] + tl.layers.Dropout(noise)(now[0]) * np.log(now[1]) + old / 4
        ring = np.where(
            np.equal(state["at"][:, None, None], np.arange(3)[:, None]),
            level[:, None],
            state["ring"],
        )
        return {"level": level, "ring": ring, "at": (state["at"] + 1) % 3}, level

    start = {"level": gain + 1, "ring": tl.Parameter((3, 2), 0.5, name="ring"), "at": 1}
    _, y = tl.scan(step, start, (x, X), lengths=lengths, reverse=reverse, name="echo")
    y = tl.layers.BatchNorm(axis=-1)(y) if normalised else y
    inputs = [X, KIND, *filter(None, [lengths])]
    return tl.Model(inputs, {"y": tl.layers.Dense(2)(y)}, **{"dtype": "float64"} | options)


def padded(rows):
    return np.array([np.pad(x, ((0, 13 - len(x)), (0, 0)), constant_values=np.nan) for x in rows])


@pytest.mark.parametrize("reverse", [False, True])
def test_lengths_keep_padding_out_of_the_loss_and_the_statistics(reverse, backend):
    options = {"normalised": True, "reverse": reverse, "backend": backend}
    ragged, whole = (tl.Trainer(echo(lengths=n, **options), "mse") for n in (None, LENGTHS))
    expected = ragged.gradients({"x": ROWS, "kind": KINDS}, TARGETS)
    inputs = {"x": padded(ROWS), "kind": KINDS, "n": np.array(list(map(len, ROWS)))}
    loss, gradients = whole.gradients(inputs, padded(TARGETS))
    assert loss == pytest.approx(expected[0], rel=1e-9)
    assert_close(gradients, expected[1], 1e-8)
    assert_close(gradients.statistics, expected[1].statistics, 1e-8)


def streams(**options):
    return tl.sources.Streams({"x": ROWS}, TARGETS, constants={"kind": KINDS}, **options)


@pytest.mark.parametrize("depth", [3, 5])
def test_windows_with_constant_inputs_score_what_whole_sequences_do(depth, backend):
    trainer = tl.Trainer(echo(backend=backend), "mse")
    trainer.fit(source := streams(streams=2, interval=3, depth=depth), max_epochs=1)
    expected = trainer.evaluate(({"x": ROWS, "kind": KINDS}, TARGETS))
    assert trainer.evaluate(source) == pytest.approx(expected)
    alone = tl.sources.Streams({"x": ROWS[0]}, TARGETS[0], constants={"kind": KINDS[0]}, streams=1)
    expected = trainer.evaluate(({"x": ROWS[0][None], "kind": KINDS[:1]}, TARGETS[0][None]))
    assert trainer.evaluate(alone) == pytest.approx(expected)


def test_constant_inputs_are_explained_and_checked():
    with pytest.raises(tl.UsageError, match="no time axis in constants"):
        tl.sources.Streams({"x": ROWS, "kind": list(KINDS)}, TARGETS)
    with pytest.raises(tl.UsageError, match=r"'kind' for each of 5 sequences.* got 2"):
        tl.sources.Streams({"x": ROWS}, TARGETS, constants={"kind": KINDS[:2]})
    other = tl.sources.Streams({"x": ROWS}, TARGETS, constants={"kind": -KINDS})
    assert other.identity() != streams().identity()


def test_a_resume_is_exact(backend, tmp_path):
    def run(steps, **saving):
        trainer = tl.Trainer(echo(noise=0.3, backend=backend), "mse")
        trainer.fit(streams(streams=2, interval=3, shuffle=True), max_steps=steps, **saving)
        return trainer.model.parameters.flat.tobytes()

    run(3, checkpoints=tmp_path)
    assert run(9, checkpoints=tmp_path) == run(9)


def test_a_stream_gives_what_the_whole_sequence_does(backend):
    model, x = echo(backend=backend), 1 + abs(normal(5, 8, 2))
    expected, stream = model.predict({"x": x, "kind": KINDS}), model.stream()
    found = [stream.feed({"x": chunk, "kind": KINDS}) for chunk in np.split(x[:, :7], [2, 3], 1)]
    found.append(stream.step({"x": x[:, 7], "kind": KINDS})[:, None])
    np.testing.assert_allclose(np.concatenate(found, 1), expected)
    stream.reset([1])
    np.testing.assert_allclose(stream.feed({"x": x, "kind": KINDS})[1], expected[1])
    with pytest.raises(tl.UsageError, match="backward in time"):
        echo(reverse=True).stream()


def test_a_start_from_the_first_step_streams(backend):
    def smoothed(**options):
        return tl.scan(lambda s, now: (0.7 * s + now,) * 2, 2 * X[:, 0], X, **options)[1]

    model, x = tl.Model([X, LENGTHS], smoothed(lengths=LENGTHS), backend=backend), normal(2, 6, 2)
    expected, stream = model.predict({"x": x, "n": [6, 6]}), model.stream()
    stream.feed({"x": np.full_like(x, np.nan), "n": [0, 0]})
    found = [stream.feed({"x": chunk, "n": [3, 3]}) for chunk in np.split(x, 2, 1)]
    np.testing.assert_allclose(np.concatenate(found, 1), expected, rtol=1e-5)
    stream = tl.Model(X, smoothed(), backend=backend).stream()
    np.testing.assert_allclose(
        np.stack([stream.step(x[:, t]) for t in range(6)], 1), expected, 1e-5
    )
    for y in smoothed() + X[:, 0][:, None], smoothed(resets=X[..., 0] > 0):
        stream = (model := tl.Model(X, y, backend=backend)).stream()
        found = [stream.feed(chunk) for chunk in np.split(x, 3, 1)]
        np.testing.assert_allclose(np.concatenate(found, 1), model.predict(x), rtol=1e-5)


def test_a_step_that_reads_its_whole_sequence_cannot_stream():
    for step, start in (
        (lambda s, x: (s, x + X.sum(1)), 0.0),
        (lambda s, x: (s, (X * x[:, None]).sum(1)), 0.0),
        (lambda s, x: (s, s + x), X.mean(1)),
        (lambda s, x: (s, s + x), X[:, -1]),
    ):
        with pytest.raises(tl.UsageError, match="looks ahead"):
            tl.Model(X, tl.scan(step, start, X)[1]).stream()


def test_an_export_with_state_runs_in_chunks(tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    model, x = echo(dtype="float32", backend="numpy"), 1 + abs(normal(5, 8, 2))
    tl.save(model, tmp_path / "echo.onnx", state=True)
    session, found = runtime.InferenceSession(tmp_path / "echo.onnx"), []
    state = {k.name: np.zeros((5, *k.shape[1:]), "float32") for k in session.get_inputs()[2:]}
    for chunk in np.split(x, [2, 3], 1):
        names = ["y", *(f"{name}.next" for name in state)]
        y, *following = session.run(names, {"x": chunk, "kind": KINDS, **state})
        state, found = dict(zip(state, following, strict=True)), [*found, y]
    expected = model.predict({"x": x, "kind": KINDS})
    np.testing.assert_allclose(np.concatenate(found, 1), expected, atol=1e-5)


def test_a_saved_file_needs_none_of_the_code(tmp_path):
    tl.save(model := echo(backend="numpy"), path := tmp_path / "echo.tape")
    data = {"x": ROWS[0][None].tolist(), "kind": KINDS[:1].tolist()}
    code = f"import tapeloom; model = tapeloom.load({str(path)!r}, backend='numpy')"
    code += f"; print(model.predict({data}).sum())"
    printed = subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stdout
    assert float(printed) == pytest.approx(model.predict(data).sum())


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda s, x: (s if x.sum() > 0 else x, x), r"np\.where"),
        (lambda s, x: (math.erf(s), x), r"np\.exp for math\.exp"),
        (lambda s, x: (s[range(s.shape[0]), 0], x), r"np\.arange\(len"),
        (lambda s, x: (s + x[:, 0], x), r"write x\[:, None\]"),
        (lambda s, x: (s, np.stack([x, x])), "output with the batch first"),
        (lambda s, x: (s + np.random.randn(), x), "same at every step.*Noise"),
        (lambda s, x: (s + np.random.default_rng().normal(size=2), x), "same at every step"),
    ],
)
def test_a_mistake_gets_its_line_and_advice(step, message):
    place = f"test_scan_in_use.py, line {step.__code__.co_firstlineno}"
    with pytest.raises(tl.UsageError, match=f"{place}.*{message}"):
        tl.scan(step, np.zeros(2), X)


def test_a_step_may_draw_a_parameter_and_noise():
    def step(total, now):
        gain = tl.Parameter((2,), np.random.default_rng().uniform(1, 2, 2), name="gain")
        return total, gain * tl.layers.Noise()(now)

    model = tl.Model(X, tl.scan(step, 0.0, X)[1], backend="numpy")
    assert model.predict(np.ones((1, 999, 2)))[0].std(0) == pytest.approx(
        model.parameters["gain"], 0.1
    )


def test_a_tensor_that_leaves_its_step_is_explained():
    kept = []
    tl.scan(lambda s, x: (s, kept.append(x)), 0.0, X)
    with pytest.raises(tl.UsageError, match="return it as an output"):
        tl.Model(X, kept[0] + 1).predict(np.ones((1, 2, 2)))
