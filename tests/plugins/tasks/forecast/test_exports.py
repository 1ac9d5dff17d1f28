"""Times, zones and steps as they come in exported files."""

import csv
import io
import pickle

import numpy as np
import pytest

import tapeloom as tl
from support import run_command
from support.forecasting import trained, wave
from tapeloom_plugins.tasks.forecast.cleaning import clean
from tapeloom_plugins.tasks.forecast.commands import spelled_times
from tapeloom_plugins.tasks.forecast.series import Series
from tapeloom_plugins.tasks.forecast.steps import find_clock

pandas = pytest.importorskip("pandas")
START = np.datetime64("2022-05-02T00", "us")  # A Monday.


def forecast(tmp_path, columns, **settings):
    table = pandas.DataFrame(columns)
    table.assign(y=wave(len(table))).to_csv(path := tmp_path / "a.csv", index=False)
    model = trained(path, 2, steps=0, target="y", **settings)
    return pickle.loads(pickle.dumps(model)).predict(path)


def tracked(series, clock=None):
    clock = clock or find_clock([series])
    (track,), notes = clean([series], clock, tl.tasks.Forecaster(3)._settings)
    return clock, track, " ".join(notes)


def seconds(counts):
    return START + (np.asarray(counts) * 1e6).astype("m8[us]")


QUARTERS = pandas.date_range(end="2022-05-20 23:45", periods=200, freq="15min")


@pytest.mark.parametrize(
    "columns",
    [
        {"station": 44, "measured": QUARTERS.strftime("%Y%m%d%H%M")},
        {"timestamp": QUARTERS.as_unit("us").astype("int64")},
        {"time": (QUARTERS - pandas.Timestamp("1899-12-30")) / pandas.Timedelta(days=1)},
        {"ts": QUARTERS.as_unit("s").astype("int64")},
        {"exported": "01/06/2022", "at": QUARTERS},
        {"date": "2022-06-01", "time": QUARTERS},
        {"day": QUARTERS.strftime("%Y%m%d"), "time": QUARTERS.strftime("%I:%M %p")},
        {"day": QUARTERS.date, "time": QUARTERS.strftime("%H:%M - ") + "23:59"},
    ],
)
def test_the_time_is_found(tmp_path, columns):
    if "day" in columns:  # Enough days to tell them from other numbers.
        columns = {name: np.tile(cells[-96:], 12) for name, cells in columns.items()}
        days = pandas.date_range(end="2022-05-20", periods=12).repeat(96)
        columns["day"] = days.strftime("%Y%m%d" if "PM" in columns["time"][-1] else "%Y-%m-%d")
    assert spelled_times(forecast(tmp_path, columns))[1] == "2022-05-21 00:15:00"


def test_times_that_a_spreadsheet_rounded_are_named(tmp_path):
    with pytest.raises(tl.UsageError, match="lost its last digits"):
        forecast(tmp_path, {"time": ["1.65145E+18"] * 50 + ["1.65146E+18"] * 50})


@pytest.mark.parametrize(
    ("step", "zone", "end", "following"),
    [
        ("D", "Australia/Sydney", "2023-04-01", ["2023-04-02", "2023-04-03"]),
        ("B", "Asia/Kolkata", "2023-03-31", ["2023-04-03", "2023-04-04"]),
        ("ME", "America/Denver", "2023-02-28", ["2023-03-31", "2023-04-30"]),
        ("W", "Europe/London", "2023-10-22", ["2023-10-29", "2023-11-05"]),
        (
            "bh",
            "America/New_York",
            "2023-03-17 15:00",
            ["2023-03-17 16:00:00", "2023-03-20 09:00:00"],
        ),
        ("h", "Europe/Lisbon", "2023-03-27", [f"2023-03-27 0{h}:00:00+01:00" for h in (1, 2)]),
    ],
)
def test_output_shows_the_local_time(tmp_path, step, zone, end, following):
    index = pandas.date_range(end=end, periods=240, freq=step).tz_localize(zone, nonexistent="NaT")
    index = index.dropna()
    series = pandas.Series(wave(len(index)), index)
    for result in (forecast(tmp_path, {"at": index}), trained(series, 2, 0).predict(series)):
        assert spelled_times(result) == following and not result.notes


def test_each_series_has_its_own_offsets(tmp_path):
    days = pandas.date_range(end="2023-04-10", periods=60)
    at = [*days.tz_localize("Europe/Oslo").astype(str), *days.tz_localize("US/Pacific").astype(str)]
    result = forecast(tmp_path, {"at": at, "city": ["a"] * 60 + ["b"] * 60}, series="city")
    assert spelled_times(result) == ["2023-04-11", "2023-04-12"] * 2


def opening(hours, days, weeks=6):
    return seconds(
        [(w * 7 + d) * 86400 + h * 3600 for w in range(weeks) for d in days for h in hours]
    )


@pytest.mark.parametrize(
    ("hours", "days", "weeks", "season"),
    [
        (np.arange(9.5, 16, 0.5), range(5), 6, 13),
        (np.arange(9.5, 16, 1 / 4), range(5), 1, 26),
        ([8, 9, 10, 11, 14, 15, 16], range(6), 6, 7),
        (range(6, 22), range(7), 2, 16),
        (range(24), range(5), 4, 24),
        (range(2, 24), range(7), 4, 22),
        ([0], range(6), 9, 6),
        ([0], [0, 1, 2, 3, 6], 9, 5),
    ],
)
def test_opening_times_are_a_calendar(hours, days, weeks, season):
    times = opening(hours, days, weeks)
    clock, track, notes = tracked(Series(wave(len(times)), times))
    assert (len(track), clock.season(), notes) == (len(times), season, "")
    following = opening(hours, days, weeks + 1)[len(times) :]
    assert (clock.advance(times[-1:], np.arange(1, len(following) + 1)) == following).all()


