"""What an estimator holds once fitted: a trainer with its scalers, which can be pickled."""

import copy
from typing import Any, Unpack

import attrs
import numpy as np

import tapeloom as tl
from tapeloom.extend import take_snapshot
from tapeloom_plugins.tasks.shared.averaging import average_weights
from tapeloom_plugins.tasks.shared.options import Placement
from tapeloom_plugins.tasks.tables import fitting, training
from tapeloom_plugins.tasks.tables.features import Features, mean_and_scale
from tapeloom_plugins.tasks.tables.recipe import TableRecipe, ensemble_trainer
from tapeloom_plugins.training.monitoring import copied

_RECORDS = {"_recipe": TableRecipe, "_features": Features}


def merged(values: tl.Array, targets: tl.Array, weights: tl.Array) -> training.Examples:
    """Return each distinct row once, in a fixed order, with its total weight.

    So a weight of 2 is exactly a repeated row, and a weight of 0 exactly an absent one.
    """
    kept = np.flatnonzero(weights)
    keys = training.row_keys(np.column_stack([values[kept], targets[kept]]))
    _, firsts, groups = np.unique(keys, return_index=True, return_inverse=True)
    totals = np.bincount(groups, weights[kept])
    return training.Examples(values[kept[firsts]], targets[kept[firsts]], totals / totals.mean())


class Learner:
    """A new network with its trainer, and scalers that are fitted on `rows`.

    `options` are those of `tl.Model`.
    """

    def __init__(
        self,
        recipe: TableRecipe,
        rows: training.Examples,
        classes: int,
        **options: Unpack[Placement],
    ) -> None:
        self._recipe, self._classes, self._options = recipe, classes, options
        self._features = Features.fit(rows.values, [0] * rows.values.shape[1], recipe.bins)
        self._mean, self._scale = (0.0, 1.0) if classes else mean_and_scale(rows.targets)
        self.trainer = self._new_trainer()
        self._publish()

    def fit(self, rows: training.Examples) -> None:
        """Train with some rows held out, and then refit on all."""
        trainer, rows = self.trainer, self._scaled(rows)
        held = training.held_out(rows.targets, self._recipe.hold_out, trainer.model.seed)
        data = self._batches(rows[~held], rows[held] if held.any() else None)
        fitting.fit(trainer, data, self._new_trainer)
        # `partial_fit` carries on from the weights for use.
        chosen = trainer.best_model().parameters
        for name, array in chosen.items():
            trainer.model.parameters[name] = array
        trainer.kept = {"average": copied(chosen)}
        self._publish()

    def partial_fit(self, rows: training.Examples) -> None:
        """Train on each row once."""
        trainer = self.trainer
        random = np.random.default_rng([trainer.model.seed, trainer.progress.steps])
        for batch in self._batches(self._scaled(rows)).batches(0, random):
            trainer.step(batch)
            average_weights(trainer, self._recipe.averaging)
        self._publish()

    def predict(self, values: tl.Array) -> tl.Array:
        """Return logits, or numbers in the target's units, of shape (rows, outputs)."""
        return self._features.predict(self._model, values) * self._scale + self._mean

    def __getstate__(self) -> dict[str, object]:
        snapshot = copy.deepcopy(take_snapshot(self.trainer))
        # A search's workers have other thread counts, which is no cause for a warning.
        snapshot["trainer"]["environment"] = {}
        plain = {name: attrs.asdict(getattr(self, name), recurse=False) for name in _RECORDS}
        return vars(self) | plain | {"trainer": snapshot, "_model": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        for name, record in _RECORDS.items():
            if isinstance(state[name], dict):
                setattr(self, name, record(**state[name]))
        if "head.weight" in state["trainer"]["parameters"]:  # A single network.
            self._recipe = attrs.evolve(self._recipe, members=1)
        self.trainer = self._new_trainer()
        self.trainer.restore(state["trainer"])
        self._publish()

    def _new_trainer(self) -> tl.Trainer:
        return ensemble_trainer(self._recipe, self._features, self._classes, **self._options)

    def _batches(
        self, rows: training.Examples, held: training.Examples | None = None
    ) -> training.Batches:
        losses = tuple(self.trainer.losses)
        return training.Batches(self._features, self._recipe, rows, held, losses)

    def _scaled(self, rows: training.Examples) -> training.Examples:
        if self._classes:
            return rows
        targets = ((rows.targets - self._mean) / self._scale).astype(np.float32)
        return training.Examples(rows.values, targets, rows.weights)

    def _publish(self) -> None:
        # In float32, a row's prediction would vary in the last digits with the rows around it.
        self._model = self.trainer.best_model().clone(dtype="float64", backend="numpy")
