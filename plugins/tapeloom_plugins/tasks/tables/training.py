"""Training on rows of values: batches, averaged weights and their validation."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import attrs
import numpy as np

import tapeloom as tl
from tapeloom.extend import Picklable, fingerprint
from tapeloom_plugins.tasks.shared.averaging import average_weights, averaged_weights
from tapeloom_plugins.tasks.tables.features import Features
from tapeloom_plugins.tasks.tables.recipe import TableRecipe
from tapeloom_plugins.training.monitoring import ScoreKeeper, copied

_FEWEST_HELD_OUT = 5
_SHORTEST_ROUND = 25
_SMALLEST_GAIN = 1e-5  # Without it, a loss that creeps towards 0 would never end a run.


@attrs.frozen(eq=False)
class Examples(Picklable):
    """Rows to train or validate on.

    `values` are as `Features` takes them. `targets` are class ids or standardised numbers, of shape
    (rows,), and `weights` optionally weigh each row's loss.
    """

    values: tl.Array
    targets: tl.Array
    weights: tl.Array | None = None

    def __len__(self) -> int:
        return len(self.targets)

    def __getitem__(self, rows: Any) -> "Examples":
        weights = None if self.weights is None else self.weights[rows]
        return Examples(self.values[rows], self.targets[rows], weights)

    def batch(self, features: Features) -> tl.Batch:
        """Return all the rows as one step's data."""
        return tl.Batch(features.encode(self.values), self.targets, self.weights)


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


def log_softmax(logits: tl.Array) -> tl.Array:
    """Return each row's log probabilities."""
    shifted = logits - logits.max(axis=1, keepdims=True)
    result: tl.Array = shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))
    return result


@attrs.frozen(eq=False)
class Batches(tl.Source):
    """The source of training batches: shuffled rows, encoded as they are drawn.

    Its identity includes the validation rows and the averaging, so that a run does not resume
    unnoticed with other ones.
    """

    features: Features
    recipe: TableRecipe
    training: Examples
    validation: Examples | None = None

    @property
    def round(self) -> int:
        """The steps in a round, which is the stretch of training between two validations."""
        return max(math.ceil(len(self.training) / self.recipe.batch_size), _SHORTEST_ROUND)

    def batches(self, epoch: int, random: np.random.Generator) -> Iterator[tl.Batch]:
        return self.resume(epoch, random, 0)

    def resume(self, epoch: int, random: np.random.Generator, start: int) -> Iterator[tl.Batch]:
        # Even parts, because a last batch of two or three rows would jolt the weights.
        count = len(self.training)
        parts = np.array_split(random.permutation(count), math.ceil(count / self.recipe.batch_size))
        return (self.training[rows].batch(self.features) for rows in parts[start:])

    def identity(self) -> dict[str, Any]:
        return {
            "rows": fingerprint(attrs.asdict(self.training, recurse=False)),
            "validation_rows": self.validation
            and fingerprint(attrs.asdict(self.validation, recurse=False)),
            "batch_size": self.recipe.batch_size,
            "averaging": self.recipe.averaging,
        }


@attrs.define
class Validation(ScoreKeeper):
    """Average the weights, score them after each round, and keep the best.

    Attributes:
        stops: Whether the recipe's `rounds` and `patience` end the run.
        on_best: Called with the outputs on the validation rows whenever new weights are the best.
    """

    data: Batches
    stops: bool
    on_best: Callable[[tl.Array], None] | None = None
    best_step: int = attrs.field(default=0, init=False)
    _rounds: int = attrs.field(default=0, init=False)
    _scored: tl.Model = attrs.field(init=False)

    def state(self) -> dict[str, Any]:
        return {"lowest": self._score, "rounds": self._rounds, "waited": self._waited}

    def restore(self, state: dict[str, Any]) -> None:
        self._score, self._rounds, self._waited = state["lowest"], state["rounds"], state["waited"]

    def on_start(self, trainer: tl.Trainer) -> None:
        self._scored = trainer.model.clone()

    def on_step(self, trainer: tl.Trainer, loss: float) -> None:
        average_weights(trainer, self.data.recipe.averaging)

    def on_record(self, trainer: tl.Trainer, record: dict[str, float]) -> None:
        self._rounds += 1
        if (rows := self.data.validation) is None:
            self._waited += 1  # No round can show a gain, so the run lasts `patience` rounds.
            return
        weights = averaged_weights(trainer)
        outputs = self._outputs(weights, rows)
        if rows.targets.dtype.kind == "i":
            losses = -log_softmax(outputs)[np.arange(len(rows)), rows.targets]
            right = outputs.argmax(axis=1) == rows.targets
            record["validation_accuracy"] = float(np.average(right, weights=rows.weights))
        else:
            losses = (outputs[:, 0] - rows.targets) ** 2
        record["validation_loss"] = loss = float(np.average(losses, weights=rows.weights))
        if self._observe(loss, _SMALLEST_GAIN):
            self.best_step = trainer.progress.steps
            trainer.kept["best"] = copied(weights)
            if self.on_best:
                self.on_best(outputs)

    def on_end(self, trainer: tl.Trainer) -> None:
        if self.on_best and self.data.validation is not None and "best" not in trainer.kept:
            self.on_best(self._outputs(trainer.best_model().parameters, self.data.validation))

    def should_stop(self, trainer: tl.Trainer) -> bool:
        recipe = self.data.recipe
        return self.stops and (
            self._out_of_patience(recipe.patience) or self._rounds >= recipe.rounds
        )

    def _outputs(self, weights: Any, rows: Examples) -> tl.Array:
        for name, array in weights.items():
            self._scored.parameters[name] = array
        return self.data.features.predict(self._scored, rows.values)


def fit(
    trainer: tl.Trainer,
    data: Batches,
    *,
    on_best: Callable[[tl.Array], None] | None = None,
    callbacks: Sequence[tl.Callback] = (),
    **options: Any,
) -> int:
    """Train, and return the step of this call's best round. `options` are `Trainer.fit`'s.

    A total of steps or epochs takes the place of the recipe's `rounds` and `patience`.
    """
    stops = options.get("max_steps") is None and options.get("max_epochs") is None
    validation = Validation(data, stops, on_best)
    if options.get("checkpoints") is not None and options.get("save_every") is None:
        options["save_every"] = data.round
    trainer.fit(data, validate_every=data.round, callbacks=[validation, *callbacks], **options)
    return validation.best_step
