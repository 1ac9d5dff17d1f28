"""Files and run folders that release 0.1.0 wrote predict and resume as they did then."""

import shutil

import pytest
from release.version_0_1_0 import cases
from release.version_0_1_0.cases import FOLDER, PLACEMENT, assert_as_recorded, recorded

import tapeloom as tl


def copy_of_run(name, tmp_path):
    return shutil.copytree(FOLDER / "runs" / name, tmp_path / name)


@pytest.mark.parametrize("name", cases.RUNS)
def test_a_stopped_run_predicts(name, tmp_path):
    loaded = cases.open_run(name, copy_of_run(name, tmp_path))
    assert_as_recorded(cases.predictions(loaded), recorded("stopped")[name])


@pytest.mark.filterwarnings(
    "ignore:This run will not repeat an unbroken one bit for bit. processor"
)
@pytest.mark.parametrize("name", cases.RUNS)
def test_a_stopped_run_resumes(name, tmp_path):
    """This also holds the names of Progress's fields, callbacks' states and data's identities."""
    assert_as_recorded(cases.resume(name, copy_of_run(name, tmp_path)), recorded("resumed")[name])


def test_a_saved_forecaster_retrains():
    assert_as_recorded(cases.retrain(), recorded("retrain"))


def test_a_saved_stream_carries_on():
    assert_as_recorded(cases.continue_stream(), recorded("stream"))


def test_an_imported_model_predicts():
    model = tl.load(FOLDER / "imported.tape", **PLACEMENT)
    assert_as_recorded(cases.predictions(model), recorded("imported"))


def test_an_imported_model_is_written_back_into_its_original(tmp_path):
    pytest.importorskip("onnx")
    model = tl.load(FOLDER / "imported.tape", **PLACEMENT)
    model.parameters["w2"] = 2 * model.parameters["w2"]
    tl.save(model, tmp_path / "doubled.onnx", into=FOLDER / "original.onnx")
    doubled = tl.load(tmp_path / "doubled.onnx", **PLACEMENT).predict(cases.ROWS[:5])
    assert_as_recorded(cases.plain(doubled / 2), recorded("imported"))
