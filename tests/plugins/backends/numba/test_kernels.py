"""Every kernel against the layer that it stands in for."""

import attrs
import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import tapeloom as tl
from support import chain, forward_only, normal
from support.guarded import guarded_arenas
from tapeloom.extend import registry

pytest.importorskip("numba")


ACTIVATIONS = [entry.name for entry in registry.entries("activations", third_party=False)]
small, odd, threads = st.integers(1, 9), st.integers(1, 70), st.integers(1, 3)
hazards = st.sampled_from([None, None, 1e4, np.nan])


def with_hazard(x, hazard):
    if hazard is not None:
        x.flat[x.size // 2] = hazard
    return x


@settings(max_examples=50)
@given(
    odd,
    odd,
    odd,
    st.sampled_from([None, *ACTIVATIONS]),
    st.booleans(),
    st.booleans(),
    hazards,
    threads,
)
def test_dense(agree, rows, features, units, activation, bias, training, hazard, threads):
    layer = tl.layers.Dense(units, activation, bias)
    model = chain(("batch", features), layer, backend="numba", threads=threads)
    agree(model, with_hazard(normal(rows, features), hazard), training)


@pytest.mark.parametrize("activation", [*ACTIVATIONS, tl.activations.GELU(approximate=True)])
def test_activation(agree, activation):
    model = chain(("batch",), tl.layers.Activation(activation), backend="numba")
    agree(model, 5 * normal(101))
    agree(model, np.array([1e10, -1e10, 0, np.nan], np.float32))


def test_tied_dense(agree):
    x = tl.Input("x", ("batch", 19))
    code = tl.layers.Dense(7)(x)
    shared = {"weight": code.parameters["weight"].share(transposed=True, gradient_scale=0.5)}
    agree(tl.Model(x, tl.layers.Dense(19)(code, parameters=shared), backend="numba"), normal(5, 19))


CELLS = st.sampled_from(
    [
        tl.layers.RNN(1),
        tl.layers.RNN(1, "relu"),
        tl.layers.LSTM(1),
        tl.layers.LSTM(1, "silu", "tanh"),
        tl.layers.GRU(1),
        tl.layers.GRU(1, reset_after=False),
        *(cell(1) for cell in forward_only.CELLS),
    ]
)


@st.composite
def cells(draw):
    flags = {name: draw(st.booleans()) for name in ("bias", "return_sequences", "return_state")}
    direction = draw(st.sampled_from([{}, {"reverse": True}, {"bidirectional": True}]))
    extras = draw(st.sampled_from([{}, {}, {"noise": 0.1}, {"vanishing_threshold": 0.3}]))
    return attrs.evolve(draw(CELLS), units=draw(odd), **flags, **direction, **extras)


@settings(max_examples=90)
@given(cells(), small, small, odd, st.data(), threads)
def test_cells(agree, cell, batch, time, features, data, threads):
    ragged, primed, tokens, training = (data.draw(st.booleans()) for _ in range(4))
    tokens = tokens and batch * time > 3 and not cell.noise
    arrays = {"x": normal(batch, time, features)}
    if tokens:
        arrays["x"] = np.random.default_rng(0).integers(3, size=(batch, time))
    else:
        with_hazard(arrays["x"], data.draw(st.sampled_from([None, None, np.nan])))
    if ragged:
        arrays["lengths"] = np.random.default_rng(1).integers(time + 1, size=batch, dtype=np.int32)
        if not tokens:
            arrays["x"][np.arange(time) >= arrays["lengths"][:, None]] = np.nan
    for seed, state in enumerate(cell.states if primed else ()):
        arrays[state] = normal(batch, cell.units * len(cell.directions), seed=seed)
    inputs = {name: tl.Input(name, array.shape, array.dtype) for name, array in arrays.items()}
    x = tl.layers.Embedding(3, features)(inputs["x"]) if tokens else inputs["x"]
    initial = [inputs[state] for state in cell.states if primed]
    y = cell(x, lengths=inputs.get("lengths"), initial_state=initial)
    agree(tl.Model(list(inputs.values()), y, backend="numba", threads=threads), arrays, training)


@settings(max_examples=40)
@given(
    st.sampled_from(["Gated", "Swish", "Noisy"]), small, small, odd, st.booleans(), hazards, threads
)
def test_forward_only_layers(agree, name, batch, time, features, training, hazard, threads):
    assume(name == "Gated" or features >= 4)
    layer = (
        forward_only.Gated(features % 23 + 1) if name == "Gated" else getattr(forward_only, name)()
    )
    model = chain(("batch", "time", features), layer, backend="numba", threads=threads)
    agree(model, with_hazard(normal(batch, time, features), hazard), training)


@pytest.mark.parametrize("units", [2, 20])
def test_a_cell_that_interleaves_its_units(agree, units):
    class Pairs(tl.Cell):
        def step(self, step):
            even, odd = step.gates[0, :, ::2], step.gates[0, :, 1::2]
            step.next[0, :, ::2], step.next[0, :, 1::2] = step.xp.tanh(even - odd), even * odd

    agree(chain(("batch", "time", 3), Pairs(units), backend="numba"), normal(3, 3, 3))


def test_cell_deeper_and_wider_than_a_block(agree):
    agree(chain(("batch", "time", 5), tl.layers.LSTM(300), backend="numba"), normal(7, 3, 5))


windows = st.fixed_dictionaries(
    {
        "kernel_size": st.tuples(st.integers(2, 3), st.integers(2, 4)),
        "stride": st.integers(1, 2),
        "padding": st.sampled_from([0, 1, "same", ((0, 1), (1, 0))]),
        "dilation": st.integers(1, 2),
    }
)
images = st.tuples(st.integers(1, 4), st.integers(1, 5), st.integers(5, 20), st.integers(7, 40))


@settings(max_examples=40)
@given(windows, images, st.integers(1, 20), st.booleans(), hazards, threads)
def test_convolution(agree, window, shape, channels, bias, hazard, threads):
    model = chain(
        shape, tl.layers.Conv2d(channels, bias=bias, **window), backend="numba", threads=threads
    )
    x = with_hazard(normal(*shape), hazard)
    assume(model.predict(x)[0, 0].size >= 32)
    agree(model, x)


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (tl.layers.Conv1d(70, 5, stride=3, padding=7), (2, 9, 150)),
        (tl.layers.Conv2d(7, 1, stride=2), (2, 13, 14, 15)),
        (tl.layers.Conv2d(3, (1, 2), stride=(3, 4), padding=5), (1, 2, 20, 30)),
        (tl.layers.Conv2d(9, 3, padding=1), (2, 40, 19, 21)),
        (tl.layers.Conv(4, (2, 3, 2), stride=(1, 2, 1), padding=1), (2, 3, 4, 7, 6)),
    ],
)
def test_convolution_with_other_ranks_and_elements_that_no_window_reads(agree, layer, shape):
    agree(chain(shape, layer, backend="numba", threads=2), normal(*shape))


