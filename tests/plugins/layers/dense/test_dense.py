import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tapeloom as tl
from support import assert_gradients_match_differences, chain, normal
from support.training import assert_close


@given(
    shape=st.lists(st.integers(1, 5), min_size=1, max_size=4),
    units=st.integers(1, 5),
    bias=st.booleans(),
    activation=st.sampled_from([None, "tanh"]),
)
def test_values_and_gradients(shape, units, bias, activation, backend):
    model = chain(shape, tl.layers.Dense(units, activation, bias), dtype="float64", backend=backend)
    inputs = normal(*shape, dtype="float64")
    sums = inputs @ model.parameters["l0.weight"].T + (model.parameters["l0.bias"] if bias else 0)
    assert_close(model.predict(inputs), np.tanh(sums) if activation else sums)
    assert len(model.parameters) == 1 + bias
    assert_gradients_match_differences(model, inputs, probes=2)


def test_one_sample_gives_what_it_gives_in_a_batch(backend):
    model, inputs = (
        chain(("batch", 70), tl.layers.Dense(33, "relu"), backend=backend),
        normal(5, 70),
    )
    assert_close(model.predict(inputs, batch_size=1), model.predict(inputs), 1e-5)


def autoencoder(plain, transposed, backend):
    x, weight = tl.Input("x", ("batch", 2)), tl.Parameter((2, 2), name="w")
    layer = tl.layers.Dense(2, bias=False)
    code = layer(x, parameters={"weight": weight.share(gradient_scale=plain)})
    y = layer(code, parameters={"weight": weight.share(transposed=True, gradient_scale=transposed)})
    model = tl.Model(x, y, dtype="float64", backend=backend)
    model.parameters["w"] = [[0.5, -0.25], [0.25, 0.75]]
    return model


def test_the_tied_autoencoder_follows_april_anns_update_rule(backend):
    model = autoencoder("1/sqrt(uses)", "1/sqrt(uses)", backend)
    optimizer = tl.optimizers.SGD(lr=0.1, momentum=0.5, weight_decay=0.01 / 0.1)
    trainer = tl.Trainer(model, tl.losses.MSE(reduction="sum", scale=0.5), optimizer)
    inputs = np.array([[1.0, 0], [1, 2]])
    for loss, weight in [
        (0.632812, [[0.552452, -0.234242], [0.384502, 0.919277]]),
        (0.179852, [[0.624443, -0.224400], [0.479754, 0.987131]]),
        (0.242300, [[0.682874, -0.249905], [0.438809, 0.860468]]),
    ]:
        assert trainer.step(inputs, inputs) == pytest.approx(loss, abs=1e-6)
        assert_close(model.parameters["w"], weight, 1e-6)


def test_each_use_scales_its_own_weight_gradient_and_nothing_else(backend):
    model, inputs, error = autoencoder(0.25, 3.0, backend), normal(3, 2), normal(3, 2, seed=1)
    weight, tape = model.parameters["w"], model.tape()
    tape.forward(inputs)
    gradients = tape.backward(error)
    expected = 0.25 * (error @ weight.T).T @ inputs + 3 * (inputs @ weight.T).T @ error
    assert_close(gradients.parameters["w"], expected)
    assert_close(gradients.inputs["x"], error @ weight.T @ weight)


def test_a_head_can_be_tied_to_an_embedding(backend):
    ids = tl.Input("ids", ("batch", "time"), "int64")
    vectors = tl.layers.Embedding(7, 3)(ids)
    logits = tl.layers.Dense(7)(vectors, parameters=vectors.parameters)
    model = tl.Model(ids, logits, dtype="float64", backend=backend)
    assert len(model.parameters) == 2
    assert_gradients_match_differences(model, np.array([[1, 1, 6], [0, 1, 2]]))


def test_a_shared_weight_of_the_wrong_shape_suggests_transposing():
    code = tl.layers.Dense(2)(tl.Input("x", ("batch", 3)))
    with pytest.raises(tl.UsageError, match=r"shape \(3, 2\), but got \(2, 3\).*transposed=True"):
        tl.layers.Dense(3)(code, parameters={"weight": code.parameters["weight"]})


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: tl.layers.Dense(0), "units must be a whole number above 0"),
        (lambda: tl.layers.Dense(2, "rellu"), "Did you mean"),
        (lambda: tl.layers.Dense(2)(tl.Input("x", ("batch", 3), "int64")), "Embedding first"),
        (lambda: tl.layers.Dense(2)(tl.Input("x", ("batch", "width"))), "fixed size"),
    ],
)
def test_mistakes_are_named(build, message):
    with pytest.raises(tl.TapeloomError, match=message):
        build()
