"""What the recipe promises on series of known kinds."""

import numpy as np
import pytest

import tapeloom as tl
from support.forecasting import forecaster, trained, wave


def test_random_walks_keep_their_drift():
    walks = 100 + np.random.default_rng(0).normal(0.5, 1, (100, 40)).cumsum(axis=1)
    model = trained(list(walks), 6, steps=100, window=None)
    rise = model.predict(list(walks)).prediction[5::6] - walks[:, -1]
    assert rise.mean() == pytest.approx(3, abs=0.6)


def test_a_pattern_that_began_in_the_last_tenth_shows_in_the_forecast():
    values = np.random.default_rng(0).normal(20, 0.3, 1007)
    values[900::7] += 10
    model = trained(values[:1000], 7, steps=400, window=21, units=8)
    np.testing.assert_allclose(model.predict(values[:1000]).prediction, values[1000:], atol=2.5)
    # The errors are those of a model that had not seen the pattern.
    assert (
        model.evaluation.mae["model"] > 1.5 * model.backtest(values[:1000], 850).errors.mae["model"]
    )


def test_a_ridge_that_learns_few_rows_by_heart_is_not_taken_for_a_change():
    walk = np.random.default_rng(0).normal(size=200).cumsum()
    assert trained(walk, 7, window=100).evaluation.notes == []


def test_growth_and_a_season_that_scales_need_no_logarithm():
    values = wave(156, noise=0.05) * 1.03 ** np.arange(156)
    model = trained(values[:144], 12, steps=50, window=None, season=12)
    np.testing.assert_allclose(model.predict(values[:144]).prediction, values[144:], rtol=0.03)


@pytest.mark.parametrize("values", [[7.0], [3.0, 7.0], [7.0] * 50, [0.0] * 50])
def test_a_series_with_nothing_to_learn_gets_a_fallback_and_a_note(values):
    model = trained(values, 12, window=None, quantiles=(0.1, 0.9))
    result = model.predict(values)
    assert result.prediction.tolist() == [values[-1]] * 12
    assert "fallback" in result.notes[0] and "fallback" in model.evaluation.notes[0]


@pytest.mark.parametrize("rows", [3, 4, 5, 8, 20])
def test_a_series_shorter_than_the_horizon_gets_a_forecast(rows):
    values = wave(rows)
    prediction = trained(values, 24, window=None).predict(values).prediction
    assert prediction.shape == (24,) and (np.abs(prediction - 20) < 15).all()


def test_only_a_series_that_was_negative_gets_negative_forecasts():
    falling = np.linspace(100, 1, 100) + wave(100) / 30
    data = {"stock": falling, "balance": np.append(-1, falling)}
    result = trained(data, 8, quantiles=(0.1, 0.9)).predict(data)
    for column in (result.prediction, *result.quantiles.values()):
        assert column[:8].min() == 0 and column[8:].min() < 0


def test_many_series_are_judged_by_mase_and_the_worst_are_named():
    data = {"large": 1000 * wave(), "broken": wave(seed=1), "flat": np.ones(240)}
    data["broken"][210:] += wave(30, period=5) - 20
    model = trained(data, season=12)
    result, expected = model.backtest(data, 204), {}
    for name in ("broken", "large"):
        divisor = np.abs(data[name][12:204] - data[name][:192]).mean()
        expected[name] = (
            np.abs(result.prediction - result.actual)[result.series == name].mean() / divisor
        )
    assert result.errors.worst == pytest.approx(expected)
    assert result.errors.mase["model"] == pytest.approx(np.mean(list(expected.values())))
    assert "worst series by MASE: 'broken'" in str(model.evaluation)
    assert not trained(wave()).evaluation.mase


def test_a_refit_that_is_cut_short_says_so():
    class Stop(tl.callbacks.Cancellation):
        def on_step(self, trainer, loss):
            self.event.set()

    assert "newest rows" in forecaster().fit(wave(), callbacks=[Stop()]).notes[0]


def test_the_prediction_lies_between_the_quantiles():
    values = wave(noise=3)
    result = trained(values, quantiles=(0.48, 0.52)).backtest(values, 100)
    assert (result.quantiles[0.48] <= result.prediction).all()
    assert (result.prediction <= result.quantiles[0.52]).all()


def test_the_ridge_of_a_short_series_with_covariates_does_not_learn_the_noise():
    covariates = np.random.default_rng(1).normal(size=(300, 3))
    values = wave(300, noise=1)
    early, whole = (tl.tasks.Series(values[:n], covariates=covariates[:n]) for n in (120, 300))
    model = trained(early, 6, steps=0, window=None, season=12)
    assert model.backtest(early, 80).errors.mae["ridge"] > 0.3
    errors = model.backtest(whole, 120).errors.mae
    assert errors["ridge"] < 1.1 * errors["seasonal"]


def test_intervals_from_a_few_validation_rows_cover_their_share():
    covered = []
    for values in (wave(120, seed, noise=1) for seed in range(8)):
        model = trained(values[:60], 6, steps=50, season=12, quantiles=(0.1, 0.9))
        later = model.backtest(values, 60)
        covered += [(later.quantiles[0.1] <= later.actual) & (later.actual <= later.quantiles[0.9])]
    assert np.mean(covered) == pytest.approx(0.8, abs=0.1)
