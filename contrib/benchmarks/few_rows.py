"""What fine-tuning on a few rows costs on a model's old data, and gains on the new.

    python few_rows.py

Each model learns half of scikit-learn's digits, by E. Alpaydin and C. Kaynak. The other half is
the old data's test set. Blurred to the right, it is the new data. The regression has
the same inputs, and predicts a digit's ink in its upper half; its points are hundredths of R².
"""

from collections.abc import Callable

import numpy as np
from sklearn.datasets import load_digits

import tapeloom as tl

L = tl.layers
BODIES: dict[str, Callable[[tl.Input], tl.Tensor]] = {
    "dense": lambda x: L.Dense(256, "relu")(L.Dense(256, "relu")(L.Flatten()(x))),
    "convolution": lambda x: L.Flatten()(L.Activation("relu")(L.BatchNorm()(L.Conv1d(64, 3)(x)))),
    "lstm": lambda x: L.LSTM(64, return_sequences=False)(x),
}
CASES = [(4, 1), (12, 3), (30, 3), (30, 10), (100, 10), (400, 10)]  # Rows, and their classes.
SEEDS = range(3)


def points(model: tl.Model, inputs: tl.Array, targets: tl.Array) -> float:
    """Return the accuracy or R², in per cent."""
    outputs = model.predict(inputs)
    if targets.dtype.kind == "f":
        return float(100 - 100 * np.mean((outputs - targets) ** 2) / targets.var())
    return float(100 * np.mean(outputs.argmax(1) == targets))


def measure(loss: str) -> None:
    """Print the mean and the worst change over all models and seeds, anchored and not."""
    digits = load_digits()
    images, labels = (digits.images / 16).astype("float32"), digits.target
    ink = images[:, :4].sum((1, 2))[:, None]
    targets = (ink - ink.mean()) / ink.std() if loss == "mse" else labels
    old, new, held = images[1::2], (images + np.roll(images, 1, 2))[1::2] / 2, targets[1::2]
    models = []
    for body in BODIES.values():
        x = tl.Input("x", ("batch", 8, 8))
        models.append(tl.Model(x, L.Dense(1 if loss == "mse" else 10)(body(x)), backend="numpy"))
        trainer = tl.Trainer(models[-1], loss, tl.optimizers.Adam(0.003))
        trainer.fit((images[::2], targets[::2]), max_epochs=15)
    for count, classes in CASES:
        changes: dict[bool, list[tuple[float, float]]] = {True: [], False: []}
        for seed in SEEDS:
            random = np.random.default_rng(seed)
            pool = np.flatnonzero(np.isin(labels[1::2], random.permutation(10)[:classes]))
            given = np.isin(np.arange(len(new)), random.choice(pool, count, replace=False))
            tests = (old, held), (new[~given], held[~given])
            for model in models:
                for anchor, found in changes.items():
                    data = new[given], held[given]
                    tuned = tl.tasks.finetune(model, data, loss, anchor=anchor).model
                    on_old, on_new = (points(tuned, *t) - points(model, *t) for t in tests)
                    found.append((on_old, on_new))
        cells = [
            f"{column.mean():+.1f} ({column.min():+.1f})"
            for found in changes.values()
            for column in np.transpose(found)
        ]
        print(loss, count, classes, *cells, sep=" | ")


if __name__ == "__main__":
    print("loss | rows | classes | old | new | old, no anchor | new, no anchor")
    measure("cross_entropy")
    measure("mse")
