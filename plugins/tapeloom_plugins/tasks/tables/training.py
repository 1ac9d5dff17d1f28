"""The rows that a run trains and validates on, and their batches."""

import functools
import math
from collections.abc import Iterable, Iterator

import attrs
import numpy as np

import tapeloom as tl
from tapeloom.extend import fingerprint
from tapeloom_plugins.tasks.tables.features import Features
from tapeloom_plugins.tasks.tables.recipe import TableRecipe

_FEWEST_HELD_OUT = 5
_SHORTEST_ROUND = 25
_MOST_INPUTS_KEPT = 2**23  # 32 MB. Encoding a batch can take as long as training on it.


@attrs.frozen(eq=False)
class Examples:
    """Rows to train or validate on.

    `values` are as `Features` takes them. `targets` are class ids or standardised numbers, of shape
    (rows,), and `weights` optionally weigh each row's loss.
    """

    values: tl.Array
    targets: tl.Array
    weights: tl.Array | None = None

    def __len__(self) -> int:
        return len(self.targets)

    def __getitem__(self, rows: tl.Array) -> "Examples":
        weights = None if self.weights is None else self.weights[rows]
        return Examples(self.values[rows], self.targets[rows], weights)


def first_copies(values: tl.Array, targets: tl.Array) -> tl.Array:
    """Return for each row the index of the first that it is a copy of, which may be its own.

    Rows with equal inputs and other classes count as copies too, since a model that had seen one
    would be sure to get the other wrong. Where the inputs allow so few different rows that each
    must come up ten times, repeats are how the data is, and no row counts as a copy.
    """
    possible = sum(math.log(len(np.unique(column))) for column in values.T)
    if possible <= math.log(len(values) / 10):
        return np.arange(len(values))
    _, firsts, groups = np.unique(
        row_keys(values if targets.dtype.kind == "i" else np.column_stack([values, targets])),
        return_index=True,
        return_inverse=True,
    )
    return firsts[groups]


def row_keys(rows: tl.Array) -> tl.Array:
    """Return each row's bytes, which are the same for equal rows, also with -0.0 or any NaN."""
    rows = np.ascontiguousarray(np.where(np.isnan(rows), np.nan, rows + 0.0))
    return rows.view(f"V{rows[0].nbytes}")[:, 0]


def held_out_with_copies(targets: tl.Array, firsts: tl.Array, one_in: int, seed: int) -> tl.Array:
    """Like `held_out`, where each row goes with the one that `firsts` names.

    A row whose copies are over a twentieth of the table always trains.
    """
    originals, places, counts = np.unique(firsts, return_inverse=True, return_counts=True)
    marks = held_out(targets[originals], one_in, seed) & (counts <= max(len(firsts) / 20, 1))
    return marks[places]


def held_out(targets: tl.Array, one_in: int, seed: int) -> tl.Array:
    """Return a mask of the rows to validate on: one at random in every `one_in` of each class.

    If that would give fewer than five, no row is held out.

    A class's first row always trains, and appending rows never moves a row to the other side.
    """
    marks = np.zeros(len(targets), bool)
    if not one_in:
        return marks
    one_in = min(one_in, 2**53)  # Larger would hold out no fewer, and overflow.
    groups = targets if targets.dtype.kind == "i" else np.zeros(len(targets), np.int64)
    members = np.split(np.argsort(groups, kind="stable"), np.bincount(groups).cumsum()[:-1])
    for group, rows in enumerate(members):
        starts = np.arange(0, len(rows), one_in)
        draws = np.random.default_rng([seed, group]).random(len(starts))
        chosen = np.maximum(starts + (draws * one_in).astype(np.int64), 1)
        marks[rows[chosen[chosen < len(rows)]]] = True
    return marks if marks.sum() >= _FEWEST_HELD_OUT else np.zeros_like(marks)


@attrs.frozen(eq=False)
class Batches(tl.Source):
    """The source of training batches: shuffled rows, encoded as they are drawn if they are many.

    Its identity includes the validation rows and the averaging, so that a run does not resume
    unnoticed with other ones.

    Attributes:
        losses: The names of the trainer's losses, each of which is given the targets.
    """

    features: Features
    recipe: TableRecipe
    training: Examples
    validation: Examples | None = None
    losses: tuple[str, ...] = ("head",)

    @property
    def epoch(self) -> int:
        """The steps in an epoch."""
        return math.ceil(len(self.training) / self.recipe.batch_size)

    @property
    def round(self) -> int:
        """The steps in a round, which is the stretch of training between two validations."""
        return max(self.epoch, _SHORTEST_ROUND)

    def with_all_rows(self) -> "Batches":
        """Return a source that trains on the validation rows too."""
        assert self.validation is not None
        parts = (attrs.astuple(rows, recurse=False) for rows in (self.training, self.validation))
        joined = (np.concatenate(pair) for pair in zip(*parts, strict=True) if pair[0] is not None)
        return attrs.evolve(self, training=Examples(*joined), validation=None)

    def batches(self, epoch: int, random: np.random.Generator) -> Iterator[tl.Batch]:
        return self.resume(epoch, random, 0)

    def resume(self, epoch: int, random: np.random.Generator, start: int) -> Iterator[tl.Batch]:
        # Even parts, because a last batch of two or three rows would jolt the weights.
        parts = np.array_split(random.permutation(len(self.training)), self.epoch)
        return map(self._batch, parts[start:])

    def identity(self) -> dict[str, object]:
        return {
            "rows": fingerprint(attrs.asdict(self.training, recurse=False)),
            "validation_rows": self.validation
            and fingerprint(attrs.asdict(self.validation, recurse=False)),
            "batch_size": self.recipe.batch_size,
            "averaging": self.recipe.averaging,
        }

    def validation_inputs(self) -> Iterable[tl.Array]:
        """Return the inputs of the validation rows, in parts."""
        assert self.validation is not None
        return self._validation_inputs or self.features.chunks(self.validation.values)

    @functools.cached_property
    def _training_inputs(self) -> tl.Array | None:
        parts = self._encoded_if_few(self.training)
        return np.concatenate(parts) if parts else None

    @functools.cached_property
    def _validation_inputs(self) -> list[tl.Array]:
        return self._encoded_if_few(self.validation) if self.validation else []

    def _encoded_if_few(self, rows: Examples) -> list[tl.Array]:
        are_few = len(rows) * self.features.width <= _MOST_INPUTS_KEPT
        return list(self.features.chunks(rows.values)) if are_few else []

    def _batch(self, indices: tl.Array) -> tl.Batch:
        rows, kept = self.training, self._training_inputs
        return tl.Batch(
            self.features.encode(rows.values[indices]) if kept is None else kept[indices],
            dict.fromkeys(self.losses, rows.targets[indices]),
            None if rows.weights is None else rows.weights[indices],
        )
