"""The rows in PyTorch: eager, with fused Adam."""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from rows import CLASSES, FEATURES, Row
from torch import nn


class Network(nn.ModuleDict):
    """A row's model, with its layers named as in Tapeloom."""

    def __init__(self, row: Row) -> None:
        super().__init__()
        self.row = row
        if row.kind == "cnn":
            for index, (inputs, channels) in enumerate([(1, 16), (16, 32)]):
                self[f"l{index}"] = nn.Conv2d(inputs, channels, 3, padding=1)
                self[f"norm{index}"] = nn.BatchNorm2d(channels)
            self["head"] = nn.Linear(7 * 7 * 32, 10)
        elif row.kind == "mlp":
            for index, pair in enumerate(itertools.pairwise(row.sizes[:-1])):
                self[f"l{index}"] = nn.Linear(*pair)
            self["head"] = nn.Linear(*row.sizes[-2:])
        else:
            inputs = FEATURES
            if row.tokens:
                self["embedding"] = nn.Embedding(CLASSES, FEATURES)
            options = {"nonlinearity": "relu"} if row.kind == "rnn" else {}
            for index, units in enumerate(row.sizes):
                cell = getattr(nn, row.kind.upper())
                self[f"l{index}"] = cell(
                    inputs, units, batch_first=True, bidirectional=row.bidirectional, **options
                )
                inputs = units * (1 + row.bidirectional)
            self["head"] = nn.Linear(inputs, CLASSES)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        for name, layer in self.items():
            x = layer(x.flatten(1) if name == "head" and self.row.kind == "cnn" else x)
            if isinstance(x, tuple):
                x = x[0]
            elif name.startswith("norm"):
                x = nn.functional.max_pool2d(x.relu(), 2)
            elif self.row.kind == "mlp" and name != "head":
                x = x.relu()
        return x


def prepare(row: Row, weights: Any, threads: int) -> Callable[[Any], Any]:
    """Return a training step. Ragged rows are padded and masked, which beats packing on a CPU."""
    torch.set_num_threads(threads)
    network = Network(row)
    for name, tensor in network.named_parameters() if weights else ():
        layer, role = name.split(".")
        tensor.data.copy_(torch.from_numpy(weights[f"{layer}.{role.replace('_l0', '')}"]))
    optimizer = torch.optim.Adam(network.parameters(), lr=1e-3, fused=True)

    def step(batch: Any) -> float:
        labels = torch.from_numpy(batch["y"])
        if row.ragged:
            padding = torch.arange(row.time) >= torch.from_numpy(batch["lengths"])[:, None]
            labels = labels.masked_fill(padding, -100)
        optimizer.zero_grad()
        logits = network(torch.from_numpy(batch["x"]))
        loss = nn.functional.cross_entropy(logits.flatten(0, -2), labels.flatten())
        loss.backward()
        optimizer.step()
        return loss.item()

    return step
