"""Flattening."""

import math

import attrs

import tapeloom as tl


@attrs.frozen
class Flatten(tl.Layer):
    """Merge the axes from `axis` on into one: by default, (batch, ...) to (batch, features)."""

    axis: int = 1

    def output(self, x: tl.Spec) -> tl.Spec:
        if not -x.ndim <= self.axis <= x.ndim:
            raise tl.UsageError(f"has axis {self.axis}, which an input of shape {x.shape} lacks.")
        return x.with_shape(*x.shape[: self.axis], math.prod(x.shape[self.axis :]))

    def is_view(self, site: tl.Site) -> bool:
        return True
