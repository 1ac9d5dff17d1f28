"""Wiring a model into another, and taking a part out of one."""

import pickle

import attrs
import numpy as np
import pytest

import tapeloom as tl
from support import assert_gradients_match_differences, normal
from tapeloom import layers

X = normal(8, 4)


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, atol=1e-5)


def rows(name="x", width=4):
    return tl.Input(name, ("batch", width))


@pytest.fixture
def autoencoder():
    """A trained model with running statistics and a tied weight, and its input and code."""
    x = rows()
    inner = layers.Dense(3)(x, name="encode")
    code = np.tanh(layers.BatchNorm()(inner, name="norm"))
    tied = {"weight": inner.parameters["weight"].share(transposed=True)}
    model = tl.Model(x, layers.Dense(4)(code, name="decode", parameters=tied), backend="numpy")
    tl.Trainer(model, "mse", tl.optimizers.Adam(lr=0.1)).fit((X, X), max_epochs=3)
    return model, x, code


def test_a_wired_model_starts_from_its_weights_and_can_be_frozen(autoencoder, backend):
    inner, x = autoencoder[0], rows()
    features = inner(x, name="base")
    outer = tl.Model(x, layers.Dense(1)(features, name="head"), backend=backend)
    before = outer.parameters.copied()
    assert before.keys() == {"head.weight", "head.bias", *(f"base.{k}" for k in inner.parameters)}
    tl.Trainer(outer, "mse", plan=tl.Plan(freeze="base")).step(X, X[:, :1])
    changed = {name for name in before if (before[name] != outer.parameters[name]).any()}
    assert changed == {"head.weight", "head.bias"}
    assert_close(outer.submodel(x, features).predict(X), inner.predict(X))


def test_training_the_outer_model_leaves_the_inner_alone(autoencoder):
    inner, x = autoencoder[0], rows()
    outer, before = tl.Model(x, inner(x)), inner.predict(X)
    tl.Trainer(outer, "mse").step(X, X)
    assert (inner.predict(X) == before).all()
    assert (outer.predict(X) != before).any()


def test_each_call_sees_the_present_weights(autoencoder):
    inner, x = autoencoder[0], rows()
    early, before = inner(x), inner.predict(X)
    inner.parameters["decode.bias"] += 1
    assert_close(tl.Model(x, early).predict(X), before)
    assert_close(tl.Model(x, inner(x)).predict(X), before + 1)


def test_two_calls_share_parameters_and_two_models_do_not(autoencoder):
    inner, a, b = autoencoder[0], rows("a"), rows("b")
    twins = tl.Model([a, b], inner(a) * inner(b), dtype="float64")
    assert list(twins.parameters) == [f"part.{name}" for name in inner.parameters]
    assert_close(twins.predict({"a": X, "b": -X}), inner.predict(X) * inner.predict(-X))
    assert_gradients_match_differences(twins, {"a": X.astype(float), "b": -X.astype(float)})
    apart = tl.Model([a, b], inner(a) * inner.clone()(b))
    assert len(apart.parameters) == 2 * len(inner.parameters)


@pytest.mark.parametrize("suffix", [".tape", ".onnx"])
def test_nested_models_save_and_wire_again(autoencoder, suffix, tmp_path):
    pytest.importorskip("onnx")
    inner, x = autoencoder[0], rows()
    middle = tl.Model(x, inner(inner(x, name="first"), name="second"))
    outer = tl.Model(x, middle(x, name="middle"))
    assert "middle.first.encode.weight" in outer.parameters
    tl.save(pickle.loads(pickle.dumps(outer)), tmp_path / f"a{suffix}")
    again = tl.Model(x, tl.load(tmp_path / f"a{suffix}")(x, name="loaded"))
    assert_close(again.predict(X), inner.predict(inner.predict(X)))
    tl.Trainer(again, "mse", plan=tl.Plan(groups={"loaded": {"lr": 0.1}})).step(X, X)


def test_several_inputs_and_outputs():
    a, b, x = rows("a"), tl.Input("b", ("batch", 4), "int64"), rows()
    flags = (x > 0).astype("int32")
    total, gap = a + b, a - b
    listed, named = tl.Model([a, b], [total, gap]), tl.Model([a, b], {"sum": total, "gap": gap})
    first, _ = outputs = listed(x, flags)
    results = [first, outputs[list(listed.graph.outputs)[1]], named({"b": flags, "a": x})["gap"]]
    expected = [X + (X > 0), X - (X > 0), X - (X > 0)]
    assert_close(list(tl.Model(x, results).predict(X).values()), expected)


