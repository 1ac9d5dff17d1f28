"""Carrying on in the middle of an epoch, without losing a batch of a source that is live."""

import itertools
from collections.abc import Iterator, Mapping

import attrs
import numpy as np

import tapeloom as tl
from tapeloom.internal import Progress, as_batch, digest
from tapeloom_plugins.training.sources.arrays import Epoch

_ORDER = 1  # Sets the stream of random numbers for data order apart from the layers'.


@attrs.define(eq=False)
class Cursor:
    """The rest of an epoch. A trainer keeps it from one `fit` to the next.

    Attributes:
        source: What the batches come from.
        batches: Those that have not been drawn.
        place: The count of epochs, and the position in this one, at which `fit` stopped.
        drawn: A batch that has been drawn and not trained on.
    """

    source: tl.Source
    batches: Iterator[tl.Batch]
    place: tuple[int, int] | None = None
    drawn: tl.Batch | None = None

    def __iter__(self) -> Iterator[tl.Batch]:
        drawn, self.drawn, self.place = self.drawn, None, None
        return self.batches if drawn is None else itertools.chain([drawn], self.batches)


def open_epoch(source: tl.Source, progress: Progress, seed: int, *, shared: bool) -> Cursor:
    """Return an epoch from the run's position.

    The batches before that are skipped only if the source gives them again, which its first one
    shows. Otherwise it is live, or other data, and the epoch starts again from what it gives now.

    Args:
        source: The training data.
        progress: The run's. Its `position` and `first_batch` are brought up to date.
        seed: The model's.
        shared: Whether several ranks share the run. Each may then see other parts of a batch.
    """
    epoch = progress.epochs
    random = np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(_ORDER, epoch)))
    if shared or seeks(source):
        progress.first_batch = None
        given = source.resume(epoch, random, progress.position)
        return Cursor(source, given if isinstance(given, Epoch) else map(as_batch, given))
    batches = map(as_batch, source.batches(epoch, random))
    if (first := next(batches, None)) is None:
        return Cursor(source, batches)
    if progress.first_batch not in (found := _batch_hash(first), None):
        progress.position = 0
    progress.first_batch = found
    rest = itertools.islice(itertools.chain([first], batches), progress.position, None)
    return Cursor(source, rest)


def seeks(source: tl.Source) -> bool:
    """Whether a source has a way of its own to start in the middle of an epoch."""
    return type(source).resume is not tl.Source.resume


def _batch_hash(batch: tl.Batch) -> str:
    """Go by the targets, unless all are equal, as inputs may have noise that is not seeded."""
    if batch.rows is not None:
        return digest(_arrays(batch.rows))
    varied = [each for each in _arrays(batch.targets) if each.size and (each != each.flat[0]).any()]
    return digest(varied or _arrays([batch.inputs, batch.targets]))


def _arrays(data: object) -> Iterator[tl.Array]:
    """Yield the NumPy arrays and numbers in a batch's fields."""
    if isinstance(data, Mapping):
        data = list(data.values())
    elif isinstance(data, np.ndarray) and data.dtype.hasobject:
        data = data.ravel().tolist()
    if isinstance(data, list | tuple):
        for part in data:
            yield from _arrays(part)
    elif isinstance(data, np.ndarray | np.generic | int | float):
        yield np.atleast_1d(data)
