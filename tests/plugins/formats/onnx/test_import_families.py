"""Operators behind a weight and with free axes, as exporters use them, against ONNX Runtime."""

import numpy as np
import pytest

import tapeloom as tl
from support import assert_gradients_match_differences, normal
from support.onnx_files import (
    assert_matches_runtime,
    onnx,
    predictions,
    runtime_outputs,
    trainable,
    write_model,
)

STORED = {
    "gain": 1 + 0.1 * normal(4, 1, 1, seed=1),
    "scales": np.float32([1, 1, 1.5, 0.6]),
    "double": np.float32([1, 1, 2, 2]),
    "scale": normal(4, seed=2),
    "zero": np.int64(0),
    "two": np.int64([2]),
    "depth": np.int64(4),
    "values": np.float32([0.5, 2]),
    "repeats": np.int64([1, 2, 1, 3]),
}
BODIES = [
    'y = Resize <mode = "linear"> (h, , scales)',
    'y = Resize <mode = "cubic", exclude_outside = 1> (h, , scales)',
    "small = Resize(h, , scales)  sizes = Shape(h)  y = Resize(small, , , sizes)",
    'y = Resize <coordinate_transformation_mode = "asymmetric", nearest_mode = "floor"> '
    "(h, , double)",
    "a = DepthToSpace <blocksize = 2> (h)  b = Tanh(a)  y = SpaceToDepth <blocksize = 2> (b)",
    "a = Tile(h, repeats)  b = Trilu <upper = 0> (a)  y = ReduceL2 <axes = [1]> (b)",
    'a, i = TopK(h, two)  b = Softmax(a)  y = ScatterElements <axis = 3, reduction = "mul"> '
    "(h, i, b)",
    "i = ArgMin <axis = 1, keepdims = 0> (h)  a = OneHot <axis = 1> (i, depth, values)"
    "  y = Mul(a, h)",
    'y = Einsum <equation = "bcij,bckj->bcik"> (h, h)',
    "a = InstanceNormalization(h, scale, scale)  b = LRN <size = 3> (a)  y = GlobalMaxPool(b)",
]


@pytest.mark.parametrize("body", BODIES)
def test_operators_follow_free_axes_and_export(tmp_path, body):
    text = f"(float[N, 4, H, W] x) => (float[?, ?, ?, ?] y) {{ h = Mul(x, gain)  {body} }}"
    stored = {name: array for name, array in STORED.items() if name in text}
    path = write_model(tmp_path / "m.onnx", text, **stored)
    model = tl.load(path, backend="numpy")
    assert trainable(model) <= {"gain", "scale"}
    tl.save(model, tmp_path / "new.onnx")
    for shape in ((1, 4, 2, 5), (3, 4, 7, 4)):
        assert_matches_runtime(model, path, {"x": normal(*shape)})
        assert_matches_runtime(model, tmp_path / "new.onnx", {"x": normal(*shape)})
    x = normal(2, 4, 3, 5, dtype="float64")
    assert_gradients_match_differences(model.clone(dtype="float64"), x, probes=1)


@pytest.mark.parametrize(
    ("reduction", "expected"),
    [("multiply", [[0, 0, 1], [6, 0, 0, 0]]), ("max", [[0.5, 0, 1], [0, 0.5, 0.5, 0.5]])],
)
def test_scatters_have_gradients_at_zeros_and_ties(reduction, expected):
    x, updates = tl.Input("x", (3,)), tl.Input("updates", (4,))
    indices = tl.layers.Constant([[0], [0], [1], [1]])()
    model = tl.Model([x, updates], tl.layers.ScatterND(reduction)(x, indices, updates))
    tape = model.tape()
    tape.forward({"x": [2.0, -1, 5], "updates": [0.0, 3 if reduction == "multiply" else 2, 0, 0]})
    found = tape.backward(np.ones(3, "float32")).inputs
    assert [found["x"].tolist(), found["updates"].tolist()] == expected


