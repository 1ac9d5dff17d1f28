"""Padded batches against the same rows alone, which ragged batches run with no padding at all."""

import numpy as np
import pytest

import tapeloom as tl
from support import chain, normal

L = tl.layers
LENGTHS = np.array([3, 5, 2, 4])
MASK = np.arange(7) < LENGTHS[:, None]
X, Y = abs(normal(4, 7, 2)) + 0.1, normal(4, 7, 1, seed=1)


class Undeclared(tl.Layer):
    def forward(self, call):
        call.output[...] = np.tanh(call.input)


def norm(h):
    return L.BatchNorm(axis=-1)(h)


def causal(h):
    return L.BatchNorm()(L.Conv1d(3, 2, padding="causal")(h.swapaxes(1, 2))).swapaxes(1, 2)


def merged(h):
    return L.BatchNorm()(L.Dense(3)(h).reshape(-1, 3)).reshape(h.shape[0], -1, 3)


BODIES = {
    "steps": lambda x, n: norm(np.log(L.Dense(3, "softplus")(np.log(x)))),
    "forward cell": lambda x, n: norm(L.GRU(3)(norm(L.Dense(3)(x)))),
    "causal windows": lambda x, n: causal(causal(x)),
    "running results": lambda x, n: np.maximum.accumulate(np.cumprod(L.Dense(3)(x), 1), axis=1),
    "merged axes": lambda x, n: merged(x),
    "lengths": lambda x, n: norm(L.LSTM(3, bidirectional=True)(norm(L.Dense(3)(x)), lengths=n)),
    "attention": lambda x, n: norm(x + L.MultiHeadAttention()(norm(x), lengths=n)),
}


def trainer_of(body, backend="numpy", loss="mse"):
    x, n = tl.Input("x", ("batch", "time", 2)), tl.Input("n", ("batch",), "int64")
    model = tl.Model([x, n], L.Dense(1)(body(x, n), name="head"), backend=backend)
    return tl.Trainer(model, loss, tl.optimizers.SGD(0.1))


def padded(filling, x=X):
    return {"x": np.where(MASK[..., None], x, filling).astype("float32"), "n": LENGTHS}


def ragged(array):
    return [row[:length] for row, length in zip(array, LENGTHS, strict=True)]


def assert_alike(found, expected):
    assert found[0] == pytest.approx(expected[0], rel=1e-4)
    for name, array in {**expected[1], **expected[1].statistics}.items():
        got = {**found[1], **found[1].statistics}[name]
        np.testing.assert_allclose(got, array, rtol=1e-3, atol=1e-4, err_msg=name)


@pytest.mark.parametrize("backend", ["numpy", None])
@pytest.mark.parametrize("body", BODIES)
def test_masked_steps_have_no_effect(body, backend):
    trainer = trainer_of(BODIES[body], backend)
    expected = trainer.gradients({"x": ragged(X), "n": LENGTHS}, ragged(Y))
    for filling in (-9999, np.nan):
        assert_alike(trainer.gradients(padded(filling), Y, mask=MASK), expected)
    assert_alike(trainer.gradients(padded(np.inf), np.ma.array(Y, mask=~MASK)), expected)


@pytest.mark.parametrize("body", [causal, merged])
def test_lengths_alone_keep_padding_out_of_the_layers_before_the_cell(body):
    trainer = trainer_of(lambda x, n: L.GRU(3, return_sequences=False)(body(x), lengths=n))
    expected = trainer.gradients({"x": ragged(X), "n": LENGTHS}, Y[:, 0])
    assert_alike(trainer.gradients(padded(np.nan), Y[:, 0]), expected)


def test_a_norm_before_repeated_steps_leaves_out_the_padding(tmp_path):
    trainer = trainer_of(lambda x, n: np.repeat(norm(L.Dense(3)(x)), 2, axis=1))
    targets, mask = np.repeat(Y, 2, axis=1), np.repeat(MASK, 2, axis=1)
    alone = [np.repeat(row, 2, axis=0) for row in ragged(Y)]
    expected = trainer.gradients({"x": ragged(X), "n": LENGTHS}, alone)
    assert_alike(trainer.gradients(padded(50), targets, mask=mask), expected)
    assert_file_trains_alike(trainer, tmp_path / "step.onnx", padded(50), targets, mask)


def test_lengths_reach_a_norm_after_the_cell_also_on_a_tape():
    model = trainer_of(lambda x, n: norm(L.GRU(3)(x, lengths=n, name="gru"))).model
    hidden = model.submodel(outputs="gru").predict(padded(0))[MASK]
    tape = model.tape()
    found = tape.backward(tape.forward(padded(np.nan))).statistics
    np.testing.assert_allclose(found["batch_norm.running_mean"], 0.1 * hidden.mean(0), atol=1e-6)


