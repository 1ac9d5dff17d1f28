"""Rows of many kinds of work, at sizes that no kernel was written for."""

import dataclasses
import functools
import importlib
from collections.abc import Callable
from typing import Any, Literal

import networks
import numpy as np
from contenders import starting

RATE = 1e-5
"""Every optimizer's learning rate. It is small, so that the weights stay alike while timed."""
EPOCHS, TRAINED_ROWS = 30, 960
"""Of a run with checkpoints. Its other rows validate."""
_BOTH = ("pytorch", "jax")
_OVER_TIME = (networks.recurrent, networks.tagger, networks.words)


@dataclasses.dataclass(frozen=True)
class Row:
    """A network, its data and what is done with them.

    Attributes:
        network: A function from `networks`, which takes `sizes` after its input.
        shape: The input's, rows first. A length of None differs from row to row.
        targets: The shape of a row's targets.
        classes: How many there are among the targets, or 0 for real numbers.
        job: What one timed call does: a training `step`; an `epoch` of `fit`; a whole `run` with
            validation and checkpoints; `predict`; one step of a `stream`; two steps at a `new
            length` or `new batch` size; or a process to its first step, with a `cold` or `warm`
            cache of compiled code.
        batch: The batch size of an epoch or a run.
    """

    network: Callable[..., Any]
    sizes: tuple[Any, ...]
    shape: tuple[Any, ...]
    targets: tuple[int, ...] = ()
    classes: int = 0
    peers: tuple[str, ...] = _BOTH
    job: Literal[
        "step", "epoch", "run", "predict", "stream", "new length", "new batch", "cold", "warm"
    ] = "step"
    batch: int = 0
    loss: str = ""
    optimizer: str = "Adam"
    dropout: float = 0.0
    dtype: str = "float32"

    @property
    def vocabulary(self) -> int:
        """How many ids there are in the input, or 0 if it holds real numbers."""
        return self.sizes[0] if self.network in (networks.words, networks.bag, networks.gpt) else 0

    @property
    def time_first(self) -> bool:
        """Whether the peers are given time as the first axis, which is faster for their cells."""
        return self.network in _OVER_TIME

    @property
    def loss_name(self) -> str:
        """The name of the loss in Tapeloom."""
        return self.loss or ("cross_entropy" if self.classes else "mse")

    def preparer(self, library: str) -> Callable[..., Callable[[Any], Any]]:
        """Return the `prepare` of a contender."""
        if self.job in ("cold", "warm"):
            return functools.partial(starting.in_new_processes, library)
        prepare = importlib.import_module(f"contenders.networks_in_{library}").prepare
        is_resized = self.job.startswith("new")
        return functools.partial(starting.at_new_sizes, prepare) if is_resized else prepare

    def batches(self, count: int = 1) -> list[dict[str, Any]]:
        """Return random inputs `x` and targets `y`."""
        random, (rows, *shape) = np.random.default_rng(0), self.shape

        def draw(shape: tuple[int, ...], ids: int) -> np.ndarray:
            return (
                random.integers(ids, size=shape)
                if ids
                else random.standard_normal(shape, self.dtype)
            )

        def inputs() -> Any:
            if None not in shape:
                return draw(self.shape, self.vocabulary)
            return [draw((length, *shape[1:]), 0) for length in random.integers(20, 300, rows)]

        blanks = int(self.loss == "ctc")  # Class 0 is no label.
        return [
            {"x": inputs(), "y": blanks + draw((rows, *self.targets), self.classes - blanks)}
            for _ in range(count)
        ]


def _cell(kind: str, units: int, rows: int, time: int, features: int = 1, **options: Any) -> Row:
    # On longer sequences PyTorch takes seconds, unless it has its fused LSTM.
    options.setdefault("peers", _BOTH if kind == "LSTM" or time <= 1000 else ("jax",))
    return Row(networks.recurrent, (kind, units, 1), (rows, time, features), (time, 1), **options)


def _mlp(rows: int, features: int, *widths: int, **options: Any) -> Row:
    return Row(networks.mlp, widths, (rows, features), (), widths[-1], **options)


def _images(shape: tuple[int, ...], *stages: int | str, **options: Any) -> Row:
    return Row(networks.images, stages, shape, (), 10, ("pytorch",), **options)


