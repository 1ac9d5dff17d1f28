import csv
import io
import json

import numpy as np
import pytest

import tapeloom as tl
from support import run_command
from support.forecasting import HOURS, trained, wave

pandas = pytest.importorskip("pandas")
NUMPY = ["--backend", "numpy", "--threads", "1"]


def frame(rows=120):
    columns = {"load": wave(rows).round(2), "heat": wave(rows, 1).round(2)}
    wind = np.array(["north", "south", "east"])[np.arange(rows) % 3]
    return pandas.DataFrame({"when": HOURS[:rows].astype("M8[s]"), **columns, "wind": wind})


def spelled(table, **formats):
    columns = {name: table["when"].dt.strftime(form) for name, form in formats.items()}
    return pandas.concat([pandas.DataFrame(columns), table.drop(columns="when")], axis=1)


def outcome(source):
    model = trained(source, target="load")
    result = model.predict(source)
    return model.evaluation.mae, result.time.tolist(), result.prediction.tolist()


@pytest.mark.parametrize(
    "formats",
    [
        {"Date": "%d.%m.%Y %H:%M"},
        {"date": "%Y-%m-%d", "Time": "%H:%M"},
        {"date": "%Y-%m-%d", "hour": "%H"},
        {"Year": "%Y", "Month": "%m", "Day": "%d", "Hour": "%H"},
    ],
)
def test_the_time_is_found_however_it_is_written(tmp_path, formats):
    table = spelled(frame(), **formats).rename(columns={"load": " LOAD "})
    table.insert(0, "No", range(len(table)))
    table.to_csv(tmp_path / "a.csv", sep=";", decimal=",", index=False, encoding="utf-16")
    assert outcome(tmp_path / "a.csv") == outcome(frame())


def test_a_table_gives_what_its_arrays_give():
    table = frame()
    series = tl.tasks.Series(table["load"], table["when"], table[["heat", "wind"]])
    expected = trained(series).predict(series).prediction.tolist()
    for source in (table, table.set_index("when"), table.to_dict("list"), table.to_dict("records")):
        assert outcome(source)[2] == expected


def test_columns_are_matched_by_name():
    model, table = trained(frame(), target="load"), frame()
    moved = table[["wind", "load", "when", "heat"]].rename(columns=str.upper).assign(more=1)
    assert model.predict(moved).prediction.tolist() == model.predict(table).prediction.tolist()
    with pytest.raises(tl.UsageError, match="needs the column 'heat'"):
        model.predict(table.drop(columns="heat"))
    table.loc[119, "wind"] = "west"
    assert "'wind' has a rare or new text in data row 119" in model.predict(table).notes[0]


@pytest.mark.parametrize(("target", "holds"), [("when", "dates"), ("wind", "words")])
def test_a_target_must_hold_numbers(tmp_path, target, holds):
    frame().to_csv(tmp_path / "a.csv", index=False)
    with pytest.raises(tl.UsageError, match=f"'{target}' holds {holds}, but a forecast needs"):
        trained(tmp_path / "a.csv", target=target)


def test_a_backtest_of_interleaved_series_names_the_tables_rows():
    parts = [frame().assign(site="a"), frame().assign(site="b", load=lambda t: -t["load"])]
    table = pandas.concat(parts).sort_values("when", kind="stable", ignore_index=True)
    result = trained(table[:200], target="load", series="site").backtest(table, 200)
    assert sorted(set(result.origin)) == list(range(200, 236))
    np.testing.assert_array_equal(result.series, table["site"][result.origin])
    np.testing.assert_array_equal(result.actual, table["load"][result.origin + 2 * result.step - 2])


def test_the_commands(tmp_path):
    def forecast(*arguments, **options):
        return run_command("forecast", *arguments, *NUMPY, cwd=tmp_path, **options)

    def rows(*arguments):
        return list(csv.DictReader(io.StringIO(forecast(*arguments).stdout)))

    table = frame(240).assign(site="=1+1")
    for name, part in {"old": table[:200], "all": table, "last": table[-12:]}.items():
        part.to_csv(tmp_path / f"{name}.csv", index=False)
    flags = ["--target", "load", "--horizon", 3, "--run", "run", "--window", 12, "--max-steps", 50]
    flags += ["--quantiles", "0.1,0.9", "--series", "site"]
    report = json.loads(forecast("train", "old.csv", *flags, "--json").stdout)
    assert list(report["mae"]) == [
        "model",
        "network",
        "ridge",
        "last_value",
        "seasonal",
        "last_week",
    ]

    # A new process needs only the checkpoint and the latest raw rows.
    model = tl.tasks.Forecaster.load(tmp_path / "run", backend="numpy")
    predicted = rows("predict", "run", "last.csv")
    assert list(predicted[0]) == ["step", "time", "prediction", "q0.1", "q0.9", "series"]
    assert predicted[0]["time"] == "2024-01-11 00:00:00" and predicted[0]["series"] == "'=1+1"
    expected = model.predict(table).prediction
    assert [float(row["prediction"]) for row in predicted] == pytest.approx(expected)

    first = rows("backtest", "run", "all.csv", "--start", 200)[0]
    assert list(first)[:4] == ["origin", "step", "prediction", "actual"]
    assert (first["origin"], first["step"], float(first["actual"])) == ("200", "1", table.load[200])

    refused = forecast("train", "all.csv", *flags, check=False)
    assert refused.returncode == 1 and "tapeloom forecast retrain run all.csv" in refused.stderr
    refused = forecast("train", "old.csv", *flags, "--horizon", 4, check=False)
    assert refused.returncode == 1 and "run holds a model of another shape" in refused.stderr
    retrained = forecast("retrain", "run", "all.csv", "--out", "b.tape", "--max-steps", 5, "--json")
    result = json.loads(retrained.stdout)
    saved = tl.tasks.Forecaster.load(tmp_path / "b.tape", backend="numpy")
    assert result["replaced"] == (result["new"]["mae"]["model"] <= result["old"]["mae"]["model"])
    kept = result["new"]["mae"] if result["replaced"] else model.evaluation.mae
    assert saved.evaluation.mae == kept


@pytest.mark.parametrize(
    ("name", "target", "horizon", "last_value", "ridge"),
    [
        ("daily-min-temperatures", "Temp", 7, 2.62, 2.03),
        ("monthly-sunspots", "Sunspots", 12, 23.9, 18.2),
        ("pollution", "TEMP", 24, 4.58, 2.11),
        ("airline-passengers", "Passengers", 12, None, None),
    ],
)
def test_defaults_beat_the_references(
    shared_data, tmp_path, name, target, horizon, last_value, ridge
):
    path = shared_data / "tables" / f"{name}.csv"
    lines = path.read_bytes().strip().splitlines(keepends=True)
    start = (len(lines) - 1) * 4 // 5
    (tmp_path / "train.csv").write_bytes(b"".join(lines[: start + 1]))
    model = tl.tasks.Forecaster(horizon, target=target, threads=1)
    model.fit(tmp_path / "train.csv")
    errors = model.backtest(path, start).errors
    assert not errors.loses_to
    if ridge:
        assert errors.mae["last_value"] == pytest.approx(last_value, rel=3e-3)
        assert errors.mae["model"] < ridge
