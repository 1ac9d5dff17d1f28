"""The rows in PyTorch: with fused Adam, and images in the channels-last layout."""

import itertools
import types
from collections.abc import Callable
from typing import Any

import torch
from own_cells import OWN_CELLS, OwnCell
from rows import CLASSES, FEATURES, Row
from torch import nn


class _Gates(list[torch.Tensor]):
    """A product's gates, which remember the whole, so that joining them again is free."""

    def __init__(self, whole: torch.Tensor, count: int) -> None:
        super().__init__(whole.chunk(count, -1))
        self.whole = whole


_OPS = types.SimpleNamespace(
    **{name: getattr(torch, name) for name in ("tanh", "exp", "cos", "sin", "sqrt", "maximum")},
    sigmoid=torch.sigmoid,
    log_sigmoid=nn.functional.logsigmoid,
    join=lambda gates: gates.whole,
    split=_Gates,
    norm=lambda x, gain, shift: nn.functional.layer_norm(x, x.shape[-1:], gain, shift),
)


class Loop(nn.Module):
    """A cell of one's own as a Python loop, with the input's product taken out of it."""

    def __init__(self, own: OwnCell, features: int, units: int) -> None:
        super().__init__()
        self.own, self.units, rows = own, units, own.gates * units
        shapes = {"weight_ih": (rows, features), "bias_ih": (rows,)}
        shapes |= {"weight_hh": (rows, units), "bias_hh": (rows,)} if own.recurrent else {}
        shapes |= {role: (blocks * units,) for role, blocks in own.parameters.items()}
        for role, shape in shapes.items():
            self.register_parameter(role, nn.Parameter(torch.zeros(shape)))

    def forward(self, x: torch.Tensor) -> tuple[torch.Tensor]:
        own, weights, linear = (
            self.own,
            self.own.derive(_OPS, dict(self.named_parameters())),
            nn.functional.linear,
        )
        state, outputs, recurrent = (x.new_zeros(len(x), self.units),) * own.states, [], ()
        for projected in linear(x, self.weight_ih, self.bias_ih).unbind(1):
            if own.recurrent:
                recurrent = _Gates(linear(state[0], self.weight_hh, self.bias_hh), own.gates)
            state = own.step(_OPS, weights, _Gates(projected, own.gates), recurrent, state)
            outputs.append(state[0])
        return (torch.stack(outputs, 1),)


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
        elif row.kind in OWN_CELLS:
            self["l0"] = Loop(OWN_CELLS[row.kind], FEATURES, row.sizes[0])
            self["head"] = nn.Linear(row.sizes[0], CLASSES)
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


def prepare(row: Row, weights: Any, threads: int, backend: str = "eager") -> Callable[[Any], Any]:
    """Return a training step. Ragged rows are padded and masked, which beats packing on a CPU."""
    torch.set_num_threads(threads)
    network = Network(row)
    for name, tensor in network.named_parameters() if weights else ():
        layer, role = name.split(".")
        tensor.data.copy_(torch.from_numpy(weights[f"{layer}.{role.replace('_l0', '')}"]))
    layout = torch.channels_last if row.kind == "cnn" else torch.preserve_format
    network = network.to(memory_format=layout)
    if backend.startswith("cuda"):
        return _on_gpu(network.cuda(), layout, backend.split("-"))
    forward = torch.compile(network) if backend == "compiled" else network
    if backend == "autocast":
        forward = torch.autocast("cpu", torch.bfloat16)(forward)
    optimizer = torch.optim.Adam(network.parameters(), lr=1e-3, fused=True)

    def step(batch: Any) -> float:
        labels = torch.from_numpy(batch["y"])
        if row.ragged:
            padding = torch.arange(row.time) >= torch.from_numpy(batch["lengths"])[:, None]
            labels = labels.masked_fill(padding, -100)
        optimizer.zero_grad()
        logits = forward(torch.from_numpy(batch["x"]).to(memory_format=layout)).float()
        loss = nn.functional.cross_entropy(logits.flatten(0, -2), labels.flatten())
        loss.backward()
        optimizer.step()
        return loss.item()

    return step


def _on_gpu(network: Network, layout: Any, options: list[str]) -> Callable[[Any], Any]:
    """Return a step on the GPU. With "graph" it is one CUDA graph, and all products use TF32."""
    row, graph = network.row, torch.cuda.CUDAGraph() if "graph" in options else None
    torch.backends.cudnn.benchmark, torch.backends.cuda.matmul.allow_tf32 = True, bool(graph)
    forward = torch.compile(network, dynamic=False) if "compiled" in options else network
    optimizer = torch.optim.Adam(network.parameters(), lr=1e-3, fused=True, capturable=bool(graph))
    held = {name: torch.from_numpy(array).cuda() for name, array in row.batches(1)[0].items()}

    def learn() -> torch.Tensor:
        labels = held["y"]
        if row.ragged:
            padding = torch.arange(row.time, device="cuda") >= held["lengths"][:, None]
            labels = labels.masked_fill(padding, -100)
        optimizer.zero_grad()
        logits = forward(held["x"].to(memory_format=layout))
        loss = nn.functional.cross_entropy(logits.flatten(0, -2), labels.flatten())
        loss.backward()
        optimizer.step()
        return loss.detach()

    if graph:
        start = {name: tensor.clone() for name, tensor in network.state_dict().items()}
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):  # A capture must follow a few plain steps.
            for _ in range(3):
                learn()
        with torch.cuda.graph(graph):
            captured_loss = learn()
        network.load_state_dict(start)
        for state in optimizer.state.values():
            for tensor in state.values():
                tensor.zero_()

    def step(batch: Any) -> float:
        for name, tensor in held.items():
            tensor.copy_(torch.from_numpy(batch[name]))
        if graph:
            graph.replay()
        return (captured_loss if graph else learn()).item()

    return step
