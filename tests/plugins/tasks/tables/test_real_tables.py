import pytest

from tapeloom_plugins.tasks.tables.model import TableModel

pytest.importorskip("pandas")


def test_adult(shared_data):
    model = TableModel.train(shared_data / "tables/adult-train.csv", 14, threads=1)
    scores = model.score(shared_data / "tables/adult-test.csv")
    assert model.classes == ("<=50K", ">50K")
    assert scores["rows"] == 16281 and scores["accuracy"] >= 0.853


def test_abalone(shared_data, tmp_path):
    lines = (shared_data / "tables/abalone.csv").read_text().splitlines(keepends=True)
    (tmp_path / "train.csv").write_text("".join(lines[:3133]))
    (tmp_path / "test.csv").write_text("".join(lines[3133:]))
    scores = TableModel.train(tmp_path / "train.csv", -1, threads=1).score(tmp_path / "test.csv")
    assert scores["rows"] == 1044 and scores["rmse"] <= 2.05


@pytest.mark.parametrize(
    ("name", "target", "rows", "classes"),
    [
        ("horse-colic", 22, 300, (1, 2, 3)),
        ("horse-colic", 23, 300, (1, 2)),
        ("breast-cancer", 9, 286, ("no-recurrence-events", "recurrence-events")),
    ],
)
def test_other_files_train_unedited(shared_data, name, target, rows, classes):
    path = shared_data / f"tables/{name}.csv"
    model = TableModel.train(path, target, threads=1)
    scores = model.score(path)
    assert model.classes == classes and len(model.predict(path).values) == rows
    assert scores["accuracy"] > scores["baseline_accuracy"]
