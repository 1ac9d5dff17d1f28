"""Random causal graphs give in chunks what they give whole, and one look-ahead is refused."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tapeloom as tl
from support.streaming import (
    CHANNELS,
    assert_refused,
    exported,
    model_of,
    streamed,
    swap,
    wave,
    windowed_error,
)
from tapeloom import layers


def own_padding(x, kernel, dilation, groups):
    padding = (((kernel - 1) * dilation, 0),)
    return swap(
        layers.Conv1d(CHANNELS, kernel, 1, padding, dilation=dilation, groups=groups)(swap(x))
    )


def pad_first(x, kernel, dilation, groups):
    mode = {"value": 0.5} if groups == 1 else {"mode": "edge"} if groups == 2 else {}
    padded = layers.Pad(((kernel - 1) * dilation, 0), axes=1, **mode)(x)
    return swap(layers.Conv1d(CHANNELS, kernel, dilation=dilation, groups=groups)(swap(padded)))


def one_pad_for_two(x, kernel, dilation, groups):
    padded = layers.Dense(CHANNELS, "tanh")(layers.Pad((kernel - 1 + dilation, 0), axes=1)(x))
    inner = layers.Conv1d(CHANNELS, 2, dilation=dilation)(swap(padded))
    return swap(layers.Conv1d(CHANNELS, kernel, groups=groups)(np.tanh(inner)))


def both_ends_then_cut(x, kernel, dilation, groups):
    reach = kernel * dilation
    wide = layers.Conv1d(CHANNELS, kernel + 1, 1, reach, dilation=dilation, groups=groups)(swap(x))
    return swap(np.tanh(wide)[:, :, :-reach])


def max_pool(x, kernel, dilation, groups):
    padding = (((kernel - 1) * dilation, 0),)
    return swap(layers.MaxPool1d(kernel, 1, padding, dilation=dilation)(swap(x)))


def average_pool(x, kernel, dilation, groups):
    padding = (((kernel - 1) * dilation, 0),)
    pool = layers.AveragePool1d(kernel, 1, padding, dilation=dilation, count_include_pad=groups > 2)
    return swap(pool(swap(x)))


def image(x, kernel, dilation, groups):
    padding = (((kernel - 1) * dilation, 0), 1)
    planes = layers.Conv2d(2, (kernel, 3), 1, padding, dilation=(dilation, 1))(x[:, None])
    return planes.sum(1)


def delay(x, kernel, dilation, groups):
    return x - layers.Pad((dilation, 0), axes=1)(x)[:, :-dilation]


def cell(x, kernel, dilation, groups):
    return (layers.GRU, layers.LSTM, layers.RNN)[kernel % 3](CHANNELS)(x)


def learned_start(x, kernel, dilation, groups):
    chosen = (layers.GRU, layers.LSTM)[kernel % 2](CHANNELS)
    rows = [tl.Parameter((1, CHANNELS), "normal") for _ in chosen.states]
    return chosen(x, initial_state=[layers.RepeatRows()(row, x) for row in rows])


def rows_of_steps(x, kernel, dilation, groups):
    flat = layers.Dense(CHANNELS)(layers.Reshape((-1, CHANNELS))(x))
    return x + layers.Reshape()(layers.LayerNorm()(flat), layers.Shape()(x))


BLOCKS = [
    *(own_padding, pad_first, one_pad_for_two, both_ends_then_cut, max_pool, average_pool),
    *(image, delay, cell, learned_start, rows_of_steps),
]
LOOK_AHEADS = {
    "padding at the end": lambda x, far: swap(
        layers.Conv1d(CHANNELS, 2, 1, ((0, far),), dilation=far)(swap(x), name="planted")
    ),
    "centred window": lambda x, far: swap(
        layers.MaxPool1d(3, 1, "same", dilation=far)(swap(x), name="planted")
    ),
    "shift": lambda x, far: layers.Pad((-far, far), axes=1)(x, name="planted"),
    "pad and cut": lambda x, far: layers.Slice(far, None, 1)(
        layers.Pad((0, far), axes=1)(x), name="planted"
    ),
    "mean": lambda x, far: x - layers.ReduceMean(1, keepdims=True)(x, name="planted"),
    "reversal": lambda x, far: layers.Slice(None, None, 1, -1)(x, name="planted"),
    "backward cell": lambda x, far: layers.GRU(CHANNELS, reverse=True)(x, name="planted"),
    "attention": lambda x, far: layers.MatMul()(x, swap(x), name="planted") @ x,
}
blocks = st.lists(
    st.tuples(
        st.sampled_from(BLOCKS), st.integers(1, 4), st.integers(1, 6), st.sampled_from([1, 2, 4])
    ),
    min_size=1,
    max_size=4,
)
cuts = st.lists(st.integers(1, 22), max_size=14)


def wire(chosen, x):
    for block, *sizes in chosen:
        x = block(x, *sizes)
    return x


@settings(max_examples=120)
@given(blocks, cuts, st.integers(1, 9))
def test_chunks_give_what_the_whole_does(chosen, cuts, interval):
    model, x = model_of(lambda x: wire(chosen, x)), wave()
    np.testing.assert_allclose(streamed(model.stream(), x, cuts), model.predict(x), atol=2e-5)
    assert windowed_error(model, x[:1], interval) < 1e-5


@settings(max_examples=40)
@given(blocks, cuts)
def test_an_exported_file_gives_what_the_whole_does(tmp_path_factory, chosen, cuts):
    model, x = model_of(lambda x: layers.GRU(3)(wire(chosen, x))), wave()
    got = exported(model, x, cuts, tmp_path_factory.mktemp("file"))
    np.testing.assert_allclose(got, model.predict(x), atol=2e-5)


@pytest.mark.parametrize("block", BLOCKS)
def test_each_block_steps_saves_and_resets_on_the_default_backend(block, tmp_path):
    model, x = model_of(lambda x: block(x, 3, 2, 1), backend=None), wave()
    whole, stream = model.predict(x), model.stream()
    first = streamed(stream, x[:, :9], [1, 2, 6, 7, 8])
    tl.save(stream, tmp_path / "stream.tape")
    stream = tl.load_stream(tmp_path / "stream.tape")
    rest = streamed(stream, x[:, 9:16], [1, 2, 3, 6])
    np.testing.assert_allclose(np.concatenate([first, rest], 1), whole[:, :16], atol=2e-5)
    stream.reset([0])
    got = streamed(stream, np.stack([x[0, :7], x[1, 16:]]), [1, 2, 5])
    np.testing.assert_allclose(got, [whole[0, :7], whole[1, 16:]], atol=2e-5)


@settings(max_examples=60)
@given(blocks, blocks, st.sampled_from(list(LOOK_AHEADS)), st.sampled_from([1, 2, 7, 60, 5000]))
def test_one_look_ahead_is_refused_by_name(before, after, kind, far):
    model = model_of(lambda x: wire(after, LOOK_AHEADS[kind](wire(before, x), far)))
    assert_refused(model, r"planted \(", None)


@pytest.mark.parametrize("kind", LOOK_AHEADS)
def test_an_export_with_state_is_refused_too(kind, tmp_path):
    pytest.importorskip("onnx")
    model = model_of(lambda x: layers.GRU(CHANNELS)(LOOK_AHEADS[kind](x, 3)))
    assert_refused(model, r"planted \(", tmp_path)
    assert not list(tmp_path.iterdir())
