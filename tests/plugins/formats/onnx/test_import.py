"""What an import decides and what it refuses, on small graphs."""

import json

import numpy as np
import pytest

import tapeloom as tl
from support import assert_gradients_match_differences, normal, run_command
from support.onnx_files import (
    assert_matches_runtime,
    onnx,
    runtime_outputs,
    trainable,
    write_model,
)

LINEAR = "(float[N, 3] x) => (float[N, 2] y) { y = MatMul(x, w) }"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "m.onnx"


def test_weights_train_however_they_are_stored(path):
    text = """(float[1, 2] x, float[2, 2] listed) => (float[1, 2] y) {
        inline = Constant <value = float[2, 2] {1, 2, 3, 4}> ()
        offset = Constant <value_floats = [0.5, 0.25]> ()
        a = MatMul(x, listed)  b = MatMul(a, inline)  c = Add(b, offset)  y = Mul(c, gain) }"""
    model = tl.load(write_model(path, text, listed=normal(2, 2), gain=normal(2)))
    assert [source.name for source in model.graph.inputs] == ["x"]
    assert trainable(model) == {"listed", "inline", "offset", "gain"}


def test_epsilons_exponents_shapes_masks_and_statistics_do_not_train(path):
    text = """(float[N, 2] x) => (float[N, 2] y) {
        a = BatchNormalization(x, gamma, beta, mean, variance)
        b = Pow(a, exponents)  c = Add(b, epsilon)  d = Reshape(c, sizes)
        e = Add(d, mask)  y = Softmax(e) }"""
    vectors = {name: np.ones(2, "f") for name in ("gamma", "beta", "mean", "variance", "exponents")}
    others = {"epsilon": np.float32([1e-5]), "sizes": [-1, 2], "mask": np.float32([0, -np.inf])}
    assert trainable(tl.load(write_model(path, text, **vectors, **others))) == {"gamma", "beta"}


def test_nothing_to_train_is_an_error(path):
    model = tl.load(write_model(path, "(float[N, 3] x) => (float[N, 3] y) { y = Relu(x) }"))
    with pytest.raises(tl.UsageError, match="nothing to train"):
        tl.Trainer(model, "mse")


def test_an_imported_model_saves_as_a_tape(path, tmp_path):
    text = "(float[1, 6] x) => (float[2, 2] y) { a = Reshape(x, sizes)  y = Gather(a, i) }"
    model = tl.load(write_model(path, text, sizes=[3, 2], i=[2, 0]))
    tl.save(model, tmp_path / "m.tape")
    found = tl.load(tmp_path / "m.tape").predict(normal(2, 6))
    np.testing.assert_array_equal(found, normal(2, 3, 2)[:, [2, 0]].reshape(4, 2))


@pytest.mark.parametrize(
    ("body", "resized"),
    [
        ("b = Reshape(a, flat)  y = Relu(b)", True),
        ("b = Reshape(a, open)  y = Softmax <axis = 1> (b)", True),
        ("b = Slice(a, zero, endless)  y = Flatten(b)", True),
        ("b = Slice(a, zero, one)  y = Flatten(b)", False),
        ("b = Transpose <perm = [1, 0, 2]> (a)  y = Reshape(b, flat)", False),
        ("b = Flatten(a)  m = ReduceMean <axes = [0]> (b)  y = Mul(b, m)", False),
        ("b = Flatten(a)  m = ReduceMean(b)  y = Sub(b, m)", False),
        ("b = Flatten(a)  c = Softmax <axis = 0> (b)  y = Mul(b, c)", False),
        ("b = Flatten(a)  c = Transpose(b)  d = MatMul(c, b)  y = MatMul(b, d)", False),
        ("b = Flatten(a)  s = Shape <end = 1> (b)  n = Cast <to = 1> (s)  y = Div(b, n)", False),
    ],
)
def test_a_batch_of_one_grows_without_mixing_samples(path, body, resized):
    text = f"(float[1, 2, 3] x) => (float[1, 4] y) {{ a = MatMul(x, w)  {body} }}"
    sizes = {"flat": [1, 4], "open": [1, -1], "zero": [0], "one": [1], "endless": [2**63 - 1]}
    model = tl.load(write_model(path, text, w=normal(3, 2), **sizes))
    assert model.graph.one_at_a_time != resized
    x, target = normal(5, 2, 3), normal(5, 4, seed=1)
    expected = np.concatenate([runtime_outputs(path, {"x": row[None]})["y"] for row in x])
    np.testing.assert_allclose(model.predict(x), expected, 1e-5, 1e-6)
    trainer = tl.Trainer(model, "mse")
    rows = [trainer.gradients(x[[row]], target[[row]])[1]["w"] for row in range(5)]
    np.testing.assert_allclose(trainer.gradients(x, target)[1]["w"], np.mean(rows, 0), 1e-4, 1e-6)