def test_opening_times_may_jitter():
    times = opening(range(9, 17), range(5))
    jitter = np.random.default_rng(0).integers(-9, 9, len(times)).astype("m8[s]")
    clock, track, notes = tracked(Series(wave(len(times)), times + jitter))
    assert (clock.size, len(clock.openings), len(track), notes) == (3600, 40, 240, "")


def test_a_holiday_is_closed_and_a_stray_row_is_left_out():
    times = np.delete(opening(range(9, 17), range(5), 10), range(360, 368))
    times = np.append(times, seconds([3 * 3600]))
    _, track, notes = tracked(Series(wave(len(times)), times))
    assert len(track) == 392 and not np.isnan(track.filled).any()
    assert "taken as closed" in notes and "outside the opening times in data row 392" in notes


@pytest.mark.parametrize("share", [0.02, 0.3])
def test_rows_that_are_missing_by_chance_make_no_calendar_and_no_log(share):
    for length in (100, 250, 600, 3000):
        hours = np.flatnonzero(np.random.default_rng(length).random(length) > share)
        clock = find_clock([Series(wave(len(hours)), seconds(hours * 3600))])
        assert (clock.size, clock.openings, clock.gathering) == (3600, (), None)


def test_a_log_is_sampled_and_any_cut_of_it_can_be_forecast():
    spans = np.random.default_rng(1).exponential(270, 900)
    spans[[500, 880]] = 20_000
    times, values = seconds(spans.cumsum()), wave(900, period=200)
    values[885:888] = np.nan
    clock, track, _ = tracked(Series(values, times))
    expected = pandas.Series(values, times).resample("5min").last().ffill()
    assert clock.size == 300 and (track.times == expected.index).all()
    np.testing.assert_array_equal(track.filled, expected)
    model = trained(Series(values, times), steps=0)
    for first, last in [(3, 502), (477, 700), (860, 882), (870, 889)]:
        result = model.predict(Series(values[first:last], times[first:last]))
        assert result.time[0] == pandas.Timestamp(times[last - 1]).ceil("5min")


def test_a_polled_sensor_that_logs_only_changes():
    values = np.round(wave(4000, period=1440, noise=0.02), 1)
    changed = np.flatnonzero(np.diff(values, prepend=0))
    clock, track, _ = tracked(Series(values[changed], seconds(changed * 60)))
    assert clock.gathering == "last" and not np.isnan(track.observed).any()


def test_a_log_whose_seconds_were_dropped():
    minutes = np.random.default_rng(0).exponential(3, 900).cumsum().round()
    clock, track, _ = tracked(Series(wave(900), seconds(minutes * 60)))
    assert clock.gathering == "last" and not np.isnan(track.observed).any()


def test_a_few_dense_days_make_no_calendar():
    times = seconds(np.append(np.arange(1200) * 3600, 1200 * 3600 + np.arange(4320) * 60))
    clock, track, _ = tracked(Series(wave(5520), times))
    assert (clock.size, clock.openings, len(track)) == (3600, (), 1272)


def test_two_logs_in_one_column_are_refused():
    times = seconds(np.random.default_rng(0).exponential(60, (2, 300)).cumsum(axis=1).ravel())
    with pytest.raises(tl.UsageError, match="--series"):
        tracked(Series(wave(600), times))


def test_rows_that_get_denser_are_all_used():
    dense = 200 * 1800 + np.random.default_rng(0).exponential(200, 900).cumsum()
    times, values = seconds(np.append(np.arange(200) * 1800, dense) + 900), wave(1100)
    _, track, notes = tracked(Series(values, times))
    expected = pandas.Series(values, times).resample("30min", offset="15min").mean()
    np.testing.assert_allclose(track.observed, expected)
    assert (track.times == expected.index).all() and "mean of its rows" in notes


def test_a_few_sparser_rows_last_until_the_next():
    times = seconds(np.append(np.arange(30) * 3600, 30 * 3600 + np.arange(3000) * 300))
    clock, track, _ = tracked(Series(wave(3030), times))
    assert clock.size == 300 and len(track) == 3360 and not np.isnan(track.observed).any()


def test_the_command_takes_a_wide_file(tmp_path):
    months = pandas.period_range("2018-01", "2023-12", freq="M").strftime("%b %Y")
    table = pandas.DataFrame([wave(72), wave(72, 1)], ["NA", "EU"], months)
    table.to_csv(tmp_path / "a.csv", index_label="market")
    flags = ["--horizon", 1, "--run", "run", "--max-steps", 1, "--backend", "numpy"]
    run_command("forecast", "train", "a.csv", "--wide", *flags, cwd=tmp_path)
    done = run_command("forecast", "predict", "run", "a.csv", "--backend", "numpy", cwd=tmp_path)
    rows = [(row["series"], row["time"]) for row in csv.DictReader(io.StringIO(done.stdout))]
    assert rows == [("NA", "2024-01-01"), ("EU", "2024-01-01")]
