"""ResNet-18 and MiniLM in PyTorch, with the module names of their published weights."""

import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn import functional


class Residual(nn.Module):
    """Two 3×3 convolutions and a shortcut (He et al., 2016)."""

    def __init__(self, inputs: int, channels: int) -> None:
        super().__init__()
        stride = channels // inputs
        self.conv1 = nn.Conv2d(inputs, channels, 3, stride, 1, bias=False)
        self.bn1 = nn.BatchNorm2d(channels)
        self.conv2 = nn.Conv2d(channels, channels, 3, 1, 1, bias=False)
        self.bn2 = nn.BatchNorm2d(channels)
        shortcut = nn.Conv2d(inputs, channels, 1, stride, bias=False), nn.BatchNorm2d(channels)
        self.downsample = nn.Sequential(*shortcut) if stride > 1 else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        y = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu_()))
        return y.add_(self.downsample(x)).relu_()


class ResNet18(nn.Module):
    """From (batch, 3, height, width) to 1,000 logits."""

    def __init__(self) -> None:
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(3, 64, 7, 2, 3, bias=False), nn.BatchNorm2d(64)
        self.layer1, self.layer2, self.layer3, self.layer4 = (
            nn.Sequential(Residual(max(channels // 2, 64), channels), Residual(channels, channels))
            for channels in (64, 128, 256, 512)
        )
        self.fc = nn.Linear(512, 1000)

    def forward(self, image: Tensor) -> Tensor:
        x = functional.max_pool2d(self.bn1(self.conv1(image)).relu_(), 3, 2, 1)
        x = self.layer4(self.layer3(self.layer2(self.layer1(x))))
        return self.fc(functional.adaptive_avg_pool2d(x, 1).flatten(1))


_WIDTH, _HEADS = 384, 12


def _group(**modules: nn.Module) -> nn.ModuleDict:
    return nn.ModuleDict(modules)


def _projection(inputs: int) -> nn.ModuleDict:
    return _group(dense=nn.Linear(inputs, _WIDTH), LayerNorm=nn.LayerNorm(_WIDTH, 1e-12))


class Encoder(nn.Module):
    """One of BERT's layers (Devlin et al., 2019), on PyTorch's fused attention."""

    def __init__(self) -> None:
        super().__init__()
        products = {role: nn.Linear(_WIDTH, _WIDTH) for role in ("query", "key", "value")}
        self.attention = _group(self=_group(**products), output=_projection(_WIDTH))
        self.intermediate = _group(dense=nn.Linear(_WIDTH, 4 * _WIDTH))
        self.output = _projection(4 * _WIDTH)

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        products, output = self.attention["self"].values(), self.attention.output
        heads = [product(x).unflatten(2, (_HEADS, -1)).transpose(1, 2) for product in products]
        mixed = functional.scaled_dot_product_attention(*heads, mask).transpose(1, 2).flatten(2)
        x = output.LayerNorm(x + output.dense(mixed))
        wide = functional.gelu(self.intermediate.dense(x))
        return self.output.LayerNorm(x + self.output.dense(wide))


class MiniLM(nn.Module):
    """From (batch, time) ids to (batch, time, 384)."""

    def __init__(self) -> None:
        super().__init__()
        self.embeddings = _group(
            word_embeddings=nn.Embedding(30522, _WIDTH),
            position_embeddings=nn.Embedding(512, _WIDTH),
            token_type_embeddings=nn.Embedding(2, _WIDTH),
            LayerNorm=nn.LayerNorm(_WIDTH, 1e-12),
        )
        self.encoder = _group(layer=nn.ModuleList(Encoder() for _ in range(6)))

    def forward(self, input_ids: Tensor, attention_mask: Tensor, token_type_ids: Tensor) -> Tensor:
        tables = self.embeddings
        x = tables.word_embeddings(input_ids) + tables.token_type_embeddings(token_type_ids)
        x = tables.LayerNorm(x + tables.position_embeddings.weight[: x.shape[1]])
        for layer in self.encoder.layer:
            x = layer(x, attention_mask[:, None, None].bool())
        return x


def load(name: str, weights: Path) -> nn.Module:
    """Return a pretrained network, frozen."""
    network = {"resnet18": ResNet18, "minilm": MiniLM}[name]()
    stored = load_file(weights)
    network.load_state_dict({key: stored[key] for key in network.state_dict()}, assign=True)
    return network.eval().requires_grad_(False)


def export(name: str, weights: Path, path: Path) -> None:
    """Export at batch 1, with the batch norms unfolded so that both sides do the same maths."""
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        torch.onnx.export(
            load(name, weights),
            (torch.zeros(1, 3, 224, 224),),
            path,
            input_names=["image"],
            dynamo=False,
            do_constant_folding=False,
        )


def prepare(
    name: str, weights: Path, trained: tuple[str, ...], loss: str, lr: float
) -> Callable[[dict[str, Any], Any], float]:
    """Return a function that takes one step of Adam on the modules named in `trained`."""
    torch.set_num_threads(1)
    network = load(name, weights).to(memory_format=torch.channels_last)
    modules = nn.ModuleList(map(network.get_submodule, trained)).train().requires_grad_()
    optimizer = torch.optim.Adam(modules.parameters(), lr, fused=True)
    measure = {"cross_entropy": functional.cross_entropy, "mse": functional.mse_loss}[loss]

    def step(inputs: dict[str, Any], targets: Any) -> float:
        optimizer.zero_grad()
        outputs = network(**{key: torch.from_numpy(array) for key, array in inputs.items()})
        value = measure(outputs, torch.from_numpy(targets))
        value.backward()
        optimizer.step()
        return value.item()

    return step
