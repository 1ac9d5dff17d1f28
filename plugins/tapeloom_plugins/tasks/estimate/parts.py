"""Data as `fit` takes it, in parts whose rows have the same shapes."""

from typing import NamedTuple

import numpy as np

import tapeloom as tl
from tapeloom.extend import Strategy
from tapeloom.internal import Objective, as_batch, count_rows, is_ragged
from tapeloom_plugins.training.sources.parts import split


class Part(NamedTuple):
    """Rows that can run together: their numbers in the data, and the objective's inputs."""

    numbers: tl.Array
    arrays: dict[str, tl.Array | None]


def read_parts(objective: Objective, data: object, seed: int) -> list[Part]:
    """Return all the rows of arrays, of lists of sequences, or of one epoch of a source."""
    batches = data.batches(0, np.random.default_rng(seed)) if isinstance(data, tl.Source) else None
    names, parts, done = [source.name for source in objective.graph.inputs], list[Part](), 0
    for batch in map(as_batch, [data] if batches is None else batches):
        if batch.reset is not None:
            raise tl.UsageError(
                "Estimation takes whole sequences, but this data carries state from batch to "
                "batch. Give the sequences as arrays or lists."
            )
        if is_ragged(batch):
            shards = split(objective, batch, Strategy())
        else:
            shards = [objective.shard(batch, Strategy())]
            shards[0].numbers = np.arange(count_rows(shards[0].arrays, objective.axes))  # type: ignore[assignment]
        # A batch may use only some of the rows of its arrays.
        ranks = iter(np.concatenate([shard.numbers for shard in shards]).argsort().argsort() + done)
        for shard in shards:  # A source may fill the same arrays again.
            arrays = (x if x is None or batches is None else x.copy() for x in shard.arrays)
            numbers = np.fromiter(ranks, int, len(shard.numbers))
            parts.append(Part(numbers, dict(zip(names, arrays, strict=True))))
            done += len(numbers)
    if not parts:
        raise tl.UsageError("The data gave no batches.")
    for node, _, weightings in objective.scored:
        given = (part.arrays[name] for part in parts for name in weightings)
        if not all(array is None or (array >= 0).all() for array in given):
            raise tl.UsageError(
                f"The {node} expects weights and masks of 0 or more, but got less or NaN."
            )
    return parts
