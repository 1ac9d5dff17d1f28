"""Files as people have them: in 16 bits, with buffers, exported in training, or sampling."""

import numpy as np
import pytest

import tapeloom as tl
from support import normal
from support.onnx_files import assert_matches_runtime, onnx, runtime_outputs, trainable, write_model


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"


@pytest.mark.parametrize("kind", ["FLOAT16", "BFLOAT16"])
def test_16_bit_weights_train_and_are_written_back_in_16_bits(path, tmp_path, kind):
    dtype = onnx.helper.tensor_dtype_to_np_dtype(getattr(onnx.TensorProto, kind))
    w, x, out = normal(4, 2).astype(dtype), normal(8, 4, seed=1), tmp_path / "out.onnx"
    text = f"({kind.lower()}[N, 4] x) => ({kind.lower()}[N, 2] y) {{ y = MatMul(x, w) }}"
    model = tl.load(write_model(path, text, w=w), backend="numpy")
    np.testing.assert_allclose(model.predict(x), x @ w.astype("float32"), 1e-6, strict=True)
    tl.Trainer(model, "mse", tl.optimizers.SGD(0.1)).step(x, normal(8, 2))
    tl.save(model, out, into=path)
    written = onnx.numpy_helper.to_array(onnx.load(out).graph.initializer[0])
    assert written.tobytes() == model.parameters["w"].astype(dtype).tobytes() != w.tobytes()


@pytest.mark.parametrize("kind", ["FLOAT8E5M2", "FLOAT8E4M3FN"])
def test_8_bit_floats_keep_their_values(path, kind):
    dtype = onnx.helper.tensor_dtype_to_np_dtype(getattr(onnx.TensorProto, kind))
    w = np.float32([[1.5, -2], [0.25, -0.5]])
    text = "(float[N, 2] x) => (float[N, 2] y) { v = DequantizeLinear(w, s)  y = MatMul(x, v) }"
    write_model(path, text, 19, w=w.astype(dtype), s=np.float32(0.5))
    with pytest.warns(tl.TapeloomWarning, match="quantized"):
        np.testing.assert_array_equal(tl.load(path, backend="numpy").predict(np.eye(2)), w / 2)


def test_a_batch_norm_in_training_mode_updates_its_statistics_as_the_runtime_does(path):
    text = """(float[N, 3] x) => (float[N, 3] y%s) {
        y, m, v = BatchNormalization <training_mode = 1> (x, gain, shift, mean, variance) }"""
    stored = dict(zip(["gain", "shift", "mean", "variance"], 1 + abs(normal(4, 3)), strict=True))
    write_model(path, text % ", float[3] m, float[3] v", **stored)
    expected = runtime_outputs(path, {"x": (x := normal(16, 3))})
    model = tl.load(write_model(path, text % "", **stored), backend="numpy")
    assert tl.Trainer(model, "mse").step(x, expected["y"]) < 1e-10
    np.testing.assert_allclose(model.parameters["mean"], expected["m"], 1e-5)
    np.testing.assert_allclose(model.parameters["variance"], expected["v"], 1e-5)


@pytest.mark.parametrize("opset", [13, 17])
@pytest.mark.parametrize("tracked", [True, False])
@pytest.mark.filterwarnings("ignore")
def test_a_pytorch_export_in_training_mode_is_written_back_to_predict(
    path, tmp_path, opset, tracked
):
    torch = pytest.importorskip("torch", reason="PyTorch is not installed")
    nn, x, out = torch.nn, 2 * normal(8, 3, 6) + 1, tmp_path / "out.onnx"
    norm = nn.BatchNorm1d(4, track_running_stats=tracked)
    module, mode = (
        nn.Sequential(nn.Conv1d(3, 4, 3), norm, nn.Dropout()),
        torch.onnx.TrainingMode.TRAINING,
    )
    options = {"training": mode, "opset_version": opset, "do_constant_folding": False}
    torch.onnx.export(module, (torch.tensor(x),), path, input_names=["x"], dynamo=False, **options)
    model = tl.load(path, backend="numpy")
    np.testing.assert_allclose(model.predict(x), module.eval()(torch.tensor(x)).detach(), atol=1e-5)
    tl.Trainer(model, "mse").step(x, normal(8, 4, 4))
    tl.save(model, out, into=path)
    assert_matches_runtime(model, out, {"x": x})


STEPS = np.arange(6)
LOWER, ANGLES = np.tril(np.ones((6, 6))), np.outer(STEPS, 0.6**STEPS)


