"""One function of an array x as a model: wired from tensors, or traced as a layer."""

import attrs
import numpy as np
import pytest

import tapeloom as tl
from support import normal


@attrs.frozen
class Traced(tl.Layer):
    """y = function(x). Unless it `keeps_shape`, it needs fixed sizes."""

    function: object
    keeps_shape: bool = False

    def output(self, x):
        if self.keeps_shape:
            return x
        with np.errstate(all="ignore"):
            return x.with_shape(*np.shape(self.function(normal(*x.shape, dtype="float64"))))

    def forward(self, call):
        call.output[...] = self.function(call.input)


def wired(function, shape, **options):
    x = tl.Input("x", ("batch", *shape[1:]))
    return tl.Model(x, function(x), **options)


def traced(function, shape, **options):
    x = tl.Input("x", shape)
    return tl.Model(x, Traced(function)(x), **options)


def gradient(model, x, seed=None):
    """Return the gradient of the outputs' sum, or of their product with `seed`."""
    tape = model.tape()
    output = tape.forward(x)
    return tape.backward(np.ones_like(output) if seed is None else seed).inputs["x"]


front_ends = pytest.mark.parametrize("build", [wired, traced])
