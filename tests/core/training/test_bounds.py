import pickle

import numpy as np
import pytest

import tapeloom as tl

LOW, HIGH = np.array([-0.1, -np.inf, 0.0]), np.array([0.1, 0.3, np.inf])
DATA = np.ones((4, 3)), np.tile([5.0, -0.5, -5.0], (4, 1))


def bounded(**options):
    x = tl.Input("x", ("batch", 3))
    return tl.Model(x, x * tl.Parameter((3,), 0.05, name="w", bounds=(LOW, HIGH)), **options)


def is_within(weights):
    return ((weights >= LOW) & (weights <= HIGH)).all()


@pytest.mark.parametrize("backend", ["numpy", None])
@pytest.mark.parametrize("optimizer", [tl.optimizers.SGD(0.5), tl.optimizers.Adam(0.05)])
def test_every_step_keeps_to_the_bounds(optimizer, backend):
    trainer = tl.Trainer(model := bounded(backend=backend), "mse", optimizer)
    for _ in range(200):
        trainer.step(*DATA)
        assert is_within(model.parameters["w"])
    np.testing.assert_allclose(model.parameters["w"], [0.1, -0.5, 0], atol=1e-3)


def test_averaged_weights_and_an_optimizers_own_keep_to_them():
    class Ahead(tl.optimizers.SGD):
        def for_use(self, update):
            return update.parameter * 10

    trainer = tl.Trainer(bounded(), "mse", Ahead(0.5))
    trainer.fit(DATA, max_epochs=5, callbacks=[tl.callbacks.WeightAveraging()])
    assert is_within(trainer.latest_weights()["w"])
    assert is_within(trainer.best_model().parameters["w"])


def test_a_losss_own_parameter_keeps_to_them():
    spread = tl.Parameter((), 1.0, name="spread", bounds=(0.9, 1.1))
    trainer = tl.Trainer(bounded(), lambda y, t: (y - t) ** 2 / spread, tl.optimizers.SGD(1.0))
    trainer.step(*DATA)
    assert 1.09 < float(trainer.parameters["spread"]) <= 1.1


def test_bounds_outlast_files_pickles_and_wiring(tmp_path):
    tl.save(model := bounded(), tmp_path / "m.tape")
    x = tl.Input("x", ("batch", 3))
    wired = tl.Model(x, model(x))
    for copy in (tl.load(tmp_path / "m.tape"), pickle.loads(pickle.dumps(model)), wired):
        np.testing.assert_array_equal(copy.graph.parameters[0].bounds, [LOW, HIGH])


def test_a_run_with_bounds_resumes(tmp_path):
    for epochs in (2, 4):
        trainer = tl.Trainer(bounded(), "mse", tl.optimizers.SGD(0.5))
        trainer.fit(DATA, max_epochs=epochs, checkpoints=tmp_path)
    assert trainer.progress.steps == 4
    assert is_within(tl.load_trainer(tmp_path).parameters["w"])


@pytest.mark.parametrize(
    ("first", "bounds", "message"),
    [
        (2.0, (0, 1), "'w' starts at 2.0, outside its bounds"),
        ([0.5, np.nan], (0, None), "starts at nan"),
        ("normal", (5, 6), "outside its bounds"),
        (0.5, (1, 0), "no number"),
        (0.5, (np.nan, 1), "no number"),
        (0.5, ([0, 0, 0], 1), "broadcast"),
        (0.5, 1, "a pair"),
    ],
)
def test_wrong_bounds_and_first_values_are_refused(first, bounds, message):
    x = tl.Input("x", ("batch", 2))
    with pytest.raises(tl.UsageError, match=message):
        tl.Model(x, x * tl.Parameter((2,), first, name="w", bounds=bounds))
