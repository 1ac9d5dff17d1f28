"""Adam (Kingma and Ba, 2015) and AdamW (Loshchilov and Hutter, 2019)."""

import math
from typing import Any, ClassVar, Literal

import attrs

import tapeloom as tl
from tapeloom_plugins.training.optimizers.denormals import flush_now_and_then


@attrs.frozen
class Adam(tl.Optimizer):
    """Adam: steps that are scaled by running means of the gradient g and of its square.

    m ← β₁m + (1 - β₁)g, v ← β₂v + (1 - β₂)g², w ← w - lr·(√c₂/c₁)·m / (√v + ε′).

    Here cᵢ = 1 - βᵢᵗ, and g includes `weight_decay`·w. In PyTorch's `form` ε′ is eps·√c₂;
    in that of Keras and nntrainer it is `eps`, which they set to 1e-7.
    """

    betas: tuple[tl.Fraction, tl.Fraction] = (0.9, 0.999)
    eps: tl.Positive[float] = 1e-8
    weight_decay: tl.NonNegative[float] = 0.0
    form: Literal["pytorch", "keras"] = attrs.field(default="pytorch", kw_only=True)

    elementwise = True
    decoupled: ClassVar[bool] = False

    def start(self, xp: Any, parameter: tl.Array) -> dict[str, tl.Array]:
        return {"mean": xp.zeros_like(parameter), "square": xp.zeros_like(parameter)}

    def update(self, update: tl.Update) -> None:
        xp, gradient = update.xp, update.gradient
        mean, square = update.state["mean"], update.state["square"]
        first, second = self.betas
        root = math.sqrt(1 - second**update.count)
        if self.weight_decay and self.decoupled:
            update.parameter *= 1 - update.lr * self.weight_decay
        elif self.weight_decay:
            gradient += self.weight_decay * update.parameter
        # The gradient's buffer is reused for each intermediate, so that nothing is allocated.
        gradient *= 1 - first
        mean *= first
        mean += gradient
        gradient *= gradient
        gradient *= (1 - second) / (1 - first) ** 2
        square *= second
        square += gradient
        xp.sqrt(square, out=gradient)
        gradient += self.eps * root if self.form == "pytorch" else self.eps
        xp.divide(mean, gradient, out=gradient)
        gradient *= update.lr * root / (1 - first**update.count)
        update.parameter -= gradient
        flush_now_and_then(update)


@attrs.frozen
class AdamW(Adam):
    """Adam that first scales w by 1 - lr·`weight_decay`, and leaves g alone."""

    weight_decay: tl.NonNegative[float] = 0.01

    decoupled = True
