import subprocess
import sys

import attrs
import numpy as np
import pytest

import tapeloom as tl
from support.forecasting import HOURS, forecaster, trained, wave
from tapeloom_plugins.tasks.forecast.series import Series


def sample(rows=240):
    values, heat = wave(rows), wave(rows, 1)
    values[[50, 199, 200, 205]], heat[[190, 200]] = np.nan, np.nan
    return values, heat, np.array(["a", "b", "c"])[np.arange(rows) % 3]


def series_of(values, heat, kind, end=None):
    covariates = {"heat": heat[:end], "kind": kind[:end]}
    return Series(values[:end], HOURS[: len(values)][:end], covariates)


@pytest.fixture(scope="module")
def model():
    return trained(series_of(*sample(), 180), steps=50, quantiles=(0.9, 0.1))


@pytest.mark.parametrize("cut", [181, 199, 200, 201, 220])
def test_a_backtest_never_sees_the_future(model, cut):
    before, columns = model.backtest(series_of(*sample()), 180), sample()
    for column, other in zip(columns, (-1e4, 1e4, "z"), strict=True):
        column[cut:] = other
    after = model.backtest(series_of(*columns), 180)

    def forecasts(result):
        rows = zip(result.prediction, *result.quantiles.values(), strict=True)
        return dict(zip(zip(result.origin, result.step, strict=True), rows, strict=True))

    changed = forecasts(after)
    for (origin, step), row in forecasts(before).items():
        assert (changed[origin, step] == row) == (origin <= cut)


def test_a_backtest_repeats_what_predict_would_have_said(model):
    result = model.backtest(series_of(*sample()), 210)
    assert (result.origin[0], result.origin[-1]) == (210, 237)
    np.testing.assert_array_equal(result.actual, sample()[0][result.origin + result.step - 1])
    for origin in (210, 237):
        alone, own = model.predict(series_of(*sample(), origin)), result.origin == origin
        np.testing.assert_allclose(result.prediction[own], alone.prediction, rtol=1e-6)
        np.testing.assert_array_equal(result.time[own], alone.time)


def test_a_backtest_on_training_rows_says_so(model):
    def warnings(model, data, start):
        return [note for note in model.backtest(data, start).notes if "too hopeful" in note]

    assert "data rows 170-179" in warnings(model, series_of(*sample()), 170)[0]
    assert not warnings(model, series_of(*sample()), 180)
    untimed = trained(wave(100))
    assert warnings(untimed, wave(), 99) and not warnings(untimed, wave(seed=1), 50)


def test_errors_and_baselines_are_in_the_original_units():
    values = 1000 * wave()
    model = trained(values, 5, season=3)
    origins, steps = np.arange(204, 236)[:, None], np.arange(5)
    actual, result = values[origins + steps], model.backtest(values, 204)
    for name, forecast in {
        "model": result.prediction.reshape(actual.shape),
        "last_value": values[origins - 1],
        "seasonal": values[origins - 3 + steps % 3],
    }.items():
        # The model that was validated has since been refitted.
        for errors in [result.errors] + [model.evaluation] * (name != "model"):
            assert errors.mae[name] == pytest.approx(np.abs(forecast - actual).mean())
            assert errors.rmse[name] == pytest.approx(np.square(forecast - actual).mean() ** 0.5)


def test_the_report_says_when_the_model_loses():
    values = np.concatenate([wave(200), np.repeat([50.0, 20, 70, 10], 10)])
    errors = trained(wave(200)).backtest(values, 201).errors
    assert "last_value" in errors.loses_to and "The model loses" in str(errors)
    assert "below the best baseline" in str(trained(wave()).evaluation)


def test_the_network_learns_what_a_ridge_cannot(backend):
    values = [0.3]
    for _ in range(600):
        values.append(3.9 * values[-1] * (1 - values[-1]))
    model = trained(values, 1, steps=400, window=2, units=16, backend=backend)
    assert model.evaluation.mae["model"] < model.evaluation.mae["ridge"] / 3


def test_a_covariate_is_used():
    cause = np.random.default_rng(0).normal(size=401)
    mae = trained(Series(cause[:-1], covariates=cause[1:]), 1).evaluation.mae
    assert mae["model"] < 0.1 * mae["last_value"]


def test_the_calendar_shows_a_cycle_that_the_window_cannot():
    values = wave(1000, period=24, noise=0.5)
    timed, bare = (trained(data, 12, window=1) for data in (Series(values, HOURS[:1000]), values))
    assert timed.evaluation.mae["model"] < bare.evaluation.mae["model"] / 2


