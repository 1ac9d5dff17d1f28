"""Checks on initializers, metrics and sources."""

import itertools
from collections.abc import Iterable
from typing import Any

import attrs
import numpy as np

import tapeloom as tl
from tapeloom_plugins.tools.conformance.comparing import ROUNDING, require, require_alike
from tapeloom_plugins.tools.conformance.example import Example, draw, fresh
from tapeloom_plugins.tools.conformance.surroundings import temporary_folder

_MOST_BATCHES = 20


def sampling(example: Example) -> None:
    """An initializer gives finite values of the shape asked for, from its generator alone."""
    for shape in example.inputs or [(4, 6), (4, 3, 2, 2)]:
        first, second = (
            example.component.sample(np.random.default_rng(0), shape) for _ in range(2)
        )
        require(np.shape(first) == shape, f"Asked for shape {shape}, it gives {np.shape(first)}.")
        require(np.isfinite(first).all(), f"Its values for shape {shape} are not finite.")
        require_alike(second, first, "With the same seed, {}. Use only the generator handed over.")


def measuring(example: Example) -> None:
    """A metric reads its arrays, and gives each row a value that the other rows do not affect."""
    metric, random = example.component, np.random.default_rng(0)
    arrays = [draw(given, {"batch": 7, "time": 5}, random) for given in example.inputs]
    copies = [array.copy() for array in arrays]
    values = np.asarray(metric.measure(np, *copies))
    require_alike(copies, arrays, "measure writes to the prediction [0] or target [1]: {}.")
    require(values.shape[:1] == (7,), f"For 7 rows, measure gives shape {values.shape}.")
    part = np.asarray(metric.measure(np, *(array[:2] for array in copies)))
    require_alike(part, values[:2], "In a smaller batch, {}.", ROUNDING)
    mean: object = float(values.mean())
    if shape := metric.bins(arrays[0].shape):
        mean = np.bincount(values.ravel(), minlength=np.prod(shape)).reshape(shape) / values.size
    figure = metric.finish(mean)
    require(np.isfinite(figure), f"finish gives {figure!r}.")


def batching(example: Example) -> None:
    """A source's batches follow from the epoch and generator, so that a run can resume."""
    with temporary_folder() as folder:
        used, new = fresh(example, folder), fresh(example, folder)
        require(used.identity() is not None, "identity gives None, so a run cannot be saved.")
        _listed(used.batches(0, np.random.default_rng(0)))
        require_alike(used.identity(), new.identity(), "In its identity after an epoch, {}.")
        expected = _listed(used.batches(1, np.random.default_rng(1)))
        require(expected, "It gives no batches.")
        for start in (0, len(expected) // 2):
            require_alike(
                _listed(new.resume(1, np.random.default_rng(1), start))[: len(expected) - start],
                expected[start:],
                f"Resumed at batch {start} of epoch 1, {{}}. Depend only on the arguments.",
            )


def _listed(batches: Iterable[object]) -> list[object]:
    def plain(batch: object) -> Any:
        fields = attrs.asdict(batch, recurse=False) if isinstance(batch, tl.Batch) else batch
        return _settled(fields)

    return [plain(batch) for batch in itertools.islice(batches, _MOST_BATCHES)]


def _settled(value: object) -> object:
    """Copy a batch's arrays, which a source may reuse, and replace any NaN in the padding."""
    if isinstance(value, dict):
        return {key: _settled(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_settled(item) for item in value]
    return np.nan_to_num(value) if isinstance(value, np.ndarray) else value
