import attrs
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tapeloom as tl
from support import assert_gradients_match_differences, chain, normal
from support.training import CELLS, SEQUENCE, assert_close

each_cell = pytest.mark.parametrize("cell", CELLS.values(), ids=CELLS)
DIRECTIONS = [{}, {"reverse": True}, {"bidirectional": True}]


def passes(model, inputs, errors):
    tape = model.tape()
    return tape.forward(inputs), tape.backward(errors)


@each_cell
@settings(max_examples=12)
@given(
    sizes=st.tuples(*[st.integers(1, 4)] * 4),
    direction=st.sampled_from(DIRECTIONS),
    options=st.fixed_dictionaries(
        dict.fromkeys(["bias", "return_sequences", "return_state"], st.booleans())
        | {"noise": st.sampled_from([0, 0.3])}
    ),
    ragged=st.booleans(),
    started=st.booleans(),
)
def test_gradients(cell, sizes, direction, options, ragged, started, backend):
    batch, time, features, units = sizes
    layer = cell(units, **direction, **options)
    arrays = {"x": normal(batch, time, features, dtype="float64")}
    if ragged:
        arrays["lengths"] = np.random.default_rng(sizes).integers(time + 1, size=batch)
    for seed, name in enumerate(layer.states if started else ()):
        arrays[name] = normal(batch, units * len(layer.directions), seed=seed, dtype="float64")
    inputs = {name: tl.Input(name, array.shape, array.dtype) for name, array in arrays.items()}
    state = [inputs[name] for name in layer.states if started]
    outputs = layer(inputs["x"], lengths=inputs.get("lengths"), initial_state=state)
    model = tl.Model(list(inputs.values()), outputs, backend=backend)
    assert_gradients_match_differences(model, arrays, probes=1)


@pytest.mark.parametrize("kind", ["RNN", "LSTM", "GRU"])
def test_a_ragged_two_way_stack_with_state_is_pytorchs(kind, backend, torch):
    layer = getattr(tl.layers, kind)(4, bidirectional=True, return_state=True)
    x, lengths = tl.Input("x", SEQUENCE), tl.Input("lengths", ("batch",), "int64")
    start = [tl.Input(name, ("batch", 8)) for name in layer.states]
    lower = layer(x, lengths=lengths, initial_state=start, name="l0")
    upper = layer(lower[0], lengths=lengths, initial_state=start, name="l1")
    model = tl.Model([x, lengths, *start], upper, dtype="float64", backend=backend)
    arrays = {"x": normal(3, 5, 3, dtype="float64"), "lengths": np.array([2, 5, 1])}
    arrays |= {name: normal(3, 8, seed=len(name), dtype="float64") for name in layer.states}

    peer = getattr(torch.nn, kind)(3, 4, 2, batch_first=True, bidirectional=True).double()
    for name, array in model.parameters.items():
        node, role = name.removesuffix("_reverse").split(".")
        theirs = getattr(peer, f"{role}_{node}{'_reverse' * name.endswith('_reverse')}")
        theirs.detach().numpy()[...] = array
    blocks = [torch.tensor(np.stack(np.hsplit(arrays[name], 2) * 2)) for name in layer.states]
    packed = torch.nn.utils.rnn.pack_padded_sequence(
        torch.tensor(arrays["x"]), arrays["lengths"], True, enforce_sorted=False
    )
    with torch.no_grad():
        output, final = peer(packed, tuple(blocks) if kind == "LSTM" else blocks[0])
    expected = [torch.nn.utils.rnn.pad_packed_sequence(output, True)[0].numpy()]
    expected += [np.hstack(block[2:].numpy()) for block in (final if kind == "LSTM" else [final])]
    assert_close(model.predict(arrays), dict(zip(model.graph.outputs, expected, strict=True)))


@each_cell
@pytest.mark.parametrize("direction", DIRECTIONS, ids=["forward", "reverse", "both"])
@pytest.mark.parametrize("every_step", [True, False], ids=["all", "last"])
def test_a_sequence_is_the_same_alone_or_padded_with_nan(cell, direction, every_step, backend):
    x, lengths = tl.Input("x", SEQUENCE), tl.Input("lengths", ("batch",), "int64")
    hidden = cell(4, **direction)(x, lengths=lengths)
    y = cell(2, return_sequences=every_step, **direction)(hidden, lengths=lengths)
    model = tl.Model([x, lengths], y, dtype="float64", backend=backend)
    sizes, inputs = np.array([3, 5, 1]), normal(3, 6, 3)
    errors = normal(3, *[6] * every_step, y.shape[-1], seed=1)
    padding = np.arange(6) >= sizes[:, None]
    inputs[padding] = np.nan
    outputs, gradients = passes(model, {"x": inputs, "lengths": sizes}, errors)

    total = dict.fromkeys(model.parameters, 0)
    for row, size in enumerate(sizes):
        steps = np.s_[row : row + 1, :size]
        part = steps if every_step else steps[0]
        alone, found = passes(model, {"x": inputs[steps], "lengths": [size]}, errors[part])
        assert_close(outputs[part], alone)
        assert_close(gradients.inputs["x"][steps], found.inputs["x"])
        total = {name: total[name] + found.parameters[name] for name in total}
    assert_close(gradients.parameters, total)
    assert not gradients.inputs["x"][padding].any()
    assert not every_step or not outputs[padding].any()


