from pathlib import Path

import numpy as np
import pytest

import tapeloom as tl
from support.forecasting import HOURS, forecaster, trained, wave
from support.whole_tasks import whole_file
from tapeloom.extend import read_snapshot

pytest.importorskip("onnx")
RELEASE = Path(__file__).parents[3] / "release" / "version_0_1_0"
DAYS = np.datetime64("2023-01-02") + np.arange(1000)


def rounded(values):
    return np.asarray(values, "float32").astype("float64")


def assert_same(found, expected):
    np.testing.assert_allclose(found["prediction"], expected.prediction, rtol=2e-6, atol=2e-6)
    if expected.quantiles:
        bounds = list(expected.quantiles.values())
        np.testing.assert_allclose(found["quantiles"], bounds, rtol=2e-6, atol=2e-6)


def shaken(model, share):
    """Give the heads weights with which each input moves the forecast."""
    random = np.random.default_rng(0)
    for name, array in model.model.parameters.items():
        model.model.parameters[name] = random.normal(0, 0.15, array.shape).astype("float32")
    saved = model._ensemble.describe() | {"network_share": share}
    model.model.metadata["forecast"] = saved | {
        "ridge": random.normal(0, 0.1, saved["ridge"].shape)
    }
    return model


def pair(model, folder, share=0.75):
    """Return a forecaster and its whole-task file, after a trip through a .tape."""
    shaken(model, share).save(folder / "a.tape")
    model = tl.tasks.Forecaster.load(folder / "a.tape", backend="numpy")
    return model, whole_file(model.model, folder)


@pytest.mark.parametrize(
    ("settings", "share"),
    [
        ({"quantiles": (0.1, 0.5, 0.9)}, 0.25),
        ({"window": 5, "season": 12}, 1.0),
        ({"window": 1}, 0.5),
        ({}, 0.0),
    ],
)
def test_any_history_gives_what_predict_does(tmp_path, settings, share):
    model, run = pair(trained(wave(), steps=1, **settings), tmp_path, share)
    values, nan = rounded(wave(40, seed=1)), [np.nan]
    for history in (
        values,
        values[:1],
        values[:8],
        [*values[:30], *nan * 3, *values[:4], *nan * 2],
        [*nan * 2, *values, *nan * 5, *values[:9]],
        [0.0] * 20,
        [7.5] * 20,
        [0.0] * 19 + [1.0],
        [-1.0, *[9.0] * 30, 0.0, 0.0, 0.0],
        -values,
    ):
        assert_same(run({"history": history}), model.predict(np.array(history)))
    with pytest.raises(Exception, match="There is no value in the series"):
        run({"history": nan * 3})


@pytest.mark.parametrize(
    "times",
    [
        HOURS[:400],
        DAYS[np.is_busday(DAYS)][:400],
        np.datetime64("1950-01") + 3 * np.arange(400),
        HOURS[(np.arange(2000) % 24 >= 9) & (np.arange(2000) % 24 < 17)][:400],
        np.arange(400) * 2.5,
        ((np.datetime64("1990-01") + np.arange(200)).astype("M8[D]")[:, None] + [0, 4]).ravel(),
    ],
    ids=["hours", "weekdays", "quarters", "opening hours", "numbers", "twice a month"],
)
def test_rows_are_placed_by_their_times(tmp_path, times):
    times, values = times.astype("M8[s]") if times.dtype.kind == "M" else times, rounded(wave(400))
    model, run = pair(trained(tl.tasks.Series(values, times), steps=1, window=24), tmp_path)
    every = np.arange(400)
    for rows in (
        every,
        every[:1],
        np.delete(every, [390, 395, 396]),
        np.delete(every, range(378, 391)),
        np.append(every[::-1], [397, 398]),
    ):
        given = values[rows] + (np.arange(len(rows)) >= 400)
        expected = model.predict(tl.tasks.Series(rounded(given), times[rows]))
        assert_same(run({"history": given, "time": times[rows]}), expected)
    with pytest.raises(Exception, match="Give one series at a time"):
        run({"history": values[:60], "time": np.tile(times[:30], 2)})
    with pytest.raises(Exception, match="longer steps"):
        run({"history": values[::4], "time": times[::4]})
    with pytest.raises(Exception, match="the same number of rows"):
        run({"history": values[:60], "time": times})


@pytest.mark.parametrize("future", [(), ("heat", "day")])
def test_a_table_with_covariates_and_several_series(tmp_path, future):
    pandas, random = pytest.importorskip("pandas"), np.random.default_rng(0)
    rows = pandas.DataFrame(
        {
            "shop": np.repeat(["north", "south"], 120),
            "when": np.tile(HOURS[:120], 2).astype("M8[s]"),
            "load": rounded(np.append(wave(120), wave(120) - 20)),
            "heat": rounded(random.normal(10, 3, 240)),
            "wind": rounded(random.normal(size=240)),
            "day": random.choice(["work", "rest"], 240),
        }
    )
    model = forecaster(target="load", series="shop", future=future, window=30, quantiles=(0.2,))
    model.fit(rows, max_steps=1, reading=tl.tasks.ReadingOptions(missing=["-1"]))
    model, run = pair(model, tmp_path)
    later = rows[:60].copy()
    later.loc[57:, "load"] = np.nan
    later.loc[50, "load"] = -1
    later.loc[45:52, ["heat", "wind"]] = np.nan
    later.loc[51:56, "day"] = ["strike", "", " rest", "NA", "Work", "work"]
    falling = later.assign(load=np.where(later.index % 9 == 0, 90, later["load"] * 0))[:58]
    for table in (later, later[54:], later.drop(range(40, 48)), falling.reindex(range(58))):
        if future and len(table) == 58:
            table = pandas.concat([falling, later[58:]])
        for shop in ("north", "south", "new"):
            assert_same(run(table.assign(shop=shop)), model.predict(table.assign(shop=shop)))
    if future:
        with pytest.raises(Exception, match=r"needs '(heat|day)' for the 3 steps after the last"):
            run(later[:-1])


