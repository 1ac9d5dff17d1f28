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
    assert list(page.images) == ["loss by step", "accuracy by step"]
    assert f"validation_loss {history[-1]['validation_loss']:.4g}" in page.texts["figcaption"][0]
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
        assert all(row in page.rows for row in evaluation.cells())
        assert evaluation.verdict in page.texts["p"]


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
