"""The table task's network behind scikit-learn's interface."""

# ruff: noqa: N803 (scikit-learn's argument is X)
from typing import TYPE_CHECKING, Any, Self

import attrs
import numpy as np
from numpy.typing import ArrayLike

import tapeloom as tl
from tapeloom.extend import import_extra
from tapeloom.internal import Picklable
from tapeloom_plugins.tasks.shared.options import Placement
from tapeloom_plugins.tasks.sklearn.learner import Learner, merged
from tapeloom_plugins.tasks.tables.calibration import log_softmax
from tapeloom_plugins.tasks.tables.recipe import TableRecipe

if not TYPE_CHECKING:
    import_extra("sklearn", "sklearn", "A scikit-learn estimator")

from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import _safe_indexing, check_array, check_consistent_length, check_random_state
from sklearn.utils.multiclass import check_classification_targets, unique_labels
from sklearn.utils.validation import check_is_fitted, validate_data

_DEFAULT = TableRecipe()
_VALUES = {"dtype": np.float64, "ensure_all_finite": "allow-nan"}


class _Estimator(Picklable, BaseEstimator):  # type: ignore[misc]
    _learner: Learner
    members, refit = 1, _DEFAULT.refit  # For the first pickles, which lack them.

    def __init__(
        self,
        *,
        units: int = _DEFAULT.units,
        layers: int = _DEFAULT.layers,
        activation: str = _DEFAULT.activation,
        dropout: float = _DEFAULT.dropout,
        bins: int = _DEFAULT.bins,
        batch_size: int = _DEFAULT.batch_size,
        rate: float = _DEFAULT.rate,
        weight_decay: float = _DEFAULT.weight_decay,
        averaging: float = _DEFAULT.averaging,
        hold_out: int = _DEFAULT.hold_out,
        rounds: int = _DEFAULT.rounds,
        patience: int = _DEFAULT.patience,
        random_state: int | np.random.RandomState | None = 0,
        backend: str | None = None,
        threads: int | None = 1,
        members: int = _DEFAULT.members,
        refit: float = _DEFAULT.refit,
    ) -> None:
        self.units, self.layers, self.activation, self.dropout = units, layers, activation, dropout
        self.bins, self.batch_size, self.rate = bins, batch_size, rate
        self.weight_decay, self.averaging = weight_decay, averaging
        self.hold_out, self.rounds, self.patience = hold_out, rounds, patience
        self.members, self.refit = members, refit
        self.random_state, self.backend, self.threads = random_state, backend, threads

    def __getstate__(self) -> dict[str, object]:
        fitted = {"_learner": self._learner.__getstate__()} if self.__sklearn_is_fitted__() else {}
        return vars(self) | fitted  # So that a pickle names no private class.

    def __setstate__(self, state: dict[str, object]) -> None:
        self.__dict__.update(state)
        if isinstance(learner := state.get("_learner"), dict):
            self._learner = Learner.__new__(Learner)
            self._learner.__setstate__(learner)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_learner")

    def _learn(
        self,
        values: tl.Array,
        targets: tl.Array,
        weights: ArrayLike | None,
        classes: int,
        *,
        partial: bool,
    ) -> Self:
        rows = merged(values, targets, _checked_weights(weights, len(targets)))
        if not self.__sklearn_is_fitted__():
            settings = {name: getattr(self, name) for name in attrs.fields_dict(TableRecipe)}
            seed = int(check_random_state(self.random_state).randint(2**31 - 1))
            placement = Placement(seed=seed, backend=self.backend, threads=self.threads)
            learner = Learner(TableRecipe(**settings), rows, classes, **placement)
        else:
            learner = self._learner
        learner.partial_fit(rows) if partial else learner.fit(rows)
        self._learner = learner
        self.n_steps_ = learner.trainer.progress.steps
        return self

    def _forget(self) -> None:
        if self.__sklearn_is_fitted__():
            del self._learner

    def _outputs(self, X: ArrayLike) -> tl.Array:
        check_is_fitted(self)
        return self._learner.predict(validate_data(self, _with_gaps(X), reset=False, **_VALUES))


