import numpy as np
import pytest

import tapeloom as tl
from support.forecasting import HOURS, trained, wave
from tapeloom_plugins.tasks.forecast.series import Series

VALUES, TIMES = wave(100), HOURS[:100]


def outcome(series):
    model = trained(series)
    return model.predict(series).prediction.tolist(), " ".join(model.evaluation.notes)


def test_shuffled_rows_give_the_same_forecast():
    order = np.random.default_rng(0).permutation(100)
    forecast, notes = outcome(Series(VALUES[order], TIMES[order]))
    assert (forecast, "") == outcome(Series(VALUES, TIMES)) and "sorted by time" in notes


def test_the_last_row_of_a_time_is_used():
    forecast, notes = outcome(Series(np.insert(VALUES, 95, 999), np.insert(TIMES, 95, TIMES[95])))
    assert forecast == outcome(Series(VALUES, TIMES))[0]
    assert notes == "The time repeats in data row 96: the last row of each time is used."


def test_a_missing_row_an_empty_cell_and_a_masked_one_are_alike():
    hidden = np.isin(np.arange(100), [40, 41, 95])
    empty, notes = outcome(Series(np.where(hidden, np.nan, VALUES), TIMES))
    assert notes == "The value is empty in data rows 40-41, 95: the last value is carried forward."
    assert outcome(Series(np.ma.array(VALUES, mask=hidden), TIMES)) == (empty, notes)
    missing, notes = outcome(Series(VALUES[~hidden], TIMES[~hidden]))
    assert missing == empty and "skips steps before data rows 40, 93" in notes


def test_covariates_are_reported_by_name_and_row():
    heat = wave(100, 1)
    heat[10:16] = np.nan
    notes = outcome(Series(VALUES, TIMES, {"heat": heat}))[1]
    assert "Column 'heat' is empty in data rows 10-12: the last value" in notes
    assert "Column 'heat' is empty in data rows 13-15: the training mean" in notes


def test_a_mistyped_year_costs_only_its_row():
    times = TIMES.copy()
    times[50] = "0224-01-03T02"
    assert "goes back in data row 50" in outcome(Series(VALUES, times))[1]


def test_a_long_gap_in_the_last_window_leaves_the_values_since(tmp_path):
    model, values = trained(VALUES), VALUES.copy()
    values[90:95] = np.nan
    result = model.predict(values)
    assert result.prediction.tolist() == model.predict(values[95:]).prediction.tolist()
    assert "the fallback repeats" in result.notes[-1]
    model.save(tmp_path / "a.tape")
    patient = tl.tasks.Forecaster.load(tmp_path / "a.tape", max_gap=5, backend="numpy")
    filled = np.where(np.isnan(values), values[89], values)
    assert patient.predict(values).prediction.tolist() == model.predict(filled).prediction.tolist()


def test_interleaved_series_are_not_taken_for_repeats():
    with pytest.raises(tl.UsageError, match="--series"):
        trained(Series(VALUES, np.repeat(TIMES[:50], 2)))


def months(step=1):
    return np.datetime64("2015-09") + step * np.arange(1, 101)


@pytest.mark.parametrize(
    ("times", "season", "following"),
    [
        (TIMES, 24, ["2024-01-05T04", "2024-01-05T05"]),
        (np.datetime64("2023-11-21") + np.arange(100), 7, ["2024-02-29", "2024-03-01"]),
        (months(), 12, ["2024-02-01", "2024-03-01"]),
        (months().astype("M8[D]") - np.timedelta64(1, "D"), 12, ["2024-01-31", "2024-02-29"]),
        (months(3), 4, ["2040-12-01", "2041-03-01"]),
        (np.busday_offset("2024-01-01", np.arange(100)), 5, ["2024-05-20", "2024-05-21"]),
        (np.arange(100) / 2, 12, [50.0, 50.5]),
    ],
)
def test_the_step_and_the_season_follow_from_the_times(times, season, following):
    model = trained(Series(VALUES, times), 2, steps=0)
    found = model.predict(Series(VALUES, times)).time
    assert model.evaluation.season == season and not model.evaluation.notes
    np.testing.assert_array_equal(found, np.array(following, found.dtype))


def test_a_pandas_series_brings_its_times():
    pandas = pytest.importorskip("pandas")
    zoned = pandas.date_range("2024-03-29", periods=100, freq="h", tz="Europe/Berlin")
    periods = pandas.period_range("2015-10", periods=100, freq="M")
    for index, following in ((zoned, "2024-04-02T03"), (periods, "2024-02")):
        series = pandas.Series(VALUES, index)
        forecast = trained(series, steps=0).predict(series)
        assert forecast.time[0] == np.datetime64(following) and not forecast.notes


