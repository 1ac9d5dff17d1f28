"""Files that recur wrote, against the values that recur computed."""

import json
import struct

import numpy as np
import pytest

import tapeloom as tl
from support import run_command


@pytest.fixture(scope="module")
def goldens(shared_data):
    paths = sorted((shared_data / "recur").glob("*.net"))
    found = {path: json.loads(path.with_suffix(".json").read_text()) for path in paths}
    assert {golden["format_version"] for golden in found.values()} == {0, *range(2, 11)}
    return found


def assert_reproduces(model, golden):
    for run in golden["runs"]:
        inputs, expected = np.float32([run["inputs"]]), np.array(run["outputs"])
        scale = np.maximum(1, abs(expected).max(1, keepdims=True)) if run["name"] == "loud" else 1
        stream = model.stream()
        stepped = np.concatenate([stream.step(inputs[:, time]) for time in range(len(expected))])
        for outputs in (model.predict(inputs)[0], stepped):
            assert (abs(outputs - expected) <= 1e-4 * scale).all(), (golden["file"], run["name"])


def test_every_golden_predicts_and_streams(goldens, backend):
    for path, golden in goldens.items():
        assert_reproduces(tl.load(path, backend=backend), golden)


def test_a_tape_file_keeps_all_of_a_net(goldens, tmp_path):
    for path, golden in goldens.items():
        tl.save(tl.load(path), tmp_path / "net.tape")
        model = tl.load(tmp_path / "net.tape", backend="numpy")
        assert_reproduces(model, golden)
        assert model.metadata["recur"]["metadata"] == golden["metadata"]
        assert model.metadata["recur"]["generation"] == golden["fields"]["net.generation"]


def test_text_models_fold_and_score_as_recur_does(goldens):
    texts = {path: golden["text"] for path, golden in goldens.items() if "text" in golden}
    assert len(texts) >= 4
    for path, expected in texts.items():
        model = tl.tasks.TextModel.load(path, backend="numpy")
        assert model.encode(expected["text"]).tolist() == expected["symbols"]
        for skip in (0, 5):
            score = model.score(expected["text"], skip=skip)
            bits = list(score.classes.values()) or score.bits_per_char
            np.testing.assert_allclose(bits, expected[f"bits_per_char_skip_{skip}"], 0, 1e-4)
        assert set(model.sample(40)) <= set(model.symbols)


def test_commands_take_a_multi_class_model(goldens, tmp_path):
    path = next(path for path in goldens if path.name.startswith("multi"))
    expected, names = goldens[path]["text"], json.loads(goldens[path]["metadata"])["classnames"]
    (tmp_path / "a.txt").write_text(expected["text"], "utf-8")
    arguments = path, "--class", names[7], "--backend", "numpy"
    report = json.loads(
        run_command("text", "score", *arguments, tmp_path / "a.txt", "--json").stdout
    )
    assert report["bits_per_char"] == pytest.approx(expected["bits_per_char_skip_0"][7], abs=1e-4)
    assert list(report["classes"]) == names
    assert len(run_command("text", "sample", *arguments, "--length", 30).stdout) == 31


def test_every_net_trains_on_with_its_own_rates(goldens):
    for path, golden in goldens.items():
        fields = golden["fields"]
        if "bptt.depth" not in fields:
            with pytest.raises(tl.FileError, match="no training state"):
                tl.load_trainer(path)
            continue
        trainer = tl.load_trainer(path, backend="numpy")
        assert trainer.optimizer.lr == pytest.approx(fields["bptt.learn_rate"])
        if "text" in golden:
            inputs, targets = tl.tasks.TextModel(trainer.model).examples(
                golden["text"]["text"][:30]
            )
        else:
            inputs = np.float32(golden["runs"][0]["inputs"])
            targets = np.ones((len(inputs), fields["net.output_size"]), "float32")
        first = trainer.evaluate((inputs[None], targets[None]))["loss"]
        for _ in range(15):
            last = trainer.step(inputs[None], targets[None])
        assert last < first, path.name


def test_export_gives_back_the_bytes_that_recur_wrote(goldens, tmp_path):
    for path, golden in goldens.items():
        if golden["format_version"] != 10:
            continue
        subjects = [tl.load(path)] + [
            tl.load_trainer(path) for _ in {"bptt.depth"} & {*golden["fields"]}
        ]
        for subject in subjects:
            tl.save(subject, tmp_path / "out.net")
            assert_reproduces(tl.load(tmp_path / "out.net", backend="numpy"), golden)
            written, original = (tmp_path / "out.net").read_bytes(), path.read_bytes()
            if "bottom_layer.input_size" in golden["fields"]:
                # A bottom layer's padding holds unused weights, which are not kept.
                end = original.index(b"bottom_layer.weights")
                (tables,) = struct.unpack_from("<I", original)
                written, original = (data[:end] + data[tables:] for data in (written, original))
            assert written == original, path.name
