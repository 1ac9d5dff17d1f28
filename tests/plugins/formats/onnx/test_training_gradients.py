"""`graph="gradients"` in ONNX Runtime, against the trainer's own, at several sizes of free axes."""

import attrs
import numpy as np
import pytest

import tapeloom as tl
from support import normal
from support.onnx_training import File, assert_gradients_match, trainer_of

L, LOSSES = tl.layers, tl.losses
SEQUENCE, SIGNAL, IMAGE = (
    ("batch", "time", 4),
    ("batch", 4, "time"),
    ("batch", 4, "height", "width"),
)
SIZES = (
    {"batch": 3, "time": 7, "height": 6, "width": 9},
    {"batch": 1, "time": 10, "height": 7, "width": 6},
)
RANDOM = np.random.default_rng(0)


@attrs.frozen
class Gated(tl.Layer):
    """It has a count that follows a free axis, and a branch that is not finite."""

    def parameters(self, x):
        return {"gain": tl.Parameter(x.shape[-1:], 0.7)}

    def forward(self, call):
        xp, x = call.xp, call.input
        root = xp.where(x > 0, xp.sqrt(x), x) * call.parameters["gain"]
        call.output[...] = root - x.mean(axis=1, keepdims=True) + x[:, ::-1].max(-1, keepdims=True)


@attrs.frozen
class Minimal(tl.Cell):
    gates = 2

    def step(self, step):
        share = 1 / (1 + step.xp.exp(-step.gates[0]))
        step.next[0] = step.previous[0] + share * (step.xp.tanh(step.gates[1]) - step.previous[0])


@attrs.frozen
class Mish(tl.Activation):
    def forward(self, xp, x):
        return x * xp.tanh(xp.log1p(xp.exp(x)))


@attrs.frozen
class Spread(tl.Loss):
    """A forward-only loss on rows, with a parameter, that scales its weights."""

    def items(self, prediction, target):
        return prediction.shape[:-1]

    def parameters(self, prediction, *others):
        return {"width": tl.Parameter(prediction.shape[-1:], 0.3)}

    def measure(self, call, target, losses, weights):
        width = call.parameters["width"]
        losses[...] = ((call.input - target) ** 2 * call.xp.exp(-width) + width).sum(-1)
        weights *= 1 + abs(target[..., 0])


@attrs.frozen
class Hinge(tl.Loss):
    def items(self, prediction, target):
        return prediction.shape[:-1]

    def measure(self, call, target, losses, weights):
        right = np.take_along_axis(call.input, target[..., None], -1)
        losses[...] = np.maximum(1 + call.input - right, 0).sum(-1)


@attrs.frozen
class Reversal(tl.Layer):
    def forward(self, call):
        call.output[...] = call.input

    def backward(self, call):
        call.input_gradient[...] = -call.output_gradient


@attrs.frozen
class Centred(tl.Layer):
    """It keeps a statistic of its own."""

    def parameters(self, x):
        return {"centre": tl.Parameter(x.shape[-1:], 0.5, statistic=True)}

    def forward(self, call):
        centre = call.parameters["centre"]
        if call.updates:
            call.updates["centre"][...] = centre = (centre + call.input.mean(axis=(0, 1))) / 2
        call.output[...] = call.input - centre


@attrs.frozen
class Opaque(tl.Layer):
    """It cannot be traced, but has an exporter."""

    in_training: float = 2.0

    def forward(self, call):
        call.output[...] = np.asarray(call.input) * (self.in_training if call.training else 2)


SUBCLASSES = [
    type(f"My{cls.__name__}", (cls,), {})
    for cls in (L.Conv, L.ConvTranspose, L.MaxPool, L.AveragePool)
]


class Plugin:
    @tl.hookimpl
    def tapeloom_onnx_exporters(self):
        return {"Opaque": lambda node: node.add("Mul", node.input, 2)}

    @tl.hookimpl
    def tapeloom_layers(self):
        return {
            cls.__name__: cls for cls in (Gated, Minimal, Reversal, Centred, Opaque, *SUBCLASSES)
        }

    @tl.hookimpl
    def tapeloom_activations(self):
        return {"Mish": Mish}

    @tl.hookimpl
    def tapeloom_losses(self):
        return {"Spread": Spread, "Hinge": Hinge}


