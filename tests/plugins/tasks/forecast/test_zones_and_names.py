import numpy as np
import pytest

import tapeloom as tl

pandas = pytest.importorskip("pandas")
VALUES = np.sin(np.arange(100.0))


def fitted(data, **settings):
    model = tl.tasks.Forecaster(3, units=4, window=5, backend="numpy", **settings)
    model.fit(data, max_steps=1)
    return model


@pytest.mark.parametrize(
    ("step", "recorded", "shown"),
    [
        ("MS", "Europe/Berlin", None),
        ("QE", "Australia/Sydney", None),
        ("B", "Asia/Tokyo", None),
        ("D", "Europe/Berlin", None),
        ("W", "Europe/London", None),
        ("h", "Europe/Berlin", None),
        ("D", "UTC", "Europe/Berlin"),
    ],
)
def test_days_and_months_follow_the_local_calendar(step, recorded, shown):
    index = pandas.date_range(end="2023-10-31", periods=103, freq=step, tz=recorded)
    if shown:
        index = (index + pandas.Timedelta(days=9)).tz_convert(shown)
    utc = index.tz_convert(None).to_numpy()
    series = pandas.Series(VALUES, index[:100], name="y")
    listed = tl.tasks.Series(VALUES, list(index[:100].to_pydatetime()))
    for data, target in ((series, None), (series.to_frame(), "y"), (listed, None)):
        model = fitted(data, target=target)
        forecast = model.predict(data)
        assert np.array_equal(forecast.time, utc[100:]) and not forecast.notes
        assert np.array_equal(model.backtest(data, 97).time, utc[97:100])


@pytest.mark.parametrize(
    ("dtype", "cell", "expected"),
    [("Int64", 2, [2, np.nan]), ("boolean", True, [1, np.nan]), ("string", "a", ["a", ""])],
)
def test_nullable_columns_have_gaps(dtype, cell, expected):
    frame = pandas.DataFrame({"c": pandas.array([cell, None], dtype)})
    series = tl.tasks.Series([1.5, pandas.NA], covariates=frame)
    np.testing.assert_array_equal(series.values, [1.5, np.nan])
    np.testing.assert_equal(series.covariates["c"].tolist(), expected)


def table(names, days=None):
    days = np.datetime64("2024-01-01") + (np.arange(100) if days is None else days)
    return {"date": days, "site": names, "y": VALUES}


def test_spellings_of_a_name_are_one_series():
    clean, mixed = table(["North"] * 100), table(["North"] * 60 + ["north"] * 40)
    expected = fitted(clean, target="y", series="site").predict(clean).prediction
    model = fitted(mixed, target="y", series="site")
    for data in (mixed, table(["NORTH"] * 100)):
        forecast = model.predict(data)
        assert np.array_equal(forecast.prediction, expected) and set(forecast.series) == {"North"}
        assert "as 'North'" in forecast.notes[0]


def test_names_that_share_times_stay_apart_and_na_is_a_name():
    data = table(["NA", "na"] * 50, np.arange(100) // 2)
    forecast = fitted(data, target="y", series="site").predict(data)
    assert forecast.series.tolist() == ["NA"] * 3 + ["na"] * 3
    assert "'NA' and 'na' look alike" in forecast.notes[-1]
