"""Group normalisation of images, with any activation and max pooling that follow it."""

import math

import attrs
import numpy as np

import tapeloom as tl
from tapeloom.extend import Passes
from tapeloom_plugins.backends.numba.blocks.formulas import Row, compiled
from tapeloom_plugins.backends.numba.blocks.programs import in_turn
from tapeloom_plugins.backends.numba.kernels.normalising import FACTORS, Normalising, normalised
from tapeloom_plugins.layers.normalization import group_norm

_SMALLEST_PLANE = 64  # Below it, the layer's own formula is faster.


def _gradient(function: tl.Activation, x: Row, error: Row, gradient: Row, factors: Row) -> None:
    centred, _, slope = normalised(function, x, factors)
    _, scale, _, shift, tilt = factors.scalars(FACTORS)
    gradient[0] = scale * error[0] * slope - shift - centred * tilt


@attrs.frozen(eq=False)
class GroupNorm(Normalising[group_norm.GroupNorm]):
    """The group norm kernel."""

    def accepts(self, site: tl.Site) -> bool:
        return self.original.axis == 1 and math.prod(site.inputs[0].shape[2:]) >= _SMALLEST_PLANE

    def scratch(self, site: tl.Site) -> dict[str, tl.Scratch]:
        batch, channels = site.inputs[0].shape[:2]
        return super().scratch(site) | {
            "factors": tl.Scratch((batch, channels, FACTORS)),
            "reciprocal": tl.Scratch((batch, self.original.groups, 1)),
        }

    def prepare(self, call: tl.Call) -> Passes:
        reciprocal, plane = call.scratch["reciprocal"], call.input[0, 0].size
        # Each of these is (batch, groups, channels in a group).
        (mean, scale, bias, shift, tilt), (first, second) = (
            np.moveaxis(x.reshape(*reciprocal.shape[:2], -1, x.shape[-1]), -1, 0)
            for x in (call.scratch["factors"], call.scratch["means"])
        )
        given = {role: x.reshape(mean.shape[1:]) for role, x in call.parameters.items()}
        weight, (measure, normalise) = given.get("weight", 1), self._forward_passes(call)

        def in_groups(x: tl.Array) -> tl.Array:
            return np.asarray(x.sum(2, keepdims=True) / x.shape[2])

        def combine() -> None:
            mean[...] = in_groups(first)
            variance = in_groups(second + (first - mean) ** 2)
            reciprocal[...] = 1 / np.sqrt(variance + self.original.epsilon)
            scale[...], bias[...] = reciprocal * weight, given.get("bias", 0)

        def combine_errors() -> None:
            for role, gradient in call.parameter_gradients.items():
                terms = first if role == "bias" else second * reciprocal
                gradient[...] = plane * terms.sum(0, dtype=float).ravel()
            shift[...] = in_groups(scale * first)
            tilt[...] = in_groups(scale * second) * reciprocal * reciprocal

        backward = [self._error_pass(call), combine_errors] if call.site.wanted else []
        if (result := call.input_gradient) is not None:
            formula = compiled(_gradient, self.function)
            backward.append(self._pass(call, formula, error=call.output_gradient, result=result))
        return in_turn([measure, combine, normalise]), in_turn(backward)
