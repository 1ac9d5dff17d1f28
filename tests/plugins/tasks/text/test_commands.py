import json
import signal
import subprocess

import pytest

import tapeloom as tl
from support import PROGRAM, run_command
from tapeloom_plugins.tasks.text.demo import python_manual

NUMPY = ["--backend", "numpy", "--threads", "1"]


def test_train_score_and_sample(tmp_path):
    manual = python_manual()
    (tmp_path / "a.txt").write_text(manual[:9000], "utf-8")
    (tmp_path / "b.txt").write_bytes(manual[9000:9500].replace("\n", "\r\n").encode("utf-16"))

    def text(*arguments, **options):
        return run_command("text", *arguments, *NUMPY, cwd=tmp_path, **options)

    small = "--units", 16, "--streams", 8, "--interval", 32, "--lowercase", "--max-steps", 47
    result = text("train", "a.txt", "--valid", "b.txt", "--run", "run", *small, "--json")
    trained = json.loads(result.stdout)
    assert trained["steps"] == 47 and "validation" in result.stderr
    scored = json.loads(text("score", "run", "-", "--json", input=manual[9000:9500]).stdout)
    assert scored["bits_per_char"] == pytest.approx(trained["bits_per_char"], rel=1e-6)
    sample = text("sample", "run", "--prompt", "The ", "--length", 40).stdout
    assert sample.startswith("The ") and len(sample) == 45 and sample[4:] == sample[4:].lower()

    missing = text("train", "c.txt", "--run", "other", check=False)
    assert missing.returncode == 1 and "Cannot read c.txt" in missing.stderr
    assert not (tmp_path / "other").exists()


def test_the_demo_carries_on_after_an_interruption(tmp_path):
    command = [*PROGRAM, "demo", *NUMPY]
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as process:
        for line in process.stderr:
            if line.startswith("Starting"):
                process.send_signal(signal.SIGTERM)
    steps = tl.load_trainer(tmp_path / "runs/demo", backend="numpy", threads=1).progress.steps
    assert steps < 100

    result = run_command("demo", *NUMPY, "--max-steps", steps + 2, cwd=tmp_path)
    assert "numpy backend" in result.stderr
    assert ("Resuming" if steps else "Starting") in result.stderr
    assert f"after {steps + 2} steps" in result.stdout
    assert "bigram" in result.stdout and "A sample" in result.stdout


def test_the_demos_validation_text_is_not_in_its_training_text():
    manual = python_manual()
    held_out = [part for part in manual[-15000:].split("\n\n")[1:] if len(part) > 200]
    assert len(manual) > 250_000 and held_out
    assert sum(part in manual[:-15000] for part in held_out) <= len(held_out) // 20
