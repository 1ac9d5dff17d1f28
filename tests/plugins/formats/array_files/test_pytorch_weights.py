import numpy as np
import pytest

import tapeloom as tl
from support import chain, normal
from tapeloom.extend import Graph
from tapeloom_plugins.formats.weights.pytorch_names import rename


@pytest.fixture(params=["npz", "safetensors"])
def export(request, tmp_path, torch):
    def write(module):
        path = tmp_path / f"a.{request.param}"
        if request.param == "npz":
            np.savez(path, **{name: value.numpy() for name, value in module.state_dict().items()})
        else:
            pytest.importorskip("safetensors.torch").save_file(module.state_dict(), path)
        return path

    torch.manual_seed(0)
    return write


def assert_same_outputs(model, inputs, expected):
    np.testing.assert_allclose(model.predict(inputs), expected.detach().numpy(), atol=1e-5)


def test_a_sequential_mlp_with_layers_of_one_shape(torch, export):
    layers = [part for _ in range(7) for part in (torch.nn.Linear(4, 4), torch.nn.Tanh())]
    module = torch.nn.Sequential(*layers, torch.nn.BatchNorm1d(4), torch.nn.Linear(4, 2))
    module(torch.randn(8, 4))
    hidden = [tl.layers.Dense(4, "tanh")] * 7
    model = chain(("batch", 4), *hidden, tl.layers.BatchNorm(), tl.layers.Dense(2), backend="numpy")
    tl.load_weights(model, export(module))
    assert_same_outputs(model, normal(5, 4), module.eval()(torch.tensor(normal(5, 4))))


@pytest.mark.parametrize("cell", ["LSTM", "GRU", "RNN"])
@pytest.mark.parametrize(("levels", "bidirectional"), [(1, False), (3, False), (2, True)])
def test_recurrent_modules(torch, export, cell, levels, bidirectional):
    rnn = getattr(torch.nn, cell)(4, 4, levels, batch_first=True, bidirectional=bidirectional)
    module = torch.nn.ModuleDict({"rnn": rnn, "head": torch.nn.Linear(4 + 4 * bidirectional, 2)})
    layers = [getattr(tl.layers, cell)(4, bidirectional=bidirectional)] * levels
    inputs = normal(2, 5, 4)
    states = rnn(torch.tensor(inputs))[0]
    model = chain(("batch", "time", 4), *layers, tl.layers.Dense(2), backend="numpy")
    tl.load_weights(model, export(module))
    assert_same_outputs(model, inputs, module["head"](states))
    bare = chain(("batch", "time", 4), *layers, backend="numpy")
    tl.load_weights(bare, export(rnn))
    assert_same_outputs(bare, inputs, states)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_half_precision_is_widened_exactly(torch, tmp_path, dtype):
    module = torch.nn.Linear(3, 2).to(getattr(torch, dtype))
    path = tmp_path / "a.safetensors"
    pytest.importorskip("safetensors.torch").save_file(module.state_dict(), path)
    model = chain(("batch", 3), tl.layers.Dense(2), backend="numpy")
    tl.load_weights(model, path)
    np.testing.assert_array_equal(model.parameters["l0.weight"], module.weight.detach().float())


@pytest.mark.parametrize(
    ("stored", "needed", "expected"),
    [
        ("b a", "a b", "b a"),
        ("fc10 fc2", "x y", "y x"),
        ("0 2 4", "0 1 2", "0 1 2"),
        ("0 2 4", "0 2", "0 2 4"),
        ("head fc", "out head", "head out"),
        ("query key", "x y", "query key"),
        ("fc1 fc2", "x y z", "fc1 fc2"),
    ],
)
def test_layers_of_one_shape_are_placed_by_name_or_number_or_not_at_all(stored, needed, expected):
    weights = {f"{name}.weight": np.full(2, at) for at, name in enumerate(stored.split())}
    parameters = tuple(tl.Parameter((2,), name=f"{name}.weight") for name in needed.split())
    renamed = rename(weights, Graph((), parameters, (), {}))
    found = {name.removesuffix(".weight"): array[0] for name, array in renamed.items()}
    assert found == {name: at for at, name in enumerate(expected.split())}