def test_a_model_for_one_sample_makes_the_outer_one_run_so():
    one, x = tl.Input("x", (1, 4)), rows()
    rigid = tl.Model(one, {"y": layers.Dense(6)(one).reshape(2, 1, 3)})
    changes = {"inputs": (x,), "one_at_a_time": True, "output_batch_axes": {"y": 1}}
    inner = tl.Model.from_graph(attrs.evolve(rigid.graph, **changes))
    assert_close(tl.Model(x, inner(2 * x)).predict(X), inner.predict(2 * X))
    joined = np.concatenate([inner(x)[0], x], axis=1)
    outer = tl.Model(x, layers.Dense(4)(joined))
    trainer = tl.Trainer(outer, "mse", tl.optimizers.SGD(0.01))
    assert trainer.step(X, X) > trainer.step(X, X)
    with pytest.raises(tl.UsageError, match="must be the one named 'batch'"):
        inner(tl.Input("x", ("time", 4)))


def test_a_wired_recurrent_model_streams():
    x = tl.Input("x", ("batch", "time", 4))
    inner = tl.Model(x, layers.LSTM(3)(x), seed=5)
    stream = tl.Model(x, inner(x)).stream()
    assert_close([stream.step(step[None])[0] for step in X], inner.predict(X[None])[0])


@pytest.mark.parametrize(
    "arguments, message",
    [
        ([X], "use model.predict"),
        ([rows(), rows()], r"for each of \['x'\], but got 2"),
        ([{"y": rows()}], r"but got \['y'\]"),
        ([rows(width=5)], r"has shape \('batch', 4\), but was given"),
    ],
)
def test_wrong_arguments_are_named(autoencoder, arguments, message):
    with pytest.raises(tl.UsageError, match=message):
        autoencoder[0](*arguments)


def test_an_encoder_and_a_decoder_make_the_whole(autoencoder, tmp_path):
    model, x, code = autoencoder
    encoder, decoder = model.submodel(x, code), model.clone().submodel({"code": code})
    assert decoder.graph.inputs[0].shape == ("batch", 3)
    assert set(decoder.parameters) == {"encode.weight", "decode.bias"}
    assert_close(decoder.predict({"code": encoder.predict(X)}), model.predict(X))

    tl.save(model, tmp_path / "a.tape")
    loaded = tl.load(tmp_path / "a.tape")
    halves = loaded.submodel(outputs="norm"), loaded.submodel("norm")
    assert_close(halves[1].predict(halves[0].predict(X)), model.predict(X))
    with pytest.raises(tl.UsageError, match="give a node's name"):
        loaded.submodel(x, code)
    with pytest.raises(tl.UsageError, match="no node or value 'encoder'"):
        loaded.submodel(x, "encoder")


def test_a_part_can_start_at_one_of_a_nodes_outputs():
    x = tl.Input("x", ("batch", "time", 4))
    steps, state = layers.GRU(3, return_state=True)(x, name="encoder")
    model = tl.Model(x, layers.GRU(3)(steps, initial_state=state))
    inner = model.submodel(x, [steps, state]).predict(X[None])
    assert_close(model.submodel([steps, state]).predict(inner), model.predict(X[None]))
    mixed = model.submodel([x, state]).predict({"x": X[None], "encoder:1": inner["encoder:1"]})
    assert_close(mixed, model.predict(X[None]))
    with pytest.raises(tl.UsageError, match=r"also depend on \['x'\]"):
        model.submodel(state)


def test_a_second_model_of_old_tensors_is_fresh_until_it_loads_weights(autoencoder):
    model, x, code = autoencoder
    fresh, trained = tl.Model(x, code), model.submodel(x, code).predict(X)
    assert not np.allclose(fresh.predict(X), trained)
    with pytest.raises(tl.UsageError, match=r"Unused: \['decode.bias'\]"):
        tl.load_weights(fresh, model)
    assert tl.load_weights(fresh, model, partial=True).unused == ("decode.bias",)
    assert_close(fresh.predict(X), trained)
