"""Forecast errors beside statsforecast and LightGBM, on one core.

It reads the folders `series` and `tables` of TAPELOOM_TEST_DATA, and needs
`pip install statsforecast lightgbm`. Name cases to run only those.

A file of many series has one in each line, whose last values are the test, scored by MASE. A table
is fitted once on the rows before its start and then backtested, scored by MAE.
"""

import argparse
import os
import time
from pathlib import Path
from typing import Any, NamedTuple

import lightgbm
import numpy as np
import pandas as pd
from numpy.lib.stride_tricks import sliding_window_view
from statsforecast import models

import tapeloom as tl

BOOSTING_ROWS = 40_000


class Many(NamedTuple):
    """A file of many series, with the statistical model that suits it."""

    horizon: int
    season: int
    peer: str
    quantiles: tuple[float, ...] = ()


class Single(NamedTuple):
    """A table with one series. A forecast starts at every `stride` rows from `start`."""

    path: str
    target: str
    horizon: int
    season: int
    start: int
    stride: int = 1
    future: tuple[str, ...] = ()


INTERVAL = (0.1, 0.9)
BIKE_FUTURE = ("holiday", "workingday", "weather", "temp", "hum", "windspeed")
CASES: dict[str, Many | Single] = {
    "m3_monthly": Many(18, 12, "Theta", INTERVAL),
    "m3_yearly": Many(6, 1, "Theta"),
    "tourism_monthly": Many(24, 12, "Theta", INTERVAL),
    "m4_hourly": Many(48, 24, "MSTL", INTERVAL),
    "carparts": Many(12, 1, "ADIDA"),
    "victoria": Single("series/vic_hourly.csv", "demand", 24, 24, 17_544, 24, ("temp", "holiday")),
    "bikes": Single("series/bike_hourly.csv", "users", 24, 24, 14_040, 24, BIKE_FUTURE),
    "madrid": Single("series/madrid_transport.csv", "total", 7, 7, 532, 1, ("holiday",)),
    "temperatures": Single("tables/daily-min-temperatures.csv", "Temp", 7, 7, 2920),
    "sunspots": Single("tables/monthly-sunspots.csv", "Sunspots", 12, 12, 2256),
    "pollution": Single("tables/pollution.csv", "TEMP", 24, 24, 35_059),
}


def boosted(
    values: tl.Array, origins: tl.Array, tests: tl.Array, case: Many | Single, known: Any = None
) -> Any:
    """Return LightGBM's forecasts from the origins `tests`, which index the joined series.

    One model serves all steps. It reads the step, recent and seasonal lags in the window's own
    scale, and the row of `known` for the step. It is fitted on `origins`.
    """
    window = lags_of(case)
    past = sliding_window_view(values, window)

    def features(origins: tl.Array, steps: tl.Array) -> tuple[tl.Array, tl.Array, tl.Array]:
        rows = past[origins - window]
        level = rows[:, -case.season :].mean(axis=1)
        spread = np.abs(rows - level[:, None]).mean(axis=1) + 1e-9
        rows = (rows - level[:, None]) / spread[:, None]
        alike = np.arange(0, window, case.season) + (steps % case.season)[:, None]
        columns = [steps[:, None], rows[:, -8:], np.take_along_axis(rows, alike, axis=1)]
        return (
            np.hstack(columns + ([] if known is None else [known[origins + steps]])),
            level,
            spread,
        )

    random = np.random.default_rng(0)
    origins = random.choice(origins, BOOSTING_ROWS)
    steps = random.integers(case.horizon, size=BOOSTING_ROWS)
    inputs, level, spread = features(origins, steps)
    data = lightgbm.Dataset(inputs, (values[origins + steps] - level) / spread)
    settings = {"objective": "l1", "num_leaves": 63, "num_threads": 1, "verbose": -1}
    model = lightgbm.train(settings, data, 200)
    inputs, level, spread = features(
        tests.repeat(case.horizon), np.tile(range(case.horizon), len(tests))
    )
    return (level + spread * model.predict(inputs, num_threads=1)).reshape(len(tests), -1)