TABLE, BIAS = normal(9, 4), normal(9)


def tied_model():
    ids = tl.Input("ids", ("batch", "time"), "int64")
    embedded = tl.layers.Embedding(9, 4)(ids, name="embed")
    scores = tl.layers.Dense(9)(embedded, name="decode", parameters=embedded.parameters)
    return tl.Model(ids, scores, backend="numpy")


@pytest.mark.parametrize("prefix", ["", "module.", "module._orig_mod."])
@pytest.mark.parametrize("layers", [("embed", "decode"), ("0", "2"), ("wte", "head")])
@pytest.mark.parametrize("holders", [(0,), (1,), (0, 1)])
def test_tied_weights_are_stored_once_or_twice(tmp_path, prefix, layers, holders):
    weights = {f"{layers[at]}.weight": TABLE for at in holders} | {f"{layers[1]}.bias": BIAS}
    np.savez(tmp_path / "a.npz", **{prefix + name: array for name, array in weights.items()})
    tl.load_weights(model := tied_model(), tmp_path / "a.npz")
    found = model.predict(np.arange(9)[None])
    np.testing.assert_allclose(found[0], TABLE @ TABLE.T + BIAS, atol=1e-5)


def test_copies_of_a_tied_weight_must_agree(tmp_path):
    weights = {"embed.weight": TABLE, "decode.weight": TABLE + 1, "decode.bias": BIAS}
    np.savez(tmp_path / "a.npz", **weights)
    with pytest.raises(tl.UsageError, match="the copies differ"):
        tl.load_weights(tied_model(), tmp_path / "a.npz")


def test_a_weight_that_is_tied_transposed(tmp_path):
    x = tl.Input("x", ("batch", 4))
    code = tl.layers.Dense(9, bias=False)(x, name="encode")
    tied = {"weight": code.parameters["weight"].share(transposed=True)}
    model = tl.Model(x, tl.layers.Dense(4, bias=False)(code, name="decode", parameters=tied))
    np.savez(tmp_path / "a.npz", **{"decode.weight": TABLE.T})
    tl.load_weights(model, tmp_path / "a.npz")
    np.testing.assert_allclose(model.parameters["encode.weight"], TABLE, atol=1e-6)


def test_a_prefix_does_not_hide_the_names_that_tell_layers_apart(tmp_path):
    x = tl.Input("x", ("batch", 4))
    parts = [tl.layers.Dense(9, bias=False)(x, name=name) for name in ("query", "key")]
    model = tl.Model(x, parts, backend="numpy")
    np.savez(tmp_path / "a.npz", **{"module.key.weight": TABLE, "module.query.weight": -TABLE})
    tl.load_weights(model, tmp_path / "a.npz")
    np.testing.assert_allclose(model.parameters["key.weight"], TABLE, atol=1e-6)


def test_a_dict_of_lists_loads_under_pytorchs_names():
    x = tl.Input("x", ("batch", "time", 1))
    model = tl.Model(x, tl.layers.RNN(1, bias=False)(x, name="rec"))
    tl.load_weights(model, {"rec.weight_ih_l0": [[2]], "rec.weight_hh_l0": [[0.5]]})
    own = model.parameters
    tl.load_weights(model, dict(zip(own, reversed(list(own.values())), strict=True)))
    assert (own["rec.weight_ih"], own["rec.weight_hh"]) == (0.5, 2)
    for wrong in ({"state_dict": {"rec.weight_ih_l0": [[2]]}}, {"rec.weight_ih_l0": [[1], []]}):
        with pytest.raises(tl.UsageError, match="Give a flat dict"):
            tl.load_weights(model, wrong)