@pytest.mark.parametrize(
    ("data", "settings", "message"),
    [
        ([], {}, "at least one row"),
        (np.ones((50, 2)), {}, r"has \(50, 2\)"),
        (["a", "b"], {}, "must hold numbers"),
        (VALUES + 1j, {}, "holds complex"),
        (TIMES, {}, "holds datetime"),
        (np.append(VALUES, np.inf), {}, "infinite or huge in data row 100"),
        (np.full(50, np.nan), {}, "has 0 values"),
        ("load.csv", {}, "target="),
        (VALUES, {"covariates": "heat"}, r"Series\(values"),
        (VALUES, {"horizon": 0}, "horizon must be"),
        (VALUES, {"quantiles": [0]}, "above 0"),
        (VALUES, {"validation": 1}, "validation must be"),
    ],
)
def test_mistakes_are_named(data, settings, message):
    with pytest.raises(tl.UsageError, match=message):
        trained(data, **settings)


def test_data_unlike_the_training_data_is_refused():
    model = trained(Series(VALUES, TIMES, {"heat": VALUES}))
    minutes = TIMES[0] + np.arange(100).astype("m8[m]")
    for series, message in [
        (Series(VALUES, None, {"heat": VALUES}), "trained with dates"),
        (Series(VALUES, TIMES), "needs the covariate 'heat'"),
        (Series(VALUES, TIMES, {"heat": ["hot"] * 100}), "had numbers"),
        (Series(VALUES, minutes, {"heat": VALUES}), "shorter steps"),
    ]:
        with pytest.raises(tl.UsageError, match=message):
            model.predict(series)


@pytest.mark.filterwarnings("error")
def test_a_wild_value_gives_finite_errors():
    values = VALUES.copy()
    values[-5] = 1e60
    assert np.isfinite(list(trained(values, steps=50).evaluation.mae.values())).all()


DAYS = np.datetime64("2022-01-01") + np.arange(400)


@pytest.mark.parametrize(("share", "price"), [(0.35, 1), (0.1, 1), (0.6, 19.99)])
def test_days_without_a_sale_are_zeros(share, price):
    random = np.random.default_rng(0)
    sold = (random.random(400) < share) * (1 + random.poisson(3, 400)) * price
    sold[[0, -1]] = price
    listed = Series(sold[sold > 0], DAYS[sold > 0])
    assert outcome(listed)[0] == outcome(Series(sold, DAYS))[0]
    assert "read as 0" in outcome(listed)[1]
    assert "read as 0" not in trained(listed, absent="gap").evaluation.notes[0]


def test_days_without_a_reading_are_gaps_unless_told():
    kept = np.random.default_rng(0).random(400) < 0.6
    series = Series(wave(400)[kept], DAYS[kept])
    forecast, notes = outcome(series)
    assert min(forecast) > 15 and "--absent zero" in notes
    assert "read as 0" in trained(series, absent="zero").evaluation.notes[0]


@pytest.mark.parametrize(("rows", "level"), [(60, 20), (2, 90)])
def test_a_second_series_at_some_of_the_times_is_refused(rows, level):
    values = np.append(wave(400), wave(rows, 1) - 20 + level)
    with pytest.raises(tl.UsageError, match="--series"):
        trained(Series(values, np.append(DAYS, DAYS[-rows:])))


def test_the_hour_that_clocks_repeat_is_no_second_series():
    times = np.datetime64("2024-10-27T00:00") + 15 * np.r_[-90:12, 8:20]
    assert "repeats in" in outcome(Series(wave(len(times), noise=2), times))[1]


def test_longer_steps_are_refused_and_cost_no_other_series_its_forecast():
    daily = Series(VALUES, DAYS[:100])
    model, expected = trained(daily), outcome(daily)[0]
    for times in (DAYS[0] + 2 * np.arange(100), DAYS[0] + 7 * np.arange(100), months()):
        with pytest.raises(tl.UsageError, match="longer steps than the model's"):
            model.predict(Series(VALUES, times))
        result = model.predict({"a": daily, "b": Series(VALUES, times)})
        assert result.prediction.tolist() == expected and "'b' is left out" in result.notes[0]


METER = 13_000 + np.cumsum(wave(600) / 50)


@pytest.mark.parametrize(("rows", "wild"), [([590], 0), ([510, 597, 598], 65_535), ([504], 0)])
@pytest.mark.parametrize("in_training", [False, True])
def test_wild_readings_hardly_move_a_forecast(rows, wild, in_training):
    values = np.where(np.isin(np.arange(600), rows), wild, METER)
    model = trained(values if in_training else METER, window=96, steps=20)
    result = model.predict(values)
    expected = trained(METER, window=96, steps=20).predict(METER).prediction
    np.testing.assert_allclose(result.prediction, expected, atol=2)
    assert str(rows[0]) in result.notes[0]


def test_spikes_that_recur_and_a_new_level_are_kept():
    values = wave(600) + 200 * (np.arange(600) % 50 == 0)
    assert trained(values, window=100).predict(values).prediction[0] > 100
    values = np.append(METER, [0.5, 0.9])
    assert "a new level" in trained(METER, window=96).predict(values).notes[0]
