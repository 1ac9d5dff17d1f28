import csv
import io
import json

import pytest

from support import run_command

NUMPY = ["--backend", "numpy", "--threads", "1"]


def test_train_predict_and_score_in_new_processes(shop, tmp_path):
    def table(*arguments, **options):
        return run_command("table", *arguments, *NUMPY, cwd=tmp_path, **options)

    rows = shop().drop(columns="cost").replace("large", "=big")
    rows.to_csv(tmp_path / "saved.csv", sep=";", decimal=",", encoding="utf-16")
    rows.to_csv(tmp_path / "clean.csv", index=False)
    result = table("train", "saved.csv", "--target", "Size", "--run", "run", "--max-steps", 75)
    assert "Task: classification" in result.stderr and "Validation: Accuracy" in result.stdout

    predicted = list(csv.DictReader(io.StringIO(table("predict", "run", "clean.csv").stdout)))
    assert list(predicted[0]) == ["prediction", "probability_=big", "probability_small"]
    assert {row["prediction"] for row in predicted} == {"'=big", "small"}
    right = [row["prediction"].lstrip("'") for row in predicted] == rows["size"]
    scores = json.loads(table("score", "run", "saved.csv", "--json").stdout)
    assert scores["accuracy"] == pytest.approx(right.mean()) and right.mean() > 0.9

    wrong = table("train", "clean.csv", "--target", "sise", "--run", "other", check=False)
    assert wrong.returncode == 1 and "Did you mean 'size'" in wrong.stderr
    assert not (tmp_path / "other").exists()


def test_a_regression_run_has_json_and_a_report(shop, tmp_path):
    pytest.importorskip("matplotlib")
    shop().to_csv(tmp_path / "a.csv", index=False)
    arguments = "a.csv", "--target", "cost", "--run", "run", "--max-epochs", 20, "--json"
    report = json.loads(run_command("table", "train", *arguments, *NUMPY, cwd=tmp_path).stdout)
    assert report["task"] == "regression"
    assert report["validation"]["rmse"] < report["validation"]["baseline_rmse"] / 2
    run_command("report", tmp_path / "run")
    assert "Predicted against actual" in (tmp_path / "run/report.html").read_text("utf-8")
