"""Particular models in chunks: memories, initial states, and imports."""

import copy
import warnings

import numpy as np
import pytest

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

CUTS = [1, 2, 3, 9, 10, 17]


def causal(x, kernel=3, dilation=1, **options):
    padding = (((kernel - 1) * dilation, 0),)
    return swap(layers.Conv1d(CHANNELS, kernel, 1, padding, dilation=dilation)(swap(x), **options))


def assert_close(got, wanted):
    np.testing.assert_allclose(got, wanted, atol=2e-5)


@pytest.mark.parametrize("names", [("source", "time"), ("s", "t"), (None, None)])
def test_a_decoder_attends_to_a_memory_of_another_length(names):
    source, x = (
        tl.Input(n, ("batch", a, CHANNELS)) for n, a in zip(("m", "x"), names, strict=True)
    )
    memory, last = layers.GRU(3, bidirectional=True, return_state=True)(source)
    state = layers.GRU(6)(x, initial_state=last)
    model = tl.Model([source, x], layers.Softmax()(state @ swap(memory)) @ memory)
    m, steps, stream = wave(7, seed=1), wave(), model.stream()
    got = [stream.step({"m": m, "x": steps[:, t]}) for t in range(23)]
    assert_close(np.stack(got, 1), model.predict({"m": m, "x": steps}))


def test_an_initial_state_that_is_an_input_starts_each_sequence(tmp_path):
    x, start = tl.Input("x", ("batch", "time", CHANNELS)), tl.Input("start", ("batch", 3))
    model = tl.Model([x, start], layers.GRU(3)(x, initial_state=start))
    steps, first, stream = wave(), wave(1)[:, 0, :3], model.stream()
    whole = model.predict({"x": steps, "start": first})
    for _ in range(2):
        got = [stream.step({"x": steps[:, t], "start": first}) for t in range(23)]
        assert_close(np.stack(got, 1), whole)
        stream.reset([0, 1])
    assert_close(exported(model, steps, CUTS, tmp_path, start=first), whole)


def learned(x):
    start = layers.RepeatRows()(tl.Parameter((1, CHANNELS), "normal", name="start"), x)
    edged = layers.Pad((2, 0), axes=1, mode="edge")(layers.Dense(CHANNELS)(x))
    front = causal(swap(layers.Conv1d(CHANNELS, 3)(swap(edged))), 2, 3)
    return layers.GRU(CHANNELS)(front, initial_state=start, name="gru")


def test_a_first_window_trains_as_the_whole_does_and_later_ones_leave_the_start_alone():
    x, y = wave(), wave(seed=1)
    plain, carrying = (
        tl.Trainer(model_of(learned), "mse", tl.optimizers.SGD(lr=0.5)) for _ in range(2)
    )
    plain.step(x, y)
    carrying.step(tl.Batch(x, y, reset=True))
    start = carrying.model.parameters["start"].copy()
    assert not np.allclose(start, model_of(learned).parameters["start"])
    assert_close(carrying.model.parameters.flat, plain.model.parameters.flat)
    carrying.step(tl.Batch(x, y, reset=False))
    np.testing.assert_array_equal(carrying.model.parameters["start"], start)
    carrying.step(tl.Batch(x, y, reset=[True, False]))
    assert not np.allclose(carrying.model.parameters["start"], start)


def test_resets_inside_chunks_go_to_the_learned_start(backend, tmp_path):
    def wire(x):
        start = layers.RepeatRows()(tl.Parameter((1, CHANNELS), "normal", name="start"), x)
        return layers.GRU(CHANNELS)(x, initial_state=start, resets=x[..., 0] > 0.5)

    x, y, model = wave(), wave(seed=1), model_of(wire, backend=backend)
    assert_close(streamed(model.stream(), x, CUTS), model.predict(x))
    plain, carrying = (tl.Trainer(model.clone(), "mse", tl.optimizers.SGD(0.5)) for _ in range(2))
    plain.step(x, y)
    carrying.step(tl.Batch(x, y, reset=True))
    assert_close(carrying.model.parameters.flat, plain.model.parameters.flat)
    start = carrying.model.parameters["start"].copy()
    calm = np.zeros_like(x)
    carrying.model.parameters["dense.bias"] = 0
    carrying.step(tl.Batch(calm, y, reset=False))
    np.testing.assert_array_equal(carrying.model.parameters["start"], start)
    assert_close(exported(model, x, CUTS, tmp_path), model.predict(x))


def test_a_run_with_history_resumes_exactly(tmp_path):
    def run(*limits, **options):
        for steps in limits:
            trainer = tl.Trainer(model_of(learned), "mse")
            source = tl.sources.Streams(wave(200)[0], wave(200)[1], streams=2, interval=5, depth=8)
            trainer.fit(source, max_steps=steps, **options)
        return trainer.model.parameters.flat

    np.testing.assert_array_equal(run(4, 9, checkpoints=tmp_path / "run"), run(9))


