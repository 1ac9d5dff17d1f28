import json
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

import tapeloom as tl
from support import normal, run_command
from support.finetuning import labelled_images, run_onnx
from tapeloom_plugins.tasks.finetune.command import finetune

CROSS_ENTROPY = ("--loss", "cross_entropy")


def command(source, data, out, *flags):
    arguments = [source, "--data", data, "--out", out, "--json", "--backend", "numpy", *flags]
    result = CliRunner().invoke(finetune, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout)


def test_figures_are_those_of_the_original_and_of_the_written_file(original, tmp_path):
    images, labels = held_out = labelled_images(30, seed=1)
    out = tmp_path / "out.onnx"
    result = tl.tasks.finetune(
        original, labelled_images(), "cross_entropy", lr=0.01, validation=held_out, out=out
    )
    for figures, path in ((result.before, original), (result.after, out)):
        scores = run_onnx(path, images)  # Already a softmax, which must not be applied twice.
        loss = -np.log(scores[np.arange(30), labels]).mean()
        accuracy = (scores.argmax(1) == labels).mean()
        assert figures == pytest.approx({"loss": loss, "accuracy": accuracy}, rel=1e-4)
    assert result.after["accuracy"] > max(0.85, result.before["accuracy"])
    assert str(result).split()[:3] == ["before", "after", "loss"]


def test_a_given_model_is_left_alone(original):
    model = tl.load(original)
    before = model.parameters.flat.copy()
    tl.tasks.finetune(model, labelled_images(), "cross_entropy", max_steps=1)
    np.testing.assert_array_equal(model.parameters.flat, before)


def test_the_program_reports_and_writes(original, data_file, tmp_path):
    out = tmp_path / "out.onnx"
    flags = ("--freeze", "conv", "--rate", "out_*=0.01", "--backend", "numpy")
    result = run_command(
        "finetune", original, "--data", data_file, "--out", out, *CROSS_ENTROPY, *flags
    )
    _, before, after = result.stdout.splitlines()[-1].split()
    images, labels = labelled_images()
    assert float(before) < float(after)
    assert float(after) == pytest.approx(
        (run_onnx(out, images).argmax(1) == labels).mean(), abs=1e-4
    )


def test_a_resumed_run_writes_the_same_file(original, data_file, tmp_path):
    whole = command(original, data_file, tmp_path / "a.onnx", *CROSS_ENTROPY, "--max-steps", 7)
    for steps in (4, 7):
        flags = ("--max-steps", steps, "--run", tmp_path / "run")
        parts = command(original, data_file, tmp_path / "b.onnx", *CROSS_ENTROPY, *flags)
    assert (tmp_path / "a.onnx").read_bytes() == (tmp_path / "b.onnx").read_bytes()
    assert (whole["before"], whole["after"]) == (parts["before"], parts["after"])


def test_a_new_head_needs_export_and_says_so_before_training(original, data_file, tmp_path):
    out, flags = tmp_path / "out.onnx", (*CROSS_ENTROPY, "--head", 5, "--run", tmp_path / "run")
    with pytest.raises(tl.UsageError, match="--export"):
        command(original, data_file, out, *flags)
    assert {path.name for path in tmp_path.iterdir()} == {"original.onnx", "data.npz"}
    command(original, data_file, out, *flags, "--export", "--max-epochs", 1)
    assert run_onnx(out, labelled_images(2)[0]).shape == (2, 5)


def test_gradients_only(original, data_file, tmp_path):
    out = tmp_path / "gradients.npz"
    flags = ("--gradients-only", "--train-only", "out_*")
    report = command(original, data_file, out, *CROSS_ENTROPY, *flags)
    images, labels = labelled_images()
    error = run_onnx(original, images) - np.eye(3)[labels]
    with np.load(out) as found:
        assert set(found) == {"loss", "out_matrix::grad", "out_offset::grad"}
        assert found["loss"] == report["loss"]
        np.testing.assert_allclose(found["out_offset::grad"], error.mean(0), atol=1e-6)


def test_a_configuration_without_train_gives_gradients(original, tmp_path):
    images, labels = labelled_images(4)
    np.savez(tmp_path / "data.npz", image=images, scores_Compare=np.eye(3)[labels])
    (config := tmp_path / "config.json").write_text("{}")
    command(original, tmp_path / "data.npz", tmp_path / "out.npz", "--config", config)
    with np.load(tmp_path / "out.npz") as found:
        assert found["filters::grad"].shape == (4, 1, 3, 3)
    with pytest.raises(tl.UsageError, match="gradients only"):
        tl.tasks.finetune(original, (images, labels), config=config)


