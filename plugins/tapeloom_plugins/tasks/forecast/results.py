"""What a forecaster hands back."""

import html

import attrs
import numpy as np

import tapeloom as tl
from tapeloom.internal import Picklable
from tapeloom_plugins.display.tables import as_figures

LABELS = {
    "model": "model",
    "network": "  its network",
    "ridge": "  its ridge",
    "last_value": "last value",
    "seasonal": "seasonal",
    "last_day": "last day",
    "last_week": "last week",
    "last_year": "last year",
}
_BASELINES = list(LABELS)[3:]


@attrs.frozen
class Errors(Picklable):
    """Errors in the original units, of `model`, `network`, `ridge`, `last_value` and `seasonal`.

    Where they are longer than the season, `last_day`, `last_week` or `last_year` follow.

    Attributes:
        mae: Mean absolute errors.
        rmse: Root mean squared errors.
        mase: With several series, the mean of their mean absolute scaled errors. A series' error
            is divided by its mean change over a season, so each counts alike. One that never
            changed is left out.
        worst: The series on which the model's MASE is highest, with that figure.
    """

    mae: dict[str, float]
    rmse: dict[str, float]
    mase: dict[str, float] = attrs.field(factory=dict, kw_only=True)
    worst: dict[str, float] = attrs.field(factory=dict, kw_only=True)

    @property
    def deciding(self) -> dict[str, float]:
        """The figures by which forecasts are compared: MASE if there is one, or else MAE."""
        return self.mase or self.mae

    @property
    def loses_to(self) -> list[str]:
        """The baselines with a lower error than the model."""
        return [
            name for name in _BASELINES if self.deciding.get(name, np.inf) < self.deciding["model"]
        ]

    @property
    def verdict(self) -> str:
        """One sentence on the model against the baselines."""
        if self.loses_to:
            labels = LABELS | {"seasonal": "last season"}
            better = " and ".join(f"the {labels[name]}" for name in self.loses_to)
            return f"The model loses to a baseline: repeating {better} has a lower error."
        own, best = (
            self.deciding["model"],
            min(self.deciding.get(name, np.inf) for name in _BASELINES),
        )
        if np.isnan(own):
            return "There are too few values to measure errors on."
        if best == own:
            return "The model is no better than a baseline."
        return f"The model's error is {1 - own / best:.0%} below the best baseline's."

    @property
    def summary(self) -> str:
        """The verdict, and the worst series if there are several."""
        worst = ", ".join(f"{name!r} ({figure:.3g})" for name, figure in self.worst.items())
        return self.verdict + (f"\nThe worst series by MASE: {worst}." if worst else "")

    def cells(self) -> list[list[str]]:
        """Return the table, heading first."""
        columns = {"MAE": self.mae, "RMSE": self.rmse} | ({"MASE": self.mase} if self.mase else {})
        rows = [
            [LABELS[name], *(f"{column[name]:.4g}" for column in columns.values())]
            for name in self.mae
        ]
        return [["forecast", *columns], *rows]

    def as_dict(self) -> dict[str, object]:
        """Return plain data."""
        return attrs.asdict(self) | {"loses_to": self.loses_to, "verdict": self.verdict}

    def __str__(self) -> str:
        return f"{as_figures(self.cells())}\n{self.summary}"

    def _repr_html_(self) -> str:
        return f"<pre>{html.escape(str(self))}</pre>"


@attrs.frozen
class Evaluation(Errors):
    """The errors on the validation rows, and what was trained.

    Attributes:
        window: How many steps a forecast looks back.
        season: The steps in the seasonal baseline's cycle.
        network_share: The network's weight in the model. The ridge has the rest.
        training_pairs: The origins before the split that training drew from.
        validation_pairs: The origins from the split on.
        notes: Repairs to the data, by row and column.
    """

    window: int
    season: int
    network_share: float
    training_pairs: int
    validation_pairs: int
    notes: list[str]

    def __str__(self) -> str:
        blends = {0.0: "its ridge alone", 0.5: "the mean of its parts", 1.0: "its network alone"}
        blend = blends.get(self.network_share, f"{self.network_share:.0%} its network")
        return (
            f"Errors over {self.validation_pairs:,} validation windows, with a season of "
            f"{self.season}. The model is {blend}.\n{super().__str__()}"
        )


@attrs.frozen(eq=False)
class Forecast(Picklable):
    """A forecast as arrays of equal length, with an entry for each series and step.

    Attributes:
        series: The series' name.
        step: From 1 to the horizon.
        time: The step's time, if the data has times. Those with a zone are in UTC.
        prediction: In the original units.
        quantiles: A column for each level. They never cross.
        notes: Repairs to the data, by row and column.
        local_time: What the zone's clocks show at `time`, if the data has a zone.
        on_local_calendar: Whether the steps follow those clocks, as days and opening hours do.
            `columns` then gives the local time.
    """

    series: tl.Array
    step: tl.Array
    time: tl.Array | None
    prediction: tl.Array
    quantiles: dict[float, tl.Array]
    notes: list[str]
    local_time: tl.Array | None = attrs.field(default=None, kw_only=True)
    on_local_calendar: bool = attrs.field(default=False, kw_only=True)

    def columns(self) -> dict[str, tl.Array]:
        """Return the columns by name, as for a CSV file or a data frame."""
        shown = self.local_time if self.on_local_calendar else self.time
        time = {} if shown is None else {"time": shown}
        return {"step": self.step, **time, "prediction": self.prediction, **self._optional()}

    def _optional(self) -> dict[str, tl.Array]:
        columns = {f"q{level:g}": column for level, column in self.quantiles.items()}
        return columns | ({"series": self.series} if any(self.series) else {})


@attrs.frozen(eq=False)
class Backtest(Forecast):
    """A forecast from each origin, with an entry for each step whose actual value is known.

    Attributes:
        origin: The row of step 1, counted from 0.
        actual: What was observed.
        errors: Of the model, its parts and the baselines.
    """

    origin: tl.Array
    actual: tl.Array
    errors: Errors

    @property
    def coverage(self) -> dict[float, float]:
        """The share of actual values at or below each quantile, which should be near its level."""
        return {level: float((self.actual <= q).mean()) for level, q in self.quantiles.items()}

    def columns(self) -> dict[str, tl.Array]:
        names = ("origin", "step", "prediction", "actual")
        return {name: getattr(self, name) for name in names} | self._optional()


@attrs.frozen
class Retraining(Picklable):
    """The old and the new model on the same validation rows.

    Attributes:
        replaced: Whether the forecaster now uses the new model.
        old: The old model's errors.
        new: The new model's, or None if retraining was cancelled.
    """

    replaced: bool
    old: Errors
    new: Evaluation | None

    def __str__(self) -> str:
        if self.new is None:
            return "Kept the old model: retraining was cancelled."
        return (
            f"{'Took the new' if self.replaced else 'Kept the old'} model: validation "
            f"{'MASE' if self.new.mase else 'MAE'} is {self.old.deciding['model']:.4g} for the old "
            f"and {self.new.deciding['model']:.4g} for the new."
        )
