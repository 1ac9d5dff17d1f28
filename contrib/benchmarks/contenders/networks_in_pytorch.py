"""The untuned rows in PyTorch: with fused optimizers, and images in the channels-last layout."""

from collections.abc import Callable
from typing import Any

import networks
import torch
from torch.nn import functional
from untuned_rows import RATE, Row

_CELLS = {"RNN": torch.rnn_tanh, "GRU": torch.gru, "LSTM": torch.lstm}
_FUSED = ("Adam", "AdamW", "Adagrad", "SGD with momentum")


class _Layers(networks.Layers):
    lengths: torch.Tensor
    is_sparse = False

    def apply(self, function: str, x: Any) -> Any:
        return getattr(functional, function)(x)

    def dense(self, x: Any, units: int, activation: str = "") -> Any:
        x = functional.linear(x, *self.next_weights())
        return self.apply(activation, x) if activation else x

    def dropout(self, x: Any) -> Any:
        return functional.dropout(x, self.rate) if self.rate else x

    def cell(self, x: Any, kind: str, units: int) -> Any:
        zeros, weights = x.new_zeros(1, x.shape[1], units), self.next_weights(*networks.CELL_ROLES)
        state = (zeros, zeros) if kind == "LSTM" else zeros
        options = {"num_layers": 1, "dropout": 0.0, "bidirectional": False, "batch_first": False}
        return _CELLS[kind](x, state, weights, has_biases=True, train=True, **options)[0]

    def last_of_lstm(self, x: Any, units: int) -> Any:
        return self.cell(x, "LSTM", units)[self.lengths - 1, torch.arange(x.shape[1])]

    def chained(self, x: Any) -> Any:
        return x, *self.next_weights("transitions")

    def embedding(self, x: Any, vocabulary: int, width: int) -> Any:
        return functional.embedding(x, *self.next_weights("weight"), sparse=self.is_sparse)

    def positioned(self, x: Any) -> Any:
        return x + self.next_weights("weight")[0]

    def norm(self, x: Any) -> Any:
        return functional.layer_norm(x, x.shape[-1:], *self.next_weights())

    def attention(self, x: Any, heads: int, causal: bool) -> Any:
        weights = self.next_weights(*networks.ATTENTION_ROLES)
        projected = functional.linear(x, *weights[:2]).unflatten(2, (3, heads, -1))
        mixed = functional.scaled_dot_product_attention(
            *projected.permute(2, 0, 3, 1, 4), dropout_p=self.rate, is_causal=causal
        )
        return functional.linear(mixed.transpose(1, 2).flatten(2), *weights[2:])

    def convolution(self, x: Any, channels: int, taps: int) -> Any:
        convolve = functional.conv1d if x.ndim == 3 else functional.conv2d
        return convolve(x, *self.next_weights(), padding=taps // 2)

    def stage(self, x: Any, name: str) -> Any:
        match name:
            case "batch norm":
                weights = self.next_weights("running_mean", "running_var", "weight", "bias")
                return functional.batch_norm(x, *weights, training=True)
            case "group norm":
                return functional.group_norm(x, 4, *self.next_weights())
            case "max" | "mean":
                return (functional.max_pool2d if name == "max" else functional.avg_pool2d)(x, 2)
            case "down" | "up":
                convolve = functional.conv2d if name == "down" else functional.conv_transpose2d
                return convolve(x, *self.next_weights(), stride=2, padding=1)
        return self.apply(name, x)

    def channel_means(self, x: Any) -> Any:
        pool = functional.adaptive_avg_pool1d if x.ndim == 3 else functional.adaptive_avg_pool2d
        return pool(x, 1).flatten(1)

    def swapped(self, x: Any) -> Any:
        return x.transpose(1, 2)

    def causal(self, x: Any, channels: int, taps: int = 1, dilation: int = 1) -> Any:
        x = functional.pad(x, ((taps - 1) * dilation, 0)) if taps > 1 else x
        return functional.conv1d(x, *self.next_weights(), dilation=dilation)

    def halves(self, x: Any) -> Any:
        return x.chunk(2, 1)


def _ctc(logits: Any, labels: Any) -> Any:
    (time, batch, _), count = logits.shape, len(labels)
    scores = logits.log_softmax(2), labels.T, [time] * batch, [count] * batch
    return functional.ctc_loss(*scores, reduction="sum") / batch


def _crf(outputs: Any, tags: Any) -> Any:
    """The forward algorithm, in logarithms."""
    scores, transitions = outputs
    first, moves, last = transitions[-1, :-1], transitions[:-1, :-1], transitions[:-1, -1]
    paths = first + scores[0]
    for now in scores[1:]:
        paths = torch.logsumexp(paths[..., None] + moves, 1) + now
    taken = first[tags[0]], moves[tags[:-1], tags[1:]], last[tags[-1]]
    target = scores.gather(2, tags[..., None]).sum() + sum(each.sum() for each in taken)
    return (torch.logsumexp(paths + last, 1).sum() - target) / tags.numel()


_LOSSES = {
    "cross_entropy": lambda logits, y: functional.cross_entropy(logits.flatten(0, -2), y.flatten()),
    "mse": functional.mse_loss,
    "ctc": _ctc,
    "crf": _crf,
}


def _tensor(array: Any) -> torch.Tensor:
    layout = torch.channels_last if array.ndim == 4 else torch.contiguous_format
    return torch.from_numpy(array).clone(memory_format=layout)


def prepare(row: Row, weights: Any, threads: int) -> Callable[[Any], Any]:
    """Return a training step, or an epoch on rows that are sorted by length and padded."""
    torch.set_num_threads(threads)
    torch.set_flush_denormal(True)  # Gradients fade over long sequences.
    tensors = {k: _tensor(array).requires_grad_("running" not in k) for k, array in weights.items()}
    trained = [tensor for tensor in tensors.values() if tensor.requires_grad]
    name, _, extras = row.optimizer.partition(" with ")
    settings: dict[str, Any] = {"momentum": 0.9} if extras == "momentum" else {}
    settings |= {"fused": True} if name in _FUSED or row.optimizer in _FUSED else {}
    groups: list[Any] = trained
    if "groups" in extras:
        matrices, biases = ([each for each in trained if each.ndim == rank] for rank in (2, 1))
        groups = [{"params": matrices}, {"params": biases, "weight_decay": 0.0}]
    optimizer = getattr(torch.optim, name)(groups, lr=RATE, **settings)

    def learn(x: Any, y: Any, lengths: Any = None) -> float:
        layers = _Layers(tensors, row.dropout)
        layers.lengths, layers.is_sparse = lengths, row.optimizer == "SGD"
        optimizer.zero_grad()
        loss = _LOSSES[row.loss_name](row.network(layers, x, *row.sizes), y)
        loss.backward()
        if "clipping" in extras:
            torch.nn.utils.clip_grad_norm_(trained, 0.5, foreach=True)
        optimizer.step()
        return loss.item()

    def epoch(rows: list[Any], y: Any) -> float:
        lengths, losses = torch.tensor([len(each) for each in rows]), []
        for chosen in lengths.argsort().split(row.batch):
            padded = torch.nn.utils.rnn.pad_sequence([rows[at] for at in chosen.tolist()])
            losses.append(learn(padded, y[chosen], lengths[chosen]))
        return sum(losses) / len(losses)

    def converted(data: Any) -> Any:
        if isinstance(data, list):
            return list(map(_tensor, data))
        return _tensor(data.swapaxes(0, 1) if row.time_first else data)

    return networks.on_converted(epoch if row.job == "epoch" else learn, converted)