@pytest.fixture(autouse=True, scope="module")
def _plugin():
    tl.register(Plugin(), "training-files")
    yield
    tl.extend.registry.unregister("training-files")


def check(shape, *layers):
    """Put the layers after a trained one, so that their inputs' gradients count too."""
    x = tl.Input("x", shape)
    y = x * tl.Parameter((1,), 0.9, name="gain") + tl.Parameter((1,), 0.1, name="shift")
    for layer in layers:
        y = layer(y)
    trainer, batches = trainer_of(x, y), []
    for sizes in SIZES:
        inputs = normal(*(sizes.get(axis, axis) for axis in shape))
        batches.append(tl.Batch(inputs, normal(*trainer.model.predict(inputs).shape, seed=1)))
    assert_gradients_match(trainer, *batches)


def tied(x):
    weight = tl.Parameter((3, 4), "normal", name="tied")
    hidden = L.Dense(3, bias=False)(x, parameters={"weight": weight.share(gradient_scale=0.25)})
    shared = weight.share(transposed=True, gradient_scale="1/sqrt(uses)")
    return L.Dense(4)(hidden, parameters={"weight": shared})


def smoothed(x):
    share, dense = tl.Parameter((4,), 0.3, name="share"), L.Dense(4, "tanh")
    return tl.scan(lambda level, now: (level + share * dense(now - level), level), np.zeros(4), x)[
        1
    ]


def scattered(reduction):
    places = L.Constant(np.array([[2], [0]]))
    return lambda y: L.ScatterND(reduction)(y.T, places(), np.sin(y.T[:2])).T