@pytest.mark.parametrize("backend", ["numpy", None])
@pytest.mark.parametrize("loss", ["mse", lambda y, t: abs(y - t)])
def test_rows_of_weight_0_have_no_effect(backend, loss):
    front = L.Conv2d(2, 3), L.BatchNorm(), Undeclared(), L.MaxPool2d(2), L.Flatten()
    model = chain(("batch", 1, 8, 8), *front, L.BatchNorm(), L.Dense(1), backend=backend)
    images, weights = normal(4, 1, 8, 8), np.array([1, 0, 2, 0.5])
    images[1], kept, trainer = np.nan, [0, 2, 3], tl.Trainer(model, loss)
    expected = trainer.gradients(images[kept], Y[kept, 0], weights=weights[kept])
    assert_alike(trainer.gradients(images, Y[:, 0], weights=weights), expected)
    assert trainer.step(images, Y[:, 0], weights=0 * weights) == 0


def test_a_row_of_weight_0_is_left_out_where_its_steps_are_merged_into_the_batch():
    trainer, kept = trainer_of(lambda x, n: merged(x).mean(1)), np.array([True, False, True, True])
    expected = trainer.gradients({"x": X[kept], "n": LENGTHS[kept]}, Y[kept, 0])
    inputs = {"x": np.where(kept[:, None, None], X, -9999), "n": LENGTHS}
    assert_alike(trainer.gradients(inputs, Y[:, 0], mask=kept), expected)


@pytest.mark.parametrize(
    "body",
    [
        lambda x, n: L.GRU(3)(x),
        lambda x, n: L.GRU(3, reverse=True)(x),
        lambda x, n: L.Conv1d(3, 3, padding="same")(x.swapaxes(1, 2)).swapaxes(1, 2),
        lambda x, n: L.MultiHeadAttention()(x),
        lambda x, n: x[:, ::-1] + x.mean(0),
    ],
)
def test_an_unscored_step_that_a_scored_one_reads_keeps_its_effect(body):
    trainer, inputs = trainer_of(body), {"x": X, "n": LENGTHS}
    mask = np.broadcast_to(np.arange(7) == 3, (4, 7)) & (LENGTHS > 2)[:, None]
    expected = np.square(trainer.model.predict(inputs) - Y)[mask].mean()
    assert trainer.gradients(inputs, Y, mask=mask)[0] == pytest.approx(expected, rel=1e-5)


def test_an_unscored_end_of_a_window_still_enters_the_carried_state():
    model = chain(("batch", "time", 2), L.Dense(2), L.GRU(1), backend="numpy")
    trainer = tl.Trainer(model, "mse", tl.optimizers.SGD(0))
    trainer.step(tl.Batch(X, Y, mask=MASK, reset=True))
    np.testing.assert_allclose(trainer.carried["l1.hidden"], model.predict(X)[:, -1], atol=1e-6)


@pytest.mark.parametrize("counts", [False, True])
def test_padded_ids_may_be_out_of_range(counts):
    ids, n = tl.Input("ids", ("batch", "time"), "int64"), tl.Input("n", ("batch",), "int64")
    cell = L.GRU(1, return_sequences=False)
    y = cell(L.Embedding(5, 2)(ids), lengths=(ids >= 0).sum(1) if counts else n)
    model, tokens = tl.Model([ids, n], y, backend="numpy"), np.arange(28).reshape(4, 7) % 5
    inputs, alone = ({"ids": x, "n": LENGTHS} for x in (np.where(MASK, tokens, -1), ragged(tokens)))
    np.testing.assert_allclose(model.predict(inputs), model.predict(alone), atol=1e-6)
    trainer = tl.Trainer(model, "mse")
    assert_alike(trainer.gradients(inputs, Y[:, 0]), trainer.gradients(alone, Y[:, 0]))


def assert_file_trains_alike(trainer, path, inputs, targets, mask):
    runtime = pytest.importorskip("onnxruntime")
    tl.save(trainer, path, graph="train_step", example=tl.Batch(inputs, targets, mask=mask))
    session, names = runtime.InferenceSession(path), list(trainer.parameters)
    feed = inputs | {"target": targets} | ({} if mask is None else {"mask": mask})
    loss, *following = session.run(["loss", *(f"{name}.next" for name in names)], feed)
    assert loss == pytest.approx(trainer.step(inputs, targets, mask=mask), rel=1e-4)
    for name, array in zip(names, following, strict=True):
        np.testing.assert_allclose(array, trainer.parameters[name], atol=1e-4, err_msg=name)


