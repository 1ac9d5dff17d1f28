"""The rows in Tapeloom, through its public interface."""

import functools
import types
from collections.abc import Callable
from typing import Any

import numpy as np
from own_cells import OWN_CELLS, OwnCell
from rows import CLASSES, FEATURES, Row

import tapeloom as tl


def _norm(x: Any, gain: Any, shift: Any) -> Any:
    centred = x - x.mean(-1, keepdims=True)
    scaled = centred / np.sqrt((centred**2).mean(-1, keepdims=True) + 1e-5) * gain
    return scaled if shift is None else scaled + shift


_OPS = types.SimpleNamespace(
    **{name: getattr(np, name) for name in ("tanh", "exp", "cos", "sin", "sqrt", "maximum")},
    sigmoid=lambda x: 1 / (1 + np.exp(-x)),
    log_sigmoid=lambda x: -np.log1p(np.exp(-x)),
    join=lambda gates: np.concatenate(list(gates), -1),
    split=lambda x, count: np.split(x, count, -1),
    norm=_norm,
)


def _forward_only(own: OwnCell) -> type[tl.Cell]:
    class Own(tl.Cell):
        gates, states, additive = own.gates, tuple("abcd"[: own.states]), False
        recurrent_gates = own.gates * own.recurrent

        def step_parameters(self, features: int) -> dict[str, tl.Parameter]:
            start = tl.initializers.Uniform(0.5, 1.5)
            extra = {k: tl.Parameter((n * self.units,), start) for k, n in own.parameters.items()}
            return super().step_parameters(features) | extra

        def step(self, step: tl.Step) -> None:
            step.next[:] = own.step(
                _OPS, own.derive(_OPS, step.parameters), step.gates, step.recurrent, step.previous
            )

    return Own


def build(row: Row, activation: Any = "relu", **options: Any) -> tl.Model:
    """Return a row's model. Layers with weights are named `l0`, `l1` and so on, and `head`."""
    layers = tl.layers
    if row.kind == "cnn":
        inputs = [value := tl.Input("x", ("batch", 1, 28, 28))]
        for index, channels in enumerate((16, 32)):
            value = layers.Conv2d(channels, 3, padding=1)(value, name=f"l{index}")
            value = layers.BatchNorm()(value, name=f"norm{index}")
            value = layers.MaxPool2d(2)(layers.Activation("relu")(value))
        value, classes = layers.Flatten()(value), 10
    elif row.kind == "mlp":
        inputs, classes = [value := tl.Input("x", ("batch", row.sizes[0]))], row.sizes[-1]
        for index, units in enumerate(row.sizes[1:-1]):
            value = layers.Dense(units, activation)(value, name=f"l{index}")
    else:
        shape, dtype = (
            (("batch", "time"), "int64") if row.tokens else (("batch", "time", FEATURES), None)
        )
        inputs, classes = [value := tl.Input("x", shape, dtype)], CLASSES
        lengths = tl.Input("lengths", ("batch",), "int64") if row.ragged else None
        inputs += [lengths] if lengths else []
        if row.tokens:
            value = layers.Embedding(CLASSES, FEATURES)(value, name="embedding")
        rnn = functools.partial(layers.RNN, activation=activation)
        for index, units in enumerate(row.sizes):
            cell = {"rnn": rnn, "gru": layers.GRU}.get(row.kind, layers.LSTM)
            cell = _forward_only(OWN_CELLS[row.kind]) if row.kind in OWN_CELLS else cell
            value = cell(units, bidirectional=row.bidirectional)(
                value, lengths=lengths, name=f"l{index}"
            )
    return tl.Model(inputs, layers.Dense(classes)(value, name="head"), **options)


def prepare(row: Row, weights: Any, threads: int, backend: str = "numba") -> Callable[[Any], Any]:
    """Return a training step, or for the stream row one step of inference."""
    options = {"precision": "mixed"} if backend == "mixed" else {"backend": backend}
    model = build(row, threads=threads, **options)
    if row.kind == "stream":
        stream = model.stream()
        return lambda batch: stream.step(batch["x"])
    trainer = tl.Trainer(model, "cross_entropy", tl.optimizers.Adam(lr=1e-3))
    if row.ragged:
        return lambda batch: trainer.step(
            {"x": batch["x"], "lengths": batch["lengths"]},
            batch["y"],
            mask=np.arange(row.time) < batch["lengths"][:, None],
        )
    return lambda batch: trainer.step(batch["x"], batch["y"])