def write_pipeline(path, labels):
    """Write what skl2onnx gives for encoders, scalers and a PCA before an MLPClassifier."""
    kind = "string" if labels.dtype == object else "int64"
    text = f"""(float[N, 4] X) => ({kind}[N] label, float[N, 3] probabilities) {{
        numbers = ai.onnx.ml.ArrayFeatureExtractor(X, first)
        codes = ai.onnx.ml.ArrayFeatureExtractor(X, last)
        filled = ai.onnx.ml.Imputer <imputed_value_floats = [1.0, 2.0, 3.0],
            replaced_value_float = -9.0> (numbers)
        scaled = ai.onnx.ml.Scaler <offset = [1.0, 0.0, 2.0], scale = [2.0, 1.0, 0.5]> (filled)
        unit = ai.onnx.ml.Normalizer <norm = "L2"> (scaled)
        reduced = MatMul(unit, components)
        ranks = ai.onnx.ml.LabelEncoder <keys_floats = [7.0, 5.0], values_int64s = [0, 1]> (codes)
        marks = ai.onnx.ml.OneHotEncoder <cats_int64s = [1, 0], zeros = 0> (ranks)
        flat = Flatten(marks)
        features = Concat <axis = 1> (reduced, flat)
        product = MatMul(features, coefficient)
        logits = Add(product, intercepts)
        probabilities = Softmax(logits)
        best = ArgMax <axis = 1> (probabilities)
        row = ai.onnx.ml.ArrayFeatureExtractor(classes, best)
        label = Reshape(row, any) }}"""
    stored = {"first": [0, 1, 2], "last": [3], "any": [-1], "components": normal(3, 2)}
    stored |= {"coefficient": normal(4, 3, seed=1), "intercepts": normal(1, 3), "classes": labels}
    proto = onnx.load(write_model(path, text, **stored))
    proto.producer_name = "skl2onnx"
    onnx.save(proto, path)
    return {"X": np.float32([[1, 2, 3, 7], [-9, 0, 1, 5], [4, -9, -2, 5], [0, -3, 2, 7]])}


def test_a_pipeline_trains_its_network_alone(tmp_path):
    feed = write_pipeline(path := tmp_path / "m.onnx", np.int64([10, 20, 30]))
    model = tl.load(path, backend="numpy")
    assert trainable(model) == {"coefficient", "intercepts"}
    assert_matches_runtime(model, path, feed)
    trainer = tl.Trainer(model, {"probabilities": "mse"}, tl.optimizers.Adam(0.2))
    for _ in range(40):
        trainer.step(feed, np.eye(3)[[0, 1, 2, 0]])
    assert predictions(model, feed)["label"].tolist() == [10, 20, 30, 10]
    for options in ({"into": path}, {}):
        tl.save(model, tmp_path / "new.onnx", **options)
        assert_matches_runtime(model, tmp_path / "new.onnx", feed)
    with pytest.raises(tl.UsageError, match="marks"):
        model.predict(np.float32([[1, 2, 3, 6]]))


def test_text_labels_become_positions_and_survive_write_back(tmp_path):
    labels = np.array(["ant", "bee", "cat"], object)
    feed = write_pipeline(path := tmp_path / "m.onnx", labels)
    with pytest.warns(tl.TapeloomWarning, match=r"position in \['ant', 'bee', 'cat'\]"):
        model = tl.load(path, backend="numpy")
    model.parameters["coefficient"][...] *= -3
    with pytest.warns(tl.TapeloomWarning, match="Write-back keeps the file's labels"):
        tl.save(model, tmp_path / "new.onnx", into=path)
    expected = runtime_outputs(tmp_path / "new.onnx", feed)["label"]
    assert labels[predictions(model, feed)["label"]].tolist() == expected.tolist()


def test_a_map_of_scores_stays_an_array(tmp_path):
    text = """(float[N, 2] x) => (seq(map(int64, float)) y) {
        p = Softmax(x)  y = ai.onnx.ml.ZipMap <classlabels_int64s = [4, 9]> (p) }"""
    path, x = write_model(tmp_path / "m.onnx", text), normal(3, 2)
    expected = [[row[4], row[9]] for row in runtime_outputs(path, {"x": x})["y"]]
    np.testing.assert_allclose(tl.load(path).predict(x), expected, 1e-6)


def test_a_free_axis_that_works_at_one_size_exports(tmp_path):
    text = """(float[N, T, 2] x) => (float[N, 24] y) {
        sizes = Shape <end = 1> (x)  both = Concat <axis = 0> (sizes, steps, width)
        same = Reshape(x, both)  y = Flatten(same) }"""
    path = write_model(tmp_path / "m.onnx", text, steps=[12], width=[2])
    tl.save(model := tl.load(path, backend="numpy"), tmp_path / "new.onnx")
    assert_matches_runtime(model, tmp_path / "new.onnx", {"x": normal(5, 12, 2)})
