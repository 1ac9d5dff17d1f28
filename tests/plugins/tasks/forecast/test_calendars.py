"""Forecasts go on with the dates of their data. pandas and the standard library give the truth."""

import datetime

import numpy as np
import pytest

import tapeloom as tl
from support.forecasting import forecaster, trained, wave
from tapeloom_plugins.tasks.forecast import weeks

pandas = pytest.importorskip("pandas")
offsets = pandas.offsets


def dates(freq, first="2011-01-01", last="2024-12-31"):
    return pandas.date_range(first, last, freq=freq).to_numpy().astype("M8[D]")


def both(*parts):
    return np.unique(np.concatenate(parts))


def fiscal(year_end, weeks):
    return both(*(dates(year_end) + 7 * week for week in np.cumsum([0, *weeks[:-1]])))


RETAIL = offsets.FY5253(weekday=5, startingMonth=1, variation="nearest")
AUGUST = offsets.FY5253(weekday=4, startingMonth=8, variation="last")
CALENDARS = {
    **{freq: dates(freq) for freq in ("BMS", "BME", "ME", "BQS", "BQE-NOV", "SMS", "SME")},
    **{freq: dates(freq) for freq in ("WOM-3FRI", "WOM-1TUE", "LWOM-THU")},
    **{f"{n} business days": dates(f"{n}B", "2022-01-03") for n in (2, 3, 4)},
    "Mondays, Wednesdays and Fridays": both(dates("W-MON"), dates("W-WED"), dates("W-FRI")),
    "business years": dates("BYE", "1990-01-01", "2040-12-31"),
    "the 30th": np.minimum(dates("MS") + 29, dates("ME")),
    "third business day": np.busday_offset(dates("BMS"), 2),
    "paydays": np.busday_offset(dates("SME"), 0, "backward"),
    "1st and 5th": both(dates("MS"), dates("MS") + 4),
    "Mondays and Thursdays": both(dates("W-MON"), dates("W-THU")),
    "dekads": both(*(dates("MS") + day for day in (0, 10, 20))),
    "first and third Mondays": both(dates("WOM-1MON"), dates("WOM-3MON")),
    "terms": both(dates("YS-JAN"), dates("YS-APR"), dates("YS-SEP")),
    "16 days from New Year": both(*(dates("YS") + day for day in range(0, 365, 16))),
    "4-4-5": np.datetime64("2011-01-01") + 7 * np.cumsum([4, 4, 5] * 50),
    "4-5-4 with 53 weeks": fiscal(RETAIL, [4, 5, 4] * 4),
    "4-4-5 starts": fiscal(AUGUST, [4, 4, 5] * 4) + 1,
    "13 periods": fiscal(RETAIL, [4] * 13),
    "fiscal quarters": fiscal(RETAIL, [13] * 4),
}


