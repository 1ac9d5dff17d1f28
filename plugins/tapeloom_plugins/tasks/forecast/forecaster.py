"""The forecaster: training, forecasting, backtesting and retraining."""

import html
import os
import threading
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from time import monotonic
from typing import Any, Literal

import attrs
import numpy as np

import tapeloom as tl
from tapeloom.extend import Strategy, checked
from tapeloom.internal import Picklable
from tapeloom_plugins.formats.runs.outputs import check_output
from tapeloom_plugins.tasks.forecast import rolling, training, versions
from tapeloom_plugins.tasks.forecast.cleaning import Track, clean
from tapeloom_plugins.tasks.forecast.ensemble import Ensemble
from tapeloom_plugins.tasks.forecast.network import MEMBERS, WIDTH_PER_UNIT
from tapeloom_plugins.tasks.forecast.recipe import Recipe
from tapeloom_plugins.tasks.forecast.results import Backtest, Evaluation, Forecast, Retraining
from tapeloom_plugins.tasks.forecast.series import Series, as_series, in_utc
from tapeloom_plugins.tasks.forecast.settings import Settings
from tapeloom_plugins.tasks.forecast.steps import find_clock
from tapeloom_plugins.tasks.forecast.table import assign_columns, read_series
from tapeloom_plugins.tasks.forecast.versions import Trained
from tapeloom_plugins.tasks.shared.cancelling import was_cancelled
from tapeloom_plugins.tasks.shared.options import FitOptions, Placement
from tapeloom_plugins.tasks.shared.run_folder import saved_model
from tapeloom_plugins.tasks.shared.sizes import check_fits, check_network_fits
from tapeloom_plugins.tasks.table_files import ReadingOptions, read_table

Column = str | int
_SAVE_EVERY = 250


