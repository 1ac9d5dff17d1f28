import numpy as np
import pytest

import tapeloom as tl
from tapeloom import testing


@pytest.mark.parametrize("check", testing.checks("tapeloom-attention"), ids=str)
def test_conformance(check):
    check()


def attention(heads, dtype="float32"):
    x = tl.Input("x", ("batch", "time", 12))
    return tl.Model(x, tl.layers.SelfAttention(12, heads)(x, name="attention"), dtype=dtype)


def test_several_heads_conform():
    testing.check(testing.Example(tl.layers.SelfAttention(6, heads=3), ("batch", "time", 4)))


def test_heads_must_divide_the_width():
    with pytest.raises(tl.UsageError, match="5 heads cannot share a width of 12"):
        attention(5)


@pytest.mark.parametrize("heads", [1, 3])
def test_outputs_and_gradients_match_pytorch(heads):
    torch = pytest.importorskip("torch")
    model = attention(heads, "float64")
    reference = torch.nn.MultiheadAttention(12, heads, batch_first=True, dtype=torch.float64)
    theirs = {
        "attention." + name.replace("in_proj_", "in_proj."): parameter
        for name, parameter in reference.named_parameters()
    }
    for name, parameter in theirs.items():
        parameter.data = torch.tensor(model.parameters[name])
    inputs, error = np.random.default_rng(0).normal(size=(2, 2, 5, 12))
    x = torch.tensor(inputs, requires_grad=True)
    expected, _ = reference(x, x, x)
    expected.backward(torch.tensor(error))

    tape = model.tape()
    np.testing.assert_allclose(tape.forward(inputs), expected.detach().numpy(), atol=1e-12)
    gradients = tape.backward(error)
    np.testing.assert_allclose(gradients.inputs["x"], x.grad.numpy(), atol=1e-12)
    for name, parameter in theirs.items():
        np.testing.assert_allclose(gradients.parameters[name], parameter.grad.numpy(), atol=1e-12)


def test_exports_to_onnx_with_no_further_code(tmp_path):
    pytest.importorskip("onnx")
    onnxruntime = pytest.importorskip("onnxruntime")
    model = attention(3)
    tl.save(model, tmp_path / "attention.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "attention.onnx")
    for shape in ((1, 7, 12), (4, 2, 12)):
        inputs = np.random.default_rng(0).normal(size=shape).astype("float32")
        (outputs,) = session.run(None, {"x": inputs})
        np.testing.assert_allclose(outputs, model.predict(inputs), atol=1e-5)
