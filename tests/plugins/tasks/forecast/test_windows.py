import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tapeloom as tl
from support.forecasting import HOURS, forecaster, wave
from tapeloom_plugins.tasks.forecast.cleaning import clean
from tapeloom_plugins.tasks.forecast.clock import Clock
from tapeloom_plugins.tasks.forecast.joining import Joined
from tapeloom_plugins.tasks.forecast.pairs import Holdout
from tapeloom_plugins.tasks.forecast.recipe import Recipe
from tapeloom_plugins.tasks.forecast.ridge import fit_ridge
from tapeloom_plugins.tasks.forecast.series import Series, as_series


def divided(data, horizon=3, **options):
    settings, many = forecaster(horizon, **options)._settings, as_series(data)
    clock = Clock.infer([series.times for series in many])
    tracks, _ = clean(many, clock, settings)
    joined = Joined(tracks, Recipe.learn(tracks, clock, settings), settings)
    return Holdout.at(joined, [track.split(settings) for track in tracks])


def values_before(joined, origin):
    (windows,) = joined.windows(np.array([origin]))
    return (windows.level + windows.spread * windows.past)[0, -windows.history.item() :]


def actual(joined, origins):
    return joined.observed[joined.ahead(origins)]


@given(
    st.lists(st.integers(1, 60), max_size=3),
    st.sets(st.integers(30, 70), max_size=4),
    st.integers(2, 6),
    st.integers(1, 4),
)
def test_a_pair_stays_in_its_series_and_on_its_side_of_the_split(lengths, holes, window, horizon):
    # Each value names its series and row.
    many = [1000.0 * place + np.arange(rows) for place, rows in enumerate([100, *lengths])]
    many[0][list(holes)] = np.nan
    split = divided(many, horizon, window=window, max_gap=0)
    joined, pairs = split.joined, split.training(["prediction"])
    learned = np.vstack(
        [joined.targets(each, pairs.stops) for each in joined.windows(pairs.origins)]
    )
    assert not np.isin(learned, actual(joined, split.validation)).any()
    for origin, ahead in list(zip(pairs.origins, learned, strict=True))[::5]:
        past, known = values_before(joined, origin), ~np.isnan(ahead)
        np.testing.assert_allclose(np.diff(past), 1, atol=1e-4)
        np.testing.assert_allclose(ahead[known], past[-1] + 1 + np.flatnonzero(known), atol=1e-4)


def test_a_filled_value_is_an_input_but_no_target():
    values = np.arange(40.0)
    values[20] = np.nan
    joined = divided(values, 1, window=3).joined
    origins = joined.starts + np.array([20, 21])
    np.testing.assert_allclose(values_before(joined, origins[1]), [18, 19, 19])
    np.testing.assert_array_equal(actual(joined, origins), [[np.nan], [21]])


@pytest.mark.parametrize("others", [[], [wave(90, 1)]])
def test_no_input_holds_anything_from_the_future_of_its_window(others):
    def inputs(values):
        split = divided([values, *others], season=12)
        origins = split.training(["prediction"]).origins
        (windows,) = split.joined.windows(origins[origins <= split.joined.starts[0] + 100])
        return windows.network_inputs(), windows.ridge_inputs()

    changed = np.concatenate([wave()[:100], -50 * wave(140, 2)])
    np.testing.assert_equal(inputs(changed), inputs(wave()))


def test_validation_rows_reach_no_weight_of_the_model_that_is_validated(tmp_path):
    def learned(change):
        values, heat, kind = wave(200), wave(200, 1), np.array(["a", "b"] * 100)
        if change:
            values[170:], heat[170:], kind[170:] = 900, -500, "c"
        series, run = (
            Series(values, HOURS[:200], {"heat": heat, "kind": kind}),
            tmp_path / str(change),
        )
        forecaster(window=None).fit(series, max_steps=10, checkpoints=run)
        return tl.load_trainer(run, backend="numpy", threads=1).model.parameters.flat

    np.testing.assert_array_equal(learned(False), learned(True))


def test_memory_follows_the_rows_and_not_the_window():
    def peak(rows):
        model, values = forecaster(window=168), wave(rows)
        tracemalloc.start()
        try:
            model.fit(values, max_steps=1)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak(500)  # Imports.
    small, large = peak(6000), peak(60_000)
    assert large <= 10 * small
    assert (large - small) / 54_000 < 168 * 4 / 2  # Half of what float32 copies would take.


def test_the_work_of_an_epoch_grows_with_the_rows(tmp_path):
    for rows, steps in ((300, 2), (3000, 20)):
        forecaster().fit(wave(rows), max_epochs=1, checkpoints=tmp_path / str(rows))
        trainer = tl.load_trainer(tmp_path / str(rows), backend="numpy", threads=1)
        assert trainer.progress.steps == steps


def test_a_stub_of_a_series_does_not_shorten_the_window():
    alone = divided(wave(), window=None).joined.recipe.window
    assert divided([wave(), wave(4)], window=None).joined.recipe.window == alone > 24


def test_the_window_stops_growing_with_the_horizon():
    assert divided(wave(6000), 500, window=None).joined.recipe.window == 384


@pytest.mark.parametrize("window", [6, 384 * 3])
def test_the_ridge_recovers_a_linear_process(window):
    values = np.random.default_rng(0).normal(size=5000)
    for row in range(1, len(values)):
        values[row] += 0.5 * values[row - 1]
    rows = np.lib.stride_tricks.sliding_window_view(values, window + 1)
    past = rows[:, :-1]
    weights = fit_ridge([(past, rows[:, -1:])], window)
    assert np.abs((past @ weights)[:, 0] - 0.5 * past[:, -1]).mean() < 0.1
    if window > 768:  # The oldest values share weights.
        assert np.array_equal(weights[:768:2], weights[1:768:2])
