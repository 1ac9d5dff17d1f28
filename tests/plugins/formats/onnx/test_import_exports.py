"""Published models, and exports from both of PyTorch's exporters."""

import warnings

import numpy as np
import pytest

import tapeloom as tl
from support import normal
from support.onnx_files import assert_matches_runtime, predictions, runtime_outputs, trainable

PUBLISHED = ["mnist-8", "ultraface-slim-320", "gtcrn_simple", "silero_vad_openvino_16k"]


def random_feed(model, batch, seed=0):
    random = np.random.default_rng(seed)
    return {
        source.name: random.random([batch if n == "batch" else n for n in source.shape], "f")
        for source in model.graph.inputs
    }


@pytest.mark.parametrize("name", [*PUBLISHED, "dtln_1"])
def test_published_models_match_train_and_write_back(shared_data, tmp_path, name):
    path = shared_data / "onnx" / f"{name}.onnx"
    model = tl.load(path)
    assert_matches_runtime(model, path, random_feed(model, 1), 1e-4)

    feed, graph = random_feed(model, 2), model.graph
    axes = dict(zip(feed, graph.batch_axes(), strict=True))
    rows = [
        runtime_outputs(path, {key: array.take([row], axes[key]) for key, array in feed.items()})
        for row in range(2)
    ]
    for key, found in predictions(model, feed).items():
        expected = np.concatenate([row[key] for row in rows], graph.output_batch_axes.get(key, 0))
        np.testing.assert_allclose(found, expected, 1e-4, 1e-4, err_msg=key, strict=True)

    output = next(iter(graph.outputs))
    target = 0.5 * predictions(model, feed)[output] + 0.25
    trainer = tl.Trainer(model, {output: "mse"}, tl.optimizers.Adam(1e-4))
    losses = [trainer.step(feed, target) for _ in range(4)]
    assert losses[-1] < losses[0]

    tl.save(model, tmp_path / "out.onnx", into=path)
    assert_matches_runtime(model, tmp_path / "out.onnx", random_feed(model, 1, seed=1), 1e-4)


@pytest.mark.parametrize("name", PUBLISHED)
def test_the_arena_of_a_published_model_is_near_its_live_peak(shared_data, name):
    summary = tl.load(shared_data / "onnx" / f"{name}.onnx", backend="numpy").summary()
    assert summary.live_bytes <= summary.arena_bytes <= 1.15 * summary.live_bytes


def test_published_buffers_do_not_train(shared_data):
    assert (
        sum(array.size for array in tl.load(shared_data / "onnx/mnist-8.onnx").parameters.values())
        == 5994
    )
    model = tl.load(shared_data / "onnx/ultraface-slim-320.onnx", backend="numpy")
    assert all(name.endswith((".weight", ".bias")) for name in trainable(model))
    assert sum(parameter.statistic for parameter in model.graph.parameters) == 2 * 25


def network(torch, kind):
    """Return a module in evaluation mode, and the shape of one sample."""
    nn = torch.nn

    class Residual(nn.Module):
        def __init__(self):
            super().__init__()
            self.stem, self.inner = (
                nn.Conv2d(3, 4, 3, 2, 1),
                nn.Conv2d(4, 4, 3, padding=1, groups=2),
            )
            self.norm, self.head = nn.BatchNorm2d(4), nn.Linear(16, 3)
            for tensor in (*self.norm.parameters(), self.norm.running_mean, self.norm.running_var):
                nn.init.uniform_(tensor, 0.5, 1.5)

        def forward(self, x):
            x = self.norm(self.stem(x).relu())  # After the ReLU, no exporter can fold it away.
            x = nn.functional.max_pool2d(x + self.inner(x), 2)
            return self.head(x.view(x.size(0), -1))

    class Recurrent(nn.Module):
        def __init__(self, cell, **settings):
            super().__init__()
            self.cell = cell(4, 6, batch_first=True, **settings)
            self.head = nn.Linear(6 * (1 + self.cell.bidirectional), 3)

        def forward(self, x):
            return self.head(self.cell(x)[0][:, -1])

    torch.manual_seed(0)
    build, shape = {
        "mlp": (lambda: nn.Sequential(nn.Linear(4, 8), nn.GELU(), nn.Linear(8, 1)), (4,)),
        "cnn": (Residual, (3, 8, 8)),
        "lstm": (lambda: Recurrent(nn.LSTM, num_layers=2, bidirectional=True), (5, 4)),
        "gru": (lambda: Recurrent(nn.GRU), (5, 4)),
    }[kind]
    return build().eval(), shape


def export(torch, module, example, path, dynamo, free):
    axes = {0: "rows", 1: "steps"} if example.ndim == 3 and not dynamo else {0: "rows"}
    options = {"dynamic_shapes": (axes,)} if dynamo else {"dynamic_axes": {"x": axes}}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            module,
            (torch.tensor(example),),
            path,
            input_names=["x"],
            dynamo=dynamo,
            verbose=False,
            **(options if free else {}),
        )


@pytest.mark.parametrize(
    ("dynamo", "free"), [(False, False), (False, True), (True, False), (True, True)]
)
@pytest.mark.parametrize("kind", ["mlp", "cnn", "lstm", "gru"])
def test_pytorch_exports_have_its_gradients(torch, tmp_path, kind, dynamo, free):
    pytest.importorskip("onnxscript", reason="PyTorch's exporter is not installed")
    (module, shape), path = network(torch, kind), tmp_path / "m.onnx"
    example = normal(2 if free else 1, *shape)
    export(torch, module, example, path, dynamo, free)
    model = tl.load(path)
    assert not model.graph.one_at_a_time
    assert_matches_runtime(model, path, {"x": example})

    x = normal(
        7, *[size if isinstance(size, int) else 9 for size in model.graph.inputs[0].shape[1:]]
    )
    source = torch.tensor(x, requires_grad=True)
    expected = module(source)
    error = normal(*expected.shape, seed=1)
    expected.backward(torch.tensor(error))
    tape = model.tape(training=False)
    np.testing.assert_allclose(tape.forward(x), expected.detach(), 1e-4, 1e-5)
    gradients = tape.backward(error)
    np.testing.assert_allclose(gradients.inputs["x"], source.grad, 1e-4, 1e-5)

    # Exporters rename, transpose and regroup weights, so each number is found by its value.
    def paired(weights, slopes):
        pairs = np.stack(
            [np.concatenate([np.ravel(a) for a in part]) for part in (weights, slopes)]
        )
        return pairs[:, np.lexsort(pairs[::-1])]

    theirs = [parameter.detach() for parameter in module.parameters()]
    np.testing.assert_allclose(
        paired([model.parameters[n] for n in gradients.parameters], gradients.parameters.values()),
        paired(theirs, [parameter.grad for parameter in module.parameters()]),
        1e-4,
        1e-5,
    )

    trainer = tl.Trainer(model, "mse", tl.optimizers.Adam(0.01))
    losses = [trainer.step(x, error) for _ in range(5)]
    assert losses[-1] < losses[0]
    tl.save(model, tmp_path / "out.onnx", into=path)
    assert_matches_runtime(model, tmp_path / "out.onnx", {"x": example})
