"""Strides, frames, running sums, positions and attention give in chunks what they give whole."""

import copy

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tapeloom as tl
from support.streaming import CHANNELS, exported, model_of, pieces, streamed, swap, wave
from tapeloom import layers

CUTS = [1, 2, 3, 7, 8, 19, 20, 33]


def along_time(layer):
    return lambda x: swap(layer(swap(x)))


def positions(x):
    return np.arange(np.size(x, 1), like=x)


def decaying(x):
    return tl.scan(lambda state, now: (0.9 * state + now,) * 2, np.ones(CHANNELS), x)[1]


def running_maximum(x):
    start = np.full(CHANNELS, -np.inf)
    return tl.scan(lambda state, now: (np.maximum(state, now),) * 2, start, x)[1]


BLOCKS = {
    "causal stride": along_time(layers.Conv1d(CHANNELS, 3, 2, "causal", dilation=2)),
    "centred stride": along_time(layers.Conv1d(CHANNELS, 3, 2, 1)),
    "no padding": along_time(layers.Conv1d(CHANNELS, 3)),
    "frames": along_time(layers.Conv1d(CHANNELS, 5, 2)),
    "max pool": along_time(layers.MaxPool1d(2)),
    "causal max pool": along_time(layers.MaxPool1d(3, 2, "causal")),
    "mean pool": along_time(layers.AveragePool1d(3, 3, "causal", count_include_pad=False)),
    "transposed": along_time(layers.ConvTranspose1d(CHANNELS, 5, 2, "causal")),
    "sparse transposed": along_time(layers.ConvTranspose1d(CHANNELS, 1, 2)),
    "cut transposed": lambda x: along_time(layers.ConvTranspose1d(CHANNELS, 4, 2))(x)[:, :-2],
    "repeated": lambda x: np.repeat(x, 2, axis=1),
    "every other": lambda x: x[:, 1::2],
    "difference": lambda x: np.diff(x, axis=1),
    "padded": lambda x: along_time(layers.Conv1d(CHANNELS, 3))(layers.Pad((2, 0), 1, value=2)(x)),
    "sum": lambda x: np.cumsum(0.1 * x, 1),
    "exclusive sum": lambda x: layers.CumSum(1, exclusive=True)(0.1 * x),
    "count": lambda x: np.cumsum(x > 0, 1) / 10,
    "positions": lambda x: x + np.sin(positions(x)[:, None] / np.arange(1.0, CHANNELS + 1)),
    "table": lambda x: x + tl.Parameter((800, CHANNELS), "normal")[: np.size(x, 1)],
    "attention": layers.MultiHeadAttention(2, causal=True),
    "local attention": layers.MultiHeadAttention(2, causal=True, window=3),
    "cell": layers.GRU(CHANNELS),
    "started cell": lambda x: layers.GRU(CHANNELS)(
        x, initial_state=layers.RepeatRows()(tl.Parameter((1, CHANNELS), "normal"), x)
    ),
    "scan": decaying,
    "maximum": lambda x: np.maximum.accumulate(x, axis=1),
    "minimum": lambda x: np.minimum.accumulate(x, axis=1),
    "product": lambda x: np.cumprod(1 + 0.01 * np.tanh(x), 1),
    "scanned maximum": running_maximum,
    "sliding": lambda x: np.lib.stride_tricks.sliding_window_view(x, 5, 1)[:, ::2].mean(-1),
}


def model_with(*names, **options):
    def wire(x):
        for name in names:
            x = BLOCKS[name](x)
        return x

    return model_of(wire, **options)


def assert_close(got, wanted):
    assert got.shape == wanted.shape
    np.testing.assert_allclose(got, wanted, rtol=1e-4, atol=3e-5)


def assert_streams(model, x, cuts):
    stream, results = model.stream(), []
    for piece in pieces(x, cuts):
        results += [stream.feed(piece), stream.feed(piece[:, :0])]
    assert_close(np.concatenate(results, 1), model.predict(x))


def assert_trains(model, x, interval):
    """Windows with the whole sequence's outputs as targets have no error."""
    trainer, stream = tl.Trainer(model, "mae", tl.optimizers.SGD(0.0)), model.stream()
    whole, done = model.predict(x), 0
    for at, piece in enumerate(pieces(x, range(0, x.shape[1], interval))):
        count = stream.feed(piece).shape[1]
        assert trainer.step(tl.Batch(piece, whole[:, done : done + count], reset=not at)) < 1e-4
        done += count


@pytest.mark.parametrize("name", BLOCKS)
def test_each_block_gives_the_whole_in_all_three_ways(name, tmp_path):
    model, x = model_with(name, "cell"), wave(48)
    assert_streams(model, x, CUTS)
    assert_trains(model, x, 18)
    assert_close(exported(model, x, [6, 12, 30], tmp_path), model.predict(x))


@settings(max_examples=40)
@given(
    st.lists(st.sampled_from([k for k in BLOCKS if k != "centred stride"]), min_size=2, max_size=3),
    st.lists(st.integers(1, 60), max_size=4),
    st.integers(61, 72),
)
def test_any_chain_of_them_does(names, cuts, length):
    assert_streams(model_with(*names), wave(length), cuts)


