import numpy as np
import pytest

import tapeloom as tl
from support import normal

Attention = tl.layers.MultiHeadAttention
X = tl.Input("x", ("batch", "time", 6))
LENGTHS = tl.Input("lengths", ("batch",), "int64")


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("widths", [None, (6, 6), (4, 3)], ids=["self", "cross", "narrow"])
@pytest.mark.parametrize("padding", ["lengths", "keys", "pairs", None])
@pytest.mark.parametrize(("dtype", "tolerance"), [("float64", 1e-10), ("float32", 1e-4)])
def test_outputs_and_gradients_are_pytorchs(
    causal, widths, padding, dtype, tolerance, backend, torch
):
    keys, (key_width, value_width) = 7 if widths else 5, widths or (6, 6)
    arrays = {"x": normal(3, 5, 6, dtype=dtype)}
    if widths:
        arrays["key"] = normal(3, keys, key_width, seed=1, dtype=dtype)
        arrays["value"] = normal(3, keys, value_width, seed=2, dtype=dtype)
    theirs = {name: torch.tensor(array, requires_grad=True) for name, array in arrays.items()}
    lengths = np.array([keys, 1, 3] if padding else [keys] * 3)
    allowed = np.repeat(np.arange(keys) < lengths[:, None, None], 5, axis=1)
    if padding == "pairs":
        allowed[:, 2, 1] = False
    if padding:
        forms = {"lengths": lengths, "keys": allowed[:, 0], "pairs": allowed}
        arrays["lengths" if padding == "lengths" else "mask"] = forms[padding]
    inputs = {
        name: tl.Input(name, a.shape, None if name in theirs else a.dtype.name)
        for name, a in arrays.items()
    }
    y = Attention(2, causal)(inputs["x"], **dict(list(inputs.items())[1:]), name="attention")
    model = tl.Model(list(inputs.values()), y, dtype=dtype, backend=backend)
    model.parameters.flat[...] += 0.2 * normal(model.parameters.flat.size)

    peer = torch.nn.MultiheadAttention(6, 2, kdim=key_width, vdim=value_width, batch_first=True)
    peer.to(theirs["x"].dtype).load_state_dict(
        {name.removeprefix("attention."): torch.tensor(a) for name, a in model.parameters.items()}
    )
    blocked = torch.tensor(~(np.tril(allowed) if causal else allowed).repeat(2, axis=0))
    expected, _ = peer(
        *(theirs.get(k, theirs["x"]) for k in ("x", "key", "value")), None, True, blocked
    )
    seed, tape = normal(3, 5, 6, seed=3, dtype=dtype), model.tape()
    expected.backward(torch.tensor(seed))
    np.testing.assert_allclose(tape.forward(arrays), expected.detach(), atol=tolerance)
    gradients = tape.backward(seed)
    theirs |= {f"attention.{name}": parameter for name, parameter in peer.named_parameters()}
    for name, tensor in theirs.items():
        found = (gradients.inputs | gradients.parameters)[name]
        np.testing.assert_allclose(found, tensor.grad, atol=tolerance, err_msg=name)


def test_padded_keys_may_hold_anything_and_a_row_may_have_none(backend):
    memory = tl.Input("memory", ("batch", "keys", 6))
    y = Attention(2, bias=False)(X, memory, lengths=LENGTHS)
    model = tl.Model([X, memory, LENGTHS], y, backend=backend)
    x, keys, tape = normal(2, 3, 6), normal(2, 4, 6, seed=1), model.tape()
    keys[0, 2:], keys[1] = np.nan, np.inf
    found = tape.forward({"x": x, "memory": keys, "lengths": [2, 0]})
    alone = model.predict({"x": x[:1], "memory": keys[:1, :2], "lengths": [2]})
    np.testing.assert_allclose(found, np.concatenate([alone, 0 * alone]), atol=1e-6)
    gradients = tape.backward(np.ones_like(found))
    assert all(np.isfinite(a).all() for a in (gradients.inputs | gradients.parameters).values())


def test_a_constant_mask_serves_every_row(backend):
    x = tl.Input("x", ("batch", 3, 6))
    masked = Attention(2)(x, mask=np.tri(3, dtype=bool)[None], name="attention")
    causal = Attention(2, causal=True)(x, name="attention")
    found, expected = (
        tl.Model(x, y, backend=backend).predict(normal(2, 3, 6)) for y in (masked, causal)
    )
    np.testing.assert_allclose(found, expected, atol=1e-6)


def test_it_exports_for_any_lengths():
    from support.onnx_exports import assert_exports

    memory = tl.Input("memory", ("batch", "keys", 4))
    y = Attention(3)(Attention(2, causal=True)(X), memory, lengths=LENGTHS)
    feeds = [
        {"x": normal(2, queries, 6), "memory": normal(2, keys, 4), "lengths": np.array([keys, 0])}
        for queries, keys in ((1, 1), (1, 9), (40, 3))
    ]
    assert_exports([X, memory, LENGTHS], y, *feeds)


def test_dropout_keeps_the_mean_and_acts_only_in_training(backend):
    model = tl.Model(X, Attention(2, dropout=0.25)(X), backend=backend)
    x = np.repeat(normal(1, 3, 6), 4000, axis=0)
    noisy = model.tape().forward(x)
    assert noisy.std(axis=0).min() > 0.01
    np.testing.assert_allclose(noisy.mean(axis=0), model.predict(x)[0], atol=0.03)


@pytest.mark.parametrize(
    ("wire", "message"),
    [
        (lambda: Attention(4)(X), "6 features equally among 4 heads"),
        (lambda: Attention()(X, LENGTHS), "by keyword"),
        (lambda: Attention()(X, X, X[:, 1:]), "a value for each key"),
        (lambda: Attention()(X, lengths=X[:, 0, 0]), "integer lengths"),
        (lambda: Attention()(X, mask=X[..., 0]), "boolean mask"),
    ],
)
def test_inputs_that_do_not_fit_are_errors(wire, message):
    with pytest.raises(tl.UsageError, match=message):
        wire()
