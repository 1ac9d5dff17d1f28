"""A trainer's stream, and a training file with state, against `Streams` on the same windows."""

import copy

import numpy as np
import pytest

import tapeloom as tl
from support.streaming import CHANNELS, model_of, pieces, swap, wave
from tapeloom import layers


def convolved(x, stride=1, padding="causal"):
    return swap(layers.Conv1d(CHANNELS, 3, stride, padding)(swap(x)))


def started(x):
    start = layers.RepeatRows()(tl.Parameter((1, CHANNELS), "normal"), x)
    return layers.GRU(CHANNELS)(x, initial_state=start)


def decaying(x):
    rate = tl.Parameter((CHANNELS,), 0.5, name="rate")
    return tl.scan(lambda state, now: (rate * state + now,) * 2, np.ones(CHANNELS), x)[1]


MODELS = {
    "cell": layers.LSTM(CHANNELS),
    "history": lambda x: started(convolved(x)),
    "scan": decaying,
    "stride": lambda x: layers.GRU(CHANNELS)(convolved(x, 2)),
    "attention": layers.MultiHeadAttention(2, causal=True, window=4),
    "frames": lambda x: layers.GRU(CHANNELS)(convolved(x, 2, 0)),
}


def trainer_for(name, **options):
    return tl.Trainer(model_of(MODELS[name], **options), "mse", tl.optimizers.Adam(0.01))


def run(trainer, x, cuts, learn_every=1):
    """Return the predictions, while learning that they should be 1."""
    live, results, count = trainer.stream(), [], 0
    for at, piece in enumerate(pieces(x, cuts), 1):
        results.append(live.feed(piece))
        count += results[-1].shape[1]
        if not at % learn_every:
            live.learn(np.ones((len(x), count, CHANNELS)))
            count = 0
    return np.concatenate(results, 1)


@pytest.mark.parametrize("name", [name for name in MODELS if name != "frames"])
def test_it_trains_as_streams_does(name, backend):
    x, live, offline = wave(24, 1), *(trainer_for(name, backend=backend) for _ in range(2))
    ones = np.ones(live.model.predict(x).shape[1:])
    offline.fit(tl.sources.Streams(x[0], ones, streams=1, interval=6), max_epochs=1)
    run(live, x, [1, 6, 9, 12, 17, 18, 23], learn_every=2)
    np.testing.assert_array_equal(live.model.parameters.flat, offline.model.parameters.flat)


@pytest.mark.parametrize("name", MODELS)
def test_each_output_is_scored_once_as_it_was_predicted(name):
    trainer, x = trainer_for(name), wave(21)
    live = trainer.stream()
    for piece in pieces(x, [1, 2, 5, 6, 13, 20]):
        predictions = live.feed(piece)
        expected = np.mean((predictions - 1) ** 2) if predictions.size else 0
        assert live.learn(np.ones_like(predictions)) == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("name", ["history", "frames"])
def test_a_restarted_service_carries_on_exactly(name, tmp_path):
    trainer, x = trainer_for(name), wave(30)
    run(trainer, x[:, :11], [4])
    waiting = trainer.stream().feed(x[:, 11:14])
    tl.save(trainer, tmp_path / "service.tape")
    results = []
    for each in (tl.load_trainer(tmp_path / "service.tape", backend="numpy", threads=1),
                 copy.deepcopy(trainer), trainer):  # fmt: skip
        each.stream().learn(np.ones_like(waiting))
        results.append(run(each, x[:, 14:], [3, 8]))
    np.testing.assert_array_equal(results[0], results[2])
    np.testing.assert_array_equal(results[1], results[2])


def test_mistakes_change_nothing_and_other_training_leaves_it_alone():
    trainer, x = trainer_for("cell"), wave()
    live = trainer.stream()
    with pytest.raises(tl.UsageError, match="nothing was"):
        live.learn(x)
    live.feed(x[:, :4])
    twin = copy.deepcopy(trainer)
    with pytest.raises(tl.NonFiniteError):
        live.feed(np.nan * x)
    with pytest.raises(tl.NonFiniteError):
        live.learn(np.nan * x[:, :4])
    with pytest.raises(tl.UsageError, match="shape"):
        live.learn(x[:, :3])
    for each in (trainer, twin):
        each.stream().learn(x[:, :4], mask=np.zeros((2, 4), bool))
    assert not trainer.progress.updates
    trainer.evaluate(tl.sources.Streams(x[0], x[0], streams=3, interval=4))
    live.reset([0])
    later = live.feed(x[:, 4:])
    np.testing.assert_allclose(later[0], trainer.model.predict(x[:, 4:])[0], atol=1e-6)
    np.testing.assert_allclose(later[1], twin.stream().feed(x[:, 4:])[1], atol=1e-6)
    assert live.learn(later) < 1e-10