def test_a_file_holds_a_learned_start_as_a_difference(tmp_path):
    onnx = pytest.importorskip("onnx")
    start = tl.Parameter((1, 3), "normal")
    model = model_of(
        lambda x: layers.GRU(3)(x, initial_state=layers.RepeatRows()(start, x), name="g")
    )
    assert_close(exported(model, wave(), CUTS, tmp_path), model.predict(wave()))
    assert [port.name for port in onnx.load(tmp_path / "model.onnx").graph.input] == [
        "x",
        "g.hidden",
    ]


@pytest.mark.parametrize("batch_first", [True, False])
@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
def test_a_stacked_cell_from_pytorch_streams(kind, batch_first, tmp_path):
    torch = pytest.importorskip("torch")

    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.front = torch.nn.Conv1d(CHANNELS, 5, 3, dilation=2)
            self.cell = getattr(torch.nn, kind)(5, 6, 2, batch_first=batch_first)

        def forward(self, x):
            padded = torch.nn.functional.pad(
                x.permute((0, 2, 1) if batch_first else (1, 2, 0)), (4, 0)
            )
            return self.cell(self.front(padded).permute((0, 2, 1) if batch_first else (2, 0, 1)))[0]

    net, x, time = Net(), wave(), int(batch_first)
    laid_out = x.swapaxes(1, time)
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            net,
            (torch.tensor(laid_out),),
            tmp_path / "torch.onnx",
            dynamo=False,
            input_names=["x"],
            dynamic_axes={"x": {1 - time: "b", time: "t"}},
        )
    model = tl.load(tmp_path / "torch.onnx")
    whole, stream = net(torch.tensor(laid_out)).detach().numpy(), model.stream()
    assert_close(np.stack([stream.step(x[:, t]) for t in range(23)], time), whole)
    if batch_first:
        assert windowed_error(model, x[:1], 4) < 1e-5
        assert_close(exported(model, x, CUTS, tmp_path), whole)


@pytest.mark.parametrize(
    "last",
    [
        lambda h: h[:, -1],
        lambda h: h[:, -1:, :2].sum(1),
        lambda h: layers.GRU(2, return_sequences=False)(h),
    ],
)
def test_an_output_of_the_last_step_follows_the_stream(last):
    model, x = model_of(lambda x: layers.Dense(2)(last(causal(x)))), wave()
    stream = model.stream()
    for stop in (5, 10):
        assert_close(stream.feed(x[:, stop - 5 : stop]), model.predict(x[:, :stop]))
    assert_close(stream.step(x[:, 10]), model.predict(x[:, :11]))


@pytest.mark.parametrize(
    ("wire", "reason"),
    [
        (lambda x: layers.Pad((2, 0), 1, "reflect")(x, name="culprit"), "later steps"),
        (lambda x: layers.Pad((2, 0), 1)(x, name="culprit"), "2 more steps"),
        (lambda x: layers.Slice(0, 5000, 1)(x, name="culprit"), "by their place"),
        (lambda x: layers.CumSum(1, reverse=True)(x, name="culprit"), "looks ahead"),
        (lambda x: layers.Softmax(1)(x, name="culprit"), "mixes steps"),
        (lambda x: layers.MultiHeadAttention()(x, name="culprit"), "causal=True"),
        (lambda x: layers.Slice(-8, None, 1)(x, name="culprit"), "by their place"),
        (lambda x: swap(layers.Conv1d(4, 4, 2, 1)(swap(x), name="culprit")), "needs 1 step"),
        (lambda x: swap(layers.ConvTranspose1d(4, 4, 2, 1)(swap(x), name="culprit")), "needs 1"),
        (
            lambda x: layers.Reshape((0, CHANNELS, -1))(x, name="culprit"),
            "from one step to another",
        ),
        (lambda x: layers.Add()(x, x[:, -1:], name="culprit"), "looks ahead"),
        (lambda x: layers.Divide()(x, np.size(x, 1), name="culprit"), "sequence's length"),
    ],
)
def test_what_cannot_be_carried_is_refused_with_the_reason(wire, reason):
    assert_refused(model_of(wire), rf"culprit \(\w+\) .*{reason}", None)


def test_a_cell_along_another_axis_runs_afresh_at_each_step():
    def wire(x):
        bins = layers.GRU(1, bidirectional=True)(layers.Reshape((-1, CHANNELS, 1))(x))
        return layers.GRU(3)(layers.Reshape()(bins.sum(-1), layers.Shape()(x)), name="gru")

    model = model_of(wire)
    stream = model.stream()
    assert_close(streamed(stream, wave(), CUTS), model.predict(wave()))
    assert list(stream.state) == ["gru.hidden"]


