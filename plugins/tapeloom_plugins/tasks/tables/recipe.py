"""Every default of table training. Each field is also a flag of `tapeloom table train`."""

# ruff: noqa: RUF009 (`setting` returns an attrs field, not a shared default)

from typing import Any

import attrs

import tapeloom as tl
from tapeloom.extend import Picklable, Strategy
from tapeloom_plugins.tasks.shared.settings import check_fields, setting
from tapeloom_plugins.tasks.shared.sizes import check_network_fits


@attrs.frozen(kw_only=True)
class TableRecipe(Picklable):
    """Dense layers trained by AdamW at a constant rate, with averaged weights for use."""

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

    def __attrs_post_init__(self) -> None:
        check_fields(self, TableRecipe)
        if self.hold_out == 1:
            raise tl.UsageError("hold_out=1 would leave no rows to train on. Give 0, 2 or more.")
        tl.Activation.resolve(self.activation)

    def trainer(
        self, inputs: int, classes: int, strategy: Strategy | str | None = None, **options: Any
    ) -> tl.Trainer:
        """Return a trainer of a new model; with no `classes`, for regression.

        `options` are those of `tl.Model`.
        """
        hidden = (inputs + (self.layers - 1) * self.units) * self.units if self.layers else 0
        check_network_fits(f"units={self.units} and layers={self.layers}", hidden, self.layers)
        features = tl.Input("features", ("batch", inputs))
        value: Any = features
        for index in range(self.layers):
            value = tl.layers.Dense(self.units, self.activation)(value, name=f"hidden{index}")
            if self.dropout:
                value = tl.layers.Dropout(self.dropout)(value, name=f"dropout{index}")
        outputs = tl.layers.Dense(classes or 1)(value, name="head")
        return tl.Trainer(
            tl.Model(features, outputs, **options),
            "cross_entropy" if classes else "mse",
            tl.optimizers.AdamW(lr=self.rate, weight_decay=self.weight_decay),
            strategy=strategy,
        )
