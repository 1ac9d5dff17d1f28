"""The saved versions of a forecaster, and the code that each is used with."""

from collections.abc import Callable, Sequence
from typing import Any

import tapeloom as tl
from tapeloom_plugins.tasks.forecast import ensemble, training
from tapeloom_plugins.tasks.forecast.cleaning import Track
from tapeloom_plugins.tasks.forecast.clock import Clock
from tapeloom_plugins.tasks.forecast.results import Errors, Outcome
from tapeloom_plugins.tasks.forecast.settings import Settings
from tapeloom_plugins.tasks.forecast.version_1 import ensemble as first_ensemble
from tapeloom_plugins.tasks.forecast.version_1 import training as first_training

Trained = ensemble.Ensemble | first_ensemble.Ensemble
_READERS: dict[int, Callable[[tl.Model], Trained]] = {
    first_ensemble.VERSION: first_ensemble.Ensemble.from_model,
    ensemble.VERSION: ensemble.Ensemble.from_model,
}


def from_model(model: tl.Model, source: object) -> Trained:
    """Return the forecaster that a loaded model holds. `source` names its file in errors."""
    saved = model.metadata.get("forecast")
    if not isinstance(saved, dict):
        raise tl.FileError(f"{source} is not a forecaster. Train one: tapeloom forecast train.")
    if saved.get("version") not in list(_READERS):
        raise tl.FileError(
            f"{source} holds a forecaster of version {saved.get('version')}, but this "
            f"Tapeloom reads versions up to {ensemble.VERSION}. Upgrade Tapeloom."
        )
    try:
        return _READERS[saved["version"]](model)
    except (KeyError, TypeError, ValueError) as error:
        raise tl.FileError(f"The forecaster in {source} is damaged: {error!r}.") from error


def fit(
    begun: Trained | None,
    tracks: Sequence[Track],
    clock: Clock,
    settings: Settings,
    notes: list[str],
    placement: dict[str, Any],
    **options: Any,
) -> Outcome[Any]:
    """Train the newest version, unless the run was `begun` with the first."""
    if isinstance(begun, first_ensemble.Ensemble):
        return first_training.resume(begun, tracks, settings, notes, placement, **options)
    return training.fit(tracks, clock, settings, notes, placement, **options)


def retrain(
    old: Trained, tracks: Sequence[Track], notes: list[str], **options: Any
) -> tuple[Errors, Outcome[Any]]:
    """Retrain a forecaster as its own version does."""
    if isinstance(old, first_ensemble.Ensemble):
        return first_training.retrain(old, tracks, notes, **options)
    return training.retrain(old, tracks, notes, **options)
