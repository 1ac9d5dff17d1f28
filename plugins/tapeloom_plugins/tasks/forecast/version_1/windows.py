"""How the first forecaster scaled its windows."""

import attrs

from tapeloom_plugins.tasks.forecast.recipe import Recipe


@attrs.frozen(eq=False, kw_only=True)
class ScalingRecipe(Recipe):
    """A recipe that also scales each series.

    Attributes:
        scalers: The mean and deviation of each series.
        anchor: How many of the latest values make the level, which a forecast departs from.
        levels: The lowest and highest scaled value in training.
    """

    scalers: dict[str, list[float]]
    anchor: int
    levels: list[float]
