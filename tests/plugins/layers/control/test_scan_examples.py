"""The published recurrences in contrib, against JAX, finite differences and their authors' runs."""

import csv
import datetime
import itertools
import runpy
import types
from pathlib import Path

import numpy as np
import pytest

import tapeloom as tl
from support import normal

CONTRIB = Path(__file__).parents[4] / "contrib"
NAMES = sorted(path.stem for path in (CONTRIB / "examples/recurrences").glob("[a-z]*.py"))


def example(name):
    return types.SimpleNamespace(**runpy.run_path(CONTRIB / f"examples/recurrences/{name}.py"))


def trainer_and_data(name, backend):
    module = example(name)
    model = module.build(dtype="float64", backend=backend)
    return tl.Trainer(model, module.LOSS), module.data(3, 14)


@pytest.mark.parametrize("name", NAMES)
def test_the_loss_and_gradients_are_those_of_jax(name):
    pytest.importorskip("jax", reason="JAX, the reference, is not installed")
    prepare = runpy.run_path(CONTRIB / "benchmarks/contenders/recurrences_in_jax.py")["prepare"]
    trainer, data = trainer_and_data(name, "numpy")
    expected = prepare(name, "float64", trainer.model.parameters.copied(), *data)()
    loss, gradients = trainer.gradients(*data)
    assert loss == pytest.approx(float(expected[0]), rel=1e-10)
    for key, gradient in expected[1].items():
        np.testing.assert_allclose(gradients[key], gradient, rtol=1e-7, atol=1e-12, err_msg=key)


@pytest.mark.parametrize("name", sorted({*NAMES} - {"spiking"}))
def test_the_gradients_are_those_of_finite_differences(name, backend):
    trainer, data = trainer_and_data(name, backend)
    for key, gradient in trainer.gradients(*data)[1].items():
        weight, direction, losses = trainer.model.parameters[key], normal(*gradient.shape), []
        for step in (1e-6, -2e-6):
            weight += step * np.float64(direction)
            losses.append(trainer.gradients(*data)[0])
        slope = np.subtract(*losses) / 2e-6
        assert (gradient * direction).sum() == pytest.approx(slope, rel=1e-3, abs=1e-8), key


def test_a_spike_has_its_surrogate_slope(backend):
    trainer, (inputs, rates) = trainer_and_data("spiking", backend)
    p, potential, slope, expected = trainer.model.parameters, 0, 0, 0
    for events, rate in zip(inputs["events"].swapaxes(0, 1), rates.swapaxes(0, 1), strict=True):
        potential = 0.9 * potential + events @ p["synapses.weight"].T + p["synapses.bias"]
        slope, fired = 0.9 * slope + 1, potential > 1  # The slope is that in the synapses' bias.
        error = fired @ p["readout.weight"].T + p["readout.bias"] - rate
        expected += 2 * error * p["readout.weight"] * slope / (1 + 10 * abs(potential - 1)) ** 2
        potential, slope = potential * ~fired, slope * ~fired
    found = trainer.gradients(inputs, rates)[1]["synapses.bias"]
    np.testing.assert_allclose(found, expected.sum(0) / rates.size)


def with_values(name, backend, **values):
    model = example(name).build(dtype="float64", backend=backend)
    for key, value in values.items():
        model.parameters[key][...] = value
    return model


def test_gr4j_reproduces_the_run_of_its_authors(shared_data, backend):
    path = shared_data / "recurrences/gr4j-hbv/gr4j_example_data.csv"
    rain, evaporation, flow = np.loadtxt(path, delimiter=",", skiprows=1, usecols=(1, 2, 4)).T
    x = 320.1073092252238, 2.4208432970477185, 69.62761803187294, 1.3891344662544511
    model = with_values("gr4j", backend, **{f"x{at + 1}": value for at, value in enumerate(x)})
    found = model.predict({"rain": rain[None], "evaporation": evaporation[None]})
    np.testing.assert_allclose(found[0], flow, rtol=0, atol=1e-9)


def test_garch_has_the_likelihood_of_the_published_benchmark(shared_data, backend):
    returns = np.loadtxt(shared_data / "recurrences/dem2gbp/dem2gbp.csv", skiprows=1)
    estimates = {"mu": -0.00619041, "omega": 0.0107613, "alpha": 0.153134, "beta": 0.805974}
    found = with_values("garch", backend, **estimates).predict(returns[None]).sum()
    assert found == pytest.approx(1106.607881, abs=1e-6)


def test_fsrs_has_the_log_loss_of_its_own_scheduler(shared_data, backend):
    cards = {}
    with open(shared_data / "recurrences/fsrs/review_logs.csv") as file:
        for row in csv.DictReader(file):
            time = datetime.datetime.fromisoformat(row["review_time"])
            cards.setdefault(row["card_id"], []).append((time, int(row["review_rating"])))
    grades, days = np.ones((len(cards), 54), int), np.zeros((len(cards), 53))
    for at, reviews in enumerate(map(sorted, cards.values())):
        grades[at, : len(reviews)] = [grade for _, grade in reviews]
        days[at, : len(reviews) - 1] = [(b[0] - a[0]).days for a, b in itertools.pairwise(reviews)]
    lengths = np.array([len(reviews) - 1 for reviews in cards.values()])
    inputs = {"first": grades[:, 0], "grades": grades[:, 1:], "days": days, "lengths": lengths}
    total = with_values("fsrs", backend).predict(inputs).sum()
    assert total / (days >= 1).sum() == pytest.approx(0.4586623533591177, abs=1e-9)
