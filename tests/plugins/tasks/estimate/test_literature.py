"""The examples in contrib, against the figures that were published for their data."""

import importlib
from pathlib import Path

import numpy as np
import pytest

import tapeloom as tl

pytest.importorskip("scipy")
pytest.importorskip("numba", reason="these series are too long for the NumPy backend")


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[4] / "contrib/examples")
    return lambda name: importlib.import_module(f"estimates.{name}")


def test_garch_has_the_benchmarks_estimates_and_errors(example, shared_data):
    path, names = shared_data / "recurrences/dem2gbp/dem2gbp.csv", ("mu", "omega", "alpha", "beta")
    plain, robust = (example("garch").fit(path, sandwich=flag) for flag in (False, True))
    for found, published in (
        (plain.parameters, [-0.00619041, 0.0107613, 0.153134, 0.805974]),
        (plain.standard_errors, [0.00846212, 0.00285271, 0.0265228, 0.0335527]),
        (robust.standard_errors, [0.00918935, 0.00649319, 0.0535317, 0.0724614]),
    ):
        np.testing.assert_allclose([found[name] for name in names], published, 1e-5)
    assert (plain.converged, plain.loss) == (True, pytest.approx(1106.607881, abs=1e-6))


def test_the_building_has_lmfits_estimates_and_errors(example, shared_data):
    fit = example("building").fit(shared_data / "recurrences/building-rc/demo_data.csv")
    assert fit.parameters == pytest.approx({"Ci": 448.10, "Ria": 0.636576}, rel=1e-4)
    assert fit.standard_errors == pytest.approx({"Ci": 10.0, "Ria": 0.00334}, rel=2e-3)
    assert fit.converged


def test_fsrs_gets_below_its_own_optimizer(example, shared_data):
    module = example("fsrs")
    reviews = module.read(shared_data / "recurrences/fsrs/review_logs.csv")
    given = module.fsrs.build(dtype="float64"), "value", (module.in_groups(reviews), None)
    function = tl.tasks.LossFunction(*given)
    assert function(function.start)[0] / 5329 == pytest.approx(0.4586623533591177, abs=1e-9)
    fit = tl.tasks.estimate(*given)
    assert fit.loss / 5329 < 0.438675
    assert fit.converged
    assert (np.isnan(fit.standard_errors["w"]) == (fit.notes["w"] != "")).all()


def test_hbv_is_as_efficient_as_ncars_model(example, shared_data):
    fit, efficiency = example("hbv").fit(
        shared_data / "recurrences/camels/01031500_05_model_output.txt"
    )
    assert efficiency >= 0.7424
    assert (fit.notes["tt"], fit.standard_errors["fc"] > 0) == ("at a kink", True)


def test_the_tanks_are_as_close_as_the_papers(example, shared_data):
    tanks, path = example("tanks"), shared_data / "recurrences/cascaded-tanks/dataBenchmark.csv"
    assert tanks.fit(path, tanks.grey_box())[1] <= 0.25
    assert np.median([tanks.fit(path, tanks.neural(seed))[1] for seed in range(5)]) <= 0.33
