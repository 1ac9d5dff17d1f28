"""scikit-learn estimators. Their module, and so scikit-learn, is imported on first use."""

from typing import TYPE_CHECKING, Any

import tapeloom as tl

__all__ = ["TapeloomClassifier", "TapeloomRegressor"]

if TYPE_CHECKING:
    from tapeloom_plugins.tasks.sklearn.estimators import TapeloomClassifier, TapeloomRegressor
else:

    def __getattr__(name: str) -> Any:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(tl.tasks, name)


@tl.hookimpl
def tapeloom_tasks() -> dict[str, tl.Lazy]:
    return {name: tl.Lazy(f"{__name__}.estimators:{name}") for name in __all__}
