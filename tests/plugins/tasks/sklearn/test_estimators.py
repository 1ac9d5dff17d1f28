import pickle
import subprocess
import sys

import numpy as np
import pytest

import tapeloom as tl

pytest.importorskip("sklearn")

from sklearn import datasets
from sklearn.decomposition import PCA
from sklearn.linear_model import LinearRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import check_estimator

from tapeloom_plugins.tasks.sklearn import TapeloomClassifier, TapeloomRegressor

QUICK = {"rounds": 3, "backend": "numpy"}


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning")
@pytest.mark.parametrize("kind", [TapeloomClassifier, TapeloomRegressor])
def test_scikit_learns_own_checks(kind):
    results = check_estimator(kind(rounds=3))
    passed = {result["check_name"] for result in results if result["status"] == "passed"}
    assert {"check_sample_weight_equivalence_on_dense_data", "check_estimators_pickle"} <= passed


def test_a_parallel_grid_search_over_a_pipeline():
    rows, labels = datasets.load_iris(return_X_y=True)
    pipeline = make_pipeline(PCA(3), TapeloomClassifier(**QUICK))
    grid = {"tapeloomclassifier__rate": [1e-7, 0.01]}
    parallel, serial = (GridSearchCV(pipeline, grid, cv=2, n_jobs=n) for n in (2, 1))
    assert parallel.fit(rows, labels).best_score_ == serial.fit(rows, labels).best_score_ > 0.9
    assert parallel.best_params_ == {"tapeloomclassifier__rate": 0.01}


def test_weights_give_weighted_least_squares():
    random = np.random.default_rng(0)
    rows, first = random.normal(size=(100, 2)), np.arange(100) < 50
    targets, weights = np.where(first, rows[:, 0], 5 - rows[:, 1]), np.where(first, 9, 1)
    model = TapeloomRegressor(
        layers=0, bins=0, weight_decay=0, hold_out=0, rate=0.02, backend="numpy"
    )
    expected = LinearRegression().fit(rows, targets, weights).predict(rows)
    np.testing.assert_allclose(model.fit(rows, targets, weights).predict(rows), expected, atol=1e-3)


def test_partial_fit_learns_and_carries_on_exactly_after_pickling():
    rows, numbers = datasets.make_blobs(400, centers=3, random_state=1)
    labels = np.array(["a", "b", "c"])[numbers]
    whole, pickled = TapeloomClassifier(**QUICK), TapeloomClassifier(**QUICK)
    for part in np.split(np.arange(400), 40):
        whole.partial_fit(rows[part], labels[part], classes=["c", "a", "b"])
        pickled = pickle.loads(
            pickle.dumps(pickled.partial_fit(rows[part], labels[part], [*"abc"]))
        )
    np.testing.assert_array_equal(pickled.predict_proba(rows), whole.predict_proba(rows))
    assert whole.n_steps_ == 40 and whole.score(rows, labels) > 0.9
    with pytest.raises(tl.UsageError, match=r"y has \['d'\]"):
        whole.partial_fit(rows[:1], ["d"])


def test_missing_values_are_information():
    rows = np.random.default_rng(0).normal(size=(200, 2))
    rows[::2, 0] = np.nan
    labels = np.isnan(rows[:, 0])
    assert TapeloomClassifier(**QUICK).fit(rows, labels).score(rows, labels) == 1


def test_the_estimators_need_no_pandas_and_name_their_own_extra():
    def run(absent, code):
        start = f"import sys; sys.modules[{absent!r}] = None; import tapeloom as tl; "
        return subprocess.run([sys.executable, "-c", start + code], capture_output=True, text=True)

    fit = "tl.tasks.TapeloomRegressor(rounds=1, backend='numpy').fit([[0], [1]], [0, 1])"
    assert run("pandas", fit).returncode == 0
    assert "pip install 'tapeloom[sklearn]'" in run("sklearn", fit).stderr.splitlines()[-1]