def test_a_loss_in_the_graph_may_sum_up_a_window():
    x, y = (tl.Input(name, ("batch", "time", CHANNELS)) for name in "xy")
    ratio = ((causal(x) - y) ** 2).sum(1) / (y**2).sum(1)
    trainer = tl.Trainer(tl.Model([x, y], ratio), "value")
    assert np.isfinite(trainer.step(tl.Batch({"x": wave(), "y": wave(seed=1)}, reset=True)))


@pytest.mark.parametrize("tail", [lambda h: h, lambda h: layers.Reshape((-1, 5, CHANNELS))(h)])
def test_inputs_of_a_fixed_length_carry_a_cell_s_state(tail):
    def model(length, tail):
        x = tl.Input("x", ("batch", length, CHANNELS))
        return tl.Model(x, tail(layers.GRU(CHANNELS)(x)))

    x = wave(20, 1)
    whole = model("time", lambda h: h).predict(x)
    source = tl.sources.Streams(x[0], whole[0], streams=1, interval=5)
    assert tl.Trainer(model(5, tail), "mae").evaluate(source)["loss"] < 1e-6


def test_a_step_of_a_dilated_stack_holds_only_its_taps():
    def largest_value(dilation):
        stream = model_of(lambda x: causal(causal(x, 2, dilation), 3, dilation)).stream()
        stream.step(wave()[:, 0])
        return stream._runner.binding._layout.size, stream._runner.binding.state.flat.size

    assert largest_value(4096) == largest_value(2)


def test_a_state_without_history_loads():
    stream = model_of(lambda x: layers.GRU(3)(causal(x, 2, 3), name="gru")).stream()
    stream.state = {"gru.hidden": np.ones((2, 3))}
    stream.step(wave()[:, 0])
    assert len(stream.state) == 2


def joined(start):
    def wire(x):
        size = layers.Concatenate(0)(layers.Shape(0, 1)(x), layers.Constant((4, CHANNELS))())
        front = start(layers.Expand()(layers.Constant(0.0)(), size))
        return swap(layers.Conv1d(CHANNELS, 3, dilation=2)(swap(layers.Concatenate(1)(front, x))))

    return model_of(wire)


def learned_steps(zeros):
    return layers.Dense(CHANNELS)(zeros + 1, name="start")


def test_learned_steps_in_front_of_time_train_as_in_the_whole():
    whole, windowed, x = joined(learned_steps), joined(learned_steps), wave(8, 1)
    tl.load_weights(windowed, whole)
    first = whole.parameters["start.weight"].copy()
    tl.Trainer(whole, "mse", tl.optimizers.SGD(lr=0.1)).step(x, x)
    source = tl.sources.Streams(x[0], x[0], streams=1, interval=8, shuffle=False)
    tl.Trainer(windowed, "mse", tl.optimizers.SGD(lr=0.1)).fit(source, max_steps=1)
    assert (whole.parameters["start.weight"] != first).any()
    assert_close(windowed.parameters.flat, whole.parameters.flat)


@pytest.mark.parametrize("start", [layers.Identity(), learned_steps])
def test_steps_joined_to_the_start_of_time_are_padding(start, tmp_path):
    model, x = joined(start), wave()
    assert_close(streamed(model.stream(), x, CUTS), model.predict(x))
    assert windowed_error(model, x[:1], 5) < 1e-5
    assert_close(exported(model, x, CUTS, tmp_path), model.predict(x))


def test_a_memory_s_encoder_keeps_its_lengths_and_its_window():
    x, memory = (
        tl.Input(name, ("batch", axis, CHANNELS)) for name, axis in [("x", "time"), ("m", "source")]
    )
    lengths = tl.Input("lengths", ("batch",), "int64")
    front = swap(layers.Conv1d(CHANNELS, 3)(swap(memory)))
    encoded = layers.GRU(2, bidirectional=True)(front, lengths=lengths)
    y = layers.MultiHeadAttention(2)(layers.GRU(CHANNELS)(x), encoded, lengths=lengths)
    model = tl.Model([x, memory, lengths], y, backend="numpy")
    others, x, stream = {"m": wave(7, seed=1), "lengths": np.array([5, 2])}, wave(6), model.stream()
    first = stream.feed({"x": x[:, :3], **others})
    second = copy.copy(stream).feed({"x": x[:, 3:], **others})
    assert_close(np.concatenate([first, second], 1), model.predict({"x": x, **others}))