@pytest.mark.parametrize("body", BODIES)
def test_a_training_file_leaves_out_the_same(body, tmp_path):
    trainer = trainer_of(BODIES[body])
    assert_file_trains_alike(trainer, tmp_path / "step.onnx", padded(np.nan), Y, MASK)


def test_a_part_that_is_called_twice_updates_its_statistics_twice(tmp_path):
    part = chain(("batch", 2), L.BatchNorm(), backend="numpy")
    left, right = (tl.Input(name, ("batch", 2)) for name in ("left", "right"))
    model = tl.Model([left, right], part(left, name="part") * part(right))
    inputs = {"left": X[0] + 10, "right": X[1]}
    trainer = tl.Trainer(model, "mse", "sgd")
    found = trainer.gradients(inputs, X[2])[1].statistics["part.l0.running_mean"]
    np.testing.assert_allclose(found, 0.09 * (X[0] + 10).mean(0) + 0.1 * X[1].mean(0), rtol=1e-5)
    assert_file_trains_alike(trainer, tmp_path / "step.onnx", inputs, X[2], None)


class LogNormal(tl.Loss):
    def parameters(self, *_):
        return {"spread": tl.Parameter((), 0.0)}

    def measure(self, call, target, losses, weights):
        spread = call.parameters["spread"]
        losses[...] = (call.input - np.log(target)) ** 2 * np.exp(-spread) + spread


def test_a_masked_target_does_not_reach_a_parameter_of_the_loss(tmp_path, register):
    register(losses={"LogNormal": LogNormal})
    trainer = trainer_of(lambda x, n: x, loss=LogNormal())
    assert_file_trains_alike(
        trainer, tmp_path / "step.onnx", padded(0), abs(Y) * MASK[..., None], MASK
    )


@pytest.mark.parametrize("mask", [None, np.array([1, 0, 2, 1])])
@pytest.mark.parametrize("loss", ["mse", lambda y, t: abs(y - t), lambda y, t: abs(y - t).max(2)])
def test_a_cell_s_lengths_reach_the_loss_and_the_metrics(loss, mask, tmp_path):
    model = trainer_of(lambda x, n: x + L.GRU(2)(L.GRU(3)(x, lengths=n))).model
    trainer = tl.Trainer(model, loss, "sgd", metrics=["mae"])
    inputs, targets = padded(np.nan), np.where(MASK[..., None], Y, np.nan)
    given = tl.Batch(inputs, targets, mask=mask)
    alone = tl.Batch({"x": ragged(X), "n": LENGTHS}, ragged(Y), mask=mask)
    assert_alike(trainer.gradients(given), trainer.gradients(alone))
    assert trainer.evaluate(given) == pytest.approx(trainer.evaluate(alone), rel=1e-5)
    assert_file_trains_alike(trainer, tmp_path / "step.onnx", inputs, targets, mask)


def test_a_cell_s_lengths_reach_ctc_but_no_loss_on_whole_rows():
    x, n = tl.Input("x", ("batch", "time", 2)), tl.Input("n", ("batch",), "int64")
    model = tl.Model([x, n], L.Dense(3)(L.GRU(3)(x, lengths=n)), backend="numpy")
    trainer, labels = tl.Trainer(model, "ctc"), np.ones((4, 1), int)
    expected = trainer.gradients({"x": ragged(X), "n": LENGTHS}, labels)
    assert_alike(trainer.gradients(padded(np.nan), labels), expected)
    loss = tl.Trainer(model, lambda y, t: abs(y - t).sum((1, 2))).step(
        padded(0), np.zeros((4, 7, 3))
    )
    assert np.isfinite(loss)


@pytest.mark.parametrize("dtype", ["uint8", "int16", "int32"])
def test_masked_ids_of_any_type_are_left_out(dtype, tmp_path):
    model = chain(("batch", "time"), L.Embedding(1, 1), input_dtype=dtype, backend="numpy")
    trainer, inputs = tl.Trainer(model, "mse", "sgd"), {"x": np.where(MASK, 0, 99).astype(dtype)}
    assert_file_trains_alike(trainer, tmp_path / "step.onnx", inputs, Y, MASK)


def along_time(layer):
    return lambda h: layer(h.swapaxes(1, 2)).swapaxes(1, 2)


