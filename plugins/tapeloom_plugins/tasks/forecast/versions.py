"""Reading a saved forecaster of any version."""

from collections.abc import Mapping
from typing import Any

import tapeloom as tl
from tapeloom_plugins.tasks.forecast.clock import Clock
from tapeloom_plugins.tasks.forecast.ensemble import VERSION, Ensemble
from tapeloom_plugins.tasks.forecast.recipe import Recipe
from tapeloom_plugins.tasks.forecast.results import Evaluation
from tapeloom_plugins.tasks.forecast.settings import Settings
from tapeloom_plugins.tasks.forecast.version_1.ensemble import Ensemble as FirstEnsemble
from tapeloom_plugins.tasks.forecast.version_1.windows import ScalingRecipe

Trained = Ensemble | FirstEnsemble


def from_model(model: tl.Model, source: object) -> Trained:
    """Undo `Ensemble.describe`. `source` names the model's file in errors.

    A field that an older version lacks has a default with which it predicts as it did.
    """
    saved = model.metadata.get("forecast")
    if not isinstance(saved, dict):
        raise tl.FileError(f"{source} is not a forecaster. Train one: tapeloom forecast train.")
    if (version := saved.get("version")) not in range(1, VERSION + 1):
        raise tl.FileError(
            f"{source} holds a forecaster of version {version}, but this "
            f"Tapeloom reads versions up to {VERSION}. Upgrade Tapeloom."
        )
    ensemble, recipe = (FirstEnsemble, ScalingRecipe) if version == 1 else (Ensemble, Recipe)
    try:
        fields = {name: value for name, value in saved.items() if name != "version"}
        renamed = {"habits": "dialect"}
        fields["settings"] = Settings(
            **{renamed.get(k, k): v for k, v in saved["settings"].items()}
        )
        fields["recipe"] = recipe(
            **saved["recipe"] | {"clock": Clock.from_plain(saved["recipe"]["clock"])}
        )
        fields["evaluation"] = saved["evaluation"] and Evaluation(**saved["evaluation"])
        return ensemble(model, **fields)
    except (KeyError, TypeError, ValueError) as error:
        raise tl.FileError(f"The forecaster in {source} is damaged: {error!r}.") from error


def from_pickle(state: Mapping[str, Any]) -> tuple[Settings, tl.Model | None]:
    """Return the settings and the network in a pickled forecaster. Older ones held objects."""
    if "_trained" in state:
        return state["_settings"], state["_trained"] and state["_trained"].network
    return Settings(**state["settings"]), state["network"]