def _gpt(batch: int, time: int, width: int = 96, **options: Any) -> Row:
    return Row(networks.gpt, (90, width), (batch, time), (time,), 90, **options)


def _labelled(units: int, shape: tuple[int, ...], classes: int, **options: Any) -> Row:
    options.setdefault("targets", shape[1:2])
    return Row(networks.recurrent, ("LSTM", units, classes), shape, classes=classes, **options)


def _served(row: Row, job: Any = "predict", rows: int = 1) -> Row:
    return dataclasses.replace(row, shape=(rows, *row.shape[1:]), peers=("onnxruntime",), job=job)


_SMALL_CNN = (24, "batch norm", "relu", "max", 48, "batch norm", "relu", "max")
_NARROW_CELLS = {"LSTM": (1, 2, 4, 8), "RNN": (1, 4), "GRU": (2, 8)}
_OPTIMIZERS = {
    "sgd": ("SGD with momentum", _BOTH),
    "adamw-groups-clip": ("AdamW with groups, clipping and a schedule", _BOTH),
    **{name.lower(): (name, _BOTH) for name in ("RMSprop", "Adagrad", "Adadelta", "Rprop")},
    "lion": ("Lion", ("jax",)),
    "prodigy": ("Prodigy", ("jax",)),
    "schedule-free": ("ScheduleFreeAdamW", ("jax",)),
}
_PREDICTED = {
    "mlp-tiny": _mlp(1, 12, 24, 3),
    "mlp": _mlp(1, 200, 360, 300, 10),
    "lstm": _labelled(90, (1, 50, 20), 5),
    "gru4": _cell("GRU", 4, 1, 500),
    "cnn": _images((1, 3, 24, 24), *_SMALL_CNN),
    "conv64": _images((1, 64, 16, 16), 64, "relu", 64, "relu"),
    "tcn": Row(networks.tcn, (40, 6), (1, 200, 6)),
    "gpt": _gpt(1, 128, 48),
}
_FITTING: dict[str, Any] = {"job": "epoch", "peers": ("jax", "sklearn")}
_RAGGED: dict[str, Any] = {"classes": 5, "peers": ("pytorch",), "job": "epoch", "batch": 32}
_STARTING = _labelled(40, (4, 20, 8), 5)

