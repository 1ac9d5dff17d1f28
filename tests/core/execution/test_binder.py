import copy
import pickle

import attrs
import numpy as np
import pytest

import tapeloom as tl
from support import chain
from tapeloom import layers

HUGE = 10**15
ONES = np.ones((2, 4, 4), "float32")


def nothing_along(axis):
    return layers.Slice(starts=(0,), stops=(0,), axes=(axis,))


@pytest.mark.parametrize(
    ("axis", "layer", "shape"),
    [
        (2, layers.Softmax(), (2, 4, 0)),
        (2, layers.LogSoftmax(), (2, 4, 0)),
        (0, layers.Conv1d(2, 1), (0, 2, 4)),
        (1, layers.Dense(3), (2, 0, 3)),
    ],
)
def test_an_empty_tensor_passes_through_with_zero_gradients(axis, layer, shape, backend):
    model = chain(("batch", 4, 4), layers.Dense(4), nothing_along(axis), layer, backend=backend)
    assert model.predict(ONES).shape == shape
    before = model.parameters.copied()
    tl.Trainer(model, tl.losses.Value(), tl.optimizers.SGD(1.0)).step(ONES, None)
    np.testing.assert_equal(model.parameters.copied(), before)


def test_dense_of_no_features_gives_its_bias(backend):
    model = chain(("batch", 4, 4), nothing_along(2), layers.Dense(3), backend=backend)
    model.parameters["l1.bias"] = np.array([1, 2, 3])
    np.testing.assert_array_equal(model.predict(ONES), np.broadcast_to([1, 2, 3], (2, 4, 3)))


def test_a_node_that_cannot_take_an_empty_tensor_is_named(backend):
    model = chain(("batch", 4, 4), layers.Dense(4), nothing_along(1), backend=backend)
    with pytest.raises(tl.UsageError, match=r"loss of l1 .* empty input, of shape \(2, 0, 4\)"):
        tl.Trainer(model, "cross_entropy").step(ONES, np.zeros((2, 0), int))


@pytest.mark.parametrize(
    "layer",
    [
        layers.Dense(HUGE),
        layers.LSTM(HUGE),
        layers.Expand((HUGE, 2, 4, 4)),
        layers.Pad((0, 0, 0, 0, 0, HUGE - 4)),
    ],
)
def test_a_size_that_cannot_fit_is_refused(layer, backend):
    with pytest.raises(tl.UsageError, match=rf"{HUGE}.* needs [\d,]+ bytes"):
        chain(("batch", 4, 4), layer, backend=backend).predict(ONES)


def test_a_constant_or_a_batch_that_cannot_fit_is_refused():
    x = tl.Input("x", ("batch", 4))
    numbers = layers.Range()(*(layers.Constant(np.array(n))() for n in (0, HUGE, 1)))
    with pytest.raises(tl.UsageError, match=r"range \(Range\).* 8,000,000,000,000,000 bytes"):
        tl.Model(x, numbers, backend="numpy").predict(ONES[0])
    trainer = tl.Trainer(tl.Model(x, layers.Dense(4)(x), backend="numpy"), "mse")
    batch = np.broadcast_to(ONES[0, 0], (HUGE, 4))
    with pytest.raises(tl.UsageError, match="16,000,000,000,000,000 bytes"):
        trainer.step(batch, batch)


def test_a_huge_pooling_window_reads_only_the_image():
    model = chain(("batch", 4, 4), layers.MaxPool1d(HUGE, padding=HUGE // 2), backend="numpy")
    x = np.random.default_rng(0).normal(size=(2, 4, 4)).astype("float32")
    np.testing.assert_array_equal(model.predict(x), x.max(axis=2, keepdims=True))


def test_a_cell_is_traced_once_for_all_lengths_but_afresh_for_a_new_model(backend):
    traces = []

    @attrs.frozen
    class Counted(tl.Cell):
        def step(self, step):
            traces.append(None)
            step.next[0] = step.xp.tanh(step.gates[0])

    cell, x = Counted(3), np.random.default_rng(0).normal(size=(2, 9, 4)).astype("float32")
    model = chain(("batch", "time", 4), cell, backend=backend)
    model.predict(x[:, :2])
    once = len(traces)
    results = {length: model.predict(x[:, :length]) for length in (3, 9, 2, 3)}
    assert len(traces) == once
    whole = chain(("batch", "time", 4), cell, backend=backend).predict(x)
    assert len(traces) == 2 * once
    for length, result in results.items():
        np.testing.assert_allclose(result, whole[:, :length], atol=1e-6)


def test_a_graph_deeper_than_the_recursion_limit_is_copied_and_run():
    model = chain(("batch", 4, 4), *[layers.Identity()] * 1500, layers.Dense(2), backend="numpy")
    twin = copy.deepcopy(pickle.loads(pickle.dumps(model)))
    np.testing.assert_array_equal(twin.predict(ONES), model.predict(ONES))
