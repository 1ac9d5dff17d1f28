"""The models that are timed, and their data. Each is a *row* of the table of results."""

import dataclasses
import importlib
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

FEATURES = CLASSES = 64


@dataclasses.dataclass(frozen=True)
class Row:
    """A model and a batch. `target` is the speed wanted over the faster peer, on one core."""

    kind: str
    batch: int
    time: int = 1
    sizes: tuple[int, ...] = ()
    target: float = 1.0
    bidirectional: bool = False
    tokens: bool = False
    ragged: bool = False

    @property
    def recurrent(self) -> bool:
        """Whether the model is a stack of cells with a head at every step."""
        return self.kind not in ("mlp", "cnn", "stream")

    def preparer(self, library: str) -> Callable[..., Callable[[Any], Any]]:
        """Return the `prepare` of a contender."""
        return importlib.import_module(f"contenders.with_{library}").prepare

    def multiply_adds(self) -> int:
        """Count the matrix work of a training step. The first layer needs no input gradient."""
        if self.kind == "cnn":
            products = [28 * 28 * 9 * 16, 14 * 14 * 9 * 16 * 32, 7 * 7 * 32 * 10]
        elif self.kind == "mlp":
            products = [inputs * units for inputs, units in itertools.pairwise(self.sizes)]
        else:
            products, inputs, ways = [], FEATURES, 1 + self.bidirectional
            for units in self.sizes:
                rows = {"rnn": 1, "gru": 3, "lstm": 4}[self.kind] * units * ways
                products += [rows * inputs, rows * units]
                inputs = units * ways
            products.append(inputs * CLASSES)
        return self.batch * self.time * (3 * sum(products) - products[0])

    def batches(self, count: int = 8) -> list[dict[str, np.ndarray]]:
        """Return random inputs `x`, labels `y` and, for a ragged row, `lengths`."""
        random, batches = np.random.default_rng(0), []
        items = (self.batch, self.time) if self.recurrent else (self.batch,)
        shape = {"cnn": (1, 28, 28), "mlp": self.sizes[:1]}.get(self.kind, (FEATURES,))
        for _ in range(count):
            x = random.standard_normal(items + shape, np.float32)
            batch = {
                "x": random.integers(CLASSES, size=items) if self.tokens else x,
                "y": random.integers(CLASSES if self.recurrent else 10, size=items),
            }
            if self.ragged:
                batch["lengths"] = random.integers(self.time // 4, self.time + 1, self.batch)
            batches.append(batch)
        return batches


MAIN = {
    "rnn-b1": Row("rnn", 1, 32, (200,), 2.0),
    "rnn-b32": Row("rnn", 32, 32, (200,), 1.6),
    "lstm-small": Row("lstm", 16, 64, (64,), 1.6),
    "lstm": Row("lstm", 32, 64, (256,), 1.15),
    "gru": Row("gru", 32, 64, (256,), 1.5),
    "mlp-tiny": Row("mlp", 16, 1, (64, 32, 10), 1.5),
    "mlp": Row("mlp", 64, 1, (784, 256, 256, 10), 1.4),
    "cnn": Row("cnn", 64, target=1.75),
    "stream": Row("stream", 1, 1, (128,), 2.0),
}
AWKWARD = {
    "lstm-odd": Row("lstm", 7, 37, (100,)),
    "lstm-250": Row("lstm", 7, 37, (250,)),
    "gru-odd": Row("gru", 7, 37, (250,)),
    "lstm-short-batch": Row("lstm", 3, 64, (256,)),
    "lstm-ragged": Row("lstm", 32, 64, (128,), ragged=True),
    "lstm-tokens": Row("lstm", 32, 64, (128,), tokens=True),
    "lstm-stacked": Row("lstm", 32, 64, (128, 128)),
    "lstm-both-ways": Row("lstm", 32, 64, (128,), bidirectional=True),
    "mlp-odd": Row("mlp", 7, 1, (100, 250, 250, 10)),
}
ROWS = MAIN | AWKWARD
LARGE = {
    "lstm-large": Row("lstm", 128, 64, (1024,)),
    "mlp-large": Row("mlp", 4096, 1, (1024, 4096, 4096, 10)),
    "cnn-large": Row("cnn", 2048),
}
"""Rows that are timed beside a GPU, or when they are named."""
