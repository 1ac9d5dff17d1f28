"""Files and run folders that the releases wrote predict and resume as they did then."""

import shutil

import pytest
from release import cases
from release.cases import PLACEMENT, RELEASES, assert_as_recorded, recorded

import tapeloom as tl

each_run = pytest.mark.parametrize(
    ("release", "name"),
    [(release, name) for release in RELEASES for name in recorded(release, "stopped")],
    ids=cases.label,
)


def copy_of_run(release, name, tmp_path):
    return shutil.copytree(release / "runs" / name, tmp_path / name)


@each_run
def test_a_stopped_run_predicts(release, name, tmp_path):
    loaded = cases.open_run(name, copy_of_run(release, name, tmp_path))
    assert_as_recorded(cases.predictions(loaded, name), recorded(release, "stopped")[name])


@pytest.mark.filterwarnings(
    "ignore:This run will not repeat an unbroken one bit for bit. processor"
)
@each_run
def test_a_stopped_run_resumes(release, name, tmp_path):
    """This also holds the names of Progress's fields, callbacks' states and data's identities."""
    if (release, name) == (cases.FIRST, "forecast"):
        with pytest.raises(tl.UsageError, match="tapeloom forecast retrain"):
            cases.resume(name, copy_of_run(release, name, tmp_path))
        return
    resumed = cases.resume(name, copy_of_run(release, name, tmp_path))
    expected = recorded(release, "resumed")[name]
    if release == cases.FIRST and name in ("classification", "regression"):
        # They train as they did, but today's validation chooses the weights for use.
        expected = {"stored": {"parameters": expected["stored"]["parameters"]}}
    assert_as_recorded(resumed, expected)


def test_a_saved_forecaster_retrains(release):
    found, expected = cases.retrain(release), dict(recorded(release, "retrain"))
    if release == cases.FIRST:  # Its LSTM gives way to today's model.
        fresh = tl.tasks.Forecaster(2, window=6, units=3, quantiles=(0.1, 0.9), **PLACEMENT)
        errors = fresh.fit(cases.SERIES, max_steps=20)
        expected |= {"replaced": True, "new": errors.mae, "after": cases.predictions(fresh)}
    assert_as_recorded(found, expected)


@pytest.mark.parametrize(
    ("release", "name"),
    [(release, name) for release in RELEASES for name in cases.FILES if recorded(release, name)],
    ids=cases.label,
)
def test_a_saved_model_stream_or_trainer_carries_on(release, name):
    assert_as_recorded(cases.observe_file(release, name), recorded(release, name))


def test_an_imported_model_is_written_back_into_its_original(release, tmp_path):
    pytest.importorskip("onnx")
    model = tl.load(release / "imported.tape", **PLACEMENT)
    model.parameters["w2"] = 2 * model.parameters["w2"]
    tl.save(model, tmp_path / "doubled.onnx", into=release / "original.onnx")
    doubled = tl.load(tmp_path / "doubled.onnx", **PLACEMENT).predict(cases.ROWS[:5])
    assert_as_recorded(cases.plain(doubled / 2), recorded(release, "imported"))


def test_an_imported_loop_is_written_back_into_its_original(tmp_path):
    pytest.importorskip("onnx")
    trained = cases.open_run("loop", copy_of_run(cases.SECOND, "loop", tmp_path))
    tl.save(trained, tmp_path / "trained.onnx", into=cases.SECOND / "loop.onnx")
    written = cases.predictions(tl.load(tmp_path / "trained.onnx", **PLACEMENT))
    assert_as_recorded(written, recorded(cases.SECOND, "stopped")["loop"])
