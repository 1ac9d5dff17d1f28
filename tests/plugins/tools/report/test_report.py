import base64
import json
import re
from html.parser import HTMLParser
from xml.etree import ElementTree

import numpy as np
import pytest

import tapeloom as tl
from support import chain, normal, run_command
from support.forecasting import HOURS, forecaster, wave
from tapeloom_plugins.tools.report.wording import number, tick

matplotlib = pytest.importorskip("matplotlib")
MARKUP = "<script>alert(1)</script>$\\x$&amp;"


class Page(HTMLParser):
    """A report, checked on reading to hold nothing that runs or is fetched."""

    def __init__(self, path):
        super().__init__()
        self.images, self.rows, self.texts, self.current = {}, [], {}, None
        self.feed(path.read_text("utf-8"))
        assert not re.search(r"url\(|@import", self.texts["style"][0])

    def handle_starttag(self, tag, attributes):
        attributes, self.current = dict(attributes), tag
        assert tag not in ("script", "link", "iframe", "a")
        assert not any(name.startswith("on") or name == "href" for name in attributes)
        if "src" in attributes:
            drawing = base64.b64decode(attributes["src"].removeprefix("data:image/svg+xml;base64,"))
            assert ElementTree.fromstring(drawing).tag.endswith("svg")
            self.images[attributes["alt"]] = drawing
        if tag == "tr":
            self.rows.append([])
        if tag in ("td", "th"):
            self.rows[-1].append("")

    def handle_endtag(self, tag):
        self.current = None

    def handle_data(self, data):
        self.texts.setdefault(self.current, []).append(data)
        if self.current in ("td", "th"):
            self.rows[-1][-1] += data


def classifier():
    layers = tl.layers.Dense(5, activation="relu"), tl.layers.Dense(2)
    return chain(("batch", 3), *layers, backend="numpy")


def page_of(model, tmp_path):
    tl.save(model, tmp_path / "a.tape")
    return Page(tl.tasks.write_report(tmp_path / "a.tape"))


def test_a_run_shows_its_curves_and_graph(tmp_path):
    data, run = (normal(20, 3), np.arange(20) % 2), tmp_path / "run"
    trainer = tl.Trainer(classifier(), "cross_entropy", tl.optimizers.Adam(), metrics=["accuracy"])
    history = trainer.fit(data, batch_size=10, max_epochs=3, validation=data, checkpoints=run)
    printed = json.loads(run_command("report", run, "--json").stdout)
    assert printed == {"page": str(run / "report.html"), "steps": 6, "history": history}
    assert list(map(json.loads, (run / "history.jsonl").read_text().splitlines())) == history

    page = Page(run / "report.html")
    assert list(page.images) == ["Loss by step", "Accuracy by step"]
    assert page.texts["h3"] == ["Loss", "Accuracy"]
    assert f"validation {history[-1]['validation_loss']:#.4g}" in page.texts["figcaption"][0]
    assert page.rows[1:] == [
        ["x", "Input", "", "(batch, 3)", "0"],
        ["l0", "Dense", "x", "(batch, 5)", "20"],
        ["l1", "Dense", "l0", "(batch, 2)", "12"],
    ]


def test_a_forecaster_shows_errors_and_its_run_shows_forecasts(tmp_path):
    values, model = wave(), forecaster(quantiles=(0.1, 0.9))
    values[230] = np.nan
    data = {MARKUP: tl.tasks.Series(values, HOURS[:240])}
    evaluation = model.fit(data, max_steps=50, checkpoints=tmp_path / "run")
    model.save(tmp_path / "a.tape")
    shown = model.model.metadata["report"]["forecast"]
    np.testing.assert_array_equal(shown["actual"], values[204:])
    assert np.nanmean(np.abs(shown["predicted"] - shown["actual"])) < 0.5
    run, file = (Page(tl.tasks.write_report(tmp_path / name)) for name in ("run", "a.tape"))
    assert list(run.images) == ["Forecast against actual", *file.images] and file.images
    assert MARKUP in run.texts["figcaption"][0]
    for page in (run, file):
        assert page.rows[0][1] == "Mean absolute error" and "3 steps" in page.texts["dd"]
        assert float(page.rows[1][1]) == pytest.approx(evaluation.mae["model"], 1e-3)
        assert evaluation.verdict in page.texts["p"]
        assert page.texts["h3"][-1] == "Loss of the 0.9 quantile"


