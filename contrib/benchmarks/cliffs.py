"""Work that lies off the main rows, beside PyTorch and ONNX Runtime on one core.

The two published models are read from `onnx` in the folder that `TAPELOOM_TEST_DATA` names.
"""

import itertools
import operator
import os
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import click
import numpy as np
import onnxruntime
import torch
import workers
from torch import nn

import tapeloom as tl

random = np.random.default_rng(0)


class Race(NamedTuple):
    """Two ways to do the same work."""

    ours: Callable[[], Any]
    peer: Callable[[], Any]


def noise(*shape: int) -> np.ndarray:
    """Return float32 standard normal noise."""
    return random.standard_normal(shape, np.float32)


def separable(widths: list[int], strides: list[int], classes: int) -> nn.Module:
    """Return a stem, blocks of a depthwise and a pointwise convolution, and a head."""
    layers = [nn.Conv2d(3, widths[0], 3, 2, 1), nn.ReLU()]
    for (inputs, channels), stride in zip(itertools.pairwise(widths), strides, strict=True):
        layers += [nn.Conv2d(inputs, inputs, 3, stride, 1, groups=inputs), nn.ReLU()]
        layers += [nn.Conv2d(inputs, channels, 1), nn.ReLU()]
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(widths[-1], classes)
    return nn.Sequential(*layers, *head)


class Transformer(nn.Module):
    """Two encoder blocks of width 80, and a head on their mean."""

    def __init__(self) -> None:
        super().__init__()
        blocks = [nn.TransformerEncoderLayer(80, 4, 160, 0.0, batch_first=True) for _ in range(2)]
        self.blocks, self.head = nn.Sequential(*blocks), nn.Linear(80, 10)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.head(self.blocks(x).mean(1))


def exported(network: nn.Module, x: np.ndarray, folder: Path) -> Path:
    """Write a network as ONNX, with a free batch."""
    with warnings.catch_warnings(action="ignore"):
        options: Any = {"input_names": ["x"], "dynamic_axes": {"x": {0: "batch"}}, "dynamo": False}
        torch.onnx.export(network, (torch.from_numpy(x),), folder / "network.onnx", **options)
    return folder / "network.onnx"


def session(path: Path) -> onnxruntime.InferenceSession:
    """Open a file in ONNX Runtime, on one thread."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    return onnxruntime.InferenceSession(path, options)


def training(network: nn.Module, x: np.ndarray, folder: Path) -> Race:
    """Race a step of Adam on the imported network against PyTorch's."""
    labels = random.integers(10, size=len(x))
    model = tl.load(exported(network, x, folder), threads=1)
    trainer = tl.Trainer(model, "cross_entropy", tl.optimizers.Adam())
    layout = torch.channels_last if x.ndim == 4 else torch.preserve_format
    optimizer = torch.optim.Adam(network.to(memory_format=layout).parameters(), fused=True)

    def peer() -> float:
        optimizer.zero_grad()
        logits = network(torch.from_numpy(x).to(memory_format=layout))
        loss = nn.functional.cross_entropy(logits, torch.from_numpy(labels))
        loss.backward()
        optimizer.step()
        return loss.item()

    np.testing.assert_allclose(trainer.step(x, labels), peer(), rtol=1e-3)
    return Race(lambda: trainer.step(x, labels), peer)


def predicting(path: Path) -> Race:
    """Race `predict` on one sample against ONNX Runtime."""
    model, runtime = tl.load(path, threads=1), session(path)
    feed = {
        port.name: 0.1 * noise(*(n if isinstance(n, int) else 1 for n in port.shape))
        for port in runtime.get_inputs()
    }
    ours = model.predict(feed)
    first = next(iter(ours.values())) if isinstance(ours, dict) else ours
    np.testing.assert_allclose(first, runtime.run(None, feed)[0], atol=1e-4)
    return Race(lambda: model.predict(feed), lambda: runtime.run(None, feed))


def published(name: str) -> Callable[[Path], Race]:
    """Return the race for a file of the test data."""
    return lambda _: predicting(Path(os.environ["TAPELOOM_TEST_DATA"], "onnx", f"{name}.onnx"))


def recurrent(features: int, units: int) -> tl.Model:
    """Return an LSTM with a head of the input's width."""
    x = tl.Input("x", ("batch", "time", features))
    return tl.Model(x, {"y": tl.layers.Dense(features)(tl.layers.LSTM(units)(x))}, threads=1)