def test_each_series_keeps_its_own_scale_and_a_short_one_is_noted():
    model = trained({"small": wave(), "large": 1000 * wave()})
    result = model.predict({"large": 1000 * wave(), "stub": wave(5), "small": wave()})
    assert result.series.tolist() == ["large"] * 3 + ["stub"] * 3 + ["small"] * 3
    np.testing.assert_allclose(result.prediction[:3], 1000 * result.prediction[6:], rtol=1e-6)
    assert result.prediction[3:6].tolist() == [wave(5)[-1]] * 3
    assert "fallback" in result.notes[0] and "['stub']" in result.notes[0]
    new = model.predict({"new": wave(204) - 500})
    np.testing.assert_allclose(new.prediction, wave(207, noise=0)[-3:] - 500, atol=0.5)


def test_quantiles_cover_new_data_and_never_cross():
    values = wave(9000, noise=1)
    model = trained(values[:5000], 2, steps=200, quantiles=(0.1, 0.5, 0.9))
    result = model.backtest(values, 5000)
    for level, share in result.coverage.items():
        assert share == pytest.approx(level, abs=0.05)
    low, middle, high = result.quantiles.values()
    assert (low <= middle).all() and (middle <= high).all()
    assert 2.4 < (high - low).mean() < 3.3  # The noise alone needs 2 · 1.28.


def test_the_quantile_loss_is_the_pinball_loss():
    metrics = pytest.importorskip("sklearn.metrics")
    x = tl.Input("x", ("batch", 1))
    network = tl.Model(x, tl.layers.Dense(1)(x), backend="numpy")
    inputs, targets = (wave(50, seed)[:, None].astype("float32") - 20 for seed in (0, 1))
    expected = metrics.mean_pinball_loss(targets, network.predict(inputs), alpha=0.8)
    trainer = tl.Trainer(network, tl.losses.Quantile(0.8), tl.optimizers.SGD(lr=0.1))
    assert trainer.step(inputs, targets) == pytest.approx(expected, rel=1e-5)


def test_resuming_is_exact(tmp_path, backend):
    data, settings = series_of(*sample()), {"quantiles": (0.1, 0.9), "backend": backend}
    whole = trained(data, steps=110, **settings)
    for steps in (7, 53, 110):
        resumed = forecaster(**settings)
        resumed.fit(data, max_steps=steps, checkpoints=tmp_path / "run")
    assert resumed.history == whole.history and resumed.evaluation == whole.evaluation
    expected = whole.predict(data).columns()
    for other in (resumed, tl.tasks.Forecaster.load(tmp_path / "run", backend=backend, threads=1)):
        np.testing.assert_equal(other.predict(data).columns(), expected)


def test_a_checkpoint_from_the_middle_of_a_run_can_forecast(tmp_path):
    class Crash(tl.Callback):
        def on_step(self, trainer, loss):
            if trainer.progress.steps == 25:
                raise OSError

    with pytest.raises(OSError):
        forecaster().fit(wave(), checkpoints=tmp_path, save_every=10, callbacks=[Crash()])
    model = tl.tasks.Forecaster.load(tmp_path, backend="numpy")
    assert model.evaluation is None and np.isfinite(model.predict(wave()).prediction).all()


def test_one_file_holds_everything(model, tmp_path):
    model.save(tmp_path / "a.tape")
    loaded, data = tl.tasks.Forecaster.load(tmp_path / "a.tape", backend="numpy"), sample()
    np.testing.assert_equal(*(each.predict(series_of(*data)).columns() for each in (loaded, model)))
    assert loaded.evaluation == attrs.evolve(model.evaluation, notes=[])
    assert loaded.history == model.history != []
    assert "last value" in loaded._repr_html_() and "Dense" in loaded._repr_html_()
    with pytest.raises(tl.UsageError, match=r"model\.tape"):
        model.save(tmp_path / "a.onnx")


@pytest.mark.parametrize(
    ("saved", "message"),
    [(None, "not a forecaster"), ({"version": 99}, "Upgrade"), ({"version": 1}, "damaged")],
)
def test_other_files_are_refused(model, tmp_path, saved, message):
    network = model.model.clone()
    network.metadata["forecast"] = saved
    tl.save(network, tmp_path / "a.tape")
    with pytest.raises(tl.FileError, match=message):
        tl.tasks.Forecaster.load(tmp_path / "a.tape", backend="numpy")


def test_arrays_need_only_the_base_install(tmp_path):
    script = """
import sys
sys.modules.update(dict.fromkeys(["pandas", "numba", "scipy", "sklearn", "matplotlib", "onnx"]))
import numpy as np, tapeloom as tl
model = tl.tasks.Forecaster(1, window=3)
model.fit(np.arange(10), max_steps=5, checkpoints="run")
print(round(tl.tasks.Forecaster.load("run").predict(np.arange(10)).prediction[0], 3))
for use in tl.tasks.Forecaster(1, target="y").fit, tl.tasks.write_report:
    try:
        use("run")
    except tl.TapeloomError as error:
        print(error)
"""
    command = [sys.executable, "-c", script]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    forecast, table, report = result.stdout.splitlines()
    assert forecast == "10.0" and "tapeloom[tables]" in table and "tapeloom[plot]" in report
