"""The networks of the untuned rows, each written once for all contenders.

A network gets a framework's `Layers`, its input and its sizes. Sequences have their features last.
"""

from collections.abc import Callable, Mapping
from typing import Any


class Layers:
    """What a contender builds a network from. Layers with weights are `l0`, `l1` and so on."""

    def __init__(self, weights: Mapping[str, Any] | None = None, dropout: float = 0.0) -> None:
        self._weights, self._count, self.rate = weights or {}, 0, dropout

    def next_name(self) -> str:
        """Return the name of the next layer."""
        self._count += 1
        return f"l{self._count - 1}"

    def next_weights(self, *roles: str) -> list[Any]:
        """Return the next layer's weights in these roles: by default its weight and its bias."""
        name = self.next_name()
        return [self._weights[f"{name}.{role}"] for role in roles or ("weight", "bias")]


def on_converted(
    job: Callable[[Any, Any], Any], convert: Callable[[Any], Any]
) -> Callable[..., Any]:
    """Return `job` as a function of a batch. A peer converts each batch once, and keeps it."""

    def run(batch: dict[str, Any]) -> Any:
        if "converted" not in batch:
            batch["converted"] = convert(batch["x"]), convert(batch["y"])
        return job(*batch["converted"])

    return run


CELL_ROLES = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")
ATTENTION_ROLES = ("in_proj_weight", "in_proj_bias", "out_proj.weight", "out_proj.bias")


def mlp(layers: Any, x: Any, *widths: int) -> Any:
    """Dense layers, with ReLU and any dropout between them."""
    for units in widths[:-1]:
        x = layers.dropout(layers.dense(x, units, "relu"))
    return layers.dense(x, widths[-1])


def recurrent(layers: Any, x: Any, kind: str, units: int, outputs: int, depth: int = 1) -> Any:
    """Cells with any dropout between them, and a head at every step."""
    x = layers.cell(x, kind, units)
    for _ in range(depth - 1):
        x = layers.cell(layers.dropout(x), kind, units)
    return layers.dense(x, outputs)


def classifier(layers: Any, x: Any, units: int, classes: int) -> Any:
    """An LSTM with a head on its last step."""
    return layers.dense(layers.last_of_lstm(x, units), classes)


def tagger(layers: Any, x: Any, units: int, tags: int) -> Any:
    """An LSTM under a conditional random field."""
    return layers.chained(recurrent(layers, x, "LSTM", units, tags))


def words(layers: Any, x: Any, vocabulary: int, units: int, outputs: int) -> Any:
    """An LSTM on embeddings."""
    return recurrent(layers, layers.embedding(x, vocabulary, units), "LSTM", units, outputs)


def bag(layers: Any, x: Any, vocabulary: int, width: int, classes: int) -> Any:
    """A head on the mean of some embeddings."""
    return layers.dense(layers.embedding(x, vocabulary, width).mean(1), classes)


def images(layers: Any, x: Any, *stages: int | str) -> Any:
    """A classifier. A number is a 3 × 3 convolution to so many channels, and a word is a stage."""
    for stage in stages:
        x = layers.convolution(x, stage, 3) if isinstance(stage, int) else layers.stage(x, stage)
    return layers.dense(layers.channel_means(x), 10)


def signals(layers: Any, x: Any, channels: int, taps: int) -> Any:
    """Two convolutions along the last axis, and a head on their mean."""
    for _ in range(2):
        x = layers.apply("relu", layers.convolution(x, channels, taps))
    return layers.dense(layers.channel_means(x), 6)


def tcn(layers: Any, x: Any, channels: int, levels: int) -> Any:
    """Residual causal convolutions, each dilated twice as much as the last."""
    x = layers.causal(layers.swapped(x), channels)
    for level in range(levels):
        x = x + layers.apply("relu", layers.causal(x, channels, 3, 2**level))
    return layers.swapped(layers.causal(x, 1))


def wavenet(layers: Any, x: Any, channels: int, levels: int) -> Any:
    """The same with gates."""
    x = layers.causal(layers.swapped(x), channels)
    for level in range(levels):
        signal, gate = layers.halves(layers.causal(x, 2 * channels, 3, 2**level))
        x = x + layers.causal(
            layers.apply("tanh", signal) * layers.apply("sigmoid", gate), channels
        )
    return layers.swapped(layers.causal(x, 1))


def attention(layers: Any, x: Any, heads: int, causal: bool) -> Any:
    """One layer of self-attention."""
    return layers.attention(x, heads, causal)


def gpt(layers: Any, x: Any, vocabulary: int, width: int) -> Any:
    """Two Transformer blocks of four heads, with learned positions."""
    x = layers.positioned(layers.embedding(x, vocabulary, width))
    for _ in range(2):
        x = x + layers.dropout(layers.attention(layers.norm(x), 4, True))
        x = x + layers.dropout(layers.dense(layers.dense(layers.norm(x), 4 * width, "gelu"), width))
    return layers.dense(layers.norm(x), vocabulary)
