import tracemalloc

import attrs
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tapeloom as tl
from support.forecasting import HOURS, forecaster, trained, wave
from tapeloom_plugins.tasks.forecast.cleaning import clean
from tapeloom_plugins.tasks.forecast.clock import Clock
from tapeloom_plugins.tasks.forecast.recipe import Recipe
from tapeloom_plugins.tasks.forecast.ridge import fit_ridge
from tapeloom_plugins.tasks.forecast.series import Series, as_series
from tapeloom_plugins.tasks.forecast.training import Split
from tapeloom_plugins.tasks.forecast.windows import Pairs


def split_of(data, horizon=3, **options):
    settings, many = forecaster(horizon, **options)._settings, as_series(data)
    clock = Clock.infer([series.times for series in many])
    tracks, notes = clean(many, clock, settings)
    return Split.of(tracks, Recipe.learn(tracks, clock, settings), settings, notes)


def pairs_of(split, origins):
    """Return the windows and their targets side by side, in the original units."""
    windows = split.windows
    past = windows.ridge_inputs(origins)[:, : windows.recipe.window]
    return windows.restore(origins, np.hstack([past, windows.targets(origins)]))


def test_ten_values_with_window_three_give_seven_pairs():
    split = split_of(np.arange(10), 1, window=3)
    pairs = pairs_of(split, np.concatenate([split.training, split.validation]))
    np.testing.assert_allclose(pairs, [np.arange(n, n + 4) for n in range(7)], atol=1e-12)
    evaluation = trained(np.arange(10), 1, window=3).evaluation
    assert (evaluation.training_pairs, evaluation.validation_pairs) == (5, 2)


@given(
    st.lists(st.integers(1, 60), max_size=3),
    st.sets(st.integers(30, 70), max_size=4),
    st.integers(1, 6),
    st.integers(1, 4),
)
def test_pairs_are_the_unbroken_runs_on_one_side_of_the_split(lengths, holes, window, horizon):
    # Each value names its series and row.
    many = [1000.0 * place + np.arange(rows) for place, rows in enumerate([100, *lengths])]
    many[0][list(holes)] = np.nan
    training, validation = [], []
    for values in many:
        cut = len(values) - max(horizon, round(0.15 * len(values)))
        for origin in range(window, len(values) - horizon + 1):
            if not np.isnan(run := values[origin - window : origin + horizon]).any():
                training += [run] * (origin + horizon <= cut)
                validation += [run] * (origin >= cut)
    split = split_of(many, horizon, window=window, max_gap=0)
    np.testing.assert_allclose(pairs_of(split, split.training), training, atol=1e-9)
    np.testing.assert_allclose(pairs_of(split, split.validation), validation, atol=1e-9)


def test_no_window_crosses_missing_times():
    rows = np.r_[0:40, 45:100]
    split = split_of(Series(rows, HOURS[rows]), window=5)
    pairs = pairs_of(split, np.concatenate([split.training, split.validation]))
    np.testing.assert_allclose(np.diff(pairs[:, :5]).max(), 1)
    assert not ((pairs[:, 0] < 40) & (pairs[:, -1] > 44)).any()


def test_a_filled_value_is_an_input_but_no_target():
    values = np.arange(40.0)
    values[20] = np.nan
    split = split_of(values, 1, window=3)
    np.testing.assert_allclose(pairs_of(split, np.array([21])), [[18, 19, 19, 21]])
    for origin, counts in ((20, False), (21, True)):
        source = Pairs(split.windows, np.array([origin]), ["prediction"], 1)
        assert next(source.batches(0, np.random.default_rng(0))).mask.item() is counts


def test_validation_rows_reach_no_scaler_and_no_weight():
    def learned(change):
        values, heat, kind = wave(200), wave(200, 1), np.array(["a", "b"] * 100)
        if change:
            values[170:], heat[170:], kind[170:] = 900, -500, "c"
        series = Series(values, HOURS[:200], {"heat": heat, "kind": kind})
        return trained(series, window=None, steps=20)._ensemble

    one, other = learned(False), learned(True)
    assert one.recipe.scalers[""] == [wave(200)[:170].mean(), wave(200)[:170].std()]
    assert one.recipe.numbers["heat"] == [wave(200, 1)[:170].mean(), wave(200, 1)[:170].std()]
    first, second = (attrs.asdict(each.recipe) | {"latest": None} for each in (one, other))
    assert first == second
    np.testing.assert_array_equal(one.ridge, other.ridge)
    np.testing.assert_array_equal(one.network.parameters.flat, other.network.parameters.flat)


def test_windows_are_views():
    windows = split_of(wave(1000), window=100).windows
    assert windows.past.shape == (901, 100) and np.shares_memory(windows.past, windows.values)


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


def test_an_epoch_has_each_pair_once_in_batches_of_a_fixed_size():
    split = split_of(np.arange(300.0))
    source = Pairs(split.windows, split.training, ["prediction"], 64)
    batches = list(source.batches(0, np.random.default_rng(0)))
    assert [len(batch.mask) for batch in batches] == [64, 64, 64, 49]
    levels = np.concatenate([batch.inputs["context"][:, 0] for batch in batches])
    assert len(set(levels)) == len(split.training)


def test_the_work_of_an_epoch_grows_with_the_rows(tmp_path):
    for rows, steps in ((300, 4), (3000, 40)):
        forecaster().fit(wave(rows), max_epochs=1, checkpoints=tmp_path / str(rows))
        trainer = tl.load_trainer(tmp_path / str(rows), backend="numpy", threads=1)
        assert trainer.progress.steps == steps


def test_the_ridge_recovers_a_linear_process():
    values = np.random.default_rng(0).normal(size=20_000)
    for row in range(2, len(values)):
        values[row] += 0.5 * values[row - 1] - 0.3 * values[row - 2]
    split = split_of(values, 1, window=6)
    windows, origins = split.windows, split.validation
    departures = windows.ridge_inputs(origins) @ fit_ridge(windows, split.training)
    best = 0.5 * values[origins - 1] - 0.3 * values[origins - 2]
    assert np.abs(windows.restore(origins, departures)[:, 0] - best).mean() < 0.03


def test_a_stub_of_a_series_does_not_shorten_the_window():
    alone = split_of(wave(), window=None).windows.recipe.window
    split = split_of([wave(), wave(6)], window=None)
    assert split.windows.recipe.window == alone > 24
    assert split.notes == ["Too short or broken to train on: series ['1']."]


def test_too_few_rows_say_how_many_are_needed():
    with pytest.raises(tl.UsageError, match=r"need 13 steps in a row.*has 20 values"):
        trained(wave(20), 12, window=None)


def test_the_window_stops_growing_with_the_horizon():
    assert split_of(wave(6000), 500, window=None).windows.recipe.window == 384


def test_a_ridge_over_a_very_long_window_shares_its_oldest_weights():
    values = np.random.default_rng(0).normal(size=5000)
    for row in range(1, len(values)):
        values[row] += 0.5 * values[row - 1]
    split = split_of(values, 1, window=384 * 3)
    windows, origins = split.windows, split.validation
    weights = fit_ridge(windows, split.training)
    assert np.array_equal(weights[:768:2], weights[1:768:2])
    predicted = windows.restore(origins, windows.ridge_inputs(origins) @ weights)[:, 0]
    assert np.abs(predicted - 0.5 * values[origins - 1]).mean() < 0.1
