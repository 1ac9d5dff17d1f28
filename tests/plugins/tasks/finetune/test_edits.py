import numpy as np
import pytest

import tapeloom as tl
from support import assert_gradients_match_differences, chain, normal
from support.finetuning import labelled_images

L = tl.layers


def test_a_new_head_replaces_the_last_product_and_what_follows(original):
    model = tl.load(original)
    edited = tl.tasks.replace_head(model, 5)
    assert set(model.parameters) - set(edited.parameters) == {"out_matrix", "out_offset"}
    assert edited.parameters["head.weight"].shape == (5, 64)
    assert list(edited.graph.outputs) == ["scores"]
    np.testing.assert_array_equal(edited.parameters["filters"], model.parameters["filters"])
    edited = tl.tasks.replace_head(model, 3)
    edited.parameters["head.weight"] = model.parameters["out_matrix"].T
    edited.parameters["head.bias"] = model.parameters["out_offset"]
    images = labelled_images(4)[0]
    scores = np.exp(edited.predict(images))
    np.testing.assert_allclose(scores / scores.sum(1)[:, None], model.predict(images), atol=1e-6)


def test_a_head_of_the_old_name_and_shape_starts_afresh():
    x = tl.Input("x", ("batch", 3))
    model = tl.Model(x, L.Dense(2)(L.Dense(4)(x, name="body"), name="head"))
    model.parameters["head.weight"] = 7
    assert tl.tasks.replace_head(model, 2).parameters["head.weight"].max() < 1


def test_features_can_be_named():
    model = chain(("batch", "time", 3), L.Dense(4), L.GRU(5))
    with pytest.raises(tl.UsageError, match="no head to find"):
        tl.tasks.replace_head(model, 2)
    with pytest.raises(tl.UsageError, match="Did you mean 'l1'"):
        tl.tasks.replace_head(model, 2, features="l11")
    edited = tl.tasks.replace_head(model, 2, features="l1")
    assert edited.predict(normal(1, 6, 3)).shape == (1, 6, 2)


def test_a_product_inside_a_residual_block_is_no_head():
    x = tl.Input("x", ("batch", 3))
    with pytest.raises(tl.UsageError, match="no head to find"):
        tl.tasks.replace_head(tl.Model(x, L.LayerNorm()(L.Add()(x, L.Dense(3)(x)))), 2)


def test_input_shapes_change_where_the_weights_allow():
    model = chain(("batch", 2, 8), L.Conv1d(3, 3), L.GlobalAveragePool())
    wider = tl.tasks.set_input_shapes(model, {"x": (1, 2, 20)})
    assert wider.predict(normal(5, 2, 20)).shape == (5, 3, 1)
    for shapes, message in [
        ({"x": (1, 4, 8)}, "cannot take the shapes"),
        ({"x": (1, 2)}, "each of its axes"),
        ({"xx": (1, 2, 8)}, "Did you mean 'x'"),
    ]:
        with pytest.raises(tl.UsageError, match=message):
            tl.tasks.set_input_shapes(model, shapes)


def test_an_input_becomes_a_parameter_that_rows_share():
    x, start = tl.Input("x", ("batch", "time", 2), "float64"), tl.Input("start", ("batch", 3))
    model = tl.Model([x, start], L.GRU(3)(x, initial_state=start))
    value, sequences = normal(1, 3), normal(4, 5, 2, dtype="float64")
    edited = tl.tasks.inputs_to_parameters(model, {"start": value})
    expected = model.predict({"x": sequences, "start": value.repeat(4, 0)})
    np.testing.assert_allclose(edited.predict(sequences), expected)
    assert_gradients_match_differences(edited, sequences)
    with pytest.raises(tl.UsageError, match="free axes"):
        tl.tasks.inputs_to_parameters(model, ["x"])
    with pytest.raises(tl.UsageError, match=r"shape \(1, 3\)"):
        tl.tasks.inputs_to_parameters(model, {"start": normal(4, 3)})


def test_the_only_input_can_be_learned():
    model = tl.tasks.inputs_to_parameters(chain(("batch", 4), L.Dense(2)), "x")
    target, plan = np.array([[1.0, -1.0]]), tl.Plan(train_only="x")
    result = tl.tasks.finetune(model, ({}, target), "mse", plan=plan, lr=0.1, max_steps=150)
    np.testing.assert_allclose(result.model.predict({}), target, atol=0.01)
