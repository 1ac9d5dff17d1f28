"""Forward-only cells get all that a hand-written one does."""

import attrs
import numpy as np
import pytest

import tapeloom as tl
from support import assert_gradients_match_differences, chain, normal
from support.forward_only import CELLS, Minimal, NormLSTM

every_cell = pytest.mark.parametrize("cell", CELLS, ids=lambda cell: cell.__name__)


def ragged(cell, **options):
    """Return a model of a cell with lengths and an initial state, and inputs for it."""
    width = cell.units * len(cell.directions)
    arrays = {"x": normal(3, 4, 5, dtype="float64"), "lengths": np.array([4, 0, 2])}
    arrays |= {name: normal(3, width, seed=1, dtype="float64") for name in cell.states}
    inputs = [
        tl.Input(k, a.shape, None if a.dtype.kind == "f" else "int64") for k, a in arrays.items()
    ]
    y = cell(inputs[0], lengths=inputs[1], initial_state=inputs[2:])
    return tl.Model(inputs, y, **options), arrays


@every_cell
@pytest.mark.parametrize("options", [{"bidirectional": True}, {"return_sequences": False}])
def test_gradients_match_differences(cell, options):
    model, arrays = ragged(cell(6, return_state=True, **options), dtype="float64")
    assert_gradients_match_differences(model, arrays, probes=2)


@every_cell
def test_the_formula_gives_what_the_code_does(cell, backend):
    by_itself = type("Untraced", (cell,), {"differentiable": False})
    x = normal(3, 5, 4)
    traced, own = (chain(x.shape, c(6), backend=backend).predict(x) for c in (cell, by_itself))
    np.testing.assert_allclose(traced, own, atol=1e-5)


@every_cell
def test_a_stream_gives_what_the_whole_sequence_does(cell, backend):
    model, x = chain(("batch", "time", 4), cell(5), backend=backend), normal(1, 6, 4)
    stream = model.stream()
    steps = np.stack([stream.step(x[:, time]) for time in range(6)], axis=1)
    np.testing.assert_allclose(steps, model.predict(x), atol=1e-5)


def test_against_pytorch(torch, backend):
    x = normal(3, 7, 4)
    model = chain(x.shape, NormLSTM(5), backend=backend)
    tape, seed = model.tape(), normal(3, 7, 5, seed=2)
    output, found = tape.forward(x), tape.backward(seed)

    given = {k[3:]: torch.tensor(v, requires_grad=True) for k, v in model.parameters.items()}
    hidden = cell = torch.zeros(3, 5)
    outputs = []

    def norm(value):
        return torch.nn.functional.layer_norm(value, (5,), eps=1e-3)

    for row in torch.tensor(x).unbind(1):
        inward = (row @ given["weight_ih"].T + given["bias_ih"]).reshape(3, 4, 5)
        recurrent = (hidden @ given["weight_hh"].T + given["bias_hh"]).reshape(3, 4, 5)
        i, f, g, o = (inward + norm(recurrent) * given["gain"][:, 0]).unbind(1)
        cell = f.sigmoid() * cell + i.sigmoid() * g.tanh()
        outputs.append(hidden := o.sigmoid() * (norm(cell) + given["shift"]).tanh())
    (expected := torch.stack(outputs, 1)).backward(torch.tensor(seed))
    np.testing.assert_allclose(output, expected.detach(), atol=1e-5)
    for name, tensor in given.items():
        np.testing.assert_allclose(found.parameters[f"l0.{name}"], tensor.grad, atol=2e-4)


@every_cell
@pytest.mark.parametrize("frozen", ["l0.weight_ih", "l0.*_reverse", "l0.bias*"])
def test_freezing_some_parameters_leaves_the_others_gradients(cell, frozen, backend):
    model = chain(("batch", "time", 3), cell(4, bidirectional=True), backend=backend)
    batch = normal(2, 3, 3), normal(2, 3, 8)
    whole = tl.Trainer(model, "mse").gradients(*batch)[1]
    some = tl.Trainer(model, "mse", plan=tl.Plan(freeze=frozen)).gradients(*batch)[1]
    assert len(some) < len(whole)
    for name, gradient in some.items():
        np.testing.assert_allclose(gradient, whole[name], atol=1e-6, err_msg=name)


def test_truncated_bptt_resumes_exactly(register, tmp_path, backend):
    register(layers={"NormLSTM": NormLSTM})
    series = normal(90, 2)

    def fit(steps, **options):
        model = chain(("batch", "time", 2), NormLSTM(5), tl.layers.Dense(2), backend=backend)
        source = tl.sources.Streams(series[:-1], series[1:], streams=2, interval=6)
        tl.Trainer(model, "mse").fit(source, max_steps=steps, **options)
        return model.parameters.flat

    fit(4, checkpoints=tmp_path)
    np.testing.assert_array_equal(fit(9, checkpoints=tmp_path), fit(9))


@attrs.frozen
class StraightThrough(tl.Activation):
    def forward(self, xp, x):
        return xp.floor(x)

    def slope(self, xp, x, y):
        return 1.0


def test_an_activations_own_slope_is_used_inside_a_traced_cell(backend):
    model = chain((1, 1, 1), tl.layers.RNN(1, StraightThrough()), backend=backend)
    tape = model.tape()
    tape.forward(np.full((1, 1, 1), 3.0))
    assert tape.backward(np.ones((1, 1, 1))).parameters["l0.weight_ih"] == 3


def gradients(cell, backend="numpy"):
    model = chain(("batch", "time", 3), cell, backend=backend)
    return tl.Trainer(model, "mse").gradients(normal(2, 4, 3), normal(2, 4, 5))[1]


def test_a_derived_backward_pass_cannot_be_called():
    class ByHand(Minimal):
        def step_backward(self, step):
            super().step_backward(step)

    with pytest.raises(tl.TapeloomError, match="Leave step_backward out"):
        gradients(ByHand(5))