@each_cell
def test_backends_agree_in_float32(cell, backend):
    layers = cell(19, bidirectional=True), cell(33), tl.layers.Dense(5)
    inputs, errors = normal(7, 11, 3), normal(7, 11, 5, seed=1)
    found = passes(chain(SEQUENCE, *layers, backend=backend), inputs, errors)
    expected = passes(chain(SEQUENCE, *layers, backend="numpy", dtype="float64"), inputs, errors)
    assert found[0].dtype == "float32"
    assert_close(found[0], expected[0], 1e-5)
    assert_close(found[1].parameters, expected[1].parameters, 1e-4)


@pytest.mark.parametrize("bad", [-1, 5])
def test_a_length_out_of_range_is_an_error(bad, backend):
    x, lengths = tl.Input("x", SEQUENCE), tl.Input("lengths", ("batch",), "int64")
    model = tl.Model([x, lengths], tl.layers.GRU(2)(x, lengths=lengths), backend=backend)
    with pytest.raises(tl.UsageError, match=f"lengths from 0 to 4, but got {bad}"):
        model.predict({"x": normal(2, 4, 3), "lengths": [2, bad]})


def test_an_rnn_takes_an_activation_from_a_plugin(register, backend):
    @attrs.frozen
    class Softsign(tl.Activation):
        def forward(self, xp, x):
            return x / (1 + xp.abs(x))

        def slope(self, xp, x, y):
            return (1 - xp.abs(y)) ** 2

    register(activations={"Softsign": Softsign})
    model = chain(SEQUENCE, tl.layers.RNN(4, "softsign"), dtype="float64", backend=backend)
    assert_gradients_match_differences(model, normal(2, 3, 3, dtype="float64"), probes=2)


def test_noise_is_added_before_the_activation_and_only_in_training(backend):
    model = chain(SEQUENCE, tl.layers.RNN(20, "relu", noise=0.5), backend=backend)
    model.parameters.flat[...] = 0
    inputs = normal(30, 20, 3)
    noisy = model.tape().forward(inputs)
    assert np.mean(noisy == 0) == pytest.approx(0.5, abs=0.02)
    assert np.sqrt(np.mean(noisy[noisy > 0] ** 2)) == pytest.approx(0.5, rel=0.03)
    assert not model.predict(inputs).any()


@pytest.mark.parametrize("every_step", [True, False], ids=["all", "last"])
@pytest.mark.parametrize("reverse", [False, True])
def test_the_backward_pass_can_stop_once_the_error_has_vanished(every_step, reverse, backend):
    def input_gradient(threshold, errors):
        options = {"return_sequences": every_step, "reverse": reverse}
        layer = tl.layers.RNN(1, "identity", vanishing_threshold=threshold, **options)
        model = chain(("batch", "time", 1), layer, dtype="float64", backend=backend)
        model.parameters["l0.weight_ih"], model.parameters["l0.weight_hh"] = 1, 0.5
        order = -1 if reverse else 1
        errors = errors[::order].reshape(1, -1, 1) if every_step else [[1.0]]
        return passes(model, normal(1, 20, 1), errors)[1].inputs["x"].ravel()[::order]

    last, halvings = np.eye(20)[-1], 0.5 ** np.arange(20)[::-1]
    assert_close(input_gradient(0, last), halvings)
    assert_close(input_gradient(1e-3, last), np.where(halvings < 1e-3, 0, halvings))
    if every_step:  # An earlier output's own error is never dropped.
        assert input_gradient(1e-3, last + np.eye(20)[0])[0] == pytest.approx(1, abs=1e-3)


def test_mistakes_are_named():
    x = tl.Input("x", SEQUENCE)
    with pytest.raises(tl.UsageError, match=r"\(batch, time, features\)"):
        tl.layers.LSTM(4)(tl.Input("flat", ("batch", 3)))
    with pytest.raises(tl.UsageError, match="for each of \\('hidden', 'cell'\\)"):
        tl.layers.LSTM(4)(x, initial_state=tl.Input("h", ("batch", 4)))
    with pytest.raises(tl.UsageError, match="integer lengths"):
        tl.layers.LSTM(4)(x, lengths=tl.Input("n", ("batch",)))
