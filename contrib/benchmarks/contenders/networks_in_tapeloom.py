"""The untuned rows in Tapeloom, through its public interface."""

import itertools
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import networks
from untuned_rows import EPOCHS, RATE, TRAINED_ROWS, Row

import tapeloom as tl
from tapeloom import layers

_STAGES: dict[str, Callable[[int], tl.Layer]] = {
    "relu": lambda _: layers.Activation("relu"),
    "max": lambda _: layers.MaxPool2d(2),
    "mean": lambda _: layers.AveragePool2d(2),
}
_STAGES_WITH_WEIGHTS: dict[str, Callable[[int], tl.Layer]] = {
    "batch norm": lambda _: layers.BatchNorm(),
    "group norm": lambda _: layers.GroupNorm(4),
    "down": lambda channels: layers.Conv2d(channels, 3, stride=2, padding=1),
    "up": lambda channels: layers.ConvTranspose2d(channels, 4, stride=2, padding=1),
}


class _Layers(networks.Layers):
    def _named(self, layer: tl.Layer, x: Any) -> Any:
        return layer(x, name=self.next_name())

    def apply(self, function: str, x: Any) -> Any:
        return layers.Activation(function)(x)

    def dense(self, x: Any, units: int, *activation: str) -> Any:
        return self._named(layers.Dense(units, *activation), x)

    def dropout(self, x: Any) -> Any:
        return layers.Dropout(self.rate)(x) if self.rate else x

    def cell(self, x: Any, kind: str, units: int) -> Any:
        return self._named(getattr(layers, kind)(units), x)

    def last_of_lstm(self, x: Any, units: int) -> Any:
        return self._named(layers.LSTM(units, return_sequences=False), x)

    def chained(self, x: Any) -> Any:
        return self._named(layers.CRFScores(), x)

    def embedding(self, x: Any, vocabulary: int, width: int) -> Any:
        return self._named(layers.Embedding(vocabulary, width), x)

    def positioned(self, x: Any) -> Any:
        return x + tl.Parameter(x.shape[1:], name=f"{self.next_name()}.weight")

    def norm(self, x: Any) -> Any:
        return self._named(layers.LayerNorm(), x)

    def attention(self, x: Any, heads: int, causal: bool) -> Any:
        return self._named(layers.MultiHeadAttention(heads, causal, self.rate), x)

    def convolution(self, x: Any, channels: int, taps: int) -> Any:
        kind = layers.Conv1d if x.ndim == 3 else layers.Conv2d
        return self._named(kind(channels, taps, padding=taps // 2), x)

    def stage(self, x: Any, name: str) -> Any:
        if name in _STAGES:
            return _STAGES[name](x.shape[1])(x)
        return self._named(_STAGES_WITH_WEIGHTS[name](x.shape[1]), x)

    def channel_means(self, x: Any) -> Any:
        return layers.Flatten()(layers.GlobalAveragePool()(x))

    def swapped(self, x: Any) -> Any:
        return x.swapaxes(1, 2)

    def causal(self, x: Any, channels: int, taps: int = 1, dilation: int = 1) -> Any:
        padding = "causal" if taps > 1 else 0
        return self._named(layers.Conv1d(channels, taps, padding=padding, dilation=dilation), x)

    def halves(self, x: Any) -> tuple[Any, Any]:
        return x[:, : x.shape[1] // 2], x[:, x.shape[1] // 2 :]


def build(row: Row, **options: Any) -> tl.Model:
    """Return a row's model. Every process gives it the same weights."""
    is_fixed = row.network in (networks.mlp, networks.images, networks.signals, networks.gpt)
    shape = row.shape[1:] if is_fixed else ("time", *row.shape[2:])
    x = tl.Input("x", ("batch", *shape), "int64" if row.vocabulary else None)
    y = row.network(_Layers(dropout=row.dropout), x, *row.sizes)
    return tl.Model(x, y, dtype=row.dtype, **options)


def _trainer(row: Row, model: tl.Model, **options: Any) -> tl.Trainer:
    name, _, extras = row.optimizer.partition(" with ")
    settings = {"momentum": 0.9} if extras == "momentum" else {}
    if "groups" in extras:
        plan = tl.Plan(groups={"*.bias": {"weight_decay": 0.0}})
        options |= {"plan": plan, "clip_norm": 0.5, "schedule": tl.schedules.Cosine(10**6)}
    optimizer = getattr(tl.optimizers, name)(lr=RATE, **settings)
    return tl.Trainer(model, row.loss_name, optimizer, **options)


def prepare(row: Row, weights: Any, threads: int) -> Callable[[Any], Any]:
    """Return a function that does the row's job once."""
    model = build(row, backend="numba", threads=threads)
    if row.job == "predict":
        return lambda batch: model.predict(batch["x"])
    if row.job == "stream":
        stream = model.stream()
        return lambda batch: stream.step(batch["x"][0])
    trainer, epochs = _trainer(row, model), itertools.count(1)

    def epoch(batch: Any) -> float:
        data = batch["x"], batch["y"]
        return trainer.fit(data, batch_size=row.batch, max_epochs=next(epochs))[-1]["loss"]

    def run(batch: Any) -> float:
        trained, held_out = (
            (batch["x"][rows], batch["y"][rows])
            for rows in (slice(TRAINED_ROWS), slice(TRAINED_ROWS, None))
        )
        with tempfile.TemporaryDirectory() as folder:
            history = _trainer(row, model, metrics=["accuracy"]).fit(
                trained,
                batch_size=row.batch,
                max_epochs=EPOCHS,
                validation=held_out,
                checkpoints=Path(folder, "run"),
            )
        return history[-1]["validation_loss"]

    jobs = {"step": lambda batch: trainer.step(batch["x"], batch["y"]), "epoch": epoch, "run": run}
    return jobs[row.job]
