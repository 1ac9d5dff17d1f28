"""Chunks in which rows have different lengths, against each row's own steps taken whole."""

import numpy as np
import pytest

import tapeloom as tl
from support import normal

L = tl.layers
WHOLE, COUNTS = normal(2, 9, 2), np.array([[4, 0], [1, 2], [0, 4], [4, 3]])


def window(h, layer):
    return layer(h.swapaxes(1, 2)).swapaxes(1, 2)


def convolved(h):
    return window(h, L.Conv1d(2, 3, padding="causal", dilation=2))


BODIES = {
    "window first": lambda x, n: L.GRU(3)(convolved(x), lengths=n),
    "window last": lambda x, n: convolved(L.LSTM(3)(x, lengths=n)),
    "second cell": lambda x, n: L.GRU(3)(L.GRU(3)(x, lengths=n)),
    "edge": lambda x, n: L.RNN(3)(np.pad(x, ((0, 0), (1, 0), (0, 0)), "edge")[:, :-1], lengths=n),
    "sum": lambda x, n: L.GRU(3)(x.cumsum(1), lengths=n),
    "baseline": lambda x, n: L.GRU(3)(x - x[:, :1], lengths=n),
    "started cell": lambda x, n: L.GRU(2)(x, lengths=n, initial_state=x[:, 0]),
    "cell before": lambda x, n: L.GRU(3)(L.GRU(2)(x, initial_state=x[:, 0]), lengths=n),
    "table": lambda x, n: L.GRU(3)(x + tl.Parameter((20, 2), "normal")[: np.size(x, 1)], lengths=n),
    "positions": lambda x, n: L.GRU(3)(
        x + np.sin(np.arange(np.size(x, 1), like=x))[:, None], lengths=n
    ),
    "attention": lambda x, n: convolved(L.MultiHeadAttention(causal=True)(x, lengths=n)),
    "local attention": lambda x, n: L.GRU(3)(
        L.MultiHeadAttention(causal=True, window=3)(np.nan_to_num(x)), lengths=n
    ),
    "scan": lambda x, n: convolved(tl.scan(lambda s, v: (s + v,) * 2, np.ones(2), x, lengths=n)[1]),
    "mean": lambda x, n: L.GRU(3)(
        window(x, L.AveragePool1d(3, 1, "causal", count_include_pad=False)), lengths=n
    ),
}


def model_of(body):
    x, n = tl.Input("x", ("batch", "time", 2)), tl.Input("n", ("batch",), "int64")
    return tl.Model([x, n], BODIES[body](x, n), backend="numpy")


def assert_chunks_give_the_whole(model, feed):
    expected = model.predict({"x": WHOLE, "n": [9, 9]})
    for starts, counts in zip(COUNTS.cumsum(0) - COUNTS, COUNTS, strict=True):
        chunk = np.full((2, 4, 2), np.nan, "float32")
        steps = [slice(start, start + count) for start, count in zip(starts, counts, strict=True)]
        for row, count in enumerate(counts):
            chunk[row, :count] = WHOLE[row, steps[row]]
        found = feed({"x": chunk, "n": counts})
        for row, count in enumerate(counts):
            np.testing.assert_allclose(found[row, :count], expected[row, steps[row]], atol=1e-5)


@pytest.mark.parametrize("body", BODIES)
def test_a_stream_stops_each_row_at_its_length(body):
    model = model_of(body)
    assert_chunks_give_the_whole(model, model.stream().feed)


@pytest.mark.parametrize("body", BODIES)
def test_a_file_with_state_does_too(body, tmp_path):
    runtime, model = pytest.importorskip("onnxruntime"), model_of(body)
    tl.save(model, tmp_path / "a.onnx", state=True)
    session = runtime.InferenceSession(tmp_path / "a.onnx")
    state = {
        port.name: np.zeros((2, *(n if type(n) is int else 0 for n in port.shape[1:])), "float32")
        for port in session.get_inputs()[2:]
    }

    def feed(inputs):
        result, *following = session.run(None, inputs | state)
        state.update(zip(state, following, strict=True))
        return result

    assert_chunks_give_the_whole(model, feed)


def test_lengths_in_frames_stop_the_samples_before_them():
    x, n = tl.Input("x", ("batch", "time")), tl.Input("n", ("batch",), "int64")
    model = tl.Model([x, n], L.GRU(3)(L.LogMel(8000, 16, 4, 2)(x), lengths=n), backend="numpy")
    stream, sound = model.stream(), normal(2, 24)
    stream.feed({"x": sound[:, :12], "n": [3, 1]})
    assert stream.feed({"x": sound[:, :0], "n": [0, 0]}).shape == (2, 0, 3)
    with pytest.raises(tl.UsageError, match="whole hops of 4"):
        stream.feed({"x": sound[:, :5], "n": [1, 1]})
    found = stream.feed(np.stack([sound[0, 12:], sound[1, 4:16]]))
    whole = model.predict({"x": sound, "n": [6, 6]})
    np.testing.assert_allclose(found, [whole[0, 3:], whole[1, 1:4]], atol=1e-5)


def test_calls_with_and_without_lengths_share_one_state():
    model = model_of("window first")
    stream = model.stream()
    stream.step(WHOLE[:, 0])
    stream.step({"x": WHOLE[:, 8], "n": [0, 0]})
    stream.feed({"x": WHOLE[:, 1:], "n": [3, 3]})
    expected = model.predict({"x": WHOLE, "n": [9, 9]})[:, 4]
    np.testing.assert_allclose(stream.step(WHOLE[:, 4]), expected, atol=1e-5)


def test_lengths_that_are_counted_from_the_ids_hold_in_each_chunk():
    ids, tokens = (
        tl.Input("ids", ("batch", "time"), "int64"),
        np.array([[3, 4, 5, 0], [1, 0, 0, 0]]),
    )

    def model_with(lengths):
        cell = L.GRU(4, return_sequences=False)
        return tl.Model(ids, cell(convolved(L.Embedding(9, 3)(ids)), lengths=lengths))

    model = model_with((ids > 0).sum(1))
    stream = model.stream()
    stream.feed(tokens[:, :2])
    np.testing.assert_allclose(stream.feed(tokens[:, 2:]), model.predict(tokens), atol=1e-5)
    with pytest.raises(tl.UsageError, match="cannot stream"):
        model_with((ids > 0).sum(1) - 1).stream()


def test_a_stream_follows_the_model_s_weights():
    x = tl.Input("x", ("batch", "time", 2))
    model = tl.Model(x, L.GRU(3)(convolved(x)))
    used, fresh = model.stream(), model.stream()
    used.step(WHOLE[:, 0])
    model.parameters.flat[...] *= 2
    fresh.state = used.state
    np.testing.assert_array_equal(used.step(WHOLE[:, 1]), fresh.step(WHOLE[:, 1]))


def test_nan_in_the_padding_is_no_reason_to_refuse_a_pool_that_is_not_yet_full():
    x, n = tl.Input("x", ("batch", "time", 1)), tl.Input("n", ("batch",), "int64")
    hidden = tl.layers.GRU(2)(x, lengths=n).swapaxes(1, 2)
    model = tl.Model([x, n], tl.layers.MaxPool1d(6, 1, padding="causal")(hidden), backend="numpy")
    stream, steps = model.stream(), np.float32([[[1], [2], [3]]])
    stream.feed({"x": [[[1], [np.nan]]], "n": [1]})
    whole = model.predict({"x": steps, "n": [3]})
    np.testing.assert_allclose(stream.feed({"x": steps[:, 1:]}), whole[..., 1:], atol=1e-6)
