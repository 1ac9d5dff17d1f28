"""Multi-head self-attention (Vaswani and others, 2017), wired from built-in layers."""

import attrs

import tapeloom as tl
from tapeloom import layers


@attrs.frozen
class SelfAttention(tl.Composite):
    """softmax(q·kᵀ/√d)·v for each head, from (batch, time, features) to (batch, time, width)."""

    width: tl.Positive[int]
    heads: tl.Positive[int] = 1

    def check(self) -> None:
        if self.width % self.heads:
            raise tl.UsageError(f"{self.heads} heads cannot share a width of {self.width} equally.")

    def compose(self, x: tl.Tensor) -> tl.Tensor:
        size = self.width // self.heads
        packed = layers.Reshape((0, 0, -1, size))(layers.Dense(3 * self.width)(x, name="in_proj"))
        query, key, value = layers.Split(3, axis=1)(layers.Transpose((0, 2, 1, 3))(packed))
        scores = layers.MatMul()(query, layers.Transpose((0, 1, 3, 2))(key))
        mixed = layers.MatMul()(layers.Softmax()(layers.Multiply()(scores, size**-0.5)), value)
        joined = layers.Reshape((0, 0, self.width))(layers.Transpose((0, 2, 1, 3))(mixed))
        return layers.Dense(self.width)(joined, name="out_proj")


@tl.hookimpl
def tapeloom_layers() -> dict[str, type]:
    return {"SelfAttention": SelfAttention}