def test_a_node_as_the_loss_and_an_input_as_a_parameter(tmp_path):
    from support.onnx_files import write_model

    text = """(float[1, 3] x, float[1, 2] shift, float[1, 2] target) => (float error) {
        product = MatMul(x, w)
        y = Add(product, shift)
        gap = Sub(y, target)
        square = Mul(gap, gap)
        error = ReduceMean<keepdims=0>(square)
    }"""
    x, w, shift, target = normal(5, 3), normal(3, 2, seed=1), normal(1, 2, seed=2), normal(5, 2)
    source, out = write_model(tmp_path / "m.onnx", text, w=w), tmp_path / "out.npz"
    np.savez(tmp_path / "data.npz", x=x, shift=shift, target=target)
    (config := tmp_path / "config.json").write_text(
        '{"Loss": {"op": "error"}, "Optimizer": {"FixAsConstOps": ["shift"]}}'
    )
    gap = x @ w + shift - target
    flags = ("--loss-node", "error", "--as-parameter", "shift", "--gradients-only")
    for settings in (flags, ("--config", config)):
        command(source, tmp_path / "data.npz", out, *settings)
        with np.load(out) as found:
            assert found["loss"] == pytest.approx(np.mean(gap**2), rel=1e-5)
            np.testing.assert_allclose(found["w::grad"], x.T @ gap / 5, rtol=1e-5)
            np.testing.assert_allclose(found["shift::grad"][0], gap.mean(0), rtol=1e-5)


def test_a_prepared_file_trains_on_the_base_install(original, data_file, tmp_path):
    prepared, trained = tmp_path / "prepared.tape", tmp_path / "trained.tape"
    settings = (*CROSS_ENTROPY, "--optimizer", "sgd", "--lr", 0.1, "--freeze", "gamma")
    command(original, data_file, prepared, *settings, "--prepare-only")
    script = (
        "import sys; sys.modules.update(dict.fromkeys(['onnx', 'google', 'numba', 'pandas']));"
        "from tapeloom_plugins.command_line.program import main; main()"
    )
    flags = ["--data", data_file, "--out", trained, "--max-steps", "4", "--backend", "numpy"]
    subprocess.run([sys.executable, "-c", script, "finetune", prepared, *flags], check=True)
    command(original, data_file, tmp_path / "direct.tape", *settings, "--max-steps", 4)
    expected = tl.load(tmp_path / "direct.tape").parameters.flat
    np.testing.assert_allclose(tl.load(trained).parameters.flat, expected, atol=1e-6)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ((), "Give --loss"),
        (("--loss", "crossentropi"), "Did you mean 'CrossEntropy'"),
        (("--loss", "score=mse"), "Did you mean 'scores'"),
        ((*CROSS_ENTROPY, "--freeze", "filter"), "Did you mean 'filters'"),
        ((*CROSS_ENTROPY, "--freeze", "*"), "nothing to train"),
        ((*CROSS_ENTROPY, "--rate", "0.1"), "--rate must look like"),
        ((*CROSS_ENTROPY, "--shape", "image=1x1"), "--shape must look like"),
        ((*CROSS_ENTROPY, "--gradients-only"), r"\.npz"),
        ((*CROSS_ENTROPY, "--features", "flat"), "Give --head"),
        ((*CROSS_ENTROPY, "--out", "missing/out.onnx"), "folder that exists"),
        ((*CROSS_ENTROPY, "--save-every", "2"), "Give --run"),
        ((*CROSS_ENTROPY, "--out", "out.onx"), "suffix of out.onx"),
        ((*CROSS_ENTROPY, "--out", "original.onnx"), "would overwrite"),
        ((*CROSS_ENTROPY, "--data", "original.onnx"), "numpy.savez"),
        ((*CROSS_ENTROPY, "--data", "other.npz"), "input 'image'.*Did you mean 'image'"),
        ((*CROSS_ENTROPY, "--data", "xy.npz"), r"array 'x' or 'y'\. Choose from [^.]*\.$"),
        (("--config", "data.npz"), "not valid JSON"),
    ],
)
def test_mistakes_are_explained(original, data_file, tmp_path, monkeypatch, flags, message):
    monkeypatch.chdir(tmp_path)
    np.savez("other.npz", images=np.zeros(1), target=np.zeros(1))
    np.savez("xy.npz", x=np.zeros(1), y=np.zeros(1))
    with pytest.raises(tl.TapeloomError, match=message):
        command(original, data_file, "out.onnx", *flags)
    assert not Path("out.onnx").exists()


def test_the_example_lifts_mnist_to_98_percent(shared_data, tmp_path):
    for module in ("onnx", "onnxruntime", "sklearn"):
        pytest.importorskip(module, reason=f"the example needs {module}")
    example = runpy.run_path(Path(__file__).parents[4] / "contrib/examples/finetune_mnist.py")
    before, after = example["run"](shared_data / "onnx/mnist-8.onnx", tmp_path / "digits.onnx")
    assert 0.8 < before < 0.9
    assert after >= 0.98
