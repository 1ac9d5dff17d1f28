"""Which layers mean their formula: primitives, and those with only a forward pass."""

import attrs

import tapeloom as tl

_BY_HAND: dict[type[tl.Layer], tuple[str, ...]] = {
    tl.Cell: ("step_backward",),
    tl.Loss: ("differentiate", "forward", "backward", "prepare"),
    tl.Layer: ("backward", "prepare"),
}
"""For each contract, the methods that a class overrides only to run its own backward pass."""


class Primitive:
    """A mark for a built-in layer that is one operation of the NumPy library.

    Its own code is as quick as its formula, so it is traced only with its neighbours, or for a
    gradient that it does not write. A plugin's subclass is no primitive.
    """

    __slots__ = ()


@attrs.frozen
class Recurring(tl.Layer):
    """A layer whose forward pass is a scan. It is only ever traced, never run as written."""

    stochastic = True

    def free_axes(self, position: int) -> int:
        """Return whether an input starts with the batch and time (2), the batch (1), or neither."""
        return 0

    @property
    def stacked(self) -> int:
        """How many of the outputs, from the first, start with the batch and time."""
        return 0

    @property
    def is_causal(self) -> bool:
        """Whether an output at one time depends on no later entry of a sequence."""
        return False


def checked_lengths(call: tl.Call) -> tl.Array | None:
    """Return the rows' lengths, if the call of a cell or a scan has any."""
    lengths: tl.Array | None = call.inputs[1] if len(call.inputs) > 1 else None
    if lengths is not None:
        check_lengths(lengths, call.input.shape[1])
    return lengths


def check_lengths(lengths: tl.Array, time: int) -> None:
    """Refuse a length that the sequences do not have."""
    low, high = int(lengths.min()), int(lengths.max())
    if low < 0 or high > time:
        raise tl.UsageError(
            f"expects lengths from 0 to {time}, but got {low if low < 0 else high}."
        )


def runs_on_our_driver(cell: tl.Cell) -> bool:
    """Whether a cell's step shows all that it computes."""
    return cell.driver == tl.Cell.driver and type(cell).prepare is tl.Cell.prepare


def writes_its_gradient(layer: tl.Layer) -> bool:
    """Whether a layer, loss or cell has a backward pass that is written by hand."""
    base = next(base for base in _BY_HAND if isinstance(layer, base))
    return any(getattr(type(layer), name) is not getattr(base, name) for name in _BY_HAND[base])


def is_primitive(layer: object) -> bool:
    """Whether a layer is a `Primitive`."""
    return isinstance(layer, Primitive) and is_built_in(type(layer))


def is_forward_only(layer: object) -> bool:
    """Whether a layer, loss or cell is always traced, and its backward pass derived."""
    if not isinstance(layer, tl.Layer) or is_primitive(layer):
        return False
    return layer.differentiable and not writes_its_gradient(layer)


def is_built_in(cls: type) -> bool:
    """Whether a class is Tapeloom's own. A plugin's module may have a name that starts alike."""
    return cls.__module__.partition(".")[0] in ("tapeloom", "tapeloom_plugins")


def has_own_forward(layer: tl.Layer) -> bool:
    """Whether a layer's forward pass is a plugin's, whatever built-in it inherits from."""
    return not is_built_in(next(cls for cls in type(layer).__mro__ if "forward" in vars(cls)))


def can_be_traced(layer: tl.Layer) -> bool:
    """Whether a layer's forward code may stand for it in another's formula, gradient included."""
    return is_built_in(type(layer)) or not writes_its_gradient(layer)


def has_own_slope(activation: tl.Activation) -> bool:
    """Whether an activation's derivative is written by hand."""
    return type(activation).slope is not tl.Activation.slope