def test_outliers_and_absent_zeros(tmp_path):
    random = np.random.default_rng(0)
    days = DAYS[random.random(1000) < 0.6].astype("M8[s]")
    sold = 1.0 + random.poisson(2, len(days))
    model, run = pair(trained(tl.tasks.Series(sold, days), steps=1, window=72), tmp_path)
    for wild in ([], [-5], [-20, -3, -2], [-9, -1]):
        given = sold.copy()
        given[wild], given[-7] = 900, np.nan
        for rows in (slice(None), slice(-22, None)):
            expected = model.predict(tl.tasks.Series(given[rows], days[rows]))
            assert_same(run({"history": given[rows], "time": days[rows]}), expected)


@pytest.mark.parametrize(("step", "future"), [("h", ()), ("30min", ("heat",))])
def test_the_clocks_change_in_each_series_zone(tmp_path, step, future):
    pandas = pytest.importorskip("pandas")
    times, tables = pandas.date_range("2024-03-01", "2024-11-09", freq=step, tz="UTC"), {}
    for zone in ("Europe/Rome", "America/Denver"):
        local = times.tz_convert(zone)
        y, heat = rounded(wave(len(times), period=1) + local.hour), rounded(wave(len(times), 1))
        tables[zone] = pandas.DataFrame({"at": local.astype(str), "y": y, "heat": heat}, times)
    rows = pandas.concat(table.assign(site=zone)[:1600] for zone, table in tables.items())
    settings = {"target": "y", "series": "site", "window": 50, "quantiles": (0.2,)}
    model = trained(rows.reset_index(drop=True), 6, 1, future=future, **settings)
    model, run = pair(model, tmp_path)
    changes = {"Europe/Rome": "2024-10-27 01:00Z", "America/Denver": "2024-03-10 09:00Z"}
    for zone, change in changes.items():
        for since, length in [(-3, 60), (0, 60), (1, 60), (1, 3), (20, 50), (49, 60)]:
            origin = times.get_loc(change) + since
            table = tables[zone][origin - length : origin + 6].assign(site=zone)
            table.loc[times[origin] :, "y"] = np.nan
            expected = model.predict(table.reset_index(drop=True))
            assert_same(run(table.assign(at=table.index.tz_convert(None))), expected)


def test_a_run_folder_gives_its_refitted_weights(tmp_path):
    model, values = forecaster(), rounded(wave())
    model.fit(values, max_steps=20, checkpoints=tmp_path / "run")
    run = whole_file(tl.load(tmp_path / "run"), tmp_path)
    assert_same(run({"history": values}), model.predict(values))
    with pytest.warns(tl.TapeloomWarning, match="--whole-task"):
        tl.save(tl.load(tmp_path / "run"), tmp_path / "plain.onnx")
    exported = tl.load(tmp_path / "plain.onnx").parameters
    for name, array in model.model.parameters.items():
        np.testing.assert_array_equal(exported[name], array)


def test_a_released_run_gives_its_refitted_weights():
    run = RELEASE.parent / "f87e8e9/runs/forecast"
    stored = read_snapshot(run / "v000002.tape")
    refitted, loaded = stored["metadata"]["forecast"]["refitted"], tl.load(run).parameters
    assert any((array != stored["parameters"][name]).any() for name, array in refitted.items())
    for name, array in refitted.items():
        np.testing.assert_array_equal(loaded[name], array)


def test_what_cannot_be_written_is_named(tmp_path):
    with pytest.raises(tl.UsageError, match=r"the first forecaster"):
        tl.save(tl.load(RELEASE / "forecaster.tape"), tmp_path / "a.onnx", whole_task=True)
    gaps = np.random.default_rng(0).exponential(600, 600).cumsum().astype("m8[s]")
    model = trained(tl.tasks.Series(wave(600), HOURS[0] + gaps), steps=1)
    with pytest.raises(tl.UsageError, match="the gathering of irregular rows"):
        tl.save(model.model, tmp_path / "a.onnx", whole_task=True)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("length", [60, 3000])
def test_a_series_that_needs_more_digits_is_float64(tmp_path, length):
    values = 1e9 + np.sin(np.arange(length))
    model = tl.tasks.Forecaster(2, window=8, units=2, backend="numpy")
    model.fit(values, max_steps=1)
    found = whole_file(model.model, tmp_path)({"history": values})["prediction"]
    np.testing.assert_allclose(found, model.predict(values).prediction, rtol=0, atol=1e-4)


@pytest.mark.parametrize("spelled", [["FALSE", "TRUE"], ["0", "1"], ["no", "yes"]])
def test_another_spelling_of_a_category_gives_the_same_forecast(tmp_path, spelled):
    pytest.importorskip("pandas")
    holiday = np.random.default_rng(0).random(240) < 0.3
    rows = {"y": wave() + 9 * holiday, "holiday": holiday}
    model = trained(rows, target="y")
    later = rows | {"holiday": np.array(spelled, object)[holiday.astype(int)]}
    expected = model.predict(rows).prediction
    np.testing.assert_array_equal(model.predict(later).prediction, expected)
    found = whole_file(model.model, tmp_path)(later)["prediction"]
    np.testing.assert_allclose(found, expected, rtol=1e-5)
