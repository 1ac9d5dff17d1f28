"""Columns that are known in advance."""

import numpy as np
import pytest

import tapeloom as tl
from support.forecasting import HOURS, forecaster, trained, wave

OFFER = (np.random.default_rng(0).random(600) < 0.2).astype(float)
SALES = wave(600) + 8 * OFFER


def table(values=600, rows=600, offer=OFFER):
    sales = np.where(np.arange(600) < values, SALES, np.nan)
    return {"time": HOURS[:rows], "sales": sales[:rows], "offer": offer[:rows]}


@pytest.fixture(scope="module")
def model():
    pytest.importorskip("pandas")
    return trained(table(500, 503), steps=50, window=48, target="sales", future="offer")


def test_the_rows_after_the_last_value_give_the_future(model, tmp_path):
    model.save(tmp_path / "a.tape")
    result = tl.tasks.Forecaster.load(tmp_path / "a.tape", backend="numpy").predict(table(520, 530))
    assert result.notes == [] == model.evaluation.notes
    np.testing.assert_array_equal(result.time, HOURS[520:523])
    backtest = model.backtest(table(), 500)
    np.testing.assert_allclose(backtest.prediction[backtest.origin == 520], result.prediction, 1e-5)
    assert backtest.errors.mae["model"] < 0.6


def test_retraining_uses_them_too():
    series = tl.tasks.Series(SALES, covariates={"offer": OFFER})
    model = trained(
        tl.tasks.Series(SALES[:300], None, {"offer": OFFER[:300]}), window=48, future="offer"
    )
    assert model.retrain(series, max_steps=5).new.mae["model"] < 0.6


@pytest.mark.parametrize(("rows", "first"), [(520, "16"), (522, "18")])
def test_missing_future_rows_are_named(model, rows, first):
    needed = f"from 2024-01-22 16:00:00 to 2024-01-22 18:00:00.*first at 2024-01-22 {first}"
    with pytest.raises(tl.UsageError, match=needed):
        model.predict(table(520, rows))


def test_an_empty_future_cell_is_not_filled(model):
    offer = np.where(np.arange(600) == 521, np.nan, OFFER)
    with pytest.raises(tl.UsageError, match="'offer' is missing for 1 of them"):
        model.predict(table(520, 530, offer))


def test_data_without_the_column_is_refused():
    model = trained(tl.tasks.Series(SALES, covariates={"offer": OFFER}), future="offer")
    with pytest.raises(tl.UsageError, match="needs the covariate 'offer'"):
        model.predict(SALES)


def test_an_unknown_name_is_refused():
    with pytest.raises(tl.UsageError, match=r"future names \['price'\]"):
        forecaster(future="price").fit(SALES)