CASES = {
    "scan": (SEQUENCE, smoothed),
    "softmax head": (SEQUENCE, L.Dense(3, "softmax"), L.Dense(2)),
    "padding": (
        SEQUENCE,
        *(L.Pad((2, -1, 1, 2), axes=(1, 2), mode=mode) for mode in ("edge", "reflect", "wrap")),
        L.Pad((-2, 3), axes=1, value=0.5),
    ),
    "scatters": (("batch", 4), scattered(None), scattered("add")),
    "ties at zero": (SIGNAL, np.round, L.Conv1d(4, 1), lambda y: y - y[:, :, :1], L.PReLU((4, 1))),
    "dense": (SEQUENCE, L.Dense(5, "gelu"), L.Dense(3, "relu"), lambda y: y[:, -1], L.Dense(2)),
    "tied weights": (SEQUENCE, tied),
    "convolution": (
        IMAGE,
        L.Conv2d(6, 3, stride=2, padding="same", groups=2),
        L.Conv2d(2, (2, 1), dilation=2, padding=1),
        L.ConvTranspose2d(3, 3, stride=2, padding=1),
    ),
    "subclasses, which have no exporter": (
        IMAGE,
        SUBCLASSES[0](3, 3, stride=2, padding="same"),
        SUBCLASSES[1](2, 3, stride=2, padding=1),
        SUBCLASSES[2](3, stride=2, padding=1, ceil_mode=True),
        SUBCLASSES[3](2, padding=1),
    ),
    "causal": (SIGNAL, L.Conv1d(3, 3, dilation=2, padding="causal"), L.Conv1d(2, 2, stride=3)),
    "pooling": (
        IMAGE,
        L.MaxPool2d(3, stride=2, padding=1, ceil_mode=True),
        L.AveragePool2d(2, stride=1, padding="same", count_include_pad=False),
        L.AveragePool2d(2, padding=1),
        L.GlobalAveragePool(),
    ),
    "a window that ceil_mode drops": (
        ("batch", 4, "height", 7),
        L.MaxPool2d(2, padding=1, ceil_mode=True),
        L.AveragePool2d(1, stride=2, ceil_mode=True),
    ),
    "padding and slices between transposes": (
        SEQUENCE,
        lambda y: L.Pad((2, 1), axes=(2,))(y.transpose(0, 2, 1)).transpose(0, 2, 1),
        lambda y: y.transpose(0, 2, 1)[:, 1:, 1:-1].transpose(2, 0, 1).sum(0),
    ),
    "products": (SEQUENCE, lambda y: L.ReduceProd(axes=2)(L.Activation("relu")(y + 1))),
    "a loss as a layer": (SEQUENCE, lambda y: y * LOSSES.Huber()(y, y[:, ::-1])[0] / 20),
    "batch norm": (
        IMAGE,
        L.BatchNorm(momentum=0.3),
        L.GlobalAveragePool(),
        L.Flatten(),
        lambda y: y + tl.Parameter((4,), "normal", name="offset"),
    ),
    "batch norm of rows": (("batch", 4), L.Dense(3), L.BatchNorm(biased_variance=True)),
    "batch norm last": (SEQUENCE, L.Dense(3, "tanh"), L.BatchNorm(axis=-1, affine=False)),
    "other norms": (SEQUENCE, L.LayerNorm(), L.Dense(3), L.RMSNorm(), L.Softmax(), L.LogSoftmax(1)),
    "norms of channels": (SIGNAL, L.GroupNorm(2), L.LayerNorm(axes=1), L.PReLU((4, 1))),
    "stacked cells": (
        SEQUENCE,
        L.LSTM(3, bidirectional=True),
        L.GRU(3, bidirectional=True),
        L.RNN(2, activation="relu", bidirectional=True, return_sequences=False),
    ),
    "other cells": (SEQUENCE, L.GRU(3, reset_after=False, reverse=True), Minimal(2, bias=False)),
    "attention": (SEQUENCE, L.MultiHeadAttention(2, causal=True)),
    "forward-only": (SEQUENCE, Gated(), Centred(), L.Dense(2, Mish())),
    "arithmetic": (
        SEQUENCE,
        lambda y: np.maximum(y, y[:, :1]) / (2 + np.sin(y)) - abs(y).sum(1, keepdims=True) ** 0.5,
        lambda y: np.concatenate([y[:, ::2, 1:], np.cumsum(y, 1)[..., [0, 0, 2]]], 1),
        lambda y: y @ y.transpose(0, 2, 1) @ y,
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_layers(case):
    check(*CASES[case])


def test_an_exporter_serves_only_if_training_changes_nothing():
    x = tl.Input("x", ("batch", 4))
    trainer = trainer_of(x, L.Dense(2)(Opaque()(x)))
    assert_gradients_match(trainer, tl.Batch(normal(3, 4), normal(3, 2)))
    with pytest.raises(tl.UsageError, match=r"\(Opaque\) needs Opaque.forward to be traced"):
        File(trainer_of(x, L.Dense(2)(Opaque(3.0)(x))))


def test_a_zero_gradient_meets_an_infinite_slope_in_one_batch_only():
    x = tl.Input("x", ("batch", 4))
    y = L.Activation("relu")(x * tl.Parameter((4,), 1.0, name="gain")) ** 0.25
    batches = [tl.Batch(rows, normal(3, 4)) for rows in (abs(normal(3, 4)), normal(3, 4))]
    assert_gradients_match(trainer_of(x, y), *batches)


def test_every_built_in_activation():
    names = [entry.name for entry in tl.extend.registry.entries("activations", third_party=False)]
    check(SEQUENCE, lambda y: np.concatenate([L.Activation(name)(3 * y) for name in names], -1))


def test_lengths_initial_state_and_resets_with_nan_in_the_padding():
    x, lengths = tl.Input("x", SEQUENCE), tl.Input("lengths", ("batch",), "int64")
    start, resets = tl.Input("start", ("batch", 2)), tl.Input("resets", SEQUENCE[:2], "bool")
    state = [L.Dense(6)(start), L.Dense(6)(start)]
    y, _, cell = L.LSTM(3, bidirectional=True, return_state=True)(
        x, lengths=lengths, initial_state=state
    )
    y = L.GRU(6, return_sequences=False)(y, lengths=lengths, initial_state=cell, resets=resets)
    feed = {"x": normal(3, 5, 4), "lengths": np.array([5, 2, 3]), "start": normal(3, 2)}
    feed["x"][1, 2:], feed["resets"] = np.nan, np.arange(15).reshape(3, 5) % 7 == 1
    trainer = trainer_of([x, lengths, start, resets], y)
    assert_gradients_match(trainer, tl.Batch(feed, normal(3, 6)))


def test_an_embedding_with_repeated_ids():
    x = tl.Input("x", ("batch", "time"), "int32")
    trainer = trainer_of(x, L.Dense(5)(L.Embedding(5, 3)(x)), "cross_entropy")
    ids = RANDOM.integers(4, size=(3, 6))
    assert_gradients_match(trainer, tl.Batch(ids.astype("int32"), ids + 1))
    with pytest.raises(Exception, match="GatherND"):
        File(trainer).run(tl.Batch(ids.astype("int32"), ids - 1))


IDS, REALS = RANDOM.integers(3, size=(4, 5)), normal(4, 5, 3, seed=2)
SHARES = RANDOM.random((4, 5, 3), "float32") * (REALS > -1)
SMOOTH = LOSSES.CrossEntropy((1, 2, 0.5), label_smoothing=0.2, scale=3)
LOSS_CASES = {
    "ids": (SMOOTH, IDS),
    "a column of ids": (LOSSES.CrossEntropy(reduction="sum"), IDS[..., None]),
    "probabilities": (SMOOTH, SHARES),
    "binary": (LOSSES.BinaryCrossEntropy((1, 3), label_smoothing=0.1), SHARES),
    "flags": ("binary_cross_entropy", REALS > 0),
    "huber": (LOSSES.Huber(0.5), REALS),
    "mae": ("mae", REALS),
    "value": ("value", None),
    "forward-only": (Spread(), REALS),
    "function": (lambda y, target: np.log((y - target) ** 2 / abs(target)).sum(-1), REALS),
}


@pytest.mark.parametrize("case", LOSS_CASES)
def test_losses_with_weights_and_a_mask_over_nonsense(case):
    (loss, target), x = LOSS_CASES[case], tl.Input("x", SEQUENCE)
    mask = np.arange(20).reshape(4, 5) % 3 > 0
    if target is not None and target.dtype != bool:
        target = target.copy()
        target[~mask] = -7 if target.dtype.kind == "i" else np.nan
    batch = tl.Batch(normal(4, 5, 4), target, np.array([1, 0, 2, 0.5], "float32"), mask)
    smaller = tl.Batch(
        *(a if a is None else a[2:] for a in attrs.astuple(batch, recurse=False)[:4])
    )
    assert_gradients_match(trainer_of(x, L.Dense(3)(x), loss), batch, smaller, example=batch)


def test_a_cell_has_no_option_that_a_file_forgets():
    """A new one must be traced too, or refused."""
    assert " ".join(sorted(attrs.fields_dict(tl.Cell))) == (
        "adaptive_depth bias bidirectional noise return_sequences return_state reverse units "
        "vanishing_threshold"
    )


def test_a_plugins_loss_on_class_ids_needs_no_example():
    x = tl.Input("x", SEQUENCE)
    assert_gradients_match(trainer_of(x, L.Dense(3)(x), Hinge()), tl.Batch(normal(4, 5, 4), IDS))


def test_the_rules_of_the_maths_hold():
    x, w = tl.Input("x", ("batch", 4)), tl.Parameter((4,), 1.0, name="w")
    h = x * w
    terms = {
        "untaken": np.where(h > 0, np.log(h), 0.0),
        "root": np.sqrt(h * h),
        "rounding": np.floor(h),
        "ties": np.maximum(h, 2.0) + h.max(1, keepdims=True),
    }
    row = np.float32([[0, -1, 2, 2]])
    expected = {"untaken": [0, 0, 1, 1], "root": [0, 1, 2, 2], "rounding": 0, "ties": [0, 0, 5, 5]}
    for name, y in terms.items():
        file = File(trainer_of(x, y, LOSSES.Value(reduction="sum")), "gradients")
        np.testing.assert_allclose(file.run(tl.Batch(row))["w::grad"], expected[name], err_msg=name)


def test_a_free_axis_that_turns_out_to_be_broadcast():
    x, other = tl.Input("x", ("batch", "time", 4)), tl.Input("other", ("batch", "steps", 4))
    trainer = trainer_of([x, other], np.tanh(L.Dense(4)(x) * L.Dense(4)(other)))
    feeds = ({"x": normal(2, a, 4), "other": normal(2, b, 4)} for a, b in ((1, 3), (3, 1), (3, 3)))
    assert_gradients_match(trainer, *(tl.Batch(feed, normal(2, 3, 4)) for feed in feeds))


def test_an_imported_model(tmp_path):
    x = tl.Input("x", SIGNAL)
    y = L.BatchNorm()(L.Conv1d(3, 2)(x)).transpose(0, 2, 1)
    y = L.Dense(2)(L.LayerNorm()(L.GRU(3, bidirectional=True)(y)))
    tl.save(tl.Model(x, y), tmp_path / "model.onnx")
    trainer = tl.Trainer(tl.load(tmp_path / "model.onnx", backend="numpy"), "mse")
    assert_gradients_match(trainer, tl.Batch(normal(3, 4, 6), normal(3, 5, 2)))


def test_several_losses_and_a_stopped_node():
    x = tl.Input("x", SEQUENCE)
    hidden = L.Dense(4, "tanh")(x)
    outputs = {"a": L.Dense(3)(hidden), "b": L.Dense(3)(L.Dense(2)(hidden, name="stopped"))}
    losses = {"a": "cross_entropy", "b": lambda y, target: (y - target) ** 4}
    trainer = trainer_of(x, outputs, losses, plan=tl.Plan(stop_gradient="stopped"))
    trainer.losses["b"].scale = 0.3
    assert_gradients_match(trainer, tl.Batch(normal(4, 5, 4), {"a": IDS, "b": REALS}))


def noisy_gradients(layer, runs=2):
    """Return the layer's outputs for ones, read from the gradient of a parameter after it."""
    x = tl.Input("x", (20, 6, 50))
    y = layer(x, name="noisy")
    y = y * tl.Parameter((20, 6, 50), 1.0, name="probe")
    trainer = trainer_of(x, y, LOSSES.Value(reduction="sum"), plan=tl.Plan(train_only="probe"))
    file, batch = File(trainer, "gradients"), tl.Batch(np.ones((20, 6, 50), "float32"))
    return trainer, [file.run(batch)["probe::grad"] for _ in range(runs)]


def test_dropout_draws_a_new_shared_mask_in_each_run():
    _, (first, second) = noisy_gradients(L.Dropout(0.2, shared_axes=1))
    assert set(np.unique(first)) == {0, 1.25}
    assert (first == first[:, :1]).all()
    assert (first == 0).mean() == pytest.approx(0.2, abs=0.08)
    assert (first != second).any()


def test_dropout_has_the_same_mask_in_both_passes():
    x = tl.Input("x", ("batch", 200))
    y = L.Dropout(0.5)(x * tl.Parameter((200,), 1.0, name="probe"))
    file = File(trainer_of(x, y, LOSSES.Value(reduction="sum")), "gradients")
    found = file.run(tl.Batch(normal(1, 200)))
    assert found["loss"] == pytest.approx(found["probe::grad"].sum(), abs=1e-4)


def test_nodes_of_one_shape_draw_apart():
    _, (found,) = noisy_gradients(lambda x, name: L.Dropout(0.5)(x) + L.Dropout(0.5)(x), runs=1)
    assert set(np.unique(found)) == {0, 2, 4}


def test_a_cells_noise_has_its_deviation():
    trainer, (found,) = noisy_gradients(L.RNN(50, activation="identity", noise=0.5), runs=1)
    quiet = trainer.model.predict(np.ones((20, 6, 50), "float32"))
    assert (found - quiet)[:, 0].std() == pytest.approx(0.5, rel=0.15)


def test_all_that_cannot_be_written_is_listed_by_node():
    x = tl.Input("x", SEQUENCE)
    y = L.GRU(3, vanishing_threshold=1e-6)(Reversal()(x, name="harmless"), name="short")
    y = Reversal()(y, name="reversed")
    outputs = {"tags": L.CRFScores()(y), "labels": L.Dense(3)(y)}
    losses = {"tags": "crf", "labels": "ctc"}
    with pytest.raises(tl.UsageError) as caught:
        File(trainer_of(x, outputs, losses, schedule=tl.schedules.ReduceOnPlateau()))
    lines = [line.strip() for line in str(caught.value).splitlines()[1:]]
    starts = [
        "short (GRU) cuts its backward pass short, which a file cannot. Leave out vanishing_thr",
        "reversed (Reversal) has a backward pass that is written by hand",
        "loss of tags (CRF) works on whole sequences",
        "loss of labels (CTC) works on whole sequences",
        "The schedule has a ReduceOnPlateau",
    ]
    assert [line[: len(start)] for line, start in zip(lines, starts, strict=True)] == starts
