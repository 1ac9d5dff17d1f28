import numpy as np
import pytest

import tapeloom as tl
from support import chain, run_command
from support.finetuning import labelled_images, run_onnx, write_classifier

onnx = pytest.importorskip("onnx", reason="the onnx extra is not installed")


@pytest.fixture
def original(tmp_path):
    return write_classifier(tmp_path / "original.onnx")


def trained(original, **plan):
    model = tl.load(original)
    trainer = tl.Trainer(model, {"logits": "cross_entropy"}, plan=tl.Plan(**plan))
    trainer.fit(labelled_images(), max_steps=3)
    return model


def pieces(path):
    """Return the bytes of each stored weight, and of everything else."""
    proto = onnx.load(path)
    weights = {}
    for tensor in proto.graph.initializer:
        weights[tensor.name] = tensor.SerializeToString()
        tensor.ClearField("raw_data")
        tensor.ClearField("float_data")
    for node in proto.graph.node:
        if node.op_type == "Constant":
            weights[node.output[0]] = node.attribute[0].SerializeToString()
            node.attribute[0].ClearField("floats")
            node.attribute[0].ClearField("t")
    return weights, proto.SerializeToString()


def test_an_untrained_model_gives_the_same_file(original, tmp_path):
    tl.save(tl.load(original), tmp_path / "copy.onnx", into=original)
    assert (tmp_path / "copy.onnx").read_bytes() == original.read_bytes()


@pytest.mark.parametrize(
    ("plan", "kept"),
    [({}, set()), ({"freeze": ["conv", "norm"]}, {"filters", "gamma", "beta", "mean", "variance"})],
)
def test_only_trained_weights_change(original, tmp_path, plan, kept):
    model, out = trained(original, **plan), tmp_path / "out.onnx"
    tl.save(model, out, into=original)
    (before, structure), (after, new_structure) = pieces(original), pieces(out)
    assert new_structure == structure
    assert {name for name in before if before[name] == after[name]} == kept
    images = labelled_images(4)[0]
    np.testing.assert_allclose(run_onnx(out, images), model.predict(images), atol=1e-5)


def test_convert_writes_a_model_trained_elsewhere(original, tmp_path):
    model, images = trained(original), labelled_images(4)[0]
    tl.save(model, tmp_path / "trained.tape")
    run_command("convert", tmp_path / "trained.tape", tmp_path / "out.onnx", "--into", original)
    found = run_onnx(tmp_path / "out.onnx", images)
    np.testing.assert_allclose(found, model.predict(images), atol=1e-5)


def test_external_data_comes_inside(original, tmp_path):
    (folder := tmp_path / "apart").mkdir()
    onnx.save(onnx.load(original), folder / "m.onnx", save_as_external_data=True, size_threshold=0)
    model, images = trained(folder / "m.onnx", freeze="norm"), labelled_images(4)[0]
    tl.save(model, tmp_path / "out.onnx", into=folder / "m.onnx")
    found = run_onnx(tmp_path / "out.onnx", images)
    np.testing.assert_allclose(found, model.predict(images), atol=1e-5)


@pytest.mark.parametrize(
    "build",
    [
        lambda path: tl.tasks.replace_head(tl.load(path), 3),
        lambda path: chain(("batch", 2), tl.layers.Dense(2)),
        lambda path: chain(("batch", 2), tl.layers.Softmax()),
    ],
)
def test_other_weights_are_refused_with_a_pointer_to_export(original, tmp_path, build):
    with pytest.raises(tl.UsageError, match="Export a new graph"):
        tl.save(build(original), tmp_path / "out.onnx", into=original)
    assert not (tmp_path / "out.onnx").exists()


@pytest.mark.parametrize(
    "name", ["mnist-8", "ultraface-slim-320", "gtcrn_simple", "silero_vad_openvino_16k"]
)
def test_published_models_export_as_new_graphs(shared_data, tmp_path, name):
    runtime = pytest.importorskip("onnxruntime", reason="ONNX Runtime is not installed")
    source = shared_data / "onnx" / f"{name}.onnx"
    tl.save(tl.load(source, backend="numpy"), tmp_path / "out.onnx")
    first, second = (runtime.InferenceSession(path) for path in (source, tmp_path / "out.onnx"))
    random = np.random.default_rng(0)
    feed = {given.name: random.random(given.shape, "f") for given in first.get_inputs()}
    for found, expected in zip(second.run(None, feed), first.run(None, feed), strict=True):
        np.testing.assert_allclose(found, expected, 1e-4, 1e-4, strict=True)
