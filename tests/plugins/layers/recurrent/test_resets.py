"""Resetting a cell's state inside a window."""

import itertools

import attrs
import numpy as np
import pytest

import tapeloom as tl
from support import assert_gradients_match_differences, normal
from support.training import CELLS, SEQUENCE

FLAGS = np.array([[0, 0, 1, 0, 1, 1], [1, 0, 0, 1, 1, 0], [0, 1, 0, 0, 0, 0]], bool)
LENGTHS = np.array([6, 4, 0])
each_start = pytest.mark.parametrize("started", [False, True], ids=["zeros", "given"])


def wired(cell, *, started, ragged=True, flagged=True, **options):
    """Return a model of one cell, and arrays for its inputs."""
    arrays = {"x": normal(3, 6, 3)}
    inputs = {"x": tl.Input("x", SEQUENCE)}
    if ragged:
        arrays["lengths"], inputs["lengths"] = LENGTHS, tl.Input("lengths", ("batch",), "int64")
    if flagged:
        arrays["resets"], inputs["resets"] = FLAGS, tl.Input("resets", ("batch", "time"), "bool")
    width = cell.units * len(cell.directions)
    for seed, name in enumerate(cell.states if started else ()):
        arrays[name], inputs[name] = normal(3, width, seed=seed), tl.Input(name, ("batch", width))
    outputs = cell(
        inputs["x"],
        lengths=inputs.get("lengths"),
        initial_state=[inputs[name] for name in cell.states if started],
        resets=inputs.get("resets"),
        name="rnn",
    )
    return tl.Model(list(inputs.values()), outputs, **options), arrays


@each_start
@pytest.mark.parametrize("cell", CELLS.values(), ids=CELLS)
def test_each_part_of_a_row_gives_what_it_would_alone(cell, started, backend):
    cell = cell(4, bidirectional=True)
    model, arrays = wired(cell, started=started, backend=backend)
    plain, _ = wired(cell, started=started, ragged=False, flagged=False, backend="numpy")
    expected = np.zeros((3, 6, 8))
    for row, length in enumerate(LENGTHS):
        state = {name: arrays[name][[row]] for name in cell.states if started}
        cuts = sorted({0, length, *np.flatnonzero(FLAGS[row, :length])})
        for first, end in itertools.pairwise(cuts):
            expected[row, first:end] = plain.predict({"x": arrays["x"][[row], first:end], **state})
    np.testing.assert_allclose(model.predict(arrays), expected, atol=1e-5)


@each_start
@pytest.mark.parametrize("cell", CELLS.values(), ids=CELLS)
def test_gradients_match_differences(cell, started):
    cell = cell(2, bidirectional=True, return_state=True)
    model, arrays = wired(cell, started=started, dtype="float64", backend="numpy")
    arrays = {k: a.astype(float) if a.dtype.kind == "f" else a for k, a in arrays.items()}
    assert_gradients_match_differences(model, arrays, probes=1)


@each_start
@pytest.mark.parametrize("reverse", [False, True])
def test_outputs_and_gradients_are_those_of_a_pytorch_loop(started, reverse, backend, torch):
    model, arrays = wired(tl.layers.LSTM(4, reverse=reverse), started=started, backend=backend)
    peer = torch.nn.LSTMCell(3, 4)
    peer.load_state_dict({k[4:]: torch.tensor(a) for k, a in model.parameters.items()})
    leaves = {k: torch.tensor(a, requires_grad=True) for k, a in arrays.items() if a.dtype == "f"}
    expected, errors = torch.zeros(3, 6, 4), normal(3, 6, 4, seed=7)
    for row, length in enumerate(LENGTHS):
        state = start = (leaves["hidden"][row], leaves["cell"][row]) if started else None
        for time in range(length)[:: -1 if reverse else 1]:
            if time + reverse < length and FLAGS[row, time + reverse]:
                state = start
            state = peer(leaves["x"][row, time], state)
            expected[row, time] = state[0]
    expected.backward(torch.tensor(errors))

    tape = model.tape()
    np.testing.assert_allclose(tape.forward(arrays), expected.detach(), atol=1e-5)
    gradients = tape.backward(errors)
    for name, leaf in leaves.items():
        np.testing.assert_allclose(gradients.inputs[name], leaf.grad, atol=1e-5)
    for role, weight in peer.named_parameters():
        np.testing.assert_allclose(gradients.parameters[f"rnn.{role}"], weight.grad, atol=1e-5)