@pytest.mark.parametrize(
    ("use", "buffer"),
    [
        ("Mul(h, b)", LOWER),
        ("Add(h, b)", -1e4 * (1 - LOWER)),
        ("Add(h, b)", -0.25 * abs(STEPS - STEPS[:, None])),
        ("Add(h, b)", np.sin(ANGLES)),
        ("Mul(h, b)", np.cos(ANGLES)),
        ("Mul(h, b)", np.hamming(6)),
        ("MatMul(b, h)", LOWER / LOWER.sum(1, keepdims=True)),
        ("MatMul(h, b)", np.cos(np.outer(STEPS, STEPS))),
        ("Sub(h, b)", normal(6)),
        ("Div(h, b)", 2 + abs(normal(6))),
        ("Mul(centred, b)", 2 + abs(normal(6))),
    ],
)
def test_buffers_are_fixed(path, use, buffer):
    text = f"""(float[N, 6, 6] x) => (float[N, 6, 6] y) {{
        centred = Sub(x, middle)  h = MatMul(centred, w)  y = {use} }}"""
    if "centred" in use:
        text = text.replace("y = ", "z = ").replace(" }", " y = Add(z, h) }")
    write_model(path, text, w=normal(6, 6), middle=normal(6), b=np.float32(buffer))
    assert trainable(tl.load(path, backend="numpy")) == {"w"}


def test_a_pruned_matrix_a_fresh_gain_and_learned_positions_still_train(path):
    text = """(float[N, 6, 6] x) => (float[N, 6, 6] y) {
        kept = Mul(w, pruning)  a = MatMul(x, kept)  b = Mul(a, gain)  y = Add(b, positions) }"""
    learned = {"w": normal(6, 6) * LOWER, "gain": np.ones(6), "positions": normal(6, 6, seed=1)}
    write_model(path, text, **{k: np.float32(v) for k, v in (learned | {"pruning": LOWER}).items()})
    assert trainable(tl.load(path, backend="numpy")) == learned.keys()


@pytest.mark.parametrize(
    ("body", "mean", "deviation"),
    [
        ("RandomNormalLike <mean = 1.0, scale = 2.0, seed = 3.0> (x)", 1, 2),
        ("RandomUniformLike <low = -1.0, high = 5.0> (x)", 2, 3**0.5),
        ("RandomNormal <shape = [4000, 2]> ()", 0, 1),
        ("RandomUniform <shape = [4000, 2]> ()", 0.5, 12**-0.5),
        ("Bernoulli (x)", 0.2, 0.4),
    ],
)
def test_draws_have_their_distribution_also_when_exported(path, tmp_path, body, mean, deviation):
    write_model(path, f"(float[N, 2] x) => (float[N, 2] y) {{ y = {body} }}")
    model, x = tl.load(path, backend="numpy"), np.full((4000, 2), 0.2, "float32")
    tl.save(model, tmp_path / "out.onnx")
    for drawn in (model.predict(x), runtime_outputs(tmp_path / "out.onnx", {"x": x})["y"]):
        assert (drawn.mean(), drawn.std()) == pytest.approx((mean, deviation), abs=deviation / 12)


def test_multinomial_draws_each_class_as_often_as_its_probability(path):
    text = "(float[N, 5] x) => (int32[N, 3] y) { y = Multinomial <sample_size = 3> (x) }"
    logits = np.float32([-np.inf, np.log(7), np.log(1), np.log(2), -np.inf])
    drawn = tl.load(write_model(path, text), backend="numpy").predict(np.tile(logits, (2000, 1)))
    assert (drawn.shape, drawn.dtype, set(drawn.flat)) == ((2000, 3), "int32", {1, 2, 3})
    np.testing.assert_allclose(np.bincount(drawn.flat)[1:] / 6000, [0.7, 0.1, 0.2], atol=0.02)


def test_the_gradient_passes_a_gaussian_policys_sample(path):
    text = """(float[1, 3] x) => (float[1, 2] y) {
        middle = MatMul(x, w)  noise = RandomNormalLike(middle)  spread = Exp(log_std)
        step = Mul(noise, spread)  y = Add(middle, step) }"""
    model = tl.load(
        write_model(path, text, w=normal(3, 2), log_std=np.zeros(2, "f")), backend="numpy"
    )
    trainer, x = tl.Trainer(model, "mse"), normal(4000, 3)
    _, gradients = trainer.gradients(x, x @ normal(3, 2))
    np.testing.assert_allclose(gradients["log_std"], 1, atol=0.1)  # It is the mean of noise².
    tl.save(trainer, path, graph="gradients")
    found = runtime_outputs(path, {"x": x, "target": x @ normal(3, 2)})
    np.testing.assert_allclose(found["log_std::grad"], 1, atol=0.15)


