import numpy as np
import pytest

import tapeloom as tl
from support import chain, normal
from support.training import CELLS, SEQUENCE, as_bytes, assert_close


def stack(cell=tl.layers.LSTM, **options):
    layers = cell(5), tl.layers.Dropout(0.2), cell(4), tl.layers.Dense(2)
    return chain(SEQUENCE, *layers, **options)


@pytest.mark.parametrize("cell", CELLS.values(), ids=CELLS)
def test_a_model_trained_at_batch_32_streams_at_batch_1(cell, backend):
    model, inputs = stack(cell, backend=backend), normal(1, 9, 3)
    tl.Trainer(model, "mse").step(normal(32, 6, 3), normal(32, 6, 2))
    stream = model.stream()
    steps = [stream.step(inputs[:, time]) for time in range(9)]
    assert_close(np.stack(steps, axis=1), model.predict(inputs), 1e-5)


def test_chunks_of_any_length_continue_each_other(backend):
    model, inputs = stack(backend=backend, dtype="float64"), normal(2, 12, 3)
    stream = model.stream()
    chunks = [stream.feed(chunk) for chunk in np.split(inputs, [1, 4, 5, 11], axis=1)]
    assert_close(np.concatenate(chunks, axis=1), model.predict(inputs))


def test_state_can_be_read_set_and_saved(backend, tmp_path):
    model, inputs = stack(backend=backend), normal(2, 6, 3)
    stream, other = model.stream(), model.stream()
    stream.feed(inputs[:, :3])
    state = stream.state
    tl.save(stream, tmp_path / "stream.tape")
    expected = as_bytes(stream.feed(inputs[:, 3:]))
    assert state.keys() == {"l0.hidden", "l0.cell", "l2.hidden", "l2.cell"}
    stream.state = other.state = state
    for each in (stream, other, tl.load_stream(tmp_path / "stream.tape", backend=backend)):
        assert as_bytes(each.feed(inputs[:, 3:])) == expected


def test_rows_reset_one_by_one(backend):
    model, inputs = stack(backend=backend, dtype="float64"), normal(2, 6, 3)
    stream = model.stream()
    stream.feed(inputs[:, :3])
    stream.reset([1])
    found = stream.feed(inputs[:, 3:])
    assert_close(found[0], model.predict(inputs)[0, 3:])
    assert_close(found[1], model.predict(inputs[:, 3:])[1])


def test_a_refused_call_leaves_the_state_alone():
    stream = stack().stream()
    stream.step(normal(2, 3))
    before = as_bytes(stream.state)
    with pytest.raises(tl.UsageError, match=r"call reset\(\) first"):
        stream.step(normal(3, 3))
    with pytest.raises(tl.UsageError, match="should have shapes"):
        stream.state = {"l0.hidden": normal(2, 5)}
    assert as_bytes(stream.state) == before
    stream.reset()
    assert stream.step(normal(3, 3)).shape == (3, 2)


def test_a_last_step_model_with_lengths_streams_without_them(backend):
    x, lengths = tl.Input("x", SEQUENCE), tl.Input("lengths", ("batch",), "int64")
    y = tl.layers.GRU(4, return_sequences=False)(x, lengths=lengths)
    model, inputs = tl.Model([x, lengths], y, dtype="float64", backend=backend), normal(1, 4, 3)
    stream = model.stream()
    for time in range(4):
        expected = model.predict({"x": inputs, "lengths": [time + 1]})
        assert_close(stream.step(inputs[:, time]), expected)


def test_a_bidirectional_model_cannot_stream():
    with pytest.raises(tl.UsageError, match="runs backward in time"):
        chain(SEQUENCE, tl.layers.GRU(4, bidirectional=True)).stream()


@pytest.mark.parametrize("rows", [[5], [True], "first"])
def test_resetting_rows_that_do_not_exist_is_refused(rows):
    stream = stack().stream()
    stream.step(normal(2, 3))
    with pytest.raises(tl.UsageError, match="indices or a mask of 2 rows"):
        stream.reset(rows)


@pytest.mark.parametrize(("dtype", "wraps_to_1"), [("uint8", 257), ("int32", 1 - 2**32)])
def test_an_id_that_the_inputs_dtype_cannot_hold_is_refused(backend, dtype, wraps_to_1):
    layers = tl.layers.Embedding(3, 2), tl.layers.GRU(2)
    model = chain(("batch", "time"), *layers, input_dtype=dtype, backend=backend)
    stream = model.stream()
    assert_close(stream.step(np.array([1])), model.predict([[1]])[:, 0], 1e-6)
    for call, ids in ((stream.step, [wraps_to_1]), (model.predict, [[wraps_to_1]])):
        with pytest.raises(tl.UsageError, match=f"{dtype}, which cannot hold {wraps_to_1}"):
            call(np.array(ids))
