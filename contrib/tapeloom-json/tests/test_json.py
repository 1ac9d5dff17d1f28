import json

import numpy as np
import pytest

import tapeloom as tl
from tapeloom import testing


@pytest.mark.parametrize("check", testing.checks("tapeloom-json"), ids=str)
def test_conformance(check):
    check()


@pytest.fixture
def model():
    x = tl.Input("x", ("batch", 3))
    return tl.Model(x, tl.layers.Dense(2)(x, name="head"))


def test_is_standard_json_with_a_row_on_each_line(model, tmp_path):
    model.parameters["head.weight"] = [[0.1, -2, np.inf], [np.nan, 1e-8, 3]]
    tl.save(model, tmp_path / "model.json")
    text = (tmp_path / "model.json").read_text()
    assert json.loads(text, parse_constant=pytest.fail)["format"] == "tapeloom-json"
    assert '[0.1, -2.0, "inf"],\n' in text
    loaded = tl.load(tmp_path / "model.json")
    np.testing.assert_array_equal(loaded.parameters.flat, model.parameters.flat)


@pytest.mark.parametrize(
    "value",
    [
        {1: (2, b"\x00"), "$type": "array", "big": 2**100, "low": -np.inf, "text": "é\udc80"},
        np.float32(0.1),
        np.zeros((0, 3), "int8"),
        np.array(["a", "bcd"]),
        np.array(["2020-01-01", "NaT"], "datetime64[us]"),
        np.array([True, False]),
        np.array([2**64 - 1], "uint64"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_metadata_comes_back_as_it_was(model, value, tmp_path):
    model.metadata["value"] = value
    tl.save(model, tmp_path / "model.json")
    assert repr(tl.load(tmp_path / "model.json").metadata["value"]) == repr(value)


def test_every_float_keeps_its_bits(model, tmp_path):
    floats = np.random.default_rng(0).integers(0, 2**32, 5000, "uint32").view("float32")
    model.metadata["floats"] = floats = np.append(floats[np.isfinite(floats)], np.float32(-0.0))
    tl.save(model, tmp_path / "model.json")
    assert tl.load(tmp_path / "model.json").metadata["floats"].tobytes() == floats.tobytes()


def test_training_state_is_kept(model, tmp_path):
    trainer, batch = tl.Trainer(model, "mse"), (np.ones((4, 3)), np.zeros((4, 2)))
    trainer.step(*batch)
    tl.save(trainer, tmp_path / "run.json")
    resumed = tl.load_trainer(tmp_path / "run.json")
    assert [resumed.step(*batch) for _ in range(3)] == [trainer.step(*batch) for _ in range(3)]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"lr": 0.1}', "not a Tapeloom checkpoint"),
        ('{"format": "tapeloom-json", "version": 2}', "newer than version 1"),
        ('{"format": "tapeloom-json", "version": 1}', "damaged"),
    ],
)
def test_other_json_is_refused(content, message, tmp_path):
    (tmp_path / "other.json").write_text(content)
    with pytest.raises(tl.FileError, match=message):
        tl.load(tmp_path / "other.json")
