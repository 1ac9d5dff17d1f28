import os
import subprocess
import sys

import numpy as np
import pytest

import tapeloom as tl
from support import normal
from support.checkpoints import (
    DATA,
    RICH_STEPS,
    exactly,
    rich_fit,
    rich_trainer,
    small_fit,
    small_trainer,
    state,
)
from tapeloom.extend import read_snapshot, take_snapshot, write_snapshot

RESUME = """
import sys
from support.checkpoints import RICH_STEPS, rich_fit, rich_trainer
for folder in sys.argv[2:]:
    rich_fit(rich_trainer(sys.argv[1]), RICH_STEPS, carried="carried" in folder, checkpoints=folder)
"""


def test_a_stop_at_any_step_resumes_bit_for_bit_in_a_new_process(tmp_path, backend):
    expected = {}
    for name, carried in (("carried", True), ("shuffled", False)):
        unbroken = state(rich_fit(rich_trainer(backend), RICH_STEPS, carried=carried))
        for step in range(RICH_STEPS):
            folder = f"{name}{step}"
            rich_fit(rich_trainer(backend), step, carried=carried, checkpoints=tmp_path / folder)
            expected[folder] = unbroken
    subprocess.run(
        [sys.executable, "-W", "error::UserWarning", "-c", RESUME, backend, *expected],
        cwd=tmp_path,
        env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)},
        check=True,
    )
    for folder, unbroken in expected.items():
        snapshot = read_snapshot(tmp_path / folder)
        del snapshot["run"]
        assert exactly(snapshot) == unbroken, folder


@pytest.mark.parametrize("carried", [True, False])
def test_every_checkpoint_on_the_way_resumes_bit_for_bit(tmp_path, carried):
    saving = tl.callbacks.Checkpoints(tmp_path, every=1, keep=None)
    unbroken = rich_fit(rich_trainer(), RICH_STEPS, carried=carried, callbacks=[saving])
    files = sorted(tmp_path.glob("*.tape"))
    assert len(files) >= RICH_STEPS
    for file in files:
        trainer = tl.load_trainer(file, backend="numpy", threads=1)
        assert state(rich_fit(trainer, RICH_STEPS, carried=carried)) == state(unbroken)


def test_a_run_that_stopped_early_stays_stopped(tmp_path):
    def run():
        trainer = small_trainer(tl.optimizers.SGD(lr=0.3))
        options = {"validation": (DATA[0], -DATA[1]), "callbacks": [tl.callbacks.EarlyStopping(2)]}
        return small_fit(trainer, tmp_path, 300, **options)

    first = run()
    assert first.progress.steps < 300
    assert state(run()) == state(first)
    assert state(tl.load(tmp_path, backend="numpy")) == state(first.best_model())


@pytest.mark.parametrize(
    ("settings", "options", "named"),
    [
        ({"units": 5}, {}, r"saved: graph.nodes.l0.units was 4 and is now 5\. To"),
        ({"seed": 1}, {}, "seed was 0 and is now 1"),
        ({"optimizer": tl.optimizers.Adam(lr=0.5)}, {}, "optimizer.lr was 0.001 and is now 0.5"),
        ({"optimizer": "sgd"}, {}, "optimizer was 'Adam' and is now 'SGD'"),
        ({"plan": tl.Plan(freeze="l0")}, {}, "plan.freeze"),
        ({}, {"batch_size": 6}, "batch_size was 4 and is now 6"),
        ({}, {"data": (DATA[0] + 1, DATA[1])}, "data.training.inputs.sample"),
        ({}, {"data": (DATA[0][:8], DATA[1][:8])}, "data.training.inputs.shape"),
        ({}, {"validation": DATA}, "data.validation was absent"),
    ],
)
def test_another_run_is_refused_by_name_and_changes_nothing(tmp_path, settings, options, named):
    small_fit(small_trainer(), tmp_path, 4)
    files = {path: path.read_bytes() for path in tmp_path.iterdir()}
    trainer = small_trainer(**settings)
    before = state(trainer)
    with pytest.raises(tl.UsageError, match=named):
        small_fit(trainer, tmp_path, 8, **options)
    assert state(trainer) == before
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == files


def test_allow_changes_carries_on_with_new_data_and_settings(tmp_path):
    first = small_fit(small_trainer(), tmp_path, 4)
    data = normal(8, 3, seed=4), normal(8, 2, seed=5)
    trainer = small_trainer(tl.optimizers.Adam(lr=0.5))
    small_fit(trainer, tmp_path, 0, data, allow_changes=True)
    assert exactly(take_snapshot(trainer)["optimizer"]) == state(first)["optimizer"]
    assert (trainer.groups["default"].lr, trainer.progress.position) == (0.5, 0)
    again = small_fit(small_trainer(tl.optimizers.Adam(lr=0.5)), tmp_path, 6, data)
    assert again.progress.steps == 6


def test_another_optimizer_starts_its_moments_and_count_together(tmp_path):
    first = small_fit(small_trainer("sgd"), tmp_path, 4)
    used, fresh = small_trainer(), small_trainer()
    used.step(*DATA)
    used.restore(read_snapshot(tmp_path), allow_changes=True)
    tl.load_weights(fresh.model, tmp_path)
    assert state(used.model) == state(fresh.model) == state(first.model)
    assert used.step(*DATA) == fresh.step(*DATA)
    assert state(used.model) == state(fresh.model)


def test_weights_load_partly_into_another_model_with_a_report(tmp_path):
    first, model = small_fit(small_trainer(), tmp_path, 2), small_trainer(units=5).model
    before = state(model)
    with pytest.raises(tl.UsageError, match="partial=True"):
        tl.load_weights(model, tmp_path)
    assert state(model) == before
    report = tl.load_weights(model, tmp_path, partial=True)
    assert report.loaded == ("l1.bias",)
    assert report.mismatched["l0.weight"] == ((4, 3), (5, 3))
    np.testing.assert_array_equal(model.parameters["l1.bias"], first.model.parameters["l1.bias"])


@pytest.mark.parametrize(
    ("key", "value"), [("processor", "Z80"), ("backend", "x"), ("threads", 99)]
)
def test_another_environment_is_a_warning(tmp_path, key, value):
    snapshot = take_snapshot(small_trainer())
    snapshot["trainer"]["environment"][key] = value
    write_snapshot(snapshot, tmp_path / "a.tape")
    with pytest.warns(tl.TapeloomWarning, match=f"{key} was {value!r}"):
        tl.load_trainer(tmp_path / "a.tape", backend="numpy")


def test_a_source_of_ones_own_supplies_its_identity(tmp_path):
    class Own(tl.Source):
        def __init__(self, name):
            self.name = name

        def batches(self, epoch, random):
            return [DATA] * 3

        def identity(self):
            return self.name

    with pytest.raises(tl.UsageError, match="must define identity"):
        small_fit(small_trainer(), tmp_path, 2, Own(None))
    small_fit(small_trainer(), tmp_path, 2, Own(("may", {1: 2})))
    small_fit(small_trainer(), tmp_path, 4, Own(("may", {1: 2})))
    with pytest.raises(tl.UsageError, match="'june'"):
        small_fit(small_trainer(), tmp_path, 6, Own(("june", {1: 2})))