def many_lengths(_: Path) -> Race:
    """Race 200 steps at 200 lengths against as many at their mean."""
    x, lengths = noise(16, 220, 16), random.permutation(np.arange(20, 220))

    def round_at(sizes: Any) -> Callable[[], Any]:
        trainer, batches = tl.Trainer(recurrent(16, 64), "mse"), [x[:, :n].copy() for n in sizes]
        return lambda: [trainer.step(batch, batch) for batch in batches]

    return Race(round_at(lengths), round_at([120] * 200))


def feeding(folder: Path) -> Race:
    """Race 480 samples through an LSTM of 18 units against its own file with state."""
    model, x = recurrent(1, 18), noise(1, 480, 1)
    tl.save(model, folder / "stream.onnx", state=True)
    stream, runtime = model.stream(), session(folder / "stream.onnx")
    feed = {port.name: np.zeros((1, 18), "float32") for port in runtime.get_inputs()} | {"x": x}
    np.testing.assert_allclose(stream.feed(x), runtime.run(None, feed)[0], atol=1e-4)
    return Race(lambda: stream.feed(x), lambda: runtime.run(None, feed))


def dilated_steps(_: Path) -> Race:
    """Race a step of ten convolutions with dilations up to 4,096 against ten with none."""

    def stack(dilations: list[int]) -> Callable[[], Any]:
        x = hidden = tl.Input("x", ("batch", 32, "time"))
        for dilation in dilations:
            hidden = tl.layers.Conv1d(32, 3, padding="causal", dilation=dilation)(hidden)
        stream, frame = tl.Model(x, hidden, threads=1).stream(), noise(1, 32)
        return lambda: stream.step(frame)

    return Race(stack([2**power for power in range(3, 13)]), stack([1] * 10))


def mobile(folder: Path) -> Race:
    """Race `predict` on a network of MobileNet's shape, at half its width."""
    widths = [16, 32, 64, 64, 128, 128, *[256] * 6, 512, 512]
    network = separable(widths, [1, 2, 1, 2, 1, 2, 1, 1, 1, 1, 1, 2, 1], 1000)
    return predicting(exported(network, noise(1, 3, 224, 224), folder))


ROWS: dict[str, tuple[Callable[[Path], Race], str, float]] = {
    "lengths": (many_lengths, "one length", 0.8),
    "separable": (
        lambda folder: training(
            separable([16, 32, 64, 64, 128], [1, 2, 1, 2], 10), noise(32, 3, 64, 64), folder
        ),
        "PyTorch",
        1.25,
    ),
    "transformer": (
        lambda folder: training(Transformer(), noise(16, 48, 80), folder),
        "PyTorch",
        1.5,
    ),
    "gtcrn": (published("gtcrn_simple"), "ONNX Runtime", 1.0),
    "silero": (published("silero_vad_openvino_16k"), "ONNX Runtime", 1.0),
    "mobile": (mobile, "ONNX Runtime", 0.7),
    "feed": (feeding, "ONNX Runtime", 3.0),
    "dilated": (dilated_steps, "no dilation", 0.8),
}


@click.command()
@click.argument("names", nargs=-1, type=click.Choice(list(ROWS)))
@click.option("--rounds", default=5, help="Turns that each side gets.")
def main(names: tuple[str, ...], rounds: int) -> None:
    """Time the named rows, or all of them."""
    workers.confine(1)
    torch.set_num_threads(1)
    print("| row | ours, µs | peer, µs | speed | over | target |\n|---|---|---|---|---|---|")
    for name in names or ROWS:
        make, peer_name, target = ROWS[name]
        if name in ("gtcrn", "silero") and "TAPELOOM_TEST_DATA" not in os.environ:
            continue
        with tempfile.TemporaryDirectory() as folder:
            race = make(Path(folder))
        turns = [
            [workers.median_seconds(operator.call, [side], 0.15, least=1) for side in race]
            for _ in range(rounds + 1)
        ]
        ours, peer = np.min(turns[1:], axis=0)
        figures = f"{ours * 1e6:,.0f} | {peer * 1e6:,.0f} | {peer / ours:.2f}×"
        verdict = "" if peer / ours >= target else " missed"
        print(f"| {name} | {figures} | {peer_name} | {target:g}×{verdict} |", flush=True)


if __name__ == "__main__":
    main()