@pytest.mark.parametrize("name", CALENDARS)
def test_the_dates_go_on(name, tmp_path):
    days, horizon = CALENDARS[name], min(26, len(CALENDARS[name]) // 4)
    past = np.delete(days[:-horizon], [5, 11])
    series = tl.tasks.Series(wave(len(past)), past)
    trained(series, horizon, steps=0).save(tmp_path / "a.tape")
    model = tl.tasks.Forecaster.load(tmp_path / "a.tape", backend="numpy")
    for rows in (len(past), 1):
        found = model.predict(tl.tasks.Series(wave(rows), past[-rows:])).time
        np.testing.assert_array_equal(found, days[-horizon:])


def test_each_series_keeps_its_own_calendar():
    days = {name: CALENDARS[name] for name in ("BMS", "ME", "WOM-3FRI")}
    many = {name: tl.tasks.Series(wave(156), each[:156]) for name, each in days.items()}
    found = trained(many, 12, steps=0).predict(many).time
    np.testing.assert_array_equal(found, np.concatenate([each[156:] for each in days.values()]))


def test_new_years_day_adds_no_thirteenth_month():
    days = np.busday_offset(dates("MS"), 0, "forward", holidays=both(dates("YS"), dates("YS-MAY")))
    series = tl.tasks.Series(wave(156), days[:156])
    result = trained(series, 12, steps=0).predict(series)
    np.testing.assert_array_equal(result.time, days[156:])


def test_a_holiday_moves_no_later_date():
    days = dates("W-FRI")[:104]
    moved = days - np.isin(np.arange(104), [14, 50, 67, 101])
    series = tl.tasks.Series(wave(102), moved[:102])
    np.testing.assert_array_equal(trained(series, 2, steps=0).predict(series).time, days[102:])


MONDAYS = pandas.date_range("2018-01-01", "2027-01-11", freq="W-MON")


@pytest.mark.parametrize(
    "formats",
    [
        {"week": "%G%V"},
        {"period": "%G-W%V"},
        {"period": "%G-%V"},
        {"KW": "KW %V/%G"},
        {"yw": "%G%V"},
        {"Year": "%G", "Week": "W%V"},
        {"year": "%Y", "week": "%V"},
        {"period": "%Y-W%V"},
        {"week_no": "%W", "year": "%Y"},
        {"period": "Week %V of %G"},
        {"period": "%G - W%V"},
        {"KW": "%V.%G"},
        {"yw": "%G%V.0"},
        {"year_num": "%G", "wk_no": "%V"},
        {"year": "%G", "weekly_orders": "%d", "week": "%V"},
    ],
)
def test_week_numbers_are_found_and_go_on_past_week_53(formats):
    table = pandas.DataFrame({name: MONDAYS[:-4].strftime(form) for name, form in formats.items()})
    table["y"] = wave(len(table))
    model = trained(table, 4, steps=0, target="y")
    np.testing.assert_array_equal(model.predict(table).time, MONDAYS[-4:])
    # By themselves, the weeks 202001 to 202010 would be months.
    np.testing.assert_array_equal(model.predict(table[106:114]).time, MONDAYS[114:118])


@pytest.mark.parametrize("weekday", [0, 6])
@pytest.mark.parametrize("order", ["by series", "by week", "newest first"])
def test_an_iso_week_beside_its_dates_own_year_keeps_its_place(weekday, order):
    spans = {"a": MONDAYS[:105], "b": MONDAYS[30:158], "c": MONDAYS[104:]}
    days = pandas.concat({k: pandas.Series(v) for k, v in spans.items()})
    if order != "by series":
        days = days.sort_values(ascending=order == "by week")
    dated = (days + pandas.Timedelta(days=weekday)).dt
    years, numbers = dated.year.to_numpy(float), dated.isocalendar().week.to_numpy(float)
    assert weeks.find_system(years, numbers, "week") == "ISO weeks"
    np.testing.assert_array_equal(weeks.counted_years(years, numbers), dated.isocalendar().year)
    right = dated.isocalendar().year.to_numpy(float)
    for rows in (slice(None), np.random.default_rng(0).permutation(len(days))):
        np.testing.assert_array_equal(weeks.counted_years(right[rows], numbers[rows]), right[rows])


def test_weeks_are_the_time_beside_quarters_too():
    table = MONDAYS.isocalendar()[["week", "year"]].reset_index(drop=True).astype(int)
    table.insert(0, "quarter", MONDAYS.quarter)
    table["y"] = wave(len(table))
    model = trained(table[:-4], 4, steps=0, target="y")
    np.testing.assert_array_equal(model.predict(table[:-4]).time, MONDAYS[-4:])


def test_years_of_52_weeks_and_quarters():
    rows = {"year": 2012 + np.arange(466) // 52, "week": 1 + np.arange(466) % 52, "y": wave(466)}
    found = trained(rows, steps=0, target="y").predict(rows).time.astype("M8[D]").astype(str)
    assert found.tolist() == ["2020-12-16", "2020-12-23", "2021-01-01"]
    rows = {"Year": 2012 + np.arange(40) // 4, "Quarter": ["Q1", "Q2", "Q3", "Q4"] * 10}
    rows["y"] = wave(40)
    found = trained(rows, 2, steps=0, target="y").predict(rows).time.astype("M8[D]").astype(str)
    assert found.tolist() == ["2022-01-01", "2022-04-01"]
    rows = {"quarter": 10 * rows["Year"] + 1 + np.arange(40) % 4, "y": wave(40)}
    assert trained(rows, 1, steps=0, target="y").predict(rows).time == np.datetime64("2022-01-01")


def test_the_flu_surveys_weeks_start_on_sunday(shared_data):
    path = shared_data / "wild" / "ILINet.csv"
    result = trained(path, 1, steps=0, target="% WEIGHTED ILI").predict(path)
    assert result.time[0] == np.datetime64("2020-02-16")  # The CDC's week 8.
    assert not any("skips" in note or "repeats in" in note for note in result.notes)


def load(times, zone=None):
    hours = times.tz_convert(zone or times.tz).hour
    return pandas.Series(wave(len(times), period=1) + 40 * np.isin(hours, [0, 7]), times)


@pytest.mark.parametrize("written", [False, True])
@pytest.mark.parametrize(
    ("zone", "follows", "ends"),
    [
        ("Europe/Berlin", None, ["2024-10-26 23:00", "2024-10-28 03:00", "2025-03-29 06:00"]),
        ("America/Chicago", None, ["2024-11-02 23:00", "2025-03-08 23:00", "2025-03-09 03:00"]),
        ("Europe/Berlin", "UTC", ["2024-10-26 23:00", "2025-03-29 06:00"]),
    ],
)
def test_a_daily_pattern_crosses_a_clock_change(zone, follows, ends, written):
    def data(part):
        return {"at": part.index.astype(str), "y": part.to_numpy()} if written else part

    truth = load(pandas.date_range("2024-02-20", "2025-04-05", freq="h", tz=zone), follows)
    target = "y" if written else None
    model = trained(data(truth[:2000]), 24, steps=0, window=48, target=target)
    for end in ends:
        past, ahead = truth[:end][-60:], truth[end:][1:25]
        result = model.predict(data(past))
        np.testing.assert_array_equal(result.local_time, ahead.index.tz_localize(None))
        np.testing.assert_allclose(result.prediction, ahead, atol=3)
        tested = model.backtest(data(pandas.concat([past, ahead])), 60)
        np.testing.assert_allclose(tested.prediction, result.prediction)
        assert tested.errors.mae["seasonal"] < 0.5


def test_steps_of_hours_stay_on_the_local_clock():
    times = pandas.date_range(end="2024-10-27 18:00", periods=1000, freq="6h")
    series = pandas.Series(wave(996), times[:-4].tz_localize("Europe/Paris"))
    result = trained(series, 4, steps=0).predict(series[-20:])
    np.testing.assert_array_equal(result.local_time, times[-4:])


def test_days_recorded_in_utc_stay_there_in_a_short_file():
    times = pandas.date_range(end="2024-10-29", periods=300, freq="D", tz=datetime.UTC)
    series = pandas.Series(wave(296), times[:-4].tz_convert("Europe/Paris"))
    result = trained(series, 4, steps=0).predict(series[-20:])
    np.testing.assert_array_equal(result.time, times[-4:].tz_convert(None))


@pytest.mark.parametrize(
    ("freq", "rows", "name", "lag"),
    [("h", 800, "last_week", 168), ("D", 900, "last_year", 364), ("min", 3500, "last_day", 1440)],
)
def test_a_longer_season_is_a_baseline(freq, rows, name, lag):
    values = np.resize(wave(lag, noise=3), rows) + wave(rows, 1, period=1)
    series = tl.tasks.Series(values, pandas.date_range("2022-01-01", periods=rows, freq=freq))
    model = forecaster(1)
    assert name in model.fit(series, max_steps=0).loses_to
    errors = model.backtest(series, rows - 100).errors
    assert errors.mae[name] == pytest.approx(np.abs(values[lag:] - values[:-lag])[-100:].mean())
    assert name.replace("_", " ") in errors.verdict