def test_a_unity_policy_is_fine_tuned_and_written_back(shared_data, tmp_path):
    original, out = shared_data / "wild/ml_agents_policy.onnx", tmp_path / "out.onnx"
    feed = {"obs_0": normal(256, 20, 23), "obs_1": normal(256, 10), "obs_2": normal(256, 8)}
    feed["action_masks"] = np.ones((256, 9), "float32")
    wanted, model = np.where(feed["obs_1"][:, 0] > 0, 2, 0), tl.load(original, backend="numpy")
    loss = {"Softmax_113": "cross_entropy"}
    result = tl.tasks.finetune(model, (feed, wanted), loss, max_epochs=4, out=out, into=original)
    # The actions are drawn. With one draw for each row, their share would vary by 0.02.
    feed = {name: np.repeat(rows, 16, axis=0) for name, rows in feed.items()}
    for outputs in (runtime_outputs(out, feed), result.model.predict(feed)):
        assert (outputs["discrete_actions"][:, 0] == np.repeat(wanted, 16)).mean() > 0.8
        assert outputs["discrete_action_output_shape"].tolist() == [[3, 3, 3]]


@pytest.mark.parametrize("start", [-9, -4, -3, -2, 5])
def test_a_backward_slice_starts_inside_its_axis(path, start):
    text = "(float[N, M] x) => (float[N, K] y) { y = Slice(x, a, b, c, d) }"
    write_model(path, text, a=[start], b=[-99], c=[1], d=[-1])
    assert_matches_runtime(tl.load(path, backend="numpy"), path, {"x": normal(2, 3)})


def test_celu_with_a_negative_alpha(path):
    write_model(path, "(float[2] x) => (float[2] y) { y = Celu <alpha = -2.0> (x) }")
    found = tl.load(path, backend="numpy").predict(np.float32([1, -1]))
    np.testing.assert_allclose(found, [1, -2 * np.expm1(0.5)], 1e-6)


@pytest.mark.parametrize("dtype", ["int8", "int64", "uint8", "uint64"])
def test_arg_min_at_the_ends_of_an_integer_type(path, dtype):
    write_model(path, f"({dtype}[3] x) => (int64[1] y) {{ y = ArgMin(x) }}")
    x = np.array([np.iinfo(dtype).max, 5, np.iinfo(dtype).min], dtype)
    assert tl.load(path, backend="numpy").predict(x) == [2]


@pytest.mark.parametrize(("start", "trains"), [([-1, 0, 1], True), ([0, 0, 0], False)])
def test_a_loops_start_trains_whatever_its_pattern(tmp_path, start, trains):
    proto = onnx.parser.parse_model("""<ir_version: 8, opset_import: ["": 17]>
    g (float[T,N,3] x) => (float[N,3] y) {
        sizes = Shape<start=1>(x)
        first = Expand(start, sizes)
        y = Scan<num_scan_inputs=1, body=step (float[N,3] h, float[N,3] now) => (float[N,3] next) {
            windowed = Mul(now, taper)
            total = Add(h, windowed)
            next = Tanh(total)
        }>(first, x)
    }""")
    for name, array in {"start": start, "taper": np.hanning(3)}.items():
        proto.graph.initializer.append(onnx.numpy_helper.from_array(np.float32(array), name))
    onnx.save(proto, tmp_path / "m.onnx")
    found = {p.name: p.trainable for p in tl.load(tmp_path / "m.onnx").graph.parameters}
    assert found == {"start": trains, "taper": False}


@pytest.mark.parametrize(
    ("file", "samples", "fixed"),
    [
        ("onnx/silero_vad_openvino_16k.onnx", 576, (258, 1, 256)),
        ("wild/basic_pitch.onnx", 43_844, (36, 1, 1, 256)),
        ("wild/dnsmos_sig_bak_ovr.onnx", 144_160, None),  # It has learned its filters.
    ],
)
def test_real_audio_models_are_fine_tuned_on_sound_that_ends_in_silence(
    shared_data, file, samples, fixed
):
    model = tl.load(shared_data / file, backend="numpy")
    sound, *others = model.graph.inputs
    audio = 0.1 * normal(1, *sound.shape[1:])
    audio[:, samples // 3 :] = 0
    feed = {sound.name: audio} | {state.name: np.zeros((2, 1, 128), "float32") for state in others}
    output, expected = next(iter(runtime_outputs(shared_data / file, feed).items()))
    data = feed, {output: expected + 0.1}
    tuned = tl.tasks.finetune(model, data, {output: "mse"}, max_steps=1, anchor=False).model
    assert all(np.isfinite(array).all() for array in tuned.parameters.values())
    before = model.parameters
    moved = {a.shape for name, a in tuned.parameters.items() if (a != before[name]).any()}
    assert len(moved) > 5
    assert fixed not in moved