def test_a_confusion_matrix_keeps_labels_as_text(tmp_path):
    model = classifier()
    confusion = {"labels": [MARKUP, "是"], "counts": [[1200, 3], [4, 5]]}
    model.metadata["report"] = {"confusion": confusion, "notes": [MARKUP]}
    page = page_of(model, tmp_path)
    assert page.rows[:3] == [["", MARKUP, "是"], [MARKUP, "1,200", "3"], ["是", "4", "5"]]
    assert page.texts["li"] == [MARKUP] and any("1,205 of 1,212" in p for p in page.texts["p"])


def test_many_classes_show_the_commonest(tmp_path):
    model, labels = classifier(), [f"c{place}" for place in range(100)]
    model.metadata["report"] = {"confusion": {"labels": labels, "counts": np.diag(range(100))}}
    assert page_of(model, tmp_path).rows[0] == ["", *labels[60:]]


def test_a_scatter_leaves_the_hosts_plots_alone(tmp_path):
    model, settings = classifier(), matplotlib.rcParams.copy()
    model.metadata["report"] = {"scatter": {"actual": [1, 2, np.nan], "predicted": [1, 3, 2]}}
    assert list(page_of(model, tmp_path).images) == ["Predicted against actual"]
    assert dict.items(matplotlib.rcParams) == dict.items(settings)


def test_a_text_model_shows_its_samples(tmp_path):
    (tmp_path / "a.txt").write_text(MARKUP * 200)
    small = ["--units", 8, "--streams", 4, "--max-steps", 5, "--backend", "numpy"]
    run_command("text", "train", "a.txt", "--run", "run", *small, cwd=tmp_path)
    page = Page(tl.tasks.write_report(tmp_path / "run"))
    writer = tl.tasks.TextModel(tl.load(tmp_path / "run", backend="numpy"))
    assert page.texts["pre"] == [writer.sample(300, seed=seed) for seed in range(3)]


def test_mistakes_are_named_and_cost_no_file(tmp_path):
    model = classifier()
    model.metadata["report"] = "mine"
    with pytest.raises(tl.FileError, match="not in the form"):
        page_of(model, tmp_path)
    with pytest.raises(tl.UsageError, match=r"\.html"):
        tl.tasks.write_report(tmp_path / "a.tape", tmp_path / "a.tape")
    assert [path.name for path in tmp_path.iterdir()] == ["a.tape"]
    assert run_command("report", tmp_path / "none", check=False).returncode == 1


def test_numbers_are_written_alike():
    values = 0.5, 12_345.6, 0.000123456, 9.9999, -2081.4, 0, 3e-9, np.nan
    expected = "0.5000 12,350 0.0001235 10.00 -2,081 0 3.000e-09 nan"
    assert list(map(number, values)) == expected.split()
    for ticks, labels in ([0.1 + 0.2, 0.35], "0.30 0.35"), ([-1e-17, 5e3], "0 5,000"):
        assert [tick(place, ticks) for place in ticks] == labels.split()


def test_the_kept_step_is_that_of_the_best_record(tmp_path):
    inputs, classes = normal(20, 3), np.arange(20) % 2
    history = tl.Trainer(classifier(), "cross_entropy", tl.optimizers.Adam(lr=0.1)).fit(
        (inputs, classes),
        validation=(inputs, 1 - classes),
        max_epochs=9,
        callbacks=[tl.callbacks.EarlyStopping(None)],
        checkpoints=tmp_path,
    )
    best = min(history, key=lambda record: record["validation_loss"])["step"]
    page = Page(tl.tasks.write_report(tmp_path))
    assert best < 9 and page.texts["figcaption"][0].startswith(f"At step {best}:")
    assert f"kept: step {best}".encode() in page.images["Loss by step"]


def test_a_table_models_file_names_its_columns_and_keeps_its_curve(tmp_path):
    pytest.importorskip("pandas")
    rows = {MARKUP: normal(60), "site": list("ab") * 30, "same": [1] * 60, "cost": normal(60) ** 2}
    page = page_of(
        tl.tasks.TableModel.train(rows, "cost", max_steps=25, backend="numpy").model, tmp_path
    )
    facts = {"Target": "cost", "Numbers": MARKUP, "Categories": "site", "Not used": "same"}
    assert dict(zip(page.texts["dt"], page.texts["dd"], strict=True)) == facts
    assert list(page.images) == ["Loss by step"]


def test_a_users_scores_stay_as_written(tmp_path):
    model = classifier()
    model.metadata["report"] = {"scores": {"cells": [["my_run", "2024"], ["mae", 0.5]]}}
    assert page_of(model, tmp_path).rows[:2] == [["my_run", "2024"], ["mae", "0.5000"]]