class TapeloomClassifier(ClassifierMixin, _Estimator):  # type: ignore[misc]
    """Small dense networks that scale their own inputs and accept NaN among them.

    It takes the fields of `TableRecipe`, a `random_state`, and the `backend` and `threads` of
    `tl.Model`. Once fitted it has `classes_`, `n_features_in_` and `n_steps_`.
    """

    def fit(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Train a new network."""
        self._forget()
        return self._classify(X, y, None, sample_weight, partial=False)

    def partial_fit(
        self,
        X: ArrayLike,
        y: ArrayLike,
        classes: ArrayLike | None = None,
        sample_weight: ArrayLike | None = None,
    ) -> Self:
        """Train on each row once. The first call needs all the `classes`, and fixes the scalers."""
        if classes is None and not self.__sklearn_is_fitted__():
            raise tl.UsageError("classes must be passed on the first call to partial_fit.")
        return self._classify(X, y, classes, sample_weight, partial=True)

    def predict(self, X: ArrayLike) -> tl.Array:
        """Return the likeliest label of each row."""
        likeliest = self._outputs(X).argmax(axis=1)
        labels: tl.Array = self.classes_[likeliest]
        return labels

    def predict_proba(self, X: ArrayLike) -> tl.Array:
        """Return probabilities of shape (rows, classes), in the order of `classes_`."""
        probabilities: tl.Array = np.exp(self.predict_log_proba(X))
        return probabilities

    def predict_log_proba(self, X: ArrayLike) -> tl.Array:
        """Return the logarithms of those probabilities."""
        return log_softmax(self._outputs(X))

    def score(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> float:
        """Return the accuracy on the rows whose target is not masked."""
        return float(super().score(*_known_rows(X, y, sample_weight)))

    def _classify(
        self,
        X: ArrayLike,
        y: ArrayLike,
        classes: ArrayLike | None,
        weights: ArrayLike | None,
        *,
        partial: bool,
    ) -> Self:
        first = not self.__sklearn_is_fitted__()
        X, y, weights = _known_rows(X, y, weights)  # noqa: N806
        values, y = validate_data(self, X, y, reset=first, **_VALUES)
        check_classification_targets(y)
        if first:
            self.classes_ = unique_labels(y if classes is None else classes)
        known = self.classes_
        if classes is not None and not np.array_equal(unique_labels(classes), known):
            raise tl.UsageError(f"classes must stay {known.tolist()}, but got {classes!r}.")
        if len(known) < 2:
            raise tl.UsageError(f"Training needs two classes or more, but got one class: {known}.")
        if len(unknown := np.setdiff1d(y, known)):
            raise tl.UsageError(f"y has {unknown.tolist()}, but the classes are {known.tolist()}.")
        return self._learn(values, np.searchsorted(known, y), weights, len(known), partial=partial)


class TapeloomRegressor(RegressorMixin, _Estimator):  # type: ignore[misc]
    """Small dense networks that scale their own inputs and target, and accept NaN inputs.

    It takes the settings of `TapeloomClassifier`.
    """

    def fit(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Train a new network."""
        self._forget()
        return self._regress(X, y, sample_weight, partial=False)

    def partial_fit(
        self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None
    ) -> Self:
        """Train on each row once. The first call fixes the scalers."""
        return self._regress(X, y, sample_weight, partial=True)

    def predict(self, X: ArrayLike) -> tl.Array:
        """Return a number for each row."""
        return self._outputs(X)[:, 0]

    def score(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> float:
        """Return R² on the rows whose target is not masked."""
        return float(super().score(*_known_rows(X, y, sample_weight)))

    def _regress(
        self, X: ArrayLike, y: ArrayLike, weights: ArrayLike | None, *, partial: bool
    ) -> Self:
        first = not self.__sklearn_is_fitted__()
        X, y, weights = _known_rows(X, y, weights)  # noqa: N806
        values, y = validate_data(self, X, y, reset=first, y_numeric=True, **_VALUES)
        return self._learn(values, np.asarray(y, np.float64), weights, 0, partial=partial)


def _with_gaps(X: Any) -> Any:
    """Put NaN, which means a missing input, for masked cells. scikit-learn would drop the mask."""
    if isinstance(X, list | tuple):
        return [_with_gaps(row) for row in X] if any(map(_has_mask, X)) else X
    return np.where(np.ma.getmaskarray(X), np.nan, X.data) if _has_mask(X) else X


def _has_mask(given: object) -> bool:
    return isinstance(given, np.ma.MaskedArray) and np.ma.is_masked(given)


def _known_rows(
    X: ArrayLike, y: Any, weights: Any
) -> tuple[ArrayLike, ArrayLike, ArrayLike | None]:
    """Leave out the rows whose target is masked. A masked weight is 0."""
    weights = weights.filled(0) if _has_mask(weights) else weights
    if not _has_mask(y):
        return _with_gaps(X), y, weights
    check_consistent_length(X, y)
    known = np.flatnonzero(~np.ma.getmaskarray(y).reshape(len(y), -1).any(axis=1))
    if not known.size:
        raise tl.UsageError("Every target is masked, so there is no row to use.")
    rows = _safe_indexing(_with_gaps(X), known)
    return rows, y.data[known], _checked_weights(weights, len(y))[known]


def _checked_weights(given: ArrayLike | None, rows: int) -> tl.Array:
    if given is None or np.isscalar(given):
        given = np.full(rows, 1.0 if given is None else given)
    weights: tl.Array = check_array(
        given, ensure_2d=False, dtype=np.float64, input_name="sample_weight"
    )
    if weights.shape != (rows,):
        raise tl.UsageError(f"sample_weight should have shape {(rows,)}, but has {weights.shape}.")
    if weights.min() < 0 or not weights.any():
        raise tl.UsageError("sample_weight should be 0 or more, and the weights not all zero.")
    return weights
