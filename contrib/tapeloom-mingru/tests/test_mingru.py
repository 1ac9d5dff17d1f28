import numpy as np
import pytest

import tapeloom as tl
from tapeloom import testing


@pytest.mark.parametrize("check", testing.checks("tapeloom-mingru"), ids=str)
def test_conformance(check):
    check()


SEQUENCES = np.random.default_rng(0).normal(size=(3, 6, 2))


def by_the_formula(sequence, weight, bias):
    hidden, outputs = 0, []
    for share, candidate in (np.split(weight @ x + bias, 2) for x in sequence):
        share = 1 / (1 + np.exp(-share))
        candidate = np.where(candidate < 0, 1 / (1 + np.exp(-candidate)), candidate + 0.5)
        hidden = (1 - share) * hidden + share * candidate
        outputs.append(hidden)
    return np.array(outputs)


def test_both_directions_of_padded_rows_follow_the_formula():
    x, lengths = tl.Input("x", ("batch", "time", 2)), tl.Input("lengths", ("batch",), "int64")
    y = tl.layers.MinGRU(4, bidirectional=True)(x, lengths=lengths, name="cell")
    model = tl.Model([x, lengths], y, dtype="float64")
    padded = np.where(np.arange(6)[:, None] < np.array([6, 1, 4])[:, None, None], SEQUENCES, np.nan)
    outputs = model.predict({"x": padded, "lengths": [6, 1, 4]})
    for row, length in enumerate([6, 1, 4]):
        for suffix, order, columns in (("", 1, slice(4)), ("_reverse", -1, slice(4, 8))):
            weights = (model.parameters[f"cell.{role}_ih{suffix}"] for role in ("weight", "bias"))
            expected = by_the_formula(SEQUENCES[row, :length][::order], *weights)[::order]
            np.testing.assert_allclose(outputs[row, :length, columns], expected, atol=1e-12)


def test_learns_from_streams_and_then_runs_a_step_at_a_time():
    signal = np.random.default_rng(0).normal(size=(2001, 1))
    average = np.convolve(signal[:, 0], 0.3 * 0.7 ** np.arange(30))[:2001, None]
    x = tl.Input("x", ("batch", "time", 1))
    model = tl.Model(x, tl.layers.Dense(1)(tl.layers.MinGRU(8, "identity")(x)))
    trainer = tl.Trainer(model, "mse", tl.optimizers.Adam(lr=0.03))
    trainer.fit(tl.sources.Streams(signal, average, streams=8, interval=10), max_epochs=8)
    stream = model.stream()
    predicted = np.array([stream.step(value[None])[0] for value in signal[:200]])
    assert np.mean((predicted - average[:200]) ** 2) < 0.05 * average.var()
