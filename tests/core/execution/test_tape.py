import concurrent.futures
import pickle
import tracemalloc

import attrs
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tapeloom as tl
from support import assert_gradients_match_differences, chain, normal
from support.training import CELLS, SEQUENCE, as_bytes, assert_close, mlp
from tapeloom.internal import live_peak


def two_way_model(**options):
    left, right = tl.Input("left", ("batch", 3)), tl.Input("right", ("batch", 2))
    trunk = tl.layers.Dense(4, "tanh")(tl.layers.Concatenate()(left, right), name="trunk")
    skip = tl.layers.Add()(trunk, tl.layers.Dense(4)(trunk, name="branch"), trunk)
    outputs = {"skip": skip, "head": tl.layers.Dense(1)(skip, name="head"), "trunk": trunk}
    return tl.Model([left, right], outputs, dtype="float64", **options)


def two_way_inputs(rows=5):
    return {"left": normal(rows, 3, dtype="float64"), "right": normal(rows, 2, seed=1, dtype="f8")}


def test_a_graph_with_several_inputs_and_outputs_computes_its_formula(backend):
    model, inputs = two_way_model(backend=backend), two_way_inputs()

    def dense(name, x):
        return x @ model.parameters[f"{name}.weight"].T + model.parameters[f"{name}.bias"]

    trunk = np.tanh(dense("trunk", np.hstack([inputs["left"], inputs["right"]])))
    skip = 2 * trunk + dense("branch", trunk)
    assert_close(model.predict(inputs), {"skip": skip, "head": dense("head", skip), "trunk": trunk})
    assert_close(model.predict(inputs, batch_size=2), model.predict(inputs))
    assert_gradients_match_differences(model, inputs)


@st.composite
def graphs(draw):
    """Wire layers at random, with fan-out, shared weights, views and several outputs."""
    x = tl.Input("x", ("batch", 6))
    values = [tl.layers.Dense(6)(x)]
    weight = values[0].parameters["weight"]
    for _ in range(draw(st.integers(1, 9))):
        first, second = (draw(st.sampled_from([x, *values])) for _ in range(2))
        kind = draw(st.sampled_from(["dense", "tied", "add", "join", "view", "dropout"]))
        if kind == "tied":
            shared = {"weight": weight.share(transposed=draw(st.booleans()))}
            values.append(tl.layers.Dense(6, "tanh")(first, parameters=shared))
        elif kind == "add":
            values.append(tl.layers.Add()(first, second))
        elif kind == "join":
            values.append(tl.layers.Dense(6)(tl.layers.Concatenate()(first, second)))
        else:
            layers = {
                "dense": tl.layers.Dense(6, "sigmoid"),
                "view": tl.layers.Flatten(),
                "dropout": tl.layers.Dropout(0.3),
            }
            values.append(layers[kind](first))
    return x, {"last": values[-1], "other": draw(st.sampled_from(values))}


@given(graphs(), st.integers(1, 4))
def test_any_graph_has_the_right_gradients(graph, rows):
    model = tl.Model(*graph, dtype="float64", backend="numpy")
    assert_gradients_match_differences(model, normal(rows, 6, dtype="float64"), probes=1)


def arena_overhead(model, inputs):
    tape = model.tape()
    tape.forward(inputs)
    binding, _ = tape._pending
    return binding._layout.size / live_peak(binding._layout.blocks)


@given(graphs())
def test_the_arena_of_any_graph_is_near_its_live_peak(graph):
    assert arena_overhead(tl.Model(*graph, backend="numpy"), normal(32, 6)) <= 1.15


@pytest.mark.parametrize("cell", CELLS.values(), ids=CELLS)
def test_the_arena_of_a_recurrent_stack_is_near_its_live_peak(cell, backend):
    layers = cell(24, bidirectional=True), tl.layers.Dropout(0.1), cell(16), tl.layers.Dense(9)
    assert arena_overhead(chain(SEQUENCE, *layers, backend=backend), normal(8, 20, 3)) <= 1.15


def allocated(action):
    tracemalloc.start()
    try:
        action()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_inference_memory_does_not_grow_with_depth():
    inputs = normal(2048, 64)
    model = chain(("batch", 64), *[tl.layers.Dense(64, "relu")] * 16, backend="numpy")
    model.predict(inputs[:1])
    assert allocated(lambda: model.predict(inputs)) < 6 * inputs.nbytes


def test_a_bound_step_allocates_nothing_large(backend):
    inputs = normal(4096, 64)
    model = chain(("batch", 64), tl.layers.Dense(64, "tanh"), tl.layers.Dense(64), backend=backend)
    trainer = tl.Trainer(model, "mse")
    trainer.step(inputs, inputs)
    assert allocated(lambda: trainer.step(inputs, inputs)) < inputs.nbytes / 2


def test_batch_size_and_length_change_freely(backend):
    model = chain(SEQUENCE, tl.layers.GRU(4), tl.layers.Dense(2), backend=backend, dtype="float64")
    inputs = normal(9, 9, 3)
    whole = model.predict(inputs)
    kept = whole.copy()
    for rows, steps in [*np.ndindex(9, 9), (0, 0)]:  # More shapes than the cache holds.
        part = np.s_[: rows + 1, : steps + 1]
        assert_close(model.predict(inputs[part]), kept[part])
    assert as_bytes(whole) == as_bytes(kept)