@settings(max_examples=25)
@given(images, st.integers(1, 20), st.sampled_from([1, 3]), st.booleans(), hazards, threads)
def test_convolution_with_its_activation(agree, shape, channels, size, bias, hazard, threads):
    layers = (
        tl.layers.Conv2d(channels, size, padding="same", bias=bias),
        tl.layers.Activation("relu"),
    )
    model = chain(shape, *layers, backend="numba", threads=threads)
    assert len(agree(model, with_hazard(normal(*shape), hazard))) == 1


@settings(max_examples=50)
@given(windows, st.data(), st.sampled_from(["Conv2d", "ConvTranspose2d"]), hazards, threads)
def test_predicting_with_small_and_transposed_convolutions(
    monkeypatch, eager_threads, window, data, name, hazard, threads
):
    groups, channels, filters = (data.draw(st.integers(1, 3)) for _ in range(3))
    window = data.draw(st.sampled_from([window, window, {"kernel_size": 1}]))
    shape = 1, groups * channels, data.draw(st.integers(5, 9)), data.draw(st.integers(7, 20))
    layer = getattr(tl.layers, name)(groups * filters, groups=groups, **window)
    fast, plain = (
        chain(shape, layer, tl.layers.Activation("silu"), backend=backend, threads=threads)
        for backend in ("numba", "numpy")
    )
    x = with_hazard(normal(*shape), hazard)
    with guarded_arenas(monkeypatch):
        np.testing.assert_allclose(fast.predict(x), plain.predict(x), rtol=1e-3, atol=1e-5)


