"""Attention and its rotary positions."""

import math

import tapeloom as tl
from tapeloom_plugins.formats.onnx.importing.operator import Operator, Results
from tapeloom_plugins.formats.onnx.importing.operators.tensors import (
    floating,
    length,
    positions,
    xp,
)


def _heads(operator: Operator, position: int, count: int | None) -> tl.Tensor:
    """Return an input as (batch, heads, time, features). With three axes, its heads are joined."""
    if operator.rank(position) == 4:
        return operator.tensor(position, 4)
    split = tl.layers.Reshape((0, 0, count or 0, -1))
    return operator.apply(split, operator.tensor(position, 4)).transpose(0, 2, 1, 3)


def _as_given(operator: Operator, y: tl.Tensor) -> tl.Tensor:
    """Undo `_heads`."""
    return y if operator.rank(0) == 4 else tl.layers.Reshape((0, 0, -1))(y.transpose(0, 2, 1, 3))


def attention(operator: Operator) -> Results:
    """Attention. A query that may see no key gives zeros."""
    attribute = operator.attribute
    attribute("softmax_precision")  # It always has the input's precision.
    query = _heads(operator, 0, attribute("q_num_heads"))
    key, value = (_heads(operator, position, attribute("kv_num_heads")) for position in (1, 2))
    steps = positions(query, 2)[:, None]
    if (past := operator.optional(4, 4)) is not None:
        steps = steps + length(past, 2)
        key = xp.concatenate([past, key], 2)
        value = xp.concatenate([operator.tensor(5, 4), value], 2)
    group = length(query, 1) // length(key, 1)
    scale = attribute("scale") or 1 / xp.sqrt(floating(length(query, 3)))
    stages = [scores := (query * scale) @ xp.repeat(key, group, 1).swapaxes(2, 3)]
    if cap := attribute("softcap", 0.0):
        scores = cap * xp.tanh(scores / cap)
    stages.append(scores)

    places, limits = positions(key, 2), []
    if (counts := operator.optional(6, 1)) is not None:
        counts = counts[:, None, None, None]
        limits.append(places < counts)
        steps = steps + (counts - length(query, 2) if past is None else 0)
    if attribute("is_causal", 0):
        limits.append(places <= steps)
    if (left := attribute("left_window_size", -1)) >= 0:
        limits.append(places >= steps - left)
    if (right := attribute("right_window_size", -1)) >= 0:
        limits.append(places <= steps + right)
    if (mask := operator.optional(3)) is not None:
        mask = xp.where(mask, 0.0, -math.inf) if mask.dtype == "bool" else floating(mask)
        # A mask that is shorter than the keys hides the rest.
        widths = xp.stack([0, length(key, 2) - length(mask, mask.ndim - 1)])
        scores = scores + tl.layers.Pad(None, (-1,), value=-math.inf)(mask, widths)
    for allowed in limits:
        scores = xp.where(allowed, scores, -math.inf)
    stages.append(scores)

    if mask is None and counts is None and left < 0:
        shares = tl.layers.Softmax()(scores)
    else:
        blind = xp.equal(scores.max(-1, keepdims=True), -math.inf)
        shares = xp.where(blind, 0, tl.layers.Softmax()(xp.where(blind, 0, scores)))
    shown = [*stages, shares][attribute("qk_matmul_output_mode", 0)]
    return _as_given(operator, shares @ xp.repeat(value, group, 1)), key, value, shown


def rotary_embedding(operator: Operator) -> tl.Tensor:
    """RotaryEmbedding."""
    x, ids = _heads(operator, 0, operator.attribute("num_heads")), operator.optional(3, 2)
    tables = [operator.setting(position) for position in (1, 2)]
    cosine, sine = ((table if ids is None else table[ids])[:, None] for table in tables)
    size = operator.attribute("rotary_embedding_dim") or length(x, 3)
    half = length(x[..., :size], 3) // 2
    interleaved = operator.attribute("interleaved", 0)
    cuts = (
        (slice(0, size, 2), slice(1, size, 2)) if interleaved else (slice(half), slice(half, size))
    )
    real, imaginary = (x[..., cut] for cut in cuts)
    pair = [real * cosine - imaginary * sine, real * sine + imaginary * cosine]
    turned = tl.layers.Reshape((0, 0, 0, -1))(xp.stack(pair, 4 if interleaved else 3))
    return _as_given(operator, xp.concatenate([turned, x[..., size:]], 3))