@pytest.mark.parametrize("name", [name for name in MODELS if name != "frames"])
def test_a_training_file_runs_the_same_loop(name, tmp_path):
    runtime, trainer = pytest.importorskip("onnxruntime"), trainer_for(name)
    tl.save(trainer, tmp_path / "step.onnx", graph="train_step", state=True)
    session, live, state = runtime.InferenceSession(tmp_path / "step.onnx"), trainer.stream(), {}
    names = [output.name for output in session.get_outputs()]
    for piece in pieces(wave(20), [2, 8, 12]):
        predictions = live.feed(piece)
        target = np.ones_like(predictions)
        found = dict(
            zip(names, session.run(names, {"x": piece, "target": target, **state}), strict=True)
        )
        np.testing.assert_allclose(
            found[next(iter(trainer.model.graph.outputs))], predictions, atol=1e-4
        )
        assert found["loss"] == pytest.approx(live.learn(target), rel=1e-4)
        state = {k.removesuffix(".next"): v for k, v in found.items() if k.endswith(".next")}


@pytest.mark.parametrize("place", [0, 3])  # The last step reaches only the convolution's history.
def test_a_training_file_passes_over_a_window_with_nan(place, tmp_path):
    runtime, trainer = pytest.importorskip("onnxruntime"), trainer_for("stride")
    tl.save(trainer, tmp_path / "step.onnx", graph="train_step", state=True)
    session, live, state = runtime.InferenceSession(tmp_path / "step.onnx"), trainer.stream(), {}
    names, target = [o.name for o in session.get_outputs()], np.ones((2, 2, CHANNELS), "float32")
    for at, piece in enumerate(map(np.copy, pieces(wave(16), [4, 8, 12]))):
        if at % 2:
            live.feed(piece)
        else:
            piece[0, place] = np.nan
        results = session.run(names, {"x": piece, "target": target, **state})
        found = dict(zip(names, results, strict=True))
        expected = live.learn(target) if at % 2 else np.nan
        np.testing.assert_allclose(found["loss"], expected, rtol=1e-4)
        state = {k.removesuffix(".next"): v for k, v in found.items() if k.endswith(".next")}


def test_a_restart_keeps_the_last_step_until_there_is_another(tmp_path):
    model = model_of(lambda x: layers.GRU(2, return_sequences=False)(convolved(x, 4, 0)))
    trainer, x = tl.Trainer(model, "mse"), wave()
    trainer.stream().feed(x[:, :8])
    tl.save(trainer, tmp_path / "service.tape")
    live = tl.load_trainer(tmp_path / "service.tape", backend="numpy", threads=1).stream()
    np.testing.assert_allclose(live.feed(x[:, 8:9]), model.predict(x[:, :9]), atol=1e-6)


def test_a_model_that_only_resamples_takes_every_route(tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    model = model_of(lambda x: layers.Dense(1)(np.repeat(swap(layers.MaxPool1d(2)(swap(x))), 3, 1)))
    trainer, x = tl.Trainer(model, "mse"), wave(12, 1)
    whole = model.predict(x)
    windows = tl.sources.Streams(x[0], whole[0] + 2, streams=2, interval=4)
    assert trainer.evaluate(windows)["loss"] == pytest.approx(4)
    tl.save(model, tmp_path / "model.onnx", state=True)
    (found,) = runtime.InferenceSession(tmp_path / "model.onnx").run(None, {"x": x[:, :4]})
    np.testing.assert_allclose(found, whole[:, :6], atol=1e-5)
    tl.save(trainer, tmp_path / "step.onnx", graph="train_step", state=True)
    step = runtime.InferenceSession(tmp_path / "step.onnx")
    assert step.run(["loss"], {"x": x, "target": whole + 2})[0] == pytest.approx(4)


def test_chunks_join_though_an_input_with_no_time_has_a_gap():
    x, site = tl.Input("x", ("batch", "time", CHANNELS)), tl.Input("site", ("batch", 1))
    model = tl.Model([x, site], layers.GRU(1)(x + np.nan_to_num(site)[:, None]), backend="numpy")
    live, chunk = tl.Trainer(model, "mse").stream(), {"x": wave(2), "site": [[np.nan], [1]]}
    predictions = np.concatenate([live.feed(chunk), live.feed(chunk)], 1)
    assert live.learn(predictions + 1) == pytest.approx(1)