@each_start
@pytest.mark.parametrize("ragged", [False, True])
def test_export(started, ragged, tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    cell = tl.layers.LSTM(4, bidirectional=True, return_state=True)
    model, arrays = wired(cell, started=started, ragged=ragged)
    tl.save(model, tmp_path / "a.onnx")
    results = runtime.InferenceSession(tmp_path / "a.onnx").run(None, arrays)
    for result, expected in zip(results, model.predict(arrays).values(), strict=True):
        np.testing.assert_allclose(result, expected, atol=1e-5)


def test_a_saved_model_streams_with_resets(backend, tmp_path):
    model, arrays = wired(tl.layers.GRU(4), started=False, ragged=False)
    tl.save(model, tmp_path / "a.tape")
    stream = tl.load(tmp_path / "a.tape", backend=backend).stream()
    steps = [stream.step({k: a[:, time] for k, a in arrays.items()}) for time in range(6)]
    np.testing.assert_allclose(np.stack(steps, 1), model.predict(arrays), atol=1e-5)


def test_streams_carry_state_up_to_each_reset(backend):
    model, arrays = wired(tl.layers.GRU(4), started=False, ragged=False, backend=backend)
    rows = {name: list(array) for name, array in arrays.items()}
    streams = tl.sources.Streams(rows, list(model.predict(arrays)), streams=2, interval=2, depth=3)
    assert tl.Trainer(model, "mse").evaluate(streams)["loss"] < 1e-10


@pytest.mark.parametrize("shape, dtype", [(("batch",), "bool"), (("batch", "time"), None)])
def test_flags_of_another_shape_or_type_are_refused(shape, dtype):
    with pytest.raises(tl.UsageError, match="expects resets as boolean or integer flags"):
        tl.layers.GRU(4)(tl.Input("x", SEQUENCE), resets=tl.Input("resets", shape, dtype))


def test_a_cell_with_its_own_loop_refuses_resets():
    @attrs.frozen
    class Looping(tl.layers.RNN):
        def prepare(self, call):
            return super().prepare(call)

    with pytest.raises(tl.UsageError, match=r"rnn \(Looping\) runs its own loop"):
        wired(Looping(4), started=False)


def test_a_streams_resets_return_to_a_learned_state(backend, tmp_path):
    x, resets = tl.Input("x", SEQUENCE), tl.Input("resets", ("batch", "time"), "bool")
    start = np.zeros_like(x[:, -1, :1]) + tl.Parameter((4,), normal(4), name="start")
    y = tl.layers.GRU(4)(x, initial_state=start, resets=resets, name="rnn")
    model, arrays = (
        tl.Model([x, resets], y, backend=backend),
        {"x": normal(3, 6, 3), "resets": FLAGS},
    )
    chunks = [{k: a[:, at : at + 3] for k, a in arrays.items()} for at in (0, 3)]
    stream, whole = model.stream(), model.predict(arrays)
    np.testing.assert_allclose(np.hstack(list(map(stream.feed, chunks))), whole, atol=1e-5)

    runtime = pytest.importorskip("onnxruntime")
    tl.save(model, tmp_path / "a.onnx", state=True)
    session = runtime.InferenceSession(tmp_path / "a.onnx")
    names = [source.name for source in session.get_inputs()[2:]]
    state = [np.zeros([3, *source.shape[1:]], "float32") for source in session.get_inputs()[2:]]
    for chunk, expected in zip(chunks, np.hsplit(whole, 2), strict=True):
        result, *state = session.run(None, chunk | dict(zip(names, state, strict=True)))
        np.testing.assert_allclose(result, expected, atol=1e-5)
