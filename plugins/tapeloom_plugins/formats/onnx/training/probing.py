"""Running a layer on made-up values."""

from collections.abc import Mapping
from typing import Any

import attrs
import numpy as np

import tapeloom as tl
from tapeloom.extend import sizes
from tapeloom_plugins.formulas.calls import run_forward


def expected_of(site: tl.Site) -> tl.Call | None:
    """Return a call that the layer has run on made-up values, or None if it cannot at this size."""
    layer, random = site.node.layer, np.random.default_rng(0)
    axes = dict.fromkeys(sizes.free_axes(n for s in site.inputs if s for n in s.sizes), 32)
    inputs, outputs = ([s and s.at(axes) for s in each] for each in (site.inputs, site.outputs))
    site = attrs.evolve(site, inputs=tuple(inputs), outputs=tuple(outputs))

    def made_up(spec: tl.Spec, scale: float = 1) -> Any:
        if spec.value is not None:
            return spec.value
        if spec.dtype.kind == "f":
            return np.asarray(random.normal(0, scale, spec.shape), spec.dtype)
        return np.asarray(random.integers(2, size=spec.shape), spec.dtype)

    def empty(specs: Mapping[str, Any]) -> dict[str, tl.Array]:
        return {k: np.zeros(s.shape, s.dtype or site.outputs[0].dtype) for k, s in specs.items()}

    declared = layer.parameters(*site.inputs) if site.updating else {}
    arrays = tuple(spec and made_up(spec) for spec in site.inputs)
    try:
        call = tl.Call(
            np,
            site,
            arrays,
            tuple(np.zeros(spec.shape, spec.dtype) for spec in site.outputs),
            {k: made_up(s, max((1, *s.shape)) ** -0.5) for k, s in site.parameters.items()},
            empty(layer.scratch(site)),
            {role: made_up(spec) for role, spec in site.state.items()},
            empty(site.state),
            empty({role: site.parameters[role] for role in declared if declared[role].statistic}),
            input_gradients=(None,) * len(inputs),
        )
        with np.errstate(all="ignore"):
            run_forward(layer, site, call)
    except Exception:  # The author's code may refuse a size in any way.
        return None
    return call