@pytest.mark.parametrize(
    ("name", "counts"),
    [
        ("causal stride", [1, 0, 1, 0, 1, 0, 1]),
        ("centred stride", [0, 1, 0, 1, 0, 1, 0]),
        ("frames", [0, 0, 0, 0, 1, 0, 1]),
        ("transposed", [2] * 7),
    ],
)
def test_a_result_comes_with_the_step_that_completes_it(name, counts):
    stream = model_with(name).stream()
    assert [stream.step(wave()[:, t]).shape[1] for t in range(7)] == counts


@pytest.mark.parametrize("name", ["causal stride", "frames", "no padding", "difference"])
@pytest.mark.parametrize("size", [1, 2, 3])
def test_chunks_of_one_size_may_repeat_the_last_call(name, size):
    model, x = model_with(name, "cell"), wave(18)
    stream = model.stream()
    found = [stream.feed(piece) for piece in pieces(x, range(0, 18, size))]
    assert_close(np.concatenate(found, 1), model.predict(x))


def test_single_steps_pass_a_dilated_window_that_undoes_an_upsampling():
    assert_streams(model_with("transposed", "causal stride"), wave(12), range(12))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_file_keeps_earlier_ids(dtype, tmp_path):
    runtime, x = pytest.importorskip("onnxruntime"), tl.Input("x", ("batch", "time"), "int64")
    delayed = layers.Pad((2, 0), 1, value=7)(x)[:, :-2]
    model = tl.Model(x, layers.Embedding(9, 2)(delayed), backend="numpy", dtype=dtype)
    tl.save(model, tmp_path / "ids.onnx", state=True)
    session, ids = runtime.InferenceSession(tmp_path / "ids.onnx"), np.arange(8).reshape(2, 4)
    state = {port.name: np.zeros((2, port.shape[1]), dtype) for port in session.get_inputs()[1:]}
    for step in range(4):
        found, *following = session.run(None, {"x": ids[:, step : step + 1], **state})
        state = dict(zip(state, following, strict=True))
        assert_close(found[:, 0], model.predict(ids)[:, step])


