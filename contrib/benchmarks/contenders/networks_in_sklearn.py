"""An epoch of the untuned MLPs in scikit-learn."""

from collections.abc import Callable
from typing import Any

from sklearn.neural_network import MLPClassifier
from untuned_rows import RATE, Row


def prepare(row: Row, weights: Any, threads: int) -> Callable[[Any], Any]:
    """Return an epoch."""
    (data,) = row.batches()
    network = MLPClassifier(row.sizes[:-1], alpha=0, batch_size=row.batch, learning_rate_init=RATE)
    network.partial_fit(data["x"], data["y"], classes=range(row.classes))  # Makes its arrays.
    for at, (matrix, bias) in enumerate(zip(network.coefs_, network.intercepts_, strict=True)):
        matrix[...], bias[...] = weights[f"l{at}.weight"].T, weights[f"l{at}.bias"]
    return lambda batch: network.partial_fit(batch["x"], batch["y"]).loss_
