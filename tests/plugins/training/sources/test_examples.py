"""Short runs of the examples that train on lists of sequences and on streams."""

import runpy
from pathlib import Path

import numpy as np
import pytest


@pytest.fixture
def percentage(capsys, monkeypatch):
    """Run an example, and return the figure that it prints."""

    def run(name, *arguments):
        monkeypatch.setattr("sys.argv", [name, *map(str, arguments)])
        script = Path(__file__).parents[4] / "contrib/examples" / name
        runpy.run_path(str(script), run_name="__main__")
        return float(capsys.readouterr().out.split()[-1].rstrip("%"))

    return run


def test_the_classifier_tells_rising_sequences_from_falling_ones(percentage, tmp_path):
    random = np.random.default_rng(0)
    for split in ("TRAIN", "TEST"):
        lines = [
            f"{row},{frame},{value + random.normal(0, 0.2)},{'up' if row % 2 else 'down'}"
            for row in range(32)
            for frame, value in enumerate(np.linspace(-1, 1, 4 + row % 3) * (row % 2 * 2 - 1))
        ]
        (tmp_path / f"JapaneseVowels_{split}.csv").write_text("\n".join(["id,t,c0,label", *lines]))
    assert percentage("ragged_classifier.py", tmp_path, "--steps", 40) > 95


def test_the_classifier_reaches_its_accuracy_on_japanese_vowels(percentage, shared_data):
    assert percentage("ragged_classifier.py", shared_data / "series") >= 97


def test_the_audio_effect_learns_its_pedal(percentage):
    assert percentage("audio_effect.py", "--epochs", 1) < 3


def test_the_anomaly_detector_finds_its_knocks(percentage):
    assert percentage("anomaly_detector.py", "--readings", 3000) >= 90


def test_the_spotter_learns_the_spoken_digits(percentage, shared_data):
    for extra in ("scipy", "onnx", "onnxruntime"):
        pytest.importorskip(extra)
    assert percentage("keyword_spotter.py", shared_data / "spoken-digits", "--passes", 15) >= 93


def test_the_recogniser_learns_to_spell(percentage):
    assert percentage("ctc_recogniser.py", "--steps", 80) > 60


def test_the_tagger_learns_to_find_names(percentage):
    assert percentage("crf_tagger.py", "--steps", 50) > 80


def test_the_decoder_learns_to_reverse_digits_step_by_step(percentage):
    assert percentage("encoder_decoder.py", "--steps", 150) > 15