@given(small, odd, odd, threads)
def test_embedding(agree, batch, vocabulary, width, threads):
    layer = tl.layers.Embedding(vocabulary, width)
    model = chain((batch, 5), layer, input_dtype="int64", backend="numba", threads=threads)
    agree(model, np.random.default_rng(0).integers(vocabulary, size=(batch, 5)))


@settings(max_examples=40)
@given(windows, images, st.booleans(), st.booleans(), hazards, threads)
def test_max_pool(agree, window, shape, ceil_mode, halving, hazard, threads):
    layer = (
        tl.layers.MaxPool2d(2) if halving else tl.layers.MaxPool2d(ceil_mode=ceil_mode, **window)
    )
    ties = np.round(normal(*shape))
    agree(chain(shape, layer, backend="numba", threads=threads), with_hazard(ties, hazard))


@given(
    images, st.booleans(), st.sampled_from([None, "relu", "silu"]), st.booleans(), hazards, threads
)
def test_batch_norm(agree, shape, affine, activation, training, hazard, threads):
    layers = [
        tl.layers.BatchNorm(affine=affine),
        *([tl.layers.Activation(activation)] if activation else []),
    ]
    model = chain(shape, *layers, backend="numba", threads=threads)
    model.parameters.flat[:] = np.random.default_rng(0).uniform(0.5, 2, model.parameters.flat.size)
    agree(model, with_hazard(3 + normal(*shape), hazard), training)


@given(windows, images, st.permutations(["silu", "pool", "widen"]), st.booleans(), hazards, threads)
def test_batch_norm_then_pooling(agree, window, shape, order, training, hazard, threads):
    following = {
        "silu": tl.layers.Activation("silu"),  # It does not commute with a maximum.
        "pool": tl.layers.MaxPool2d(**window),
        "widen": tl.layers.MaxPool2d(2, stride=1, padding=1),
    }
    layers = tl.layers.BatchNorm(), *map(following.get, order)
    model = chain(shape, *layers, backend="numba", threads=threads)
    model.parameters.flat[:] = np.random.default_rng(0).uniform(0.5, 2, model.parameters.flat.size)
    kernels = agree(model, with_hazard(normal(*shape), hazard), training)
    assert kernels[0].pool is not None


@given(images, st.integers(1, 3), st.integers(0, 2), st.booleans(), st.booleans(), hazards, threads)
def test_group_norm(agree, shape, groups, following, affine, training, hazard, threads):
    layers = tl.layers.GroupNorm(groups, affine=affine), tl.layers.Activation("silu")
    shape, layers = (shape[0], groups * shape[1], *shape[2:]), (*layers, tl.layers.MaxPool2d(2))
    model = chain(shape, *layers[: 1 + following], backend="numba", threads=threads)
    model.parameters.flat[:] = np.arange(model.parameters.flat.size) % 4 - 1  # Some are 0.
    assert len(agree(model, with_hazard(3 + normal(*shape), hazard), training)) == 1


def test_batch_norm_gives_no_gradient_to_a_nan_that_nothing_reads(agree):
    layers = tl.layers.BatchNorm(), tl.layers.MaxPool2d(2)
    x = normal(1, 1, 5, 7)
    x[0, 0, -1, -1] = np.nan  # Past the last window.
    agree(chain(x.shape, *layers, backend="numba"), x, training=False)


def both_backends(build, **options):
    return [tl.Trainer(build(backend), **options) for backend in ("numba", "numpy")]


def assert_same_gradients(trainers, inputs, targets):
    fast, plain = (trainer.gradients(inputs, targets)[1] for trainer in trainers)
    for name, expected in plain.items():
        np.testing.assert_allclose(fast[name], expected, atol=1e-6, err_msg=name)


@settings(max_examples=40)
@given(windows, st.integers(2, 7), st.integers(1, 3), st.integers(1, 3), hazards, threads)
def test_grouped_convolution(agree, window, groups, channels, filters, hazard, threads):
    shape, layer = (
        (3, groups * channels, 17, 19),
        tl.layers.Conv2d(groups * filters, groups=groups, **window),
    )
    model = chain(shape, layer, backend="numba", threads=threads)
    x = with_hazard(normal(*shape), hazard)
    assume(channels == 1 or model.predict(x)[0, 0].size >= 32)
    agree(model, x)


