"""Functions of an array x, of shape (2, 3, 4), that between them use all that can be traced."""

import attrs
import numpy as np

import tapeloom as tl


@attrs.frozen
class Function(tl.Layer):
    """y = function(xp, x, w), for a parameter w that is as long as x's last axis."""

    function: object

    def output(self, x):
        with np.errstate(all="ignore"):
            return x.with_shape(
                *np.shape(self.function(np, np.ones(x.shape), np.ones(x.shape[-1])))
            )

    def parameters(self, x):
        return {"w": tl.Parameter(x.shape[-1:], "normal")}

    def forward(self, call):
        call.output[...] = self.function(call.xp, call.input, call.parameters["w"])


def assigned(xp, x, w):
    y = xp.empty_like(x)
    y[..., ::2], y[..., 1::2] = x[..., 1::2], -x[..., ::2]
    row = y[1].T
    row[1:3] *= w[:2, None]
    y[0, [0, 2], [1, 1]] = w[:2]
    y[x > 1] = 2
    xp.copyto(y[:, 0], w, where=x[:, 1] > 0)
    return y


def copied_by_reshape(xp, x, w):
    y = x.copy()
    flat, view = y.transpose(1, 0, 2).reshape(-1), y.reshape(-1)
    y *= w
    flat[:3] = 0
    return flat + view


CASES = [
    *(assigned, copied_by_reshape),
    *"""
    x[:, -1, :3] | x[::-1, None, ..., 3:0:-2] | x[1, 2, 3] * w
    x[:, [2, 0, 0]] | x[[0, 1], :, [3, 1]]
    x[0, :, [3, 1]] | x[:, [[0], [2]], [1, 3]] | x[:, np.array([True, False, True])]
    xp.take_along_axis(x, x.argmin(1)[:, None], 1) | w[x.argmax(-1)] | xp.take(x, [3, 0], axis=-1)
    x.sum() * w | x.mean((0, 2)) | x.max(1) | x.min(keepdims=True) | x.var(-1, ddof=1) | x.std(0)
    x.prod(1) | xp.linalg.norm(x, axis=-1) | xp.linalg.norm(x, 1, 1) | xp.cumsum(x, 1)
    xp.add.reduce(x) | xp.logaddexp.reduce(x, -1) | (x > 0).sum(1) * w | (x > 0).any(0) * w
    x @ w | w @ x.mT | x @ x.mT | x[0].T @ x | xp.dot(x, x[0].T) | xp.outer(w, x)
    xp.einsum('bti,bsi->bts', x, x) | xp.einsum('...i,i', x, w) | xp.einsum('abc->ca', x)
    xp.einsum('bti,bti,i->b', x, x, w) | xp.tensordot(x, x, ([0, 2], [0, 2])) | xp.inner(x, w)
    xp.concatenate([x, xp.ones((2, 1, 4)), x * w], 1) | xp.stack([x, x * w], -1) | xp.array([w, -w])
    xp.hstack(xp.split(x, [1], 1)[::-1]) | xp.vstack([w, x[0]]) | xp.moveaxis(x, 0, -1).ravel()
    xp.repeat(x, 2, 1) | xp.repeat(x, [0, 2], 0) | xp.tile(x, (2, 1)) | xp.roll(x, (1, -1), (1, 2))
    xp.flip(x, 1) | xp.pad(x, ((0, 0), (1, 2), (0, 1))) | xp.pad(x, 1, 'reflect') | xp.diff(x)
    xp.tril(x) | xp.triu(x, 1) | xp.broadcast_to(w, (3, 4)) | xp.squeeze(xp.expand_dims(x, 1))
    xp.clip(x, -0.5, w) | x.clip(min=0) | xp.where(x > 0, xp.sqrt(x), w) | xp.hypot(x, w)
    abs(x) ** w | 2**x | x**3 | abs(x) ** -0.5 | abs(x) ** 1.7 | x % 0.7 | x % w | xp.fmod(x, w)
    xp.floor(x) * w | xp.round(x, 1) * w | xp.trunc(x) * w | x // 0.3 * w | x.astype(int) * w
    xp.tan(x) | xp.arctan(x) | xp.arctan2(x, w) | xp.arcsin(x / 9) | xp.arccos(x / 9) | xp.cbrt(x)
    xp.sinh(x) | xp.cosh(x) | xp.arcsinh(x) | xp.arccosh(2 + x * x) | xp.arctanh(x / 9)
    xp.expm1(x) | xp.exp2(x) | xp.log2(x * x) | xp.log10(x * x) | xp.log1p(x * x) | xp.sign(x) * w
    xp.copysign(x, w) | xp.fmax(x, w) | xp.nan_to_num(x) | xp.where(~(x > 0) & (w < 1), x, 1)
    x / (2 + 3 * xp.exp(w - x)) | xp.log(0.5 + xp.exp(x) + xp.exp(w)) | xp.log(xp.exp(x).mean(1))
    """.strip()
    .replace("\n", " | ")
    .split(" | "),
]


def function_of(case):
    return case if callable(case) else eval(f"lambda xp, x, w: {case}")
