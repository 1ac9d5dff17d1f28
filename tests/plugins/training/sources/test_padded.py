"""Ragged rows that run padded must give what they give in groups of one length."""

import numpy as np
import pytest

import tapeloom as tl
from tapeloom import layers
from tapeloom._execution.binding import Binding
from tapeloom_plugins.training.sources import parts

LENGTHS = [19, 13, 27, 13, 21, 14, 18]


def on_channels(*stack):
    def apply(x):
        h = x.swapaxes(1, 2)
        for layer in stack:
            h = layer(h)
        return h.swapaxes(1, 2)

    return apply


def scanned(x, **options):
    return tl.scan(
        lambda total, now: (np.tanh(total + now), total * now), np.zeros(2), x, **options
    )[1]


PADDED = {
    "both ways": layers.GRU(3, bidirectional=True),
    "scan": scanned,
    "reversed scan": lambda x: scanned(x, reverse=True),
    "attention": layers.MultiHeadAttention(2),
    "centred": lambda x: x - x.mean(1, keepdims=True),
    "softmax over time": lambda x: x * layers.Softmax(1)(x),
    "clips": on_channels(
        layers.Conv1d(4, 3, padding="same"),
        layers.BatchNorm(),
        layers.Activation("tanh"),
        layers.MaxPool1d(3, 2, 1),
        layers.Conv1d(3, 2),
        layers.BatchNorm(),
        layers.AveragePool1d(2),
    ),
    "strided, then a cell": lambda x: layers.LSTM(3, reverse=True)(
        on_channels(layers.Conv1d(3, 4, 3, 2), layers.BatchNorm(), layers.Conv1d(3, 3))(x)
    ),
    "overhanging": on_channels(layers.MaxPool1d(4, ceil_mode=True)),
}
UNPADDED = {
    "padding that follows the length": on_channels(layers.Conv1d(3, 3, 2, "same")),
    "group norm": on_channels(layers.GroupNorm(1)),
    "averaged padding": on_channels(layers.AveragePool1d(3, 1, 1)),
    "flipped": lambda x: x[:, ::-1],
    "its length": lambda x: x / x.shape[1],
    "rows that meet": lambda x: x - x.mean(0, keepdims=True) / 2,
}
ENDS = {
    "steps": lambda h: h,
    "mean": lambda h: h.mean(1),
    "largest": lambda h: h.max(1),
    "first and last": lambda h: h[:, 0] * h[:, -1],
}


def rows(lengths=LENGTHS):
    random = np.random.default_rng(0)
    return [random.standard_normal((length, 2)) for length in lengths]


def build(middle, end="steps", **options):
    x = tl.Input("x", ("batch", "time", 2))
    y = layers.Dense(3)(ENDS[end](middle(layers.Dense(2)(x))))
    return tl.Model(x, y, **{"backend": "numpy", "dtype": "float64"} | options)


@pytest.fixture
def passes_of(monkeypatch):
    """Compare a step and an evaluation on both routes, and count the default's backward passes."""

    def compare(model, inputs, targets, loss, tolerance=1e-10, weights=None, **options):
        results, passes, backward = [], [], Binding.backward
        for route in (lambda _: None, parts.padded_for):
            monkeypatch.setattr(parts, "padded_for", route)
            monkeypatch.setattr(Binding, "backward", lambda b: (passes.append(b), backward(b)))
            passes.clear()
            trainer = tl.Trainer(model.clone(), loss, tl.optimizers.SGD(lr=0.5), **options)
            stepped = trainer.step(inputs, targets, weights=weights)
            figures = trainer.evaluate((inputs, targets))
            results.append({"step": stepped, **figures, **trainer.model.parameters})
        for name, expected in results[0].items():
            np.testing.assert_allclose(
                results[1][name], expected, tolerance, tolerance, err_msg=name
            )
        return len(passes)

    return compare


@pytest.mark.parametrize("end", ENDS)
@pytest.mark.parametrize("middle", PADDED | UNPADDED)
def test_padding_is_used_only_where_it_changes_nothing(middle, end, passes_of):
    model = build((PADDED | UNPADDED)[middle], end)
    targets = [np.cos(9 * row).argmax(-1) for row in model.predict(rows())]
    options = {"metrics": ["accuracy"], "weights": np.arange(1.0, 8)}
    passes = passes_of(model, rows(), targets, "cross_entropy", **options)
    assert (passes == 1) == (middle in PADDED)


@pytest.mark.parametrize(
    "middle", ["clips", "strided, then a cell", "reversed scan", "softmax over time"]
)
def test_kernels_agree(middle, backend, passes_of):
    model = build(PADDED[middle], "mean", backend=backend, dtype="float32")
    assert passes_of(model, rows(), np.ones((7, 3)), "mse", 2e-5) == 1


def test_a_long_row_does_not_pad_many_short_ones(passes_of):
    inputs = rows([400, *range(12, 30)])
    model = build(PADDED["both ways"])
    assert passes_of(model, inputs, [np.cos(row) for row in model.predict(inputs)], "huber") == 2


def test_time_may_be_last(passes_of):
    x = tl.Input("x", ("batch", 2, "time"))
    model = tl.Model(x, layers.Conv1d(2, 3, padding=1)(x), backend="numpy", dtype="float64")
    inputs = [row.T for row in rows()]
    assert passes_of(model, inputs, [row**2 for row in inputs], "mse") == 1


def test_ctc_runs_padded(passes_of):
    labels = [[1, 2, 1][: 1 + row % 3] for row in range(7)]
    assert passes_of(build(PADDED["both ways"]), rows(), labels, tl.losses.CTC()) == 1


def test_an_infinity_that_only_padding_makes_does_no_harm(passes_of):
    model = build(lambda x: 1e-6 / layers.GRU(2)(x), "mean")
    assert passes_of(model, rows(), np.ones((7, 3)), "mse") > 1


def test_a_weight_of_0_still_keeps_its_row_from_batch_norm(passes_of):
    model = build(PADDED["clips"], "mean")
    assert passes_of(model, rows(), np.ones((7, 3)), "mse", weights=np.arange(7.0)) > 1
