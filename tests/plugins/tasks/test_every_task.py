"""What holds for all tasks: copies, cancelling, masks, edits to the data and sizes."""

import copy
import io
import pickle
import signal

import numpy as np
import pytest
from click.testing import CliRunner

import tapeloom as tl
from support.training import mlp, regression
from tapeloom_plugins.command_line.program import program

VALUES = np.sin(np.arange(120.0))
ROWS = np.random.default_rng(0).normal(size=(60, 3))
TEXT = "the cat sat on the mat. " * 9
NUMPY = {"backend": "numpy"}


def through_joblib(thing):
    joblib, file = pytest.importorskip("joblib"), io.BytesIO()
    joblib.dump(thing, file)
    return joblib.load(io.BytesIO(file.getvalue()))


COPIERS = {
    "deepcopy": copy.deepcopy,
    "pickle": lambda thing: pickle.loads(pickle.dumps(thing)),
    "cloudpickle": lambda thing: pickle.loads(pytest.importorskip("cloudpickle").dumps(thing)),
    "joblib": through_joblib,
}


@pytest.fixture(params=COPIERS)
def copied(request):
    return COPIERS[request.param]


def forecaster(**options):
    model = tl.tasks.Forecaster(2, window=4, units=4, **NUMPY | options)
    model.fit(VALUES, max_steps=2)
    return model


def test_a_copied_forecaster_retrains_as_the_original_does(copied, backend):
    original = forecaster(backend=backend, seed=3)
    twin = copied(original)
    results = [model.retrain(2 * VALUES, max_steps=3) for model in (twin, original)]
    assert results[0] == results[1]
    assert np.array_equal(twin.predict(VALUES).prediction, original.predict(VALUES).prediction)
    assert twin.model.backend.name == backend


def test_copied_text_and_table_models_give_the_same_results(copied):
    pytest.importorskip("pandas")
    text = tl.tasks.TextModel.train(TEXT, recipe=tl.tasks.TextRecipe(units=8), max_steps=2, **NUMPY)
    assert copied(text).sample(20) == text.sample(20)
    table = tl.tasks.TableModel.train(ROWS, 2, max_steps=2, **NUMPY)
    assert np.array_equal(copied(table).predict(ROWS).values, table.predict(ROWS).values)


def test_a_copied_estimator_learns_as_the_original_does(copied, backend):
    pytest.importorskip("sklearn")
    original = tl.tasks.TapeloomRegressor(units=4, batch_size=4, dropout=0.2, backend=backend)
    twin = copied(original.partial_fit(ROWS, ROWS[:, 0]).partial_fit(ROWS, ROWS[:, 0]))
    first, second = (one.partial_fit(ROWS, ROWS[:, 1]).predict(ROWS) for one in (twin, original))
    assert np.array_equal(first, second)


def test_a_cancelled_fit_leaves_a_forecaster_its_model():
    model, stop = forecaster(), tl.callbacks.Cancellation()
    before = model.model
    stop.cancel()
    with pytest.warns(tl.TapeloomWarning, match="keeps the model"):
        model.fit(VALUES, callbacks=[stop])
    assert model.model is before


@pytest.mark.parametrize(
    "line", ["finetune net.tape --data rows.npz --loss mse", "forecast retrain ahead.tape rows.csv"]
)
def test_a_stopped_command_fails_and_leaves_its_output_alone(line, tmp_path, monkeypatch):
    pytest.importorskip("pandas")
    monkeypatch.chdir(tmp_path)
    network, (inputs, targets) = mlp(**NUMPY), regression()
    tl.save(network, "net.tape")
    np.savez("rows.npz", **{network.graph.inputs[0].name: inputs}, target=targets)
    np.savetxt("rows.csv", VALUES, header="y", comments="")
    model = tl.tasks.Forecaster(2, units=4, target="y", **NUMPY)
    model.fit("rows.csv", max_steps=1)
    model.save("ahead.tape")
    (tmp_path / "out.tape").write_text("good")
    monkeypatch.setattr(
        tl.callbacks.ProgressBar, "on_step", lambda *_: signal.raise_signal(signal.SIGTERM)
    )
    result = CliRunner().invoke(program, [*line.split(), "--out=out.tape", "--backend=numpy"])
    assert result.exit_code == 1 and "out.tape was not written" in result.stderr
    assert (tmp_path / "out.tape").read_text() == "good"


def test_a_series_takes_masked_cells_for_missing_ones():
    def hidden(cells):
        return np.ma.array(cells, mask=[False, True, False])

    days = np.datetime64("2024-01-01") + np.arange(3)
    covariates = {"text": hidden(["a", "b", "c"]), "count": list(hidden([1, 2, 3]))}
    series = tl.tasks.Series(hidden([1, 2, 3]), hidden(days), covariates)
    assert np.isnan([series.values[1], series.covariates["count"][1]]).all()
    assert np.isnat(series.times).tolist() == [False, True, False]
    assert series.covariates["text"].tolist() == ["a", "", "c"]


@pytest.mark.parametrize(
    "form",
    [
        lambda cells: cells,
        list,
        lambda cells: [list(row) for row in cells],
        lambda cells: dict(enumerate(cells.T)),
        lambda cells: [dict(enumerate(row)) for row in cells],
    ],
)
def test_a_table_takes_masked_cells_for_missing_ones(form):
    pytest.importorskip("pandas")
    masked = np.ma.masked_greater(ROWS, 1.2)
    models = [
        tl.tasks.TableModel.train(data, 2, max_steps=2, **NUMPY)
        for data in (form(masked), masked.filled(np.nan))
    ]
    np.testing.assert_array_equal(*(model.predict(ROWS).values for model in models))


def test_an_estimator_takes_masked_inputs_for_missing_and_skips_masked_targets():
    pytest.importorskip("sklearn")
    inputs, targets = np.ma.masked_greater(ROWS, 1.2), np.ma.masked_less(ROWS[:, 0], -1)
    plain = inputs.filled(np.nan)[~targets.mask], targets.compressed()
    masked, clean = (
        tl.tasks.TapeloomRegressor(units=4, **NUMPY).partial_fit(*data)
        for data in ((inputs, targets), plain)
    )
    assert np.array_equal(masked.predict(inputs), clean.predict(inputs.filled(np.nan)))
    assert masked.score(inputs, targets) == clean.score(*plain)


@pytest.mark.parametrize("size", [10**13, 10**400], ids=["large", "vast"])
@pytest.mark.parametrize(
    "job",
    [
        lambda size: tl.tasks.Forecaster(size).fit(VALUES),
        lambda size: tl.tasks.Forecaster(1, units=size).fit(VALUES),
        lambda size: tl.tasks.Forecaster(1, season=size).fit(VALUES),
        lambda size: tl.tasks.TableRecipe(units=size).trainer(3, 2),
        lambda size: tl.tasks.TableRecipe(layers=size, units=1).trainer(3, 2),
        lambda size: tl.tasks.TextModel.train(TEXT, recipe=tl.tasks.TextRecipe(width=size)),
        lambda size: tl.tasks.TextModel.train(TEXT, recipe=tl.tasks.TextRecipe(layers=size)),
        lambda size: tl.tasks.replace_head(mlp(**NUMPY), size),
    ],
)
def test_a_size_that_cannot_fit_is_refused(job, size):
    with pytest.raises(tl.UsageError, match="more memory than there is"):
        job(size)
