"""The contract for whole training steps in compiled code, which a backend may offer."""

from collections.abc import Callable, Sequence
from typing import Protocol, TypeAlias

import attrs

from tapeloom._graph.call import Array

Apply: TypeAlias = Callable[[float, int, float], object]
"""An optimizer's update, as a function of the rate, the update's count and a gradient factor."""


@attrs.frozen(eq=False)
class StepParts:
    """The prepared calls and the buffers of a step with one loss.

    Attributes:
        outputs: What is kept of each step. The first is the loss's [sum, weight].
        seed: The gradient of the first output.
        is_mean: Whether the loss is its sum over its weight.
        gradients: The flat buffer that `backward` fills.
        updates: What `update` runs, in order.
        unseen: The parts of `gradients` that one node writes and that only `updates` read.
    """

    inputs: Sequence[Array]
    forward: Sequence[Callable[[], object]]
    outputs: Sequence[Array]
    seed: Array
    is_mean: bool
    backward: Sequence[Callable[[], object]]
    gradients: Array
    updates: Sequence[Apply]
    unseen: Sequence[Array]


class CompiledSteps(Protocol):
    """Steps that give the bits of their parts, and need no context from `Backend.running`.

    They stop short of any batch that is wrong, has no weight or is not finite, and raise nothing.

    Attributes:
        taken: How many steps the latest `take` made. It is right even after an interrupt.
    """

    taken: Array

    def passes(self, scale: float) -> Sequence[float] | None:
        """Run both passes on `inputs`. Return the loss's sum, its weight and the squared norm."""

    def update(self, rates: Sequence[float], count: int, factor: float) -> None:
        """Follow `passes` with the updates, each at its rate."""

    def take(
        self,
        stacks: Sequence[Array],
        rates: Array,
        count: int,
        scale: float,
        clip_norm: float | None,
    ) -> None:
        """Take a step for each row of `rates`, with updates that are numbered from `count`.

        `stacks` has an entry for each step: of each input to read, then of each output to fill.
        """
