"""Data as `fit` takes it, in parts whose rows have the same shapes."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

import tapeloom as tl
from tapeloom.extend import Strategy, registry
from tapeloom.internal import (
    Binder,
    Buffers,
    Mode,
    Objective,
    Shard,
    Weights,
    as_batch,
    count_rows,
    digest,
    is_ragged,
)
from tapeloom_plugins.training.sources.parts import check_divisible, split


class Part(NamedTuple):
    """Rows that can run together: their numbers in the data, and the objective's inputs."""

    numbers: tl.Array
    arrays: Sequence[tl.Array | None]


def read_parts(objective: Objective, data: object, seed: int, *, each: bool) -> list[Part]:
    """Return all the rows of arrays, of lists of sequences, or of one epoch of a source."""
    is_source = isinstance(data, tl.Source)
    batches = data.batches(0, np.random.default_rng(seed)) if is_source else [data]  # type: ignore[attr-defined]
    parts, done = list[Part](), 0
    for batch in map(as_batch, batches):
        if batch.reset is not None:
            raise tl.UsageError(
                "Estimation takes whole sequences, but this data carries state from batch to "
                "batch. Give the sequences as arrays or lists."
            )
        alone = Strategy()
        shards = split(objective, batch, alone) if is_ragged(batch) else []
        if shards:  # They are numbered as in the batch's arrays, of which it may use only some.
            ranks = np.concatenate([shard.numbers for shard in shards]).argsort().argsort()
        else:
            shards = [objective.shard(batch, alone)]
            ranks = np.arange(count_rows(shards[0].arrays, objective.axes))
        edges = np.cumsum([len(shard.numbers) for shard in shards[:-1]], dtype=int)
        for numbers, shard in zip(np.split(ranks + done, edges), shards, strict=True):
            # A source may fill the same arrays again.
            copied = [a.copy() if is_source and a is not None else a for a in shard.arrays]
            parts.append(Part(numbers, copied))
        done += len(ranks)
    if not parts:
        raise tl.UsageError("The data gave no batches.")
    if len(parts) > 1 and not each:
        check_divisible(objective, Shard(list(parts[0].arrays)))
    _check_weights(objective, parts)
    return parts


def _check_weights(objective: Objective, parts: Sequence[Part]) -> None:
    for name in objective.losses:
        at = objective.target_position(name)
        weightings = (array for part in parts for array in part.arrays[at + 1 : at + 3])
        if not all(array is None or (array >= 0).all() for array in weightings):
            raise tl.UsageError(
                f"The loss of {name} expects weights and masks of 0 or more, but got less or NaN."
            )


def identifiers(objective: Objective, parts: Sequence[Part]) -> str:
    """Return a hash of the data that may be lengths, ids or labels, or "" if there is none."""
    has_labels = any(loss.logits == "softmax" for loss in objective.losses.values())
    arrays = [x for part in parts for x in part.arrays if x is not None]
    chosen = [x for x in arrays if has_labels or x.dtype.kind in "iu"]
    return digest(chosen) if chosen else ""


def check_values(objective: Objective, parts: Sequence[Part], weights: Weights) -> None:
    """Run layers' own checks of lengths, ids and labels, which a traced expression leaves out."""
    graph, backend = objective.loss_graph, registry.find("backends", "numpy")()
    binder = Binder(graph, Buffers.of(weights), backend, Mode(scored=objective.scored))
    for part in parts if not graph.one_at_a_time else ():
        binding = binder.bind(part.arrays)
        binding.load(part.arrays, padded=True)
        binding.run()
