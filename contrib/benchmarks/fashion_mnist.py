"""A check on learning: time to a test accuracy on Fashion-MNIST, beside PyTorch.

The data is Zalando Research's (Xiao, Rasul and Vollgraf, 2017), from Debian's package
`dataset-fashion-mnist`. Both sides start from the same weights and see the same batches.
"""

import gzip
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click
import numpy as np
import torch
import workers
from contenders.with_pytorch import Network
from contenders.with_tapeloom import build
from rows import ROWS

import tapeloom as tl

GOALS = {"mlp": (0.88, (784,)), "gru": (0.888, (28, 28)), "cnn": (0.91, (1, 28, 28))}
BATCH, RATE, DECAY, MOST_EPOCHS = 64, 2e-3, 0.75, 12


def read(folder: Path, part: str, shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    """Return standardised images and their labels."""
    images, labels = (
        np.frombuffer(
            gzip.decompress((folder / f"{part}-{name}-ubyte.gz").read_bytes()),
            np.uint8,
            offset=header,
        )
        for name, header in (("images-idx3", 16), ("labels-idx1", 8))
    )
    return (images.reshape(-1, *shape).astype(np.float32) - 73) / 90, labels.astype(np.int64)


class RowReader(torch.nn.Module):
    """A GRU over an image's rows."""

    def __init__(self) -> None:
        super().__init__()
        self.l0, self.head = torch.nn.GRU(28, 128, batch_first=True), torch.nn.Linear(128, 10)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.head(self.l0(x)[1][0])


def our_model(kind: str, **options: Any) -> tl.Model:
    """Return the model in Tapeloom."""
    if kind != "gru":
        return build(ROWS[kind], **options)
    x = tl.Input("x", ("batch", 28, 28))
    return tl.Model(
        x,
        tl.layers.Dense(10)(tl.layers.GRU(128, return_sequences=False)(x, name="l0"), name="head"),
        **options,
    )


def with_tapeloom(
    kind: str, seed: int, precision: str = "float32"
) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """Return functions that take a step at a rate, and that predict."""
    trainer = tl.Trainer(our_model(kind, seed=seed, precision=precision), "cross_entropy")

    def step(x: Any, y: Any, rate: float) -> None:
        if trainer.groups["default"].optimizer.lr != rate:
            trainer.groups["default"].lr = rate
        trainer.step(x, y)

    return step, lambda x: trainer.model.predict(x, batch_size=256)


def in_mixed_precision(kind: str, seed: int) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """Return the same two functions as `with_tapeloom`, with 16-bit products."""
    return with_tapeloom(kind, seed, "mixed")


def with_pytorch(kind: str, seed: int) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """Return the same two functions as `with_tapeloom`, in PyTorch."""
    network, weights = (
        RowReader() if kind == "gru" else Network(ROWS[kind]),
        our_model(kind, seed=seed).parameters,
    )
    for name, tensor in network.named_parameters():
        tensor.data.copy_(torch.from_numpy(weights[name.removesuffix("_l0")]))
    network = network.to(memory_format=torch.channels_last)  # This moves only 4-D weights.
    optimizer = torch.optim.Adam(network.parameters(), fused=True)

    def step(x: Any, y: Any, rate: float) -> None:
        optimizer.param_groups[0]["lr"] = rate
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(
            network(torch.from_numpy(x)), torch.from_numpy(y)
        ).backward()
        optimizer.step()

    @torch.no_grad()
    def predict(x: Any) -> Any:
        logits = torch.cat([network.eval()(part) for part in torch.from_numpy(x).split(256)])
        network.train()
        return logits.numpy()

    return step, predict


def train(
    contender: Callable[..., Any], kind: str, folder: Path, seed: int
) -> tuple[float, float, int]:
    """Return the training seconds, accuracy and epochs at which the goal was first reached."""
    goal, shape = GOALS[kind]
    (x, y), (test_x, test_y) = read(folder, "train", shape), read(folder, "t10k", shape)
    (step, predict), random, seconds = contender(kind, seed), np.random.default_rng(seed), 0.0
    for epoch in range(MOST_EPOCHS):
        order, start = random.permutation(len(x)), time.perf_counter()
        for rows in np.split(order, range(BATCH, len(x), BATCH)):
            step(x[rows], y[rows], RATE * DECAY**epoch)
        seconds += time.perf_counter() - start
        if (accuracy := float(np.mean(predict(test_x).argmax(axis=1) == test_y))) >= goal:
            break
    return seconds, accuracy, epoch + 1


@click.command()
@click.argument("kinds", nargs=-1, type=click.Choice(list(GOALS)))
@click.option(
    "--data", type=Path, default="/usr/share/datasets/fashion-mnist", help="The data's folder."
)
@click.option("--seed", default=0, help="Of the weights and the order of the batches.")
def main(kinds: tuple[str, ...], data: Path, seed: int) -> None:
    """Train the named models, or all three, on one core."""
    if not data.is_dir():
        raise click.ClickException(
            f"{data} is missing. Install dataset-fashion-mnist, or give --data."
        )
    workers.confine(1)
    for kind in kinds or GOALS:
        for contender in (with_tapeloom, in_mixed_precision, with_pytorch):
            with workers.new_process() as process:
                seconds, accuracy, epochs = process.submit(
                    train, contender, kind, data, seed
                ).result()
            verdict = "reached" if accuracy >= GOALS[kind][0] else "MISSED"
            print(
                f"{kind} {contender.__name__}: {verdict} {GOALS[kind][0]} with {accuracy:.4f}",
                end=" ",
            )
            print(f"after {epochs} epochs and {seconds:.1f} s", flush=True)


if __name__ == "__main__":
    main()