def each_channel(order):
    """A model that runs one convolution and cell over each channel, as rows of the batch."""

    def wire(x):
        apart = layers.Transpose(order)(x)
        size = layers.Concatenate(0)(layers.Constant((-1, 1))(), layers.Shape(1, 2)(x))
        front = layers.Conv1d(2, 2, padding="causal", dilation=2)(layers.Reshape()(apart, size))
        merged = layers.Reshape()(layers.GRU(1)(swap(front)), layers.Shape()(apart))
        return layers.Transpose(tuple(np.argsort(order).tolist()))(merged)

    return model_of(wire)


def test_rows_keep_their_own_state_when_channels_are_merged_into_the_batch():
    model, x = each_channel((0, 2, 1)), wave(10)
    stream = model.stream()
    stream.feed(x[:, :5])
    stream.reset([1])
    later = streamed(copy.copy(stream), x[:, 5:], [1, 2])
    assert_close(later[0], model.predict(x)[0, 5:])
    assert_close(later[1], model.predict(x[:, 5:])[1])

    rows = [wave(length, 1, length)[0] for length in (6, 15, 9)]
    source = tl.sources.Streams(rows, model.predict(rows), streams=2, interval=3)
    assert tl.Trainer(model, "mae").evaluate(source)["loss"] < 1e-5


def test_rows_that_are_scattered_through_the_state_are_not_reset():
    model, x = each_channel((2, 0, 1)), wave(10)
    stream = model.stream()
    first, second = stream.feed(x[:, :5]), copy.copy(stream).feed(x[:, 5:])
    assert_close(np.concatenate([first, second], 1), model.predict(x))
    with pytest.raises(tl.UsageError, match="cannot be split into the batch's rows"):
        stream.reset([1])


def test_a_fixed_length_model_may_convolve_each_frame():
    x = tl.Input("x", ("batch", 5, 2, 6))
    frames = layers.MaxPool1d(2)(layers.Conv1d(4, 3)(layers.Reshape((-1, 2, 6))(x)))
    model = tl.Model(x, layers.GRU(4)(layers.Reshape((-1, 5, 8))(frames)), backend="numpy")
    data = np.random.default_rng(0).standard_normal((5, 2, 6))
    source = tl.sources.Streams(data, model.predict(data[None])[0], streams=1, interval=5)
    assert tl.Trainer(model, "mae").evaluate(source)["loss"] < 1e-5


def test_a_start_that_pytorch_repeats_for_each_row_streams(tmp_path):
    torch = pytest.importorskip("torch")

    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.cell = torch.nn.GRU(CHANNELS, 3, 2, batch_first=True)
            self.start = torch.nn.Parameter(torch.linspace(-1, 1, 6).reshape(2, 1, 3))

        def forward(self, x):
            return self.cell(x, self.start.repeat(1, x.shape[0], 1))[0]

    net, x, path = Net(), wave(), tmp_path / "torch.onnx"
    with warnings.catch_warnings(action="ignore"):
        axes = {"x": {0: "b", 1: "t"}}
        torch.onnx.export(
            net, (torch.tensor(x),), path, dynamo=False, input_names=["x"], dynamic_axes=axes
        )
    model, whole = tl.load(path, backend="numpy"), net(torch.tensor(x)).detach().numpy()
    assert_close(streamed(model.stream(), x, CUTS), whole)
    assert_close(exported(model, x, CUTS, tmp_path), whole)
    assert tl.Trainer(model, "mse").gradients(x, 0 * whole)[1]["start"].all()


@pytest.mark.parametrize("way", ["constant", "edge", "joined"])
def test_a_delay_may_cut_before_it_pads(way, tmp_path):
    def wire(x):
        if way != "joined":
            return x - layers.Pad((2, 0), 1, way)(x[:, :-2])
        size = layers.Concatenate(0)(layers.Shape(0, 1)(x), layers.Constant((2, CHANNELS))())
        return x - layers.Concatenate(1)(layers.Expand()(layers.Constant(0.5)(), size), x[:, :-2])

    model, x = model_of(wire), wave()
    assert_close(streamed(model.stream(), x, CUTS), model.predict(x))
    assert windowed_error(model, x[:1], 5) < 1e-5
    assert_close(exported(model, x, CUTS, tmp_path), model.predict(x))


def test_a_step_that_is_taken_only_for_its_shape_does_not_count():
    def wire(x):
        start = np.zeros_like(x[:, 0, :1]) + tl.Parameter((3,), "normal")
        delayed = np.concatenate([np.zeros_like(x[:, :1]), x], 1)[:, :-1]
        return layers.GRU(3)(delayed, initial_state=start)

    model = model_of(wire)
    assert_close(streamed(model.stream(), wave(), CUTS), model.predict(wave()))