def test_predict_is_safe_from_several_threads(backend):
    model = chain(SEQUENCE, tl.layers.LSTM(32), tl.layers.Dense(4), backend=backend)
    cases = [normal(8 + seed % 3, 12, 3, seed=seed) for seed in range(48)]
    expected = [model.predict(case) for case in cases]
    with concurrent.futures.ThreadPoolExecutor(6) as pool:
        assert as_bytes(list(pool.map(model.predict, cases))) == as_bytes(expected)


def test_a_write_to_parameters_shows_in_the_next_call(backend):
    model = chain(SEQUENCE, tl.layers.LSTM(4), tl.layers.Dense(2), backend=backend)
    inputs = normal(2, 5, 3)
    before, _ = model.predict(inputs), model.stream().step(inputs[:, 0])
    model.parameters["l0.weight_hh"][...] *= 3
    model.parameters["l1.weight"] = normal(2, 4)
    expected = model.clone(backend="numpy").predict(inputs)
    assert not np.allclose(expected, before)
    assert_close(model.predict(inputs), expected, 1e-5)
    assert_close(model.stream().feed(inputs), expected, 1e-5)


def test_parameters_are_views_of_one_buffer():
    parameters = mlp().parameters
    parameters.flat[...] = np.arange(parameters.flat.size)
    joined = np.concatenate([array.ravel() for array in parameters.values()])
    assert joined.tolist() == list(range(5 * 3 + 5 + 2 * 5 + 2))
    with pytest.raises(tl.TapeloomError, match=r"Did you mean 'l0\.weight'"):
        parameters["l0.wieght"]
    with pytest.raises(tl.UsageError, match=r"shape \(5, 3\)"):
        parameters["l0.weight"] = np.zeros(3)


def test_the_seed_decides_the_first_weights():
    first, again, other = (as_bytes(mlp(seed=seed).parameters) for seed in (1, 1, 2))
    assert first == again != other


def test_a_clone_is_independent_and_keeps_ties_and_transposes(backend):
    x = tl.Input("x", ("batch", 3))
    code = tl.layers.Dense(3, bias=False)(x, name="encoder")
    tied = {"weight": code.parameters["weight"].share(transposed=True)}
    model = tl.Model(x, tl.layers.Dense(3, bias=False)(code, parameters=tied), backend=backend)
    before, twin, inputs = as_bytes(model.parameters), model.clone(), normal(4, 3)
    tl.Trainer(twin, "mse", tl.optimizers.SGD(0.1)).step(inputs, inputs)
    (weight,) = twin.parameters.values()
    assert_close(twin.predict(inputs), inputs @ weight.T @ weight, 1e-5)
    assert as_bytes(model.parameters) == before != as_bytes(twin.parameters)


def test_the_summary_names_nodes_shapes_and_sizes():
    text = str(mlp().summary())
    assert all(part in text for part in ("l0", "l1", "Dense", "batch", "32"))


def test_a_tape_takes_one_backward_of_the_right_shape_for_each_forward():
    tape = mlp().tape()
    with pytest.raises(tl.UsageError, match="Call forward first"):
        tape.backward(normal(4, 2))
    tape.forward(normal(4, 3))
    with pytest.raises(tl.UsageError, match=r"shape \(4, 2\)"):
        tape.backward(normal(4, 1))
    assert tape.backward(normal(4, 2)).inputs["x"].shape == (4, 3)
    with pytest.raises(tl.UsageError, match="Call forward first"):
        tape.backward(normal(4, 2))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"left": normal(5, 4)}, r"'left' expects shape \('batch', 3\), but got \(5, 4\)"),
        ({"left": normal(4, 3)}, "Axis 'batch' has size 5"),
        ({"left": normal(0, 3), "right": normal(0, 2)}, "empty"),
        ({"left": None}, "No array was given for the input 'left'"),
        ({"lefft": normal(5, 3)}, "Did you mean 'left'"),
        ({"left": [["a", "b", "c"]] * 5}, "real numbers"),
    ],
)
def test_bad_inputs_are_named(changes, message):
    with pytest.raises(tl.UsageError, match=message):
        two_way_model().predict(two_way_inputs() | changes)


def test_a_layer_without_a_gradient_cannot_silently_stop_training():
    @attrs.frozen
    class Round(tl.Layer):
        differentiable = False

        def forward(self, call):
            call.xp.rint(call.input, out=call.output)

    model = chain(("batch", 3), tl.layers.Dense(3), Round(), tl.layers.Dense(3))
    with pytest.raises(tl.UsageError, match=r"l1 \(Round\) has no gradient"):
        tl.Trainer(model, "mse").step(normal(2, 3), normal(2, 3))
    assert tl.Trainer(model, "mse", plan=tl.Plan(freeze="l0")).step(normal(2, 3), normal(2, 3)) > 0


def test_a_pickled_model_keeps_its_weights_and_metadata(backend):
    layers = tl.layers.GRU(4), tl.layers.Dense(2, "relu")
    model = chain(("batch", "time", 3), *layers, backend=backend, seed=3)
    model.parameters["l1.bias"] = 1
    model.metadata["note"] = "kept"
    twin = pickle.loads(pickle.dumps(model))
    np.testing.assert_array_equal(twin.predict(normal(2, 5, 3)), model.predict(normal(2, 5, 3)))
    assert (twin.metadata, twin.seed, twin.backend.name) == ({"note": "kept"}, 3, backend)