def lags_of(case: Many | Single) -> int:
    """Return LightGBM's window: whole seasons, few enough for the shortest series."""
    return case.season * {1: 8, 12: 3 if isinstance(case, Many) else 11}.get(case.season, 7)


def run_many(path: Path, case: Many) -> str:
    """Return each contender's MASE."""
    horizon, season = case.horizon, case.season
    lines = [line.split(",")[1:] for line in path.read_text().splitlines()]
    whole = [np.array(line, float) for line in lines]
    training, actual = (
        [one[:-horizon] for one in whole],
        np.array([one[-horizon:] for one in whole]),
    )
    divisors = np.array([np.abs(one[season:] - one[:-season]).mean() for one in training])

    def mase(forecasts: Any) -> str:
        errors = np.abs(np.reshape(forecasts, actual.shape) - actual).mean(axis=1)
        return f"{(errors[divisors > 0] / divisors[divisors > 0]).mean():.3f}"

    started = time.process_time()
    forecaster = tl.tasks.Forecaster(horizon, season=season, quantiles=case.quantiles, threads=1)
    forecaster.fit(training)
    result = forecaster.predict(training)
    text = f"Tapeloom {mase(result.prediction)} in {time.process_time() - started:.0f} s"
    if case.quantiles:
        low, high = result.quantiles.values()
        text += f", covering {((low <= actual.ravel()) & (actual.ravel() <= high)).mean():.1%}"
    peer = getattr(models, case.peer)(*([] if case.peer == "ADIDA" else [season]))
    text += f"; {case.peer} {mase([peer.forecast(one, horizon)['mean'] for one in training])}"
    ends = np.cumsum([len(one) for one in training])
    firsts = np.append(0, ends[:-1]) + lags_of(case)
    origins = np.concatenate(list(map(np.arange, firsts, ends - horizon + 1)))
    return f"{text}; LightGBM {mase(boosted(np.concatenate(training), origins, ends, case))}"


def run_single(folder: Path, case: Single) -> str:
    """Return each contender's MAE, with that on holidays in brackets."""
    table = pd.read_csv(folder / case.path)
    values = table[case.target].to_numpy(float)
    origins = np.arange(case.start, len(table) - case.horizon + 1, case.stride)

    def mae(forecasts: tl.Array, rows: tl.Array) -> str:
        errors = np.abs(forecasts.ravel() - values[rows.ravel()])
        holidays = table["holiday"].to_numpy()[rows.ravel()] > 0 if case.future else None
        return f"{errors.mean():.4g}" + (
            "" if holidays is None else f" ({errors[holidays].mean():.4g})"
        )

    started = time.process_time()
    forecaster = tl.tasks.Forecaster(
        case.horizon, target=case.target, future=case.future, threads=1
    )
    forecaster.fit(table[: case.start])
    result = forecaster.backtest(table, case.start)
    chosen = np.isin(result.origin, origins)
    ours = mae(result.prediction[chosen], (result.origin + result.step - 1)[chosen])
    text = f"Tapeloom {ours} in {time.process_time() - started:.0f} s"
    rows = np.arange(len(table))
    year = {24: 8766, 7: 365.25, 12: 12}[case.season]
    calendar = [rows % case.season, rows // case.season % 7, rows % year]
    known = np.column_stack(
        [*calendar, pd.get_dummies(table[[case.target, *case.future]]).iloc[:, 1:]]
    )
    fitted = np.arange(lags_of(case), case.start - case.horizon + 1)
    forecasts = boosted(values, fitted, origins, case, known.astype(float))
    return f"{text}; LightGBM {mae(forecasts, origins[:, None] + np.arange(case.horizon))}"


def main() -> None:
    """Print a line for each case."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"By default all: {', '.join(CASES)}.")
    folder = Path(os.environ["TAPELOOM_TEST_DATA"])
    for name in parser.parse_args().cases or CASES:
        if isinstance(case := CASES[name], Many):
            line = run_many(folder / "series" / f"{name}.txt", case)
        else:
            line = run_single(folder, case)
        print(f"{name}: {line}", flush=True)


if __name__ == "__main__":
    main()