def test_a_free_batch_keeps_the_meaning_that_the_file_gives_it(path):
    text = "(float[N, 3] x) => (float[1, M] y) { y = Reshape(x, sizes) }"
    assert_matches_runtime(
        tl.load(write_model(path, text, sizes=[1, -1])), path, {"x": normal(4, 3)}
    )


@pytest.mark.parametrize("ending", ["y = Relu(h)", "m = ReduceMean(h)  y = Sub(h, m)"])
def test_the_batch_of_a_time_first_model_is_its_second_axis(path, ending):
    text = f"""(float[5, 1, 3] x) => (float[1, 1, 2] y) {{
        all, h = RNN <hidden_size = 2> (x, w, r)  {ending} }}"""
    model, x = (
        tl.load(write_model(path, text, w=normal(1, 2, 3), r=normal(1, 2, 2))),
        normal(5, 4, 3),
    )
    assert model.graph.inputs[0].shape == (5, "batch", 3)
    rows = [runtime_outputs(path, {"x": x[:, [row]]})["y"] for row in range(4)]
    np.testing.assert_allclose(model.predict(x), np.concatenate(rows, 1), 1e-4, 1e-5)


@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize(
    ("operator", "gates", "options"),
    [
        ("RNN", 1, ""),
        ("GRU", 3, ""),
        ("GRU", 3, ", linear_before_reset = 1"),
        ("LSTM", 4, ""),
    ],
)
def test_cells_take_lengths_and_states(path, backend, operator, gates, options, direction):
    count, states = 1 + (direction == "bidirectional"), ["h", "c"][: 1 + (operator == "LSTM")]
    inputs = ", ".join(f"float[{count}, N, 2] {state}" for state in states)
    outputs = ", ".join(f"float[{count}, N, 2] {state}_n" for state in states)
    text = f"""(float[T, N, 3] x, int32[N] n, {inputs}) => (float[T, {count}, N, 2] y, {outputs}) {{
        y, {", ".join(f"{state}_n" for state in states)} = {operator}
        <hidden_size = 2, direction = "{direction}"{options}> (x, w, r, b, n, {", ".join(states)})
    }}"""
    shapes = {"w": (count, 2 * gates, 3), "r": (count, 2 * gates, 2), "b": (count, 4 * gates)}
    write_model(path, text, **{name: normal(*shape) for name, shape in shapes.items()})
    feed = {state: normal(count, 3, 2, seed=seed) for seed, state in enumerate(states)}
    feed |= {"x": normal(5, 3, 3), "n": np.int32([5, 2, 3])}
    model = tl.load(path, backend=backend)
    assert any(type(node.layer).__name__ == operator for node in model.graph.nodes)
    assert_matches_runtime(model, path, feed)
    wide = {name: a.astype("float64") if a.dtype.kind == "f" else a for name, a in feed.items()}
    assert_gradients_match_differences(model.clone(dtype="float64"), wide, probes=1)


@pytest.mark.parametrize(
    ("opset", "body"),
    [
        (7, "y = Softmax(x)"),
        (11, "y = LogSoftmax <axis = -2> (x)"),
        (7, "y = Clip <min = -0.5> (x)"),
        (9, "y = Slice <starts = [1], ends = [-1], axes = [2]> (x)"),
        (10, "y = Pad <pads = [0, 1, 0, 0, 0, 2], value = 1.5> (x)"),
        (11, "a, y = Split <axis = 2, split = [1, 3]> (x)"),
        (11, "a = Unsqueeze <axes = [0, -1]> (x)  y = Squeeze <axes = [0, 4]> (a)"),
        (12, "y = ReduceSum <axes = [1]> (x)"),
        (7, "y = Dropout <ratio = 0.5> (x)"),
        (
            19,
            "y = AveragePool <kernel_shape=[3], strides=[2], ceil_mode=1, count_include_pad=1> (x)",
        ),
    ],
)
def test_older_forms_of_operators(path, opset, body):
    write_model(path, f"(float[2, 3, 4] x) => (float[a, b, c] y) {{ {body} }}", opset)
    assert_matches_runtime(tl.load(path), path, {"x": normal(2, 3, 4)})


@pytest.mark.parametrize(
    ("ending", "fused"),
    [
        ("p = Mul(x, gate)  y = Mul(p, half)", True),
        ("p = Mul(half, x)  y = Mul(gate, p)", True),
        ("p = Mul(half, gate)  y = Mul(x, p)", True),
        ("p = Mul(x, gate)  y = Mul(p, root)", False),
        ("p = Mul(z, gate)  y = Mul(p, half)", False),
        ("p = Mul(gate, gate)  y = Mul(p, half)", False),
    ],
)
def test_only_a_whole_gelu_is_fused(path, ending, fused):
    body = f"z = Div(x, root)  e = Erf(z)  gate = Add(e, one)  {ending}"
    numbers = {"root": np.float32(2**0.5), "one": np.float32(1), "half": np.float32(0.5)}
    model = tl.load(
        write_model(path, f"(float[N, 3] x) => (float[N, 3] y) {{ {body} }}", **numbers)
    )
    assert (len(model.graph.nodes) == 1) == fused
    assert_matches_runtime(model, path, {"x": normal(4, 3)})


