"""Every default of text training. Each field is also a flag of `tapeloom text train`."""

# ruff: noqa: RUF009 (`setting` returns an attrs field, not a shared default)

from typing import Unpack

import attrs

import tapeloom as tl
from tapeloom.extend import Strategy, registry
from tapeloom.internal import Picklable
from tapeloom_plugins.tasks.shared.options import Placement
from tapeloom_plugins.tasks.shared.settings import check_fields, setting
from tapeloom_plugins.tasks.shared.sizes import check_network_fits
from tapeloom_plugins.tasks.text.alphabet import Alphabet
from tapeloom_plugins.tasks.text.predictor import describe_text
from tapeloom_plugins.tasks.text.recur_alphabet import discover_for_recur


@attrs.frozen(kw_only=True)
class TextRecipe(Picklable):
    """Embedding → recurrent layers → Dense, trained by AdamW over parallel streams.

    The recipe can be stopped at any step. The rate never falls to zero, and the weights meant
    for use are an average over a window that grows with the run.
    """

    cell: str = setting("LSTM", "LSTM, GRU, RNN or a plugin's cell.")
    recur: bool = setting(
        False, "Use recur's cell and alphabet, so that the model exports as .net."
    )
    units: tl.Positive[int] = setting(256, "Units in each recurrent layer.")
    layers: tl.Positive[int] = setting(1, "Recurrent layers.")
    width: tl.Positive[int] = setting(32, "Width of the embedding.")
    dropout: tl.Fraction = setting(0.0, "Dropout after each recurrent layer.")
    streams: tl.Positive[int] = setting(32, "Parts of the text that train side by side.")
    interval: tl.Positive[int] = setting(16, "Characters of each stream in a step.")
    rate: tl.Positive[float] = setting(0.013, "Peak learning rate.")
    warm_up: tl.Positive[int] = setting(50, "Steps in which the rate rises to its peak.")
    decay_steps: tl.Positive[int] = setting(6000, "Steps in which it then falls to its floor.")
    rate_floor: tl.NonNegative[float] = setting(0.3, "That floor, as a share of the peak.")
    beta1: tl.Fraction = setting(0.6, "Decay of AdamW's mean gradient.")
    beta2: tl.Fraction = setting(0.99, "Decay of AdamW's mean squared gradient.")
    weight_decay: tl.NonNegative[float] = setting(0.05, "AdamW's weight decay.")
    clip_norm: tl.NonNegative[float] = setting(1.0, "Longest gradient; 0 for no clipping.")
    averaging: tl.Fraction = setting(0.08, "Share of the run that weights are averaged over.")
    lowercase: bool = setting(False, "Fold capitals.")
    collapse_space: bool = setting(False, "Make each run of white space one space.")
    max_symbols: tl.Positive[int] = setting(1024, "Largest alphabet; rarer characters are unseen.")
    validate_every: tl.Positive[int] = setting(600, "Most steps between validations.")
    steps: tl.Positive[int] = setting(2400, "Least length of a run that is given no limit.")
    epochs: tl.NonNegative[int] = setting(3, "Its least number of passes over the text.")
    patience: tl.Positive[int] = setting(4, "Validations with no gain that end such a run.")

    def __attrs_post_init__(self) -> None:
        check_fields(self, TextRecipe)
        if self.max_symbols < 2:
            raise tl.UsageError(f"max_symbols must be 2 or more, but got {self.max_symbols}.")
        self._cell()
        if self.recur and (self.layers > 1 or self.cell not in ("LSTM", "RecurCell")):
            raise tl.UsageError(
                f"A recur net is one layer of recur's own cell, but got cell={self.cell!r} and "
                f"layers={self.layers}. Leave out those, or recur."
            )

    @property
    def cell_name(self) -> str:
        """The cell that the model has."""
        return "RecurCell" if self.recur else self.cell

    def alphabet(self, text: str) -> Alphabet:
        """Return the alphabet of a new model of `text`."""
        discover = discover_for_recur if self.recur else Alphabet.discover
        rules = {"lowercase": self.lowercase, "collapse_space": self.collapse_space}
        return discover(text, limit=self.max_symbols, **rules)

    def _cell(self) -> tl.Cell:
        found = registry.find("layers", self.cell_name)
        if not issubclass(found, tl.Cell):
            raise tl.UsageError(f"{self.cell!r} is not a recurrent cell. Try LSTM or GRU.")
        return found(self.units)  # type: ignore[no-any-return]

    def model(self, alphabet: Alphabet, **options: Unpack[Placement]) -> tl.Model:
        """Return a new model. `options` are those of `tl.Model`."""
        fan_in = self.width + (2 * self.layers - 1) * self.units
        check_network_fits(
            f"units={self.units}, layers={self.layers} and width={self.width}",
            self._cell().gates * self.units * fan_in + len(alphabet) * (self.width + self.units),
            self.layers,
        )
        value: tl.Input | tl.Tensor
        if self.recur:  # An embedding would change the sum of the inputs, which the cell limits.
            source = value = tl.Input("x", ("batch", "time", len(alphabet)))
        else:
            source = tl.Input("ids", ("batch", "time"), "int64")
            value = tl.layers.Embedding(len(alphabet), self.width)(source, name="embedding")
        for index in range(self.layers):
            value = self._cell()(value, name=f"rnn{index}")
            if self.dropout:
                value = tl.layers.Dropout(self.dropout)(value, name=f"dropout{index}")
        model = tl.Model(source, tl.layers.Dense(len(alphabet))(value, name="head"), **options)
        model.metadata["text"] = describe_text(alphabet)
        return model

    def trainer(self, model: tl.Model, strategy: Strategy | str | None = None) -> tl.Trainer:
        """Return a trainer with the recipe's optimizer and schedule."""
        optimizer = tl.optimizers.AdamW(
            lr=self.rate, betas=(self.beta1, self.beta2), weight_decay=self.weight_decay
        )
        decay = tl.schedules.Linear(self.decay_steps, self.rate_floor)
        return tl.Trainer(
            model,
            "cross_entropy",
            optimizer,
            schedule=tl.schedules.WarmUp(self.warm_up, decay),
            clip_norm=self.clip_norm or None,
            strategy=strategy,
        )
