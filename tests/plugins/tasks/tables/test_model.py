import tracemalloc

import numpy as np
import pytest

import tapeloom as tl
from tapeloom.extend import take_snapshot
from tapeloom_plugins.tasks.tables.features import Features
from tapeloom_plugins.tasks.tables.model import TableModel
from tapeloom_plugins.tasks.tables.recipe import TableRecipe
from tapeloom_plugins.tasks.tables.training import held_out

pd = pytest.importorskip("pandas")


def train(data, target="size", **options):
    options = {"max_steps": 100, "backend": "numpy", "threads": 1} | options
    return TableModel.train(data, target, **options)


@pytest.fixture
def classifier(shop):
    return train(shop().drop(columns="cost"))


def test_classification_agrees_with_scikit_learns_scores(shop, classifier):
    metrics = pytest.importorskip("sklearn.metrics")
    rows = shop(seed=1)
    result, scores = classifier.predict(rows), classifier.score(rows)
    assert (classifier.task, classifier.classes) == ("classification", ("large", "small"))
    assert scores["accuracy"] == metrics.accuracy_score(rows["size"], result.values) > 0.95
    assert scores["log_loss"] == pytest.approx(metrics.log_loss(rows["size"], result.probabilities))


def test_regression_is_in_the_targets_units_and_learns_from_gaps(shop, backend):
    model = train(shop(), "cost", ignore="size", max_steps=300, backend=backend)
    rows = shop(seed=1)
    result = model.predict(rows[["colour", "length"]])
    error = np.sqrt(((result.values - rows.cost) ** 2).mean())
    assert model.task == "regression" and result.probabilities is None
    assert model.score(rows)["rmse"] == pytest.approx(error) and error < 0.1 * rows.cost.std()


def test_features_by_hand():
    values = np.array([[1, 0], [3, 1], [np.nan, 1], [2, 1]])
    inputs = Features.fit(values, [0, 2], bins=0).encode(np.array([[3, 0], [np.nan, np.nan]]))
    np.testing.assert_allclose(inputs, [[1.5**0.5, 0.75, -0.75, -0.25], [0, 0, 0, 0.75]], 1e-6)


def test_ramps_rise_between_quantiles():
    features = Features.fit(np.arange(2001.0)[:, None], [0], bins=4)
    inputs = features.encode(np.array([[750.0], [1e300]])) + features.means
    np.testing.assert_allclose(inputs[:, :4], [[2, 1, 0, 0], [2, 2, 2, 2]], atol=1e-6)
    assert np.isfinite(inputs).all() and features.intervals == 4


@pytest.mark.parametrize(
    ("labels", "dtype"),
    [([3, 20], None), ([False, True], None), (["1", "2"], None), ([3, 20], "category")],
)
def test_labels_come_back_as_they_were(shop, labels, dtype):
    rows = shop().drop(columns="cost")
    rows["size"] = pd.Series([labels[size == "large"] for size in rows["size"]], dtype=dtype)
    values = train(rows).predict(rows).values.tolist()
    assert {(type(value), value) for value in values} == {(type(one), one) for one in labels}
    assert (values == rows["size"]).mean() > 0.95