AFTER_A_NORM = {  # With the lengths of rows that each leave no doubt where they end.
    "first step": (lambda h: h + L.Dense(3)(h[:, 0])[:, None], LENGTHS),
    "first steps": (lambda h: h * L.Dense(3)(h)[:, :2].mean(1, keepdims=True), LENGTHS),
    "unpadded": (along_time(L.Conv1d(2, 3)), [3, 5, 7, 4]),
    "cut": (lambda h: h[:, 1:] - h[:, :-1], LENGTHS),
    "pooled": (along_time(L.MaxPool1d(2)), [2, 6, 4, 2]),
    "strided": (along_time(L.Conv1d(2, 3, stride=2, padding="causal")), [1, 5, 3, 7]),
    "stacked": (along_time(lambda h: L.Conv1d(2, 2)(L.AveragePool1d(3, 2)(h))), [5, 7, 5, 5]),
    "start token": (lambda h: np.concatenate([1 + 0 * h[:, :1], h[:, :-1]], 1), LENGTHS),
    "down and up": (lambda h: np.repeat(along_time(L.MaxPool1d(2))(h), 2, 1), [2, 6, 4, 2]),
    "frames": (lambda h: L.Windows(3, 2, axis=1)(h).sum(3), [3, 5, 3, 7]),
}


def cut_to(trainer, lengths):
    """Return the padded inputs, the same rows alone, and the lengths of their outputs."""
    lengths = np.array(lengths)
    inputs = np.where((np.arange(7) < lengths[:, None])[..., None], X, np.nan).astype("float32")
    alone = {"x": [row[:n] for row, n in zip(X, lengths, strict=True)], "n": lengths}
    return (
        {"x": inputs, "n": lengths},
        alone,
        np.array(list(map(len, trainer.model.predict(alone)))),
    )


@pytest.mark.parametrize("after", AFTER_A_NORM)
def test_a_norm_finds_the_rows_ends_behind_windows_and_fixed_steps(after, tmp_path):
    body, lengths = AFTER_A_NORM[after]
    trainer = trainer_of(lambda x, n: body(norm(L.Dense(3)(x))))
    inputs, alone, scored = cut_to(trainer, lengths)
    targets = Y[:, : trainer.model.predict(inputs | {"x": X}).shape[1]]
    mask = np.arange(targets.shape[1]) < scored[:, None]
    expected = trainer.gradients(alone, [row[:n] for row, n in zip(targets, scored, strict=True)])
    assert_alike(trainer.gradients(inputs, targets, mask=mask), expected)
    assert_file_trains_alike(trainer, tmp_path / "step.onnx", inputs, targets, mask)


def test_a_cell_s_lengths_pass_windows_on_both_sides(tmp_path):
    window = along_time(L.Conv1d(2, 2))
    trainer = trainer_of(lambda x, n: norm(window(L.GRU(3)(window(norm(x)), lengths=n - 1))))
    inputs, alone, scored = cut_to(trainer, [3, 7, 4, 5])
    expected = trainer.gradients(alone, [row[:n] for row, n in zip(Y, scored, strict=True)])
    assert_alike(trainer.gradients(inputs, Y[:, :5]), expected)
    assert_file_trains_alike(trainer, tmp_path / "step.onnx", inputs, Y[:, :5], None)


def test_a_loss_on_the_first_step_neither_adds_padding_to_a_norm_nor_takes_steps_from_it():
    x = tl.Input("x", ("batch", "time", 2))
    h = norm(L.Dense(3)(x))
    steps, row = L.Dense(1)(h, name="steps"), L.Dense(1)(h[:, 0], name="row")
    trainer = tl.Trainer(tl.Model(x, [steps, row], backend="numpy"), "mse")
    expected = trainer.gradients(ragged(X), {"steps": ragged(Y), "row": Y[:, 0]})
    targets = {"steps": Y, "row": Y[:, 0]}
    assert_alike(trainer.gradients(padded(np.nan)["x"], targets, mask={"steps": MASK}), expected)
    trainer, kept = tl.Trainer(tl.Model(x, row, backend="numpy"), "mse"), LENGTHS > 2
    assert_alike(trainer.gradients(X, Y[:, 0], mask=kept), trainer.gradients(X[kept], Y[kept, 0]))


def test_lengths_keep_padding_out_beside_a_branch_on_the_first_step():
    def body(x, n):
        h = L.Dense(3)(x)
        return L.GRU(3, return_sequences=False)(h, lengths=n) + h[:, 0]

    trainer = trainer_of(body)
    expected = trainer.gradients({"x": ragged(X), "n": LENGTHS}, Y[:, 0])
    assert_alike(trainer.gradients(padded(np.nan), Y[:, 0]), expected)
