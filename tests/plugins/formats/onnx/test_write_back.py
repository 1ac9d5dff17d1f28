import numpy as np
import pytest

import tapeloom as tl
from support import chain, run_command
from support.finetuning import (
    assert_trains_and_writes_back,
    labelled_images,
    run_onnx,
    without_weights,
    write_classifier,
)
from support.onnx_files import onnx, runtime_outputs


@pytest.fixture
def original(tmp_path):
    return write_classifier(tmp_path / "original.onnx")


def trained(original, **plan):
    model = tl.load(original)
    trainer = tl.Trainer(model, {"logits": "cross_entropy"}, plan=tl.Plan(**plan))
    trainer.fit(labelled_images(), max_steps=3)
    return model


def test_an_untrained_model_gives_the_same_file(original, tmp_path):
    tl.save(tl.load(original), tmp_path / "copy.onnx", into=original)
    assert (tmp_path / "copy.onnx").read_bytes() == original.read_bytes()


def test_a_model_past_protobuf_s_limit_is_refused(original, tmp_path, monkeypatch):
    model = tl.load(original)
    monkeypatch.setattr(onnx.checker, "MAXIMUM_PROTOBUF", original.stat().st_size - 1)
    with pytest.raises(tl.UsageError, match="holds less than 2 GB"):
        tl.save(model, tmp_path / "copy.onnx", into=original)
    assert not (tmp_path / "copy.onnx").exists()


@pytest.mark.parametrize(
    ("plan", "kept"),
    [({}, set()), ({"freeze": ["conv", "norm"]}, {"filters", "gamma", "beta", "mean", "variance"})],
)
def test_only_trained_weights_change(original, tmp_path, plan, kept):
    model, out = trained(original, **plan), tmp_path / "out.onnx"
    tl.save(model, out, into=original)
    (before, structure), (after, new_structure) = without_weights(original), without_weights(out)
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


@pytest.mark.parametrize("link", [None, "hardlink_to", "symlink_to"])
def test_external_data_comes_inside(original, tmp_path, link):
    (folder := tmp_path / "apart").mkdir()
    options = {"save_as_external_data": True, "size_threshold": 0, "location": "m.data"}
    onnx.save(onnx.load(original), folder / "m.onnx", **options)
    if link:
        getattr(folder / "m.data", link)((folder / "m.data").rename(folder / "other.data"))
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


@pytest.fixture(params=["mnist-8", "ultraface-slim-320", "gtcrn_simple", "silero_vad_openvino_16k"])
def published(request, shared_data):
    """A file, and random inputs at its own shapes."""
    path, random = shared_data / "onnx" / f"{request.param}.onnx", np.random.default_rng(0)
    graph = onnx.load(path).graph
    stored = {tensor.name for tensor in graph.initializer}
    return path, {
        given.name: random.random([d.dim_value for d in given.type.tensor_type.shape.dim], "f")
        for given in graph.input
        if given.name not in stored
    }


def test_published_models_train_and_write_back(published, tmp_path):
    assert_trains_and_writes_back(*published, tmp_path)


def test_published_models_export_as_new_graphs(published, tmp_path):
    source, feed = published
    tl.save(tl.load(source, backend="numpy"), tmp_path / "out.onnx")
    found, expected = runtime_outputs(tmp_path / "out.onnx", feed), runtime_outputs(source, feed)
    assert list(found) == list(expected)
    for name, array in expected.items():
        np.testing.assert_allclose(found[name], array, 1e-4, 1e-4, strict=True)


def test_a_model_exported_at_batch_one_exports_with_a_free_batch(original, tmp_path):
    tl.save(tl.load(original), tmp_path / "out.onnx")
    images = labelled_images(5)[0]
    found = runtime_outputs(tmp_path / "out.onnx", {"image": images})["scores"]
    np.testing.assert_allclose(found, run_onnx(original, images), atol=1e-6)
