"""Fourier transforms, as products with their bases. Complex numbers are a last axis of size 2."""

import math

import tapeloom as tl
from tapeloom_plugins.formats.onnx.importing.operator import Operator, UnknownValueError
from tapeloom_plugins.formats.onnx.importing.operators.tensors import (
    Amount,
    as_tensor,
    axis_of,
    count_to,
    floating,
    length,
    positions,
    xp,
)

_LONGEST = 4096  # The basis grows with the square of the length.


def _signal(operator: Operator) -> tl.Tensor:
    """Return the first input, whose example keeps the size of the last axis."""
    if (parts := (operator.known_shape(0) or (None,))[-1]) not in (1, 2):
        raise UnknownValueError("needs a last axis of size 1 for real or 2 for complex numbers.")
    return operator.tensor(0, last=parts)


def _check_size(operator: Operator, size: float | None) -> None:
    if size is not None and size > _LONGEST:
        operator.refuse(f"a length of {size}, above {_LONGEST}")


def _sine(steps: tl.Tensor, period: Amount) -> tl.Tensor:
    """Return sin(2π·steps / period), for a period that is a multiple of 4.

    The angle is first brought within ±π/2 in integers, so that zeros and symmetries are exact.
    """
    quarter = period // 4
    folded = quarter - abs((steps + quarter) % period - 2 * quarter)
    return xp.sin(floating(folded) / period * (2 * math.pi))


def _transform(
    x: tl.Tensor, size: Amount, bins: Amount, sign: int, weights: tl.Tensor | float = 1
) -> tl.Tensor:
    """Return the sums of weights·x·exp(sign·2πi·j·k / size) over the next to last axis, j."""
    steps = positions(x, x.ndim - 2)[:, None] * count_to(bins)
    cosine, sine = (weights * _sine(n, 4 * size) for n in (4 * steps + size, sign * 4 * steps))
    real, imaginary = x[..., 0] @ cosine, x[..., 0] @ sine
    if x.shape[-1] == 2:
        real, imaginary = real - x[..., 1] @ sine, imaginary + x[..., 1] @ cosine
    return xp.stack([real, imaginary], -1)


def fourier(operator: Operator) -> tl.Tensor:
    """DFT."""
    x, axis = (
        _signal(operator),
        operator.attribute("axis", 1 if operator.opset < 20 else -2),
    )
    if (stored := operator.constant(2)) is not None:
        axis = stored.item()
    elif operator.input(2):
        operator.refuse("an axis that is only known at run time")
    axis = axis_of(x, axis)
    inverse, onesided = operator.attribute("inverse", 0), operator.attribute("onesided", 0)
    given = operator.known_contents(1) or (operator.known_shape(0) or ())[axis:]
    if given[0] is None:
        operator.refuse("a length that is not fixed")
    _check_size(operator, given[0])
    if operator.input(1):
        size: Amount = as_tensor(operator.tensor(1, 0), "int64").reshape(())
    else:
        size = xp.maximum(2 * length(x, axis) - 2, 1) if inverse and onesided else length(x, axis)
    x, half = xp.moveaxis(x, axis, -2), size // 2 + 1
    if inverse and onesided:  # Each bin but the first and the middle stands for its mirror too.
        x = x[..., :half, :]
        mirrored = 2 * positions(x, x.ndim - 2) % size > 0
        y = _transform(x, size, size, 1, (1 + floating(mirrored))[:, None] / size)[..., :1]
    else:
        sign, weight = (1, 1 / size) if inverse else (-1, 1)
        y = _transform(x[..., :size, :], size, half if onesided else size, sign, weight)
    return xp.moveaxis(y, -2, axis)


def short_time_fourier(operator: Operator) -> tl.Tensor:
    """STFT."""
    # PyTorch leaves out the last axis of a real signal.
    x = operator.tensor(0)[..., None] if operator.rank(0) == 2 else _signal(operator)
    step = as_tensor(operator.tensor(1, 0), "int64").reshape(())
    window = operator.setting(2, 1) if operator.input(2) else None
    usual = length(x, 1) if window is None else length(window, 0)
    _check_size(operator, (operator.known_contents(3) or operator.known_shape(2) or (None,))[0])
    size = as_tensor(operator.tensor(3, 0) if operator.input(3) else usual, "int64").reshape(())
    frames = xp.take(x, count_to(length(x, 1) - size + 1, step=step)[:, None] + count_to(size), 1)
    bins = size // 2 + 1 if operator.attribute("onesided", 1) else size
    return _transform(frames, size, bins, -1, 1 if window is None else window[:, None])
