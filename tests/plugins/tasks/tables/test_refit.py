"""Members, calibration and the refit on all rows."""

import itertools
import shutil

import attrs
import numpy as np
import pytest
from release import cases

import tapeloom as tl
from tapeloom.extend import read_snapshot
from tapeloom_plugins.tasks.tables.calibration import best_factor, brier_score, log_softmax
from tapeloom_plugins.tasks.tables.model import TableModel
from tapeloom_plugins.tasks.tables.recipe import TableRecipe
from tapeloom_plugins.tasks.tables.training import held_out

pytest.importorskip("pandas")

SHORT = TableRecipe(units=8, rounds=2, refit=0.4, rate=0.02, dropout=0.1)  # 50 steps, then 20.


def train(data, target="size", recipe=SHORT, **options):
    return TableModel.train(data, target, recipe=recipe, backend="numpy", threads=1, **options)


class StopAfter(tl.Callback):
    """Allow so many steps in this call, those of a refit included."""

    def __init__(self, steps):
        self.steps, self.asked = steps, itertools.count()

    def should_stop(self, trainer):
        return next(self.asked) >= self.steps


def saved(folder):
    snapshot = read_snapshot(folder)
    state = {key: snapshot[key] for key in ("parameters", "optimizer", "kept", "metadata")}
    return state | {"progress": snapshot["trainer"]["progress"]}


def test_the_output_is_the_mean_of_the_members(shop):
    model = train(shop(), recipe=attrs.evolve(SHORT, members=3, layers=0), max_steps=3).model
    weights = model.parameters
    inputs = np.random.default_rng(0).normal(size=(5, model.graph.inputs[0].shape[1]))
    heads = [[weights[f"member{at}.head.{key}"] for key in ("weight", "bias")] for at in range(3)]
    outputs = [inputs[:, -weight.shape[1] :] @ weight.T + bias for weight, bias in heads]
    np.testing.assert_allclose(model.predict(inputs), np.mean(outputs, axis=0), atol=1e-5)
    assert heads[1][0].shape[1] == 6  # Two numbers, three colours and a gap, but no intervals.


def test_calibration_undoes_overconfidence():
    metrics = pytest.importorskip("sklearn.metrics")
    random = np.random.default_rng(0)
    logits = random.normal(size=(4000, 3))
    classes = (logits + random.gumbel(size=logits.shape)).argmax(axis=1)
    assert [best_factor(scale * logits, classes, None) for scale in (0.5, 4)] == [1, 0.25]
    shares = np.exp(log_softmax(logits))
    expected = sum(metrics.brier_score_loss(classes == at, shares[:, at]) for at in range(3))
    assert brier_score(logits, classes, None) == pytest.approx(expected)


def test_the_model_learns_from_held_out_rows_but_their_scores_do_not():
    random = np.random.default_rng(0)
    held = held_out(np.zeros(200), 10, seed=0)
    x = random.normal(size=200)
    rows = {"x": x, "z": held + random.normal(size=200) / 10, "y": x + 5 * held}
    recipe = TableRecipe(units=16, rounds=2, refit=4, rate=0.01)
    refitted, plain = (train(rows, "y", attrs.evolve(recipe, refit=share)) for share in (4, 0))
    only_held = {name: column[held] for name, column in rows.items()}
    assert refitted.score(only_held)["rmse"] < 1 < 4 < plain.score(only_held)["rmse"]
    assert refitted.model.metadata["report"] == plain.model.metadata["report"]


def test_a_validation_table_never_trains(shop):
    models = [
        train(shop(), recipe=attrs.evolve(SHORT, refit=share), validation=shop(seed=1)).model
        for share in (0.4, 0)
    ]
    np.testing.assert_equal(*(dict(model.parameters) for model in models))


@pytest.mark.parametrize("target", ["size", "cost"])
def test_a_run_resumes_exactly_before_and_during_the_refit(shop, tmp_path, target):
    whole = train(shop(), target, run=tmp_path / "whole")
    train(shop(), target, run=tmp_path / "parts", max_steps=40)
    paused = []
    for steps in (10, 4, 7, 6, 100, 100):
        train(shop(), target, run=tmp_path / "parts", callbacks=[StopAfter(steps)])
        refit = saved(tmp_path / "parts")["progress"]["callbacks"].get("Refit", {})
        paused.append(refit.get("paused") and refit["paused"]["trainer"]["progress"]["steps"])
    assert len(set(paused) - {None}) >= 3 and paused[-2:] == [None, None]
    np.testing.assert_equal(saved(tmp_path / "parts"), saved(tmp_path / "whole"))
    loaded = TableModel.load(tmp_path / "parts", backend="numpy")
    np.testing.assert_equal(dict(loaded.model.parameters), dict(whole.model.parameters))


def test_a_refit_leaves_no_trace_in_a_run_that_trains_on(shop, tmp_path):
    train(shop(), run=tmp_path / "refitted")
    for name in ("refitted", "plain"):
        train(shop(), run=tmp_path / name, max_steps=100)
    first, second = saved(tmp_path / "refitted"), saved(tmp_path / "plain")
    np.testing.assert_equal(first["parameters"], second["parameters"])
    assert first["progress"]["history"] == second["progress"]["history"]


@pytest.mark.filterwarnings("ignore:This run will not repeat an unbroken one bit for bit")
def test_a_run_of_one_network_ends_with_todays_refit(tmp_path):
    folder = shutil.copytree(cases.FIRST / "runs" / "regression", tmp_path / "run")
    recipe = TableRecipe(**cases.TABLE_SETTINGS, activation="tanh", averaging=0.5, rounds=4)
    rows = cases.TABLE | {"target": cases.AMOUNTS.tolist()}
    TableModel.train(rows, "target", recipe=recipe, run=folder, **cases.PLACEMENT)
    state = saved(folder)
    assert state["progress"]["steps"] == 100 and "head.weight" in state["parameters"]
    assert state["progress"]["callbacks"]["Refit"]["plan"]["after"] in (75, 100)


def test_a_subclass_still_builds_its_own_network(shop):
    class Linear(TableRecipe):
        def trainer(self, inputs, classes, strategy=None, **options):
            x = tl.Input("features", ("batch", inputs))
            model = tl.Model(x, tl.layers.Dense(classes)(x, name="own"), **options)
            return tl.Trainer(model, "cross_entropy", strategy=strategy)

    model = train(shop(), recipe=Linear(rounds=1)).model
    assert set(model.parameters) == {"own.weight", "own.bias"}