def test_every_problem_is_listed_at_once(path):
    text = """(float[N, 1, 3] x) => (float[N, 1, 3] y) {
        a = my.Mystery(x, hidden)  b = Relu <colour = 3> (a)  c = MatMul(b, matrix)
        d = LSTM <hidden_size = 3, clip = 1.0, input_forget = 1> (c, w, r)  e = Det(d)
        y = Cast <to = 14> (e) }"""
    weights = {"hidden": (3,), "matrix": (3, 3), "w": (1, 12, 3), "r": (1, 12, 3)}
    write_model(path, text, **{name: normal(*shape) for name, shape in weights.items()})
    with pytest.raises(tl.FileError) as caught:
        tl.load(path)
    result = run_command("inspect", path, "--json", check=False)
    assert result.returncode
    for part in ("my.Mystery", "'colour'", "'clip'", "input_forget", "Det", "COMPLEX64"):
        assert part in str(caught.value)
        assert part in result.stderr
    listed = {
        entry["name"]: entry["trainable"] for entry in json.loads(result.stdout)["parameters"]
    }
    assert listed.keys() == weights.keys()
    assert [source["name"] for source in json.loads(result.stdout)["inputs"]] == ["x"]
    assert listed["matrix"] and listed["w"] and listed["r"]


@pytest.mark.parametrize(("opset", "message"), [(6, "opset 6, outside"), (99, "Upgrade the onnx")])
def test_other_opsets_are_refused(path, opset, message):
    write_model(path, "(float[3] x) => (float[3] y) { y = Add(x, x) }", opset)
    with pytest.raises(tl.FileError, match=message):
        tl.load(path)


def test_a_plugin_adds_an_operator(path, register):
    def scale(operator):
        factor = np.float32(operator.attribute("factor", 1.0))
        return operator.add(tl.layers.Multiply(), operator.input(0), factor)

    text = (
        "(float[1, 3] x) => (float[1, 2] y) { a = MatMul(x, w)  y = my.Scale <factor = 3.0> (a) }"
    )
    write_model(path, text, w=normal(3, 2))
    register(onnx_operators={"my.Scale": scale})
    model, x = tl.load(path), normal(4, 3)
    np.testing.assert_allclose(model.predict(x), 3 * x @ normal(3, 2), 1e-5)
    assert trainable(model) == {"w"}


def with_external_data(folder, location):
    """Write folder/inner/m.onnx, whose weight is in `location`, and both possible data files."""
    (inner := folder / "inner").mkdir()
    for place in (folder, inner):
        (place / "w.bin").write_bytes(normal(3, 2).tobytes())
    (inner / "link.bin").symlink_to(folder / "w.bin")
    (inner / "short.bin").write_bytes(bytes(8))
    proto = onnx.load(write_model(inner / "m.onnx", LINEAR, w=normal(3, 2)))
    onnx.external_data_helper.set_external_data(proto.graph.initializer[0], location, 0, 24)
    proto.graph.initializer[0].ClearField("raw_data")
    (inner / "m.onnx").write_bytes(proto.SerializeToString())
    return inner / "m.onnx"


def test_external_data_is_read_from_the_folder(tmp_path):
    model = tl.load(with_external_data(tmp_path, "w.bin"))
    np.testing.assert_array_equal(model.parameters["w"], normal(3, 2))


@pytest.mark.parametrize(
    ("location", "message"),
    [
        ("../w.bin", "outside the model's folder"),
        ("{}/w.bin", "outside the model's folder"),
        ("link.bin", "outside the model's folder"),
        ("absent.bin", "missing"),
        ("short.bin", "cut short"),
    ],
)
def test_other_external_data_is_refused(tmp_path, location, message):
    with pytest.raises(tl.FileError, match=message):
        tl.load(with_external_data(tmp_path, location.format(tmp_path)))


def test_damage_gives_a_model_or_one_of_our_errors(path):
    text = """(float[1, 1, 4] x) => (float[1, 2] y) {
        a = Conv <strides = [2], pads = [1, 0]> (x, k)  b = Reshape(a, sizes)
        half = Constant <value = float {0.5}> ()  c = Mul(b, half)
        y = Gemm <transB = 1> (c, w) }"""
    whole = write_model(path, text, k=normal(1, 1, 2), sizes=[1, 2], w=normal(2, 2)).read_bytes()
    random, refused = np.random.default_rng(0), 0
    for position in range(0, len(whole), 2):
        damaged = bytearray(whole)
        damaged[position] ^= 1 << random.integers(8)
        for content in (damaged, whole[:position]):
            path.write_bytes(content)
            try:
                tl.load(path, backend="numpy")
            except tl.TapeloomError:
                refused += 1
    assert refused > len(whole) / 2
