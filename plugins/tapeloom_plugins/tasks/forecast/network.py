"""The network: a few small members that train side by side, and whose forecasts are averaged."""

import numpy as np

import tapeloom as tl
from tapeloom_plugins.tasks.forecast.settings import Settings
from tapeloom_plugins.tasks.shared.options import Placement

MEMBERS = 3
WIDTH_PER_UNIT = 6
_RESIDUAL_LAYERS = 2
_DROPOUT = 0.1


def build_network(
    example: dict[str, tl.Array], settings: Settings, placement: Placement
) -> tl.Model:
    """Return a model with an output for the prediction and one for each quantile.

    Each is (batch, members, horizon): every member has its own loss, so their errors differ.
    """
    inputs = {name: tl.Input(name, ("batch", *array.shape[1:])) for name, array in example.items()}
    names = ["prediction", *(f"quantile_{place}" for place in range(len(settings.quantiles)))]
    members = [_member(f"member_{place}", settings, **inputs) for place in range(MEMBERS)]
    outputs = {
        name: tl.layers.Concatenate(axis=1)(*(member[place] for member in members), name=name)
        for place, name in enumerate(names)
    }
    return tl.Model(list(inputs.values()), outputs, **placement)


def _member(
    name: str, settings: Settings, window: tl.Input, steps: tl.Input | None = None
) -> list[tl.Tensor]:
    """Return one member's prediction and quantiles, each (batch, 1, horizon).

    Residual dense layers read the window, beside a linear path. With values known in advance, two
    more layers correct each step. All steps share those, so a rare holiday teaches every one.
    """
    width, horizon = WIDTH_PER_UNIT * settings.units, settings.horizon

    def dense(units: int, value: tl.Input | tl.Tensor, part: str) -> tl.Tensor:
        output: tl.Tensor = tl.layers.Dense(units, "relu")(value, name=f"{name}_{part}")
        return output

    def head(units: int, value: tl.Input | tl.Tensor, part: str) -> tl.Tensor:
        # From small weights, so that an untrained network forecasts about the level.
        layer = tl.layers.Dense(units, initializer=tl.initializers.Normal(deviation=1e-3))
        output: tl.Tensor = layer(value, name=f"{name}_{part}")
        return output

    hidden = dense(width, window, "first")
    for place in range(_RESIDUAL_LAYERS):
        hidden = hidden + dense(width, hidden, f"residual_{place}")
    hidden = tl.layers.Dropout(_DROPOUT)(hidden, name=f"{name}_dropout")
    outputs = [head(horizon, hidden, "head") + head(horizon, window, "linear")]
    outputs += [head(horizon, hidden, f"quantile_{k}") for k in range(len(settings.quantiles))]
    if steps is not None:
        summary = tl.layers.Dense(2 * settings.units)(hidden, name=f"{name}_summary")
        each = dense(2 * settings.units, steps, "steps") + summary[:, np.newaxis]
        each = dense(2 * settings.units, each, "steps_hidden")
        corrections = head(len(outputs), each, "steps_head")
        outputs = [output + corrections[:, :, place] for place, output in enumerate(outputs)]
    prediction, *offsets = (output[:, np.newaxis] for output in outputs)
    return [prediction, *(prediction + offset for offset in offsets)]