class Forecaster(Picklable):
    """Forecasts the next `horizon` steps with a blend of small networks and a ridge regression.

    Data is an array, a `Series`, or a list or dict of either. With `target` it can also be a
    table: a CSV or xlsx file, a data frame, a dict of columns or a list of dicts.

    Args:
        horizon: How many steps to forecast.
        window: How many steps to look back. By default 168 to 384, or less for short series.
        season: The steps in a cycle. By default found from the data.
        quantiles: Levels such as (0.1, 0.9), for prediction intervals.
        units: The network's size. Its layers are six times as wide.
        validation: The share at the end of each series that judges training, before a refit.
        max_gap: For how many steps a value is carried forward into a gap.
        target: The table's column to forecast.
        time: Its time column or columns. By default found; `()` takes each row as a step.
        series: Its column that tells several series apart.
        covariates: Its other columns to use. By default all that could help.
        future: Columns or covariates that are known in advance. The rows after a series' last
            value give them for the steps to forecast.
        absent: Whether a step without a row is a "gap" or a "zero". By default found.
        seed: Decides the first weights and the order of batches.
        precision: As for `tapeloom.Model`.
        backend: Likewise.
        threads: Likewise.
    """

    def __init__(
        self,
        horizon: int,
        *,
        window: int | None = None,
        season: int | None = None,
        quantiles: Sequence[float] = (),
        units: int = 32,
        validation: float = 0.15,
        max_gap: int = 3,
        target: Column | None = None,
        time: Column | Sequence[Column] | None = None,
        series: Column | None = None,
        covariates: Column | Sequence[Column] | None = None,
        future: Column | Sequence[Column] | None = (),
        absent: Literal["gap", "zero"] | None = None,
        seed: int = 0,
        precision: str | None = None,
        backend: str | None = None,
        threads: int | None = None,
    ) -> None:
        self._settings = Settings(
            horizon,
            window,
            season,
            checked("quantiles", quantiles, tuple[float, ...]),
            units,
            validation,
            max_gap,
            None if target is None else str(target),
            _names(time),
            None if series is None else str(series),
            _names(covariates),
            future=_names(future) or (),
            absent=absent,
        )
        self._placement = Placement(
            seed=seed, precision=precision, backend=backend, threads=threads
        )
        self._trained: Trained | None = None
        self._training = threading.Lock()

    def __getstate__(self) -> dict[str, object]:
        """Keep plain data and the network, whose metadata holds the rest as it does in a file."""
        network = self._trained and self._trained.network
        return {
            "settings": attrs.asdict(self._settings),
            "_placement": self._placement,
            "network": network,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._settings, network = versions.from_pickle(state)
        self._placement, self._training = state["_placement"], threading.Lock()
        trained = None if network is None else versions.from_model(network, "a pickle")
        self._trained = trained and _with_max_gap(trained, self._settings.max_gap)

    @classmethod
    def load(
        cls, path: str | os.PathLike[str], *, max_gap: int | None = None, **options: Any
    ) -> "Forecaster":
        """Return the forecaster in a file or run folder. `options` are those of `tl.load`."""
        trained = _with_max_gap(versions.from_model(tl.load(path, **options), path), max_gap)
        forecaster = cls(
            trained.settings.horizon,
            seed=trained.network.seed,
            precision=trained.network.precision,
            backend=options.get("backend"),
            threads=options.get("threads"),
        )
        forecaster._settings, forecaster._trained = trained.settings, trained
        return forecaster

    def save(self, path: str | os.PathLike[str], *, backup: bool = False) -> None:
        """Save everything that a forecast needs in one `.tape` file, atomically."""
        check_destination(path)
        tl.save(self.model, path, backup=backup)

    @property
    def model(self) -> tl.Model:
        """The network. Its metadata holds the ridge, the encodings and the column names."""
        return self._ensemble.network

    @property
    def evaluation(self) -> Evaluation | None:
        """The validation errors. A checkpoint from the middle of a run has none."""
        return self._ensemble.evaluation

    @property
    def history(self) -> tl.History:
        """The learning curve of the latest `fit` or accepted `retrain`. `save` keeps it."""
        report = self._trained.network.metadata.get("report", {}) if self._trained else {}
        return tl.History(report.get("history", ()))

    @property
    def _ensemble(self) -> Trained:
        if self._trained is None:
            raise tl.UsageError("This forecaster is not trained. Call fit, or Forecaster.load.")
        return self._trained

    def fit(
        self,
        data: object,
        *,
        reading: ReadingOptions | None = None,
        max_steps: int | None = None,
        max_epochs: int | None = None,
        max_seconds: float | None = None,
        checkpoints: str | os.PathLike[str] | None = None,
        save_every: int | None = None,
        allow_changes: bool = False,
        callbacks: Sequence[tl.Callback] = (),
        strategy: Strategy | str | None = None,
    ) -> Evaluation:
        """Train from the start, or resume `checkpoints`, and return the validation errors.

        Training ends when validation stops improving, or by default after at most 2,000 steps.
        The model is then refitted on all rows. `reading` says how to read a file.
        The other arguments are those of `Trainer` and `Trainer.fit`.

        If a `Cancellation` ends a fit that has no `checkpoints`, a model that was there stays.
        """
        settings, notes, begun = self._settings, [], _saved_run(checkpoints)
        _check_sizes(settings)
        if _is_table(data, settings):
            like = begun.settings.dialect if begun else None
            table = read_table(data, reading, like, named=[str(settings.target)])
            if begun and settings.time is None:
                settings = attrs.evolve(settings, time=begun.settings.time)
            settings = assign_columns(table, settings)
            if begun:
                settings = attrs.evolve(settings, numbering=begun.settings.numbering)
            many = read_series(table, settings, begun.recipe if begun else None)
            notes = table.notes
            settings = attrs.evolve(settings, dialect=dict(table.dialect))
        elif settings.time or settings.series or settings.covariates:
            raise tl.UsageError(
                "time, series and covariates name the columns of a table, which needs a target "
                "too. With arrays, train on Series(values, times, covariates)."
            )
        else:
            many = as_series(data)
        if begun and not begun.recipe.zoned:
            many = [in_utc(series) for series in many]
        clock = begun.recipe.clock if begun else find_clock(many, settings.absent)
        tracks, repairs = clean(many, clock, settings)
        with self._training:
            trained = training.fit(
                tracks,
                Recipe.learn(tracks, clock, settings, begun.recipe if begun else None),
                settings,
                notes + repairs,
                self._placement,
                callbacks=callbacks,
                strategy=strategy,
                max_steps=max_steps,
                max_epochs=max_epochs,
                max_seconds=max_seconds,
                checkpoints=checkpoints,
                save_every=_SAVE_EVERY if checkpoints and save_every is None else save_every,
                allow_changes=allow_changes,
            )
            if self._trained is not None and checkpoints is None and was_cancelled(callbacks):
                message = "The fit was cancelled, so the forecaster keeps the model that it had."
                warnings.warn(message, tl.TapeloomWarning, stacklevel=2)
                return self._trained.evaluation or _evaluation_of(trained)
            self._trained = trained
        return _evaluation_of(trained)

    def predict(self, data: object, *, reading: ReadingOptions | None = None) -> Forecast:
        """Forecast the steps after each series' last value. Safe from any thread."""
        ensemble = self._ensemble
        return rolling.predict(ensemble, *_tracks(data, ensemble, reading))

    def backtest(
        self, data: object, start: int, *, reading: ReadingOptions | None = None
    ) -> Backtest:
        """Forecast from row `start` and each later one, seeing only the rows before it."""
        ensemble, start = self._ensemble, checked("start", start, tl.NonNegative[int])
        return rolling.backtest(ensemble, *_tracks(data, ensemble, reading), start)

    def retrain(
        self,
        data: object,
        *,
        reading: ReadingOptions | None = None,
        max_steps: int | None = None,
        max_epochs: int | None = None,
        max_seconds: float | None = None,
        cancel: threading.Event | None = None,
        callbacks: Sequence[tl.Callback] = (),
    ) -> Retraining:
        """Train a copy on old and appended rows, and switch to it unless it validates worse.

        Other threads forecast with the old model until then. After `max_seconds` the copy is
        judged as it stands; once `cancel` is set, it is dropped.
        """
        started, cancel = monotonic(), cancel or threading.Event()
        checked("max_seconds", max_seconds, tl.NonNegative[float] | None)
        with self._training:
            old = self._ensemble
            many, notes = _read(data, old, reading)
            tracks, repairs = clean(many, old.recipe.clock, old.settings)
            options = FitOptions(
                callbacks=[tl.callbacks.Cancellation(cancel), *callbacks],
                max_steps=max_steps,
                max_epochs=max_epochs,
                max_seconds=max_seconds and max(0, started + max_seconds - monotonic()),
            )
            if isinstance(old, Ensemble):
                errors, new = training.retrain(old, tracks, notes + repairs, **options)
                replaced = _evaluation_of(new).deciding["model"] <= errors.deciding["model"]
            else:  # The first forecaster has no weights that today's could start from.
                errors, replaced, settings = rolling.validate(old, tracks), True, old.settings
                tracks, repairs = clean(many, clock := find_clock(many), settings)
                recipe, notes = Recipe.learn(tracks, clock, settings), notes + repairs
                new = training.fit(tracks, recipe, settings, notes, self._placement, **options)
            if cancel.is_set():
                return Retraining(False, errors, None)
            if replaced:
                self._trained = new  # One assignment, so that no forecast mixes two models.
            return Retraining(replaced, errors, new.evaluation)

    def __repr__(self) -> str:
        state = "untrained" if self._trained is None else f"window {self._trained.recipe.window}"
        return f"<Forecaster of {self._settings.horizon} steps, {state}>"

    def _repr_html_(self) -> str:
        heading, trained = f"<p>{html.escape(repr(self))}</p>", self._trained
        parts = [] if trained is None else [trained.evaluation, trained.network]
        return heading + "".join(part._repr_html_() for part in parts if part is not None)


def check_destination(path: str | os.PathLike[str]) -> None:
    """Refuse any path but a `.tape` file. Other formats may drop the encodings and the ridge."""
    if Path(path).suffix.lower() != ".tape" or Path(path).is_dir():
        raise tl.UsageError(
            f"A forecaster is saved in a file such as model.tape, but got {os.fspath(path)!r}. "
            "For ONNX, use tapeloom.save(forecaster.model, path, whole_task=True)."
        )
    check_output(path)


def _with_max_gap(trained: Trained, max_gap: int | None) -> Trained:
    if max_gap is None:
        return trained
    return attrs.evolve(trained, settings=attrs.evolve(trained.settings, max_gap=max_gap))


def _evaluation_of(trained: Trained) -> Evaluation:
    assert trained.evaluation is not None
    return trained.evaluation


def _check_sizes(settings: Settings) -> None:
    units, horizon = settings.units, settings.horizon
    width = WIDTH_PER_UNIT * units
    weights = MEMBERS * width * (2 * width + horizon * (1 + len(settings.quantiles)))
    check_network_fits(f"units={units} and horizon={horizon}", weights)
    for name, steps in (("window", settings.window), ("season", settings.season)):
        check_fits(f"A {name} of {steps} steps", 8 * (steps or 0))


def _saved_run(folder: str | os.PathLike[str] | None) -> Ensemble | None:
    """Return the forecaster whose run is in `folder`, so that data is read as it was then."""
    model = saved_model(folder)
    if not model or "forecast" not in model.metadata:
        return None
    if not isinstance(begun := versions.from_model(model, folder), Ensemble):
        raise tl.UsageError(
            f"{folder} holds the first forecaster, an LSTM, which predicts but no longer trains. "
            f"For today's model, use another run folder, or: tapeloom forecast retrain {folder} "
            "FILE --out model.tape"
        )
    return begun


def _names(columns: Column | Sequence[Column] | None) -> tuple[str, ...] | None:
    if columns is None:
        return None
    return (str(columns),) if isinstance(columns, Column) else tuple(map(str, columns))


def _is_table(data: object, settings: Settings) -> bool:
    if not isinstance(data, str | os.PathLike) and not hasattr(data, "columns"):
        columns = isinstance(data, Mapping) and all(map(np.ndim, data.values()))
        rows = isinstance(data, list) and any(isinstance(row, Mapping) for row in data[:1])
        return (columns or rows) and settings.target is not None
    if settings.target is None:
        raise tl.UsageError(
            "This forecaster is for arrays. For a table, train with Forecaster(target=COLUMN)."
        )
    return True


def _read(
    data: object, ensemble: Trained, reading: ReadingOptions | None
) -> tuple[list[Series], list[str]]:
    """Return the series in `data`, read as those of training were, and notes."""
    if not _is_table(data, settings := ensemble.settings):
        return as_series(data), []
    table = read_table(data, reading, settings.dialect)
    return read_series(table, settings, ensemble.recipe, respell=True), table.notes


def _tracks(
    data: object, ensemble: Trained, reading: ReadingOptions | None
) -> tuple[list[Track], list[str]]:
    many, notes = _read(data, ensemble, reading)
    tracks, repairs = clean(many, ensemble.recipe.clock, ensemble.settings)
    return tracks, notes + repairs
