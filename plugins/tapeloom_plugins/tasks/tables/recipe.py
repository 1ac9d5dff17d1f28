"""Every default of table training. Each field is also a flag of `tapeloom table train`."""

# ruff: noqa: RUF009 (`setting` returns an attrs field, not a shared default)

from typing import Unpack

import attrs

import tapeloom as tl
from tapeloom.extend import Strategy
from tapeloom.internal import Picklable
from tapeloom_plugins.tasks.shared.options import Placement
from tapeloom_plugins.tasks.shared.settings import check_fields, setting
from tapeloom_plugins.tasks.tables.features import Features
from tapeloom_plugins.tasks.tables.network import new_trainer


@attrs.frozen(kw_only=True)
class TableRecipe(Picklable):
    """Small dense networks trained by AdamW at a constant rate, with averaged weights for use."""

    units: tl.Positive[int] = setting(64, "Units in each hidden layer.")
    layers: tl.NonNegative[int] = setting(2, "Hidden layers; 0 for a linear model.")
    activation: str = setting("relu", "The hidden layers' activation.")
    dropout: tl.Fraction = setting(0.0, "Dropout after each hidden layer.")
    bins: tl.NonNegative[int] = setting(16, "Most quantile intervals that a number is cut into.")
    batch_size: tl.Positive[int] = setting(128, "Rows in a step.")
    rate: tl.Positive[float] = setting(0.003, "Learning rate.")
    weight_decay: tl.NonNegative[float] = setting(0.1, "AdamW's weight decay.")
    averaging: tl.Fraction = setting(0.2, "Share of the run that weights are averaged over.")
    hold_out: tl.NonNegative[int] = setting(10, "Validate on one row in this many; 0 for none.")
    rounds: tl.Positive[int] = setting(200, "Most rounds; each is an epoch, or 25 steps if more.")
    patience: tl.Positive[int] = setting(16, "Rounds with no gain that end the run.")
    members: tl.Positive[int] = setting(2, "Networks whose outputs are averaged.")
    refit: tl.NonNegative[float] = setting(0.25, "Final steps on all rows, as a share; 0 for none.")

    def __attrs_post_init__(self) -> None:
        check_fields(self, TableRecipe)
        if self.hold_out == 1:
            raise tl.UsageError("hold_out=1 would leave no rows to train on. Give 0, 2 or more.")
        tl.Activation.resolve(self.activation)

    def trainer(
        self,
        inputs: int,
        classes: int,
        strategy: Strategy | str | None = None,
        **options: Unpack[Placement],
    ) -> tl.Trainer:
        """Return a trainer of one new network; with no `classes`, for regression.

        `options` are those of `tl.Model`. If a subclass overrides this, its network trains
        alone, with no calibration.
        """
        return new_trainer(self, inputs, classes, strategy, **options)


def ensemble_trainer(
    recipe: TableRecipe,
    features: Features,
    classes: int,
    strategy: Strategy | str | None = None,
    **options: Unpack[Placement],
) -> tl.Trainer:
    """Return a trainer of all the recipe's members, or the one that a subclass makes itself."""
    if has_own_trainer(recipe):
        return recipe.trainer(features.width, classes, strategy, **options)
    shape = recipe.members, features.intervals
    return new_trainer(recipe, features.width, classes, strategy, *shape, **options)


def has_own_trainer(recipe: TableRecipe) -> bool:
    """Whether a subclass builds the network, whose layers are then unknown."""
    return type(recipe).trainer is not TableRecipe.trainer