ROWS = {
    **{
        f"narrow-{kind.lower()}{units}-b{batch}": _cell(kind, units, batch, time)
        for kind, widths in _NARROW_CELLS.items()
        for units in widths
        for batch, time in ((1, 10_000), (32, 2000), (512, 1000))
    },
    "narrow-mlp-b4000": _mlp(4000, 3, 8, 8, 2),
    "wide-lstm512": _cell("LSTM", 512, 24, 40, 100),
    "wide-lstm1024": _cell("LSTM", 1024, 24, 20, 100),
    "wide-lstm1024-b2": _cell("LSTM", 1024, 2, 40, 100),
    "wide-gru1024": _cell("GRU", 1024, 24, 20, 100),
    "wide-mlp": _mlp(500, 600, 1024, 1024, 10),
    "wide-mlp-b4": _mlp(4, 600, 1024, 1024, 10),
    "float64-lstm": _cell("LSTM", 90, 20, 60, 30, dtype="float64"),
    "float64-gru8-b1": _cell("GRU", 8, 1, 2000, dtype="float64"),
    "float64-mlp": _mlp(50, 200, 360, 300, 10, dtype="float64"),
    "float64-mlp-tiny": _mlp(20, 12, 24, 3, dtype="float64"),
    "float64-cnn": _images((16, 3, 24, 24), *_SMALL_CNN, dtype="float64"),
    "conv1d": Row(networks.signals, (60, 5), (24, 9, 130), (), 6, ("pytorch",)),
    "conv1d-wide": Row(networks.signals, (256, 5), (16, 80, 100), (), 6, ("pytorch",)),
    "conv1d-short": Row(networks.signals, (48, 3), (100, 12, 24), (), 6, ("pytorch",)),
    "tcn": Row(networks.tcn, (40, 6), (12, 500, 6), (500, 1)),
    "wavenet": Row(networks.wavenet, (12, 8), (4, 4000, 1), (4000, 1)),
    "attention-128": Row(networks.attention, (4, False), (12, 128, 96), (128, 96)),
    "attention-512-causal": Row(networks.attention, (4, True), (4, 512, 96), (512, 96)),
    "gpt-128": _gpt(12, 128),
    "gpt-512": _gpt(3, 512),
    "gpt-128-dropout": _gpt(12, 128, dropout=0.1, peers=("pytorch",)),
    "ctc": _labelled(48, (16, 200, 26), 30, targets=(35,), loss="ctc"),
    "ctc-b2-long": _labelled(48, (2, 1000, 26), 30, targets=(120,), loss="ctc"),
    **{
        f"crf-{tags}": Row(networks.tagger, (48, tags), (24, 50, 26), (50,), tags, loss="crf")
        for tags in (9, 45)
    },
    **{
        f"embedding-{name.lower()}": Row(
            networks.bag, (20_000, 100, 4), (24, 30), (), 4, optimizer=name
        )
        for name in ("Adam", "SGD")
    },
    **{
        f"words-{name}": Row(networks.words, (20_000, 96, classes), (20, 35), (35,), classes)
        for name, classes in (("tagger", 12), ("softmax", 20_000))
    },
    "dropout-mlp": _mlp(250, 60, 200, 200, 10, dropout=0.3),
    "dropout-lstm": Row(
        networks.recurrent, ("LSTM", 90, 30, 2), (24, 70, 40), (70,), 30, ("pytorch",), dropout=0.3
    ),
    "conv3x3-64": _images((16, 64, 32, 32), 64, "relu", 64, "relu"),
    "conv3x3-4x4": _images((48, 96, 4, 4), 96, "relu", 96, "relu"),
    "conv-strided": _images((24, 3, 32, 32), 32, "relu", "down", "relu", "down", "relu"),
    "conv-transposed": _images((24, 24, 8, 8), "up", "relu", "up", "relu"),
    "average-pool": _images((32, 3, 32, 32), 16, "relu", "mean", 32, "relu", "mean"),
    "group-norm": _images(
        (32, 3, 32, 32), 16, "group norm", "relu", "max", 32, "group norm", "relu", "max"
    ),
    **{
        f"optimizer-{name}": _mlp(24, 200, 360, 300, 10, optimizer=optimizer, peers=peers)
        for name, (optimizer, peers) in _OPTIMIZERS.items()
    },
    "fit-mlp-tiny": _mlp(8000, 8, 16, 3, batch=16, **_FITTING),
    "fit-mlp-online": _mlp(1000, 8, 16, 3, batch=1, **_FITTING),
    "fit-mlp-100": _mlp(10_000, 30, 100, 5, batch=200, **_FITTING),
    "fit-gru-tiny": _cell("GRU", 10, 2000, 12, 2, job="epoch", batch=8, peers=("jax",)),
    "fit-ragged": Row(networks.classifier, (48, 5), (256, None, 13), **_RAGGED),
    "fit-ragged-wide": Row(networks.classifier, (160, 5), (128, None, 13), **_RAGGED),
    "fit-checkpoints": _mlp(1280, 30, 64, 64, 5, job="run", batch=32, peers=("jax",)),
    **{
        f"predict-{name}-b{rows}": _served(row, rows=rows)
        for name, row in _PREDICTED.items()
        for rows in (1, 256)
    },
    "predict-ragged": _served(Row(networks.recurrent, ("LSTM", 48, 5), (1, None, 13)), rows=200),
    **{
        f"step-{kind.lower()}{units}": _served(_cell(kind, units, 1, 1), "stream")
        for kind, units in (("LSTM", 8), ("LSTM", 32), ("GRU", 8))
    },
    "step-wavenet8": _served(Row(networks.wavenet, (8, 8), (1, 1, 1)), "stream"),
    "start-first-step-cold": dataclasses.replace(_STARTING, job="cold"),
    "start-first-step-warm": dataclasses.replace(_STARTING, job="warm"),
    "start-new-length": _labelled(24, (4, 400, 8), 5, job="new length", peers=("pytorch",)),
    "start-new-batch-size": _labelled(24, (400, 4, 8), 5, job="new batch", peers=("pytorch",)),
}
