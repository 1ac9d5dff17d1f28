"""Multi-head attention (Vaswani and others, 2017)."""

import functools
import math
import operator
from collections.abc import Mapping
from typing import Any

import attrs
import numpy as np

import tapeloom as tl
from tapeloom.extend import Shared
from tapeloom.internal import Operand

_Operand = tl.Tensor | tl.Parameter
_SEPARATE = ("q_proj_weight", "k_proj_weight", "v_proj_weight")
_JOINED = ("in_proj_weight", "in_proj_bias")


@attrs.frozen
class MultiHeadAttention(tl.Layer):
    """Each query's mean of the values, weighted by softmax(q·kᵀ/√d), in several heads at once.

    Queries, keys and values are projected to the queries' width and shared out among the heads, d
    features to each. The results are joined and projected again, so the output has the queries'
    shape. Parameters have the names and layouts of PyTorch's `MultiheadAttention`.

    Attributes:
        causal: Query t attends only to keys 0 to t.
        window: With `causal`, only to the last so many of those, which bounds a stream's memory.
        dropout: The share of the attention weights that training drops.
    """

    heads: tl.Positive[int] = 1
    causal: bool = False
    dropout: tl.Fraction = 0.0
    bias: bool = True
    window: tl.Positive[int] | None = attrs.field(default=None, kw_only=True)

    stochastic = True

    def check(self) -> None:
        if self.window and not self.causal:
            raise tl.UsageError("MultiHeadAttention takes a window only with causal=True.")

    def __call__(  # type: ignore[override]
        self,
        query: _Operand,
        key: _Operand | None = None,
        value: _Operand | None = None,
        lengths: _Operand | None = None,
        mask: _Operand | tl.Array | None = None,
        *,
        name: str | None = None,
        parameters: Mapping[str, Operand | Shared] | None = None,
    ) -> tl.Tensor:
        """Add a node. A query that may attend to no key takes zeros for its mean.

        Args:
            query: (batch, queries, features).
            key: (batch, keys, any width). By default the queries, which is self-attention.
            value: (batch, keys, any width). By default the keys.
            lengths: (batch,), how many of each row's keys are real.
            mask: Booleans, true where attention is allowed: (batch, keys) or
                (batch, queries, keys). A batch of 1 serves every row.
            name: The node's name.
            parameters: Existing parameters or computed tensors for some roles.
        """
        if isinstance(mask, np.ndarray):
            mask = tl.layers.Constant(mask)()
        key = query if key is None else key
        inputs = query, key, key if value is None else value, lengths, mask
        return super().__call__(*inputs, name=name, parameters=parameters)

    def output(
        self,
        query: tl.Spec,
        key: tl.Spec,
        value: tl.Spec,
        lengths: tl.Spec | None = None,
        mask: tl.Spec | None = None,
    ) -> tl.Spec:
        for x in (query, key, value):
            if x.ndim != 3 or x.dtype.kind != "f" or not x.shape[1]:
                raise tl.UsageError(
                    f"expects floats of shape (batch, time, features), but got {x.dtype} of shape "
                    f"{x.shape}. Give lengths and masks by keyword."
                )
        (batch, queries, width), keys = query.shape, key.shape[1]
        if width % self.heads:
            raise tl.UsageError(f"cannot share {width} features equally among {self.heads} heads.")
        if {key.shape[:2], value.shape[:2]} != {(batch, keys)}:
            raise tl.UsageError(
                f"expects {batch} rows of keys, and a value for each key, but got shapes "
                f"{key.shape} and {value.shape}."
            )
        if lengths is not None and (lengths.shape != (batch,) or lengths.dtype.kind not in "iu"):
            raise tl.UsageError(
                f"expects integer lengths of shape {(batch,)}, but got {lengths.dtype} of shape "
                f"{lengths.shape}."
            )
        shapes = [(rows, *rest) for rows in (batch, 1) for rest in ((keys,), (queries, keys))]
        if mask is not None and (mask.dtype.kind != "b" or mask.shape not in shapes):
            raise tl.UsageError(
                f"expects a boolean mask of shape {shapes[0]} or {shapes[1]}, true where attention "
                f"is allowed, but got {mask.dtype} of shape {mask.shape}."
            )
        return query.with_shape(*query.shape)

    def mixed_axes(self, position: int, *inputs: object) -> tuple[int, ...]:
        query = (1, 2) if self.causal else (2,)
        return (query, (1, 2), (1, 2), (), (-1,))[position]

    def parameters(self, *inputs: Any) -> dict[str, tl.Parameter]:
        widths = [x.shape[2] for x in inputs[:3]]
        width = widths[0]
        if len(set(widths)) == 1:
            declared = {"in_proj_weight": tl.Parameter((3 * width, width), "xavier")}
        else:
            declared = {
                role: tl.Parameter((width, features), "xavier")
                for role, features in zip(_SEPARATE, widths, strict=True)
            }
        declared["out_proj.weight"] = tl.Parameter((width, width), "fan_in_uniform")
        if self.bias:
            declared["in_proj_bias"] = tl.Parameter((3 * width,))
            declared["out_proj.bias"] = tl.Parameter((width,))
        return declared

    def forward(self, call: tl.Call) -> None:
        xp, parameters, (query, key, value) = call.xp, call.parameters, call.inputs[:3]
        allowed = allowed_pairs(call, self.causal, self.window)
        if any(given is not None for given in call.inputs[3:]):
            # Padding may hold NaN, which a weight of 0 would not remove.
            used = allowed.any(axis=1)[..., None]
            key, value = xp.where(used, key, 0), xp.where(used, value, 0)
        query, key, value = (self._heads(call, x, at) for at, x in enumerate((query, key, value)))

        scores = query / math.sqrt(query.shape[-1]) @ key.swapaxes(2, 3)
        if allowed is not None:
            # Not -inf, whose softmax is NaN for a query with no key.
            scores = xp.where(allowed[:, None], scores, float(np.finfo("float32").min))
        weights = xp.exp(scores) / xp.exp(scores).sum(axis=-1, keepdims=True)
        if call.training and self.dropout:
            kept = call.random.random(weights.shape) >= self.dropout
            weights = xp.where(kept, weights / (1 - self.dropout), 0)

        joined = (weights @ value).swapaxes(1, 2).reshape(call.output.shape)
        if allowed is not None:
            joined = xp.where(allowed.any(axis=2)[..., None], joined, 0)
        projected = joined @ parameters["out_proj.weight"].T
        call.output[...] = projected + parameters["out_proj.bias"] if self.bias else projected

    def _heads(self, call: tl.Call, x: tl.Array, position: int) -> tl.Array:
        """Project the input at `position`, and return it as (batch, heads, time, d)."""
        width = call.input.shape[2]
        weight, bias = projection(call.parameters, position, width)
        projected: tl.Array = x @ weight.T + bias if self.bias else x @ weight.T
        return projected.reshape(*x.shape[:2], self.heads, width // self.heads).swapaxes(1, 2)


def projection(arrays: Mapping[str, tl.Array], position: int, width: int) -> tuple[Any, Any]:
    """Return an input's weight and bias, or at position 3 the output's. An absent one is None."""
    if position == len(_SEPARATE):
        return arrays.get("out_proj.weight"), arrays.get("out_proj.bias")
    part = slice(position * width, (position + 1) * width)
    weight, bias = (arrays[k][part] if k in arrays else None for k in _JOINED)
    return arrays.get(_SEPARATE[position], weight), bias


def allowed_pairs(call: tl.Call, causal: bool, window: int | None) -> Any:
    """Return booleans that broadcast to (batch, queries, keys), or None if all are allowed."""
    query, key, _, *limits = call.inputs
    lengths, mask = (*limits, None, None)[:2]
    keys, conditions = call.xp.arange(key.shape[1]), []
    if causal:
        ages = (call.xp.arange(query.shape[1])[:, None] - keys)[None]
        conditions += [ages >= 0, ages < window] if window else [ages >= 0]
    if lengths is not None:
        conditions.append(keys < lengths[:, None, None])
    if mask is not None:
        conditions.append(mask if mask.ndim == 3 else mask[:, None])
    return functools.reduce(operator.and_, conditions) if conditions else None
