"""What a user can choose about a forecaster."""

from typing import Literal

import attrs

import tapeloom as tl
from tapeloom.internal import Picklable
from tapeloom_plugins.tasks.shared.settings import check_fields


@attrs.frozen
class Settings(Picklable):
    """The saved arguments of `Forecaster`, which describes them.

    Training on a table settles the columns, and adds three attributes.

    Attributes:
        categorical: The covariates that hold text.
        dialect: How the training file was written, for reading short files in the same way.
        numbering: Which weeks the time counts, such as "ISO weeks", or "quarters", if it does.
    """

    horizon: tl.Positive[int]
    window: tl.Positive[int] | None
    season: tl.Positive[int] | None
    quantiles: tuple[tl.Fraction, ...]
    units: tl.Positive[int]
    validation: tl.Fraction
    max_gap: tl.NonNegative[int]
    target: str | None
    time: tuple[str, ...] | None
    series: str | None
    covariates: tuple[str, ...] | None
    categorical: tuple[str, ...] = ()
    dialect: dict[str, object] | None = None
    future: tuple[str, ...] = ()
    absent: Literal["gap", "zero"] | None = None
    numbering: str | None = None

    def __attrs_post_init__(self) -> None:
        check_fields(self, Settings)
        object.__setattr__(self, "quantiles", tuple(sorted(set(self.quantiles))))
        if 0 in (self.validation, *self.quantiles):
            raise tl.UsageError("validation and quantiles must be above 0 and below 1, but got 0.")