def test_the_task_can_be_set(shop):
    rows = shop().assign(cost=lambda rows: rows.cost // 1000)
    assert train(rows, "cost", max_steps=0).classes == (1, 2, 3)
    assert train(rows, "cost", max_steps=0, task="regression").task == "regression"


def test_columns_are_matched_by_name_or_position(shop, classifier, tmp_path):
    rows = shop(20, seed=1).drop(columns="cost")
    expected = classifier.predict(rows).probabilities
    renamed = rows.rename(columns={"length": " LENGTH"}).iloc[:, ::-1].assign(other=1)
    rows.to_csv(tmp_path / "all.csv", header=False, index=False)
    rows.iloc[:, :2].to_csv(tmp_path / "inputs.csv", header=False, index=False)
    for data in (renamed, tmp_path / "all.csv", tmp_path / "inputs.csv", rows.values.tolist()):
        np.testing.assert_array_equal(classifier.predict(data).probabilities, expected)
    with pytest.raises(tl.UsageError, match="lacks the column 'colour'"):
        classifier.predict(rows.drop(columns="colour"))
    with pytest.raises(tl.UsageError, match="lacks the column 'colour'"):
        classifier.predict([[1500]])


def test_positions_close_up_where_the_target_is_left_out(shop):
    rows = shop()[["size", "length", "colour"]].values.tolist()
    model = train(rows, 0)
    short = model.predict([row[1:] for row in rows])
    np.testing.assert_array_equal(short.probabilities, model.predict(rows).probabilities)
    assert "one column fewer" in short.notes[0]


def test_unseen_and_respelled_categories(classifier):
    result = classifier.predict({"length": [1700] * 4, "colour": ["red", "RED.", "pink", "blue"]})
    red, respelled, unseen, blue = result.probabilities[:, 0]
    assert red == pytest.approx(respelled) and red > unseen > blue
    assert "'RED.' as 'red'" in result.notes[0] and "row 2, column 'colour'" in result.notes[1]
    assert classifier.predict({"length": None, "colour": "red"}).values.tolist() == ["large"]


def test_a_gap_that_training_never_saw_is_noted(shop):
    model = train(shop(), max_steps=0)
    (note,) = model.predict({"length": None, "colour": "red", "cost": None}).notes
    assert "row 0, column 'cost' is empty" in note


def test_what_training_leaves_out_is_noted(shop):
    rows = shop().assign(name=[f"n{row}" for row in range(400)], same=1, blank=None)
    rows.loc[[5, 9], "size"] = None
    rows.loc[7, "size"] = "LARGE."
    model = train(rows, ignore=["cost"])
    notes = " ".join(model.model.metadata["report"]["notes"])
    assert model.columns == ("length", "colour") and model.classes == ("large", "small")
    assert "row 5, column 'size' has no target" in notes and "2 such rows" in notes
    assert all(f"{name!r} is not used" in notes for name in ("name", "same", "blank"))


def test_dates_give_the_weekday():
    days = pd.date_range("2020-01-01", periods=900)
    rows = pd.DataFrame({"day": days.strftime("%d/%m/%Y"), "open": days.day_of_week < 5})
    assert train(rows[:800], "open").score(rows[800:])["accuracy"] == 1


def test_scalers_never_see_validation_rows(shop):
    rows = shop()[["length", "cost"]].dropna()
    held = held_out(rows.cost.to_numpy(), 10, seed=0)
    rows[held] *= 1000
    stored = train(rows, "cost", max_steps=0).model.metadata["table"]
    assert stored["target"]["mean"] == pytest.approx(rows.cost[~held].mean())
    assert stored["features"]["ramps"][0, -1] == pytest.approx(rows.length[~held].mean())


def test_holding_out_is_stratified_and_survives_appending():
    classes = np.random.default_rng(0).permutation([0] * 900 + [1] * 100 + [2])
    held = held_out(classes, 10, seed=3)
    assert np.bincount(classes[held], minlength=3).tolist() == [90, 10, 0]
    np.testing.assert_array_equal(held_out(classes[:777], 10, seed=3), held[:777])


def test_a_resumed_run_is_the_unbroken_one(shop, tmp_path):
    recipe = TableRecipe(dropout=0.1)
    for folder, stops in (("whole", [90]), ("parts", [13, 62, 90])):
        for steps in stops:
            train(shop(), run=tmp_path / folder, max_steps=steps, recipe=recipe)
    whole, parts = (
        take_snapshot(tl.load_trainer(tmp_path / name, backend="numpy", threads=1))
        for name in ("whole", "parts")
    )
    np.testing.assert_equal(parts, whole)


def test_a_run_keeps_its_columns_and_refuses_changes(shop, tmp_path):
    first = train(shop(), run=tmp_path, max_steps=30)
    with pytest.raises(tl.UsageError, match="allow_changes"):
        train(shop(500), run=tmp_path)
    for change in ({"target": "colour"}, {"ignore": "cost"}):
        with pytest.raises(tl.UsageError, match="cannot change"):
            train(shop(), run=tmp_path, allow_changes=True, **change)
    with pytest.raises(tl.UsageError, match="'huge' is not one of the model's classes"):
        train(shop().replace("large", "huge"), run=tmp_path, allow_changes=True)
    later = train(shop(500), run=tmp_path, allow_changes=True)
    np.testing.assert_equal(later.model.metadata["table"], first.model.metadata["table"])


def test_a_checkpoint_has_the_confusion_matrix_of_its_weights(shop, tmp_path):
    rows = shop(seed=1)
    for steps in (3, 60):
        train(shop(), run=tmp_path, max_steps=steps, validation=rows)
        model = TableModel.load(tmp_path, backend="numpy")
        expected = pd.crosstab(rows["size"], model.predict(rows).values)
        expected = expected.reindex(columns=model.classes, fill_value=0)
        assert model.model.metadata["report"]["confusion"]["counts"].tolist() == (
            expected.to_numpy().tolist()
        )


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"x": [1, 2], "size": ["a", "a"]}, "two classes or more"),
        ({"x": [1, 2], "size": [None, None]}, "is empty"),
        ({"x": [1, 1], "size": ["a", "b"]}, "no column to learn from"),
        ({"x": range(30), "size": [f"n{row}" for row in range(30)]}, "labels that repeat"),
        ({"x": [1, 2], "sizes": [1, 2]}, "Did you mean 'sizes'"),
    ],
)
def test_tables_that_teach_nothing_are_refused(data, message):
    with pytest.raises(tl.UsageError, match=message):
        train(data)


def test_a_tiny_table_trains_without_validation():
    rows = {"a": [0, 0, 1, 1], "b": [0, 1, 0, 1], "y": [0, 1, 1, 0]}
    assert train(rows, "y", max_steps=None).predict(rows).values.tolist() == rows["y"]


def test_memory_and_steps_grow_no_faster_than_rows(shop, tmp_path):
    def measure(rows):
        shop(rows).to_csv(path := tmp_path / f"{rows}.csv", index=False)
        tracemalloc.start()
        try:
            train(path, max_steps=None, max_epochs=1, run=tmp_path / str(rows))
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
        return peak, tl.load_trainer(
            tmp_path / str(rows), backend="numpy", threads=1
        ).progress.steps

    measure(100)  # The first use imports modules.
    assert (np.array(measure(10_000)) <= 10 * np.array(measure(1000))).all()