@settings(max_examples=30)
@given(windows, images, st.integers(8, 27), st.booleans(), st.booleans(), hazards, threads)
def test_depthwise_convolution(agree, window, shape, channels, bias, relu, hazard, threads):
    shape, layer = (
        (shape[0], channels, *shape[2:]),
        tl.layers.Conv2d(channels, groups=channels, bias=bias, **window),
    )
    layers = [layer, tl.layers.Activation("relu")][: 1 + relu]
    agree(
        chain(shape, *layers, backend="numba", threads=threads), with_hazard(normal(*shape), hazard)
    )


def test_convolution_with_a_transposed_weight():
    x, layer = tl.Input("x", (2, 3, 8, 8)), tl.layers.Conv2d(3, 3, padding=1)
    code = layer(x)
    y = layer(code, parameters={"weight": code.parameters["weight"].share(transposed=True)})
    trainers = both_backends(lambda name: tl.Model(x, y, backend=name), loss="mse")
    assert_same_gradients(trainers, normal(*x.shape), normal(*x.shape, seed=1))


@pytest.mark.parametrize("plan", [{}, {"stop_gradient": "lookup"}, {"freeze": "lookup"}])
def test_an_embedding_whose_table_the_cell_shares(plan):
    x = tl.Input("x", (5, 7), "int64")
    vectors = tl.layers.Embedding(6, 6)(x, name="lookup")
    y = tl.layers.RNN(6)(vectors, parameters={"weight_hh": vectors.parameters["weight"]})
    trainers = both_backends(
        lambda name: tl.Model(x, y, backend=name), loss="mse", plan=tl.Plan(**plan)
    )
    for trainer in trainers:
        trainer.model.parameters.flat[:] *= 0.3
    assert_same_gradients(trainers, np.arange(35).reshape(5, 7) % 6, normal(5, 7, 6))


@settings(max_examples=30)
@given(small, small, st.integers(2, 70), st.booleans(), st.booleans(), st.sampled_from([1, 1e4]))
def test_cross_entropy(monkeypatch, batch, time, classes, masked, by_class, scale):
    random = np.random.default_rng(0)
    loss = tl.losses.CrossEntropy(random.random(classes) if by_class else None)
    trainers = both_backends(
        lambda name: chain((batch, time, 3), tl.layers.Dense(classes), backend=name), loss=loss
    )
    ids, options = random.integers(classes, size=(batch, time)), {}
    if masked:
        options = {"mask": random.random((batch, time)) < 0.7, "weights": random.random(batch)}
        ids[~options["mask"]] = -100
    with guarded_arenas(monkeypatch):
        fast, plain = (
            trainer.gradients(scale * normal(batch, time, 3), ids, **options)
            for trainer in trainers
        )
    assert fast[0] == pytest.approx(plain[0], rel=1e-5, abs=1e-6)
    for name, expected in plain[1].items():
        np.testing.assert_allclose(fast[1][name], expected, atol=1e-5 * scale)


@pytest.mark.parametrize(
    "optimizer",
    [
        tl.optimizers.SGD(0.1),
        tl.optimizers.SGD(0.1, 0.9, 0.01, nesterov=True),
        tl.optimizers.SGD(0.1, 0.9, momentum_weight=0.5),
        tl.optimizers.Adam(0.01, weight_decay=0.1, form="keras", eps=1e-3),
        tl.optimizers.AdamW(0.01, weight_decay=0.1),
    ],
    ids=repr,
)
def test_optimizers_and_running_statistics(eager_threads, optimizer):
    layers = tl.layers.BatchNorm(), tl.layers.Dense(11)
    trainers = both_backends(
        lambda name: chain(("batch", 3, 17), *layers, backend=name, threads=2),
        loss="mse",
        optimizer=optimizer,
        clip_norm=0.1,
    )
    for trainer in trainers:
        for step in range(10):
            trainer.step(normal(4, 3, 17, seed=step), normal(4, 3, 11))
    np.testing.assert_allclose(*(trainer.model.parameters.flat for trainer in trainers), atol=1e-5)
