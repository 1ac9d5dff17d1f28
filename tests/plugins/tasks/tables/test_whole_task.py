import json
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

import tapeloom as tl
from support.whole_tasks import runner, whole_file
from tapeloom_plugins.tools.file_commands.convert import convert

pytest.importorskip("pandas")
pytest.importorskip("onnx")
RELEASE = Path(__file__).parents[3] / "release" / "version_0_1_0" / "runs"


def trained(rows, target, **options):
    recipe = tl.tasks.TableRecipe(units=8)
    return tl.tasks.TableModel.train(
        rows, target, recipe=recipe, max_steps=8, backend="numpy", **options
    )


def assert_same(model, run, rows):
    expected, found = model.predict(rows), run(rows)
    if model.classes:
        assert found["prediction"].tolist() == expected.values.tolist()
        np.testing.assert_allclose(found["probabilities"], expected.probabilities, atol=1e-6)
    else:
        assert list(found) == ["prediction"]
        np.testing.assert_allclose(found["prediction"], expected.values, rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("target", ["cost", "size"])
def test_gaps_marks_and_unseen_categories_are_treated_as_predict_does(shop, tmp_path, target):
    rows = shop()
    rows.loc[:20, "colour"] = None
    rows["features"] = np.where(np.arange(400) < 9, -999, np.arange(400) % 37)
    rows["grade"] = np.arange(400) % 3
    reading = tl.tasks.ReadingOptions(missing=["void", "7"], categorical=["grade"])
    model = trained(rows, target, reading=reading, ignore=list({"cost", "size"} - {target}))
    run = whole_file(model.model, tmp_path)
    assert [(each.name, each.type, each.shape) for each in run.session.get_inputs()] == [
        ("length", "tensor(float)", ["rows"]),
        ("colour", "tensor(string)", ["rows"]),
        ("features", "tensor(float)", ["rows"]),
        ("grade", "tensor(string)", ["rows"]),
    ]
    later = {
        "length": [1500, np.nan, -1e30, 1e30, 1200, 1999, 7, 1000.5, 1],
        "colour": ["red", None, "pink", "RED", " blue ", "Green.", "NA", "void", "None"],
        "features": [-999, 7, np.nan, 3, 40, 2, 1, 0, 5],
        "grade": ["0", "1.0", "2", "3", None, "x", "1", "2", "0"],
    }
    assert_same(model, run, later)
    assert_same(model, run, {name: column[:1] for name, column in later.items()})
    assert run({name: [] for name in later})["prediction"].shape == (0,)
    with pytest.raises(Exception, match="Column 'length' holds an infinite number"):
        run(later | {"length": [np.inf] * 9})


def test_dates_of_any_century(tmp_path):
    random = np.random.default_rng(0)
    days = np.datetime64("1890-01-01", "s") + random.integers(7 * 10**9, size=300)
    model = trained({"day": days, "y": random.normal(size=300)}, "y")
    edges = [f"{year}-{day}" for year in (1900, 2000, 2023, 2024) for day in ("03-01", "12-31")]
    edges = np.array([*edges, "2024-02-29T23:59", "1969-12-31T06", "2025-01-01", "NaT"], "M8[s]")
    assert_same(model, whole_file(model.model, tmp_path), {"day": np.append(days, edges)})


@pytest.mark.parametrize("labels", [[3, 10, -1], [False, True], [0.1, 2.5], ["é", "b"]])
def test_labels_keep_their_type(tmp_path, labels):
    rows = {"kind": ["a", "b", "c"] * 20, "y": (labels * 30)[:60]}
    model = trained(rows, "y", task="classification")
    run = whole_file(model.model, tmp_path)
    assert_same(model, run, rows)
    assert type(run(rows)["prediction"].tolist()[0]) is type(labels[0])
    stored = run.session.get_modelmeta().custom_metadata_map["classes"]
    assert json.loads(stored) == list(model.classes)


@pytest.mark.parametrize("name", ["classification", "regression"])
def test_the_command_writes_a_run_of_the_first_release(tmp_path, name):
    arguments = [str(RELEASE / name), str(tmp_path / "a.onnx"), "--whole-task"]
    assert CliRunner().invoke(convert, arguments, catch_exceptions=False).exit_code == 0
    model = tl.tasks.TableModel.load(RELEASE / name, backend="numpy")
    rows = {
        column["name"]: [*column["categories"][:2], "new"]
        if column["categories"]
        else [1, 2, np.nan]
        for column in model.model.metadata["table"]["columns"]
    }
    assert_same(model, runner(tmp_path / "a.onnx"), rows)


def test_what_is_left_out_or_cannot_be_written_is_named(tmp_path):
    path, x = tmp_path / "a.onnx", np.arange(40.0) ** 2
    model = trained({"prediction": x, "y": x}, "y").model
    with pytest.warns(tl.TapeloomWarning, match="leaves out the table model's.*--whole-task"):
        tl.save(model, path)
    with pytest.raises(tl.UsageError, match="a column named 'prediction'"):
        tl.save(model, path, whole_task=True)
    with pytest.raises(tl.UsageError, match="Leave out state"):
        tl.save(model, path, whole_task=True, state=True)
    with pytest.raises(tl.UsageError, match="Leave out into or whole_task"):
        tl.save(model, tmp_path / "b.onnx", whole_task=True, into=path)
    with pytest.raises(tl.UsageError, match="needs a table model, a forecaster or a text model"):
        tl.save(tl.load(path), path, whole_task=True)


def test_numbers_that_need_more_digits_are_float64(tmp_path):
    x = np.arange(400.0) % 97
    model = trained({"stamp": 1.7e9 + x, "x": x / 7, "y": 1e9 + x}, "y")
    run, rows = whole_file(model.model, tmp_path), {"stamp": 1.7e9 + x[:9], "x": x[:9]}
    assert [each.type for each in run.session.get_inputs()] == ["tensor(double)", "tensor(float)"]
    np.testing.assert_allclose(run(rows)["prediction"], model.predict(rows).values, 0, 1e-3)


def test_truth_values_and_unseen_sentinels_are_read_as_predict_reads_them(tmp_path):
    x = np.arange(60.0)
    model = trained({"flag": x % 2 > 0, "x": x, "y": x % 2}, "y")
    rows = {"flag": ["1", "0", "yes", "FALSE"], "x": [-999, -9999.9, -5, 3]}
    assert_same(model, whole_file(model.model, tmp_path), rows)
