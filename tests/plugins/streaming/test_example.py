"""The example that trains on streams and runs in ONNX Runtime."""

import runpy
from pathlib import Path

import pytest


def test_the_denoiser_learns_and_its_file_agrees(capsys, monkeypatch):
    pytest.importorskip("onnx")
    pytest.importorskip("onnxruntime")
    monkeypatch.setattr("sys.argv", ["example", "--steps", "100"])
    script = Path(__file__).parents[3] / "contrib/examples/streaming_denoiser.py"
    runpy.run_path(str(script), run_name="__main__")
    before, after, gap = (float(line.split()[-1]) for line in capsys.readouterr().out.splitlines())
    assert after < before / 2
    assert gap < 1e-4