def test_frames_may_be_cut_by_reshaping():
    x = tl.Input("x", ("batch", "time"))
    frames = x[:, : np.size(x, 1) // 5 * 5].reshape("batch", -1, 5)
    assert_streams(tl.Model(x, layers.GRU(2)(frames), backend="numpy"), wave(48)[..., 0], CUTS)


@pytest.mark.parametrize("name", ["causal stride", "frames", "max pool"])
def test_the_last_step_is_the_latest_that_is_complete(name):
    model = model_of(lambda x: layers.GRU(2, return_sequences=False)(BLOCKS[name](x)))
    stream, x = model.stream(), wave()
    assert stream.feed(x[:, :0]) is None
    stream.feed(x[:, :4])
    for stop in range(5, 10):
        assert_close(stream.feed(x[:, stop - 1 : stop]), model.predict(x[:, :stop]))


@pytest.mark.parametrize("name", ["frames", "positions", "attention"])
def test_a_stream_is_saved_inside_a_hop_and_its_rows_are_reset_between_hops(
    name, backend, tmp_path
):
    model, x = model_with(name, "cell", backend=backend), wave(150)
    whole, stream = model.predict(x), model.stream()
    first = stream.feed(x[:, :61])
    tl.save(stream, tmp_path / "stream.tape")
    stream = tl.load_stream(tmp_path / "stream.tape", backend=backend)
    assert_close(np.concatenate([first, copy.copy(stream).feed(x[:, 61:])], 1), whole)
    if name == "frames":
        with pytest.raises(tl.UsageError, match="between hops of 2"):
            stream.reset([0])
    stream.feed(x[:, 61:62])
    stream.reset([0])
    later, fresh = stream.feed(x[:, 62:]), model.predict(x[:1, 62:])[0]
    assert_close(later[0, -len(fresh) :], fresh)
    assert_close(later[1], whole[1, -later.shape[1] :])


def test_a_window_bounds_attention_s_memory_and_is_pytorch_s_band():
    model, x = model_of(lambda x: BLOCKS["local attention"](x, name="a")), wave(200)
    stream = model.stream()
    stream.feed(x)
    assert stream.state["a.keys.history"].shape == (2, 2, CHANNELS)
    ages = np.subtract.outer(np.arange(200), np.arange(200))
    band = ((ages >= 0) & (ages < 3))[None]
    x200 = tl.Input("x", (2, 200, CHANNELS))
    masked = layers.MultiHeadAttention(2)(layers.Dense(CHANNELS)(x200), mask=band, name="a")
    assert_close(model.predict(x), tl.Model(x200, masked, backend="numpy").predict(x))


def test_positions_are_exact_beyond_what_a_float_counts():
    x = tl.Input("x", ("batch", "time"), "int64")
    stream = tl.Model(x, x + positions(x), backend="numpy").stream()
    stream.state = {"x.position": [[3, 2**24 - 2]]}
    got = [stream.feed(np.zeros((1, 3), "int64"))[0] for _ in range(2)]
    np.testing.assert_array_equal(np.concatenate(got), 2**26 - 2 + np.arange(6))


def test_a_file_asks_for_whole_hops(tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    with pytest.raises(Exception, match="x must be whole hops of 2 steps"):
        exported(model_with("max pool", "cell"), wave(), [3], tmp_path)
    notes = runtime.InferenceSession(tmp_path / "model.onnx").get_modelmeta()
    assert notes.custom_metadata_map["hop"] == "2"


@pytest.mark.parametrize("name", ["causal stride", "max pool", "transposed"])
@pytest.mark.parametrize("depth", [6, 10])
def test_streams_take_a_target_for_each_output(name, depth):
    model = model_with(name, "cell")
    rows = [wave(length, 1, length)[0] for length in (23, 12, 31)]
    targets = [model.predict(row[None])[0] + 1 for row in rows]
    source = tl.sources.Streams(rows, targets, streams=2, interval=6, depth=depth)
    assert tl.Trainer(model, "mse").evaluate(source)["loss"] == pytest.approx(1, abs=1e-5)


def test_windows_that_are_not_whole_hops_are_refused():
    x = wave(40, 1)[0]
    source = tl.sources.Streams(x, x, streams=1, interval=5)
    with pytest.raises(tl.UsageError, match="whole hops of 2 steps"):
        tl.Trainer(model_with("causal stride", "transposed"), "mse").evaluate(source)


@pytest.mark.parametrize("name", ["frames", "attention", "transposed", "positions", "sum"])
def test_a_first_window_has_the_whole_s_gradient(name):
    model, x = model_with(name, "started cell"), wave(13)
    trainer, y = tl.Trainer(model, "mse"), model.predict(wave(13, seed=1))
    whole, windowed = (trainer.gradients(tl.Batch(x, y, reset=reset))[1] for reset in (None, True))
    for key, gradient in whole.items():
        assert_close(windowed[key], gradient)


def dilated(x):
    return along_time(layers.Conv1d(CHANNELS, 2, padding="causal", dilation=3))(x)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("first", [dilated, BLOCKS["max pool"], BLOCKS["sum"], decaying])
def test_a_chunk_that_would_poison_the_state_is_refused(first, bad, backend):
    model, x = model_of(lambda x: layers.GRU(2)(first(x)), backend=backend), wave()
    stream, results = model.stream(), []
    for piece in pieces(x, [4, 5, 6, 11]):
        spoiled = piece.copy()
        spoiled[1, -1] = bad
        with pytest.raises(tl.NonFiniteError, match="The stream is as it was"):
            stream.feed(spoiled)
        results.append(stream.feed(piece))
    assert_close(np.concatenate(results, 1), model.predict(x))


def delayed(x):
    return layers.Pad((3, 0), 1)(x)[:, :-3]


def test_a_nan_is_refused_when_it_comes_and_not_when_a_delay_hands_it_on():
    x = tl.Input("x", ("batch", "time", CHANNELS))
    stream = tl.Model(x, layers.GRU(2)(delayed(x))).stream()
    stream.step(wave()[:, 0])
    with pytest.raises(tl.NonFiniteError):
        stream.step(np.nan * wave()[:, 0])
    assert np.isfinite(stream.feed(wave())).all()


@pytest.mark.parametrize(
    "filled",
    [
        lambda x: BLOCKS["frames"](np.where(np.isnan(x), 0, x)),
        lambda x: np.where(np.isnan(x), delayed(x), x),
        lambda x: np.nan_to_num(dilated(x)),
    ],
)
def test_a_model_that_fills_gaps_takes_them(filled):
    x, data = tl.Input("x", ("batch", "time", CHANNELS)), wave()
    data[:, 3::4] = np.nan
    assert_streams(tl.Model(x, layers.GRU(2)(filled(x))), data, [3, 4, 5, 8, 19])


@pytest.mark.parametrize("dtype", ["int64", "float64"])
@pytest.mark.parametrize(
    "maths",
    [
        lambda x: np.diff(x, axis=1, prepend=x[:, :1]),
        lambda x: x - np.pad(x, ((0, 0), (2, 0)), constant_values=7)[:, :-2],
        lambda x: x - x[:, :1],
        lambda x: x - np.maximum.accumulate(x, axis=1),
        lambda x: x.cumsum(1) % 60,
    ],
)
def test_state_keeps_the_digits_of_unix_times(maths, dtype, tmp_path):
    x = tl.Input("x", ("batch", "time"), "int64")
    model = tl.Model(x, maths(x.astype(dtype)), dtype="float32", backend="numpy")
    times = 1_700_000_000 + np.random.default_rng(0).integers(400, size=(2, 9))
    np.testing.assert_array_equal(streamed(model.stream(), times, [1, 4, 5]), maths(times))
    np.testing.assert_array_equal(exported(model, times, [1, 4, 5], tmp_path), maths(times))
