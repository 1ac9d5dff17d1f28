"""The threshold that adapts the depth of BPTT."""

import numpy as np
import pytest

import tapeloom as tl
from support import normal

TIME, THRESHOLD = 40, "rnn.vanishing_threshold"


def halving(threshold, backend):
    """Return a trainer whose state's gradient is 1 at the last step, and halves at each before."""
    cell = tl.layers.RNN(
        1,
        "identity",
        bias=False,
        return_sequences=False,
        vanishing_threshold=threshold,
        adaptive_depth=True,
    )
    x = tl.Input("x", ("batch", "time", 1))
    model = tl.Model(x, cell(x, name="rnn"), backend=backend)
    model.parameters["rnn.weight_hh"], model.parameters["rnn.weight_ih"] = 0.5, 1.0
    return tl.Trainer(model, lambda prediction, _: prediction.sum(-1), tl.optimizers.SGD(0.0))


def step(trainer, time=TIME):
    trainer.step(np.ones((1, time, 1)), np.zeros((1, 1)))
    return float(trainer.model.parameters[THRESHOLD][0])


@pytest.mark.parametrize(
    "threshold, time, factor",
    [
        (1.5 * 2**-20, 40, 1 + (10 - 21) / 1000),  # It stops with 20 steps left.
        (1.5 * 2**-32, 36, 1 + (9 - 5) / 1000),
        (1.5 * 2**-32, 20, 1 + 5 / 1000),  # It never stops.
        (1e-3, 8, 1),  # Above 1e-4 of the root of the error, it may not grow.
        (1e-10, 200, 1),  # At the floor.
    ],
)
def test_one_step_follows_recurs_rule(threshold, time, factor, backend):
    assert step(halving(threshold, backend), time) == pytest.approx(
        threshold * factor**0.5, 1e-6, 0
    )


def test_it_settles_where_a_quarter_of_the_window_is_skipped(backend):
    trainer = halving(2**-29.9, backend)
    for _ in range(300):
        threshold = step(trainer)
    assert 2**-31 < threshold <= 2**-30
    tape = trainer.model.tape()
    tape.forward(np.ones((1, TIME, 1)))
    assert np.count_nonzero(tape.backward(np.ones((1, 1))).inputs["x"]) == 31


def test_a_run_with_it_and_a_soft_start_resumes_exactly(backend, tmp_path):
    def fit(steps, **options):
        x = tl.Input("x", ("batch", "time", 2))
        hidden = tl.layers.GRU(4, vanishing_threshold=1e-6, adaptive_depth=True)(x, name="rnn")
        model = tl.Model(x, tl.layers.Dense(2)(hidden), backend=backend)
        series = normal(200, 2)
        streams = tl.sources.Streams(series[:-1], series[1:], streams=2, interval=2, depth=24)
        trainer = tl.Trainer(model, "mse", tl.optimizers.SGD(0.1, 0.9, soft_start=5))
        trainer.fit(streams, max_steps=steps, **options)
        return model.parameters

    fit(7, checkpoints=tmp_path)
    resumed, whole = fit(15, checkpoints=tmp_path), fit(15)
    assert whole[THRESHOLD] != np.float32(1e-6)
    assert resumed.flat.tobytes() == whole.flat.tobytes()


def test_it_passes_through_a_recur_net(tmp_path):
    x = tl.Input("x", ("batch", "time", 2))
    cell = tl.layers.RecurCell(3, vanishing_threshold=3e-6, adaptive_depth=True)
    model = tl.Model(x, tl.layers.Dense(2)(cell(x)))
    tl.save(tl.Trainer(model, "mse", tl.optimizers.SGD(0.01)), tmp_path / "a.net")
    assert THRESHOLD not in tl.load(tmp_path / "a.net").parameters
    loaded = tl.load_trainer(tmp_path / "a.net", adaptive_depth=True).model
    assert loaded.parameters[THRESHOLD] == pytest.approx(3e-6, 1e-5)
    assert loaded.metadata["recur"]["flags"] & 64


def test_an_onnx_file_leaves_it_out(tmp_path):
    onnx = pytest.importorskip("onnx")
    tl.save(halving(1e-6, "numpy").model, tmp_path / "a.onnx")
    names = {tensor.name for tensor in onnx.load(tmp_path / "a.onnx").graph.initializer}
    assert names & {"rnn.weight_hh", THRESHOLD} == {"rnn.weight_hh"}


def test_it_needs_a_threshold_to_start_from():
    with pytest.raises(tl.UsageError, match="needs a vanishing_threshold"):
        tl.layers.GRU(4, adaptive_depth=True)
