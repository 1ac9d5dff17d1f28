"""The kernel for a convolution with one filter for each channel. See `depthwise_loops`."""

import functools
import math
from typing import Any, NamedTuple

import attrs
import numpy as np

import tapeloom as tl
from tapeloom.extend import Passes
from tapeloom_plugins.backends.numba.blocks.formulas import compiled
from tapeloom_plugins.backends.numba.blocks.memory import address
from tapeloom_plugins.backends.numba.blocks.programs import at_once, in_turn
from tapeloom_plugins.backends.numba.blocks.threads import split
from tapeloom_plugins.backends.numba.blocks.tiles import SQUARE
from tapeloom_plugins.backends.numba.kernels import depthwise_loops as loops
from tapeloom_plugins.backends.numba.kernels.base import activation_formula
from tapeloom_plugins.backends.numba.kernels.convolution import Conv, chain_formula
from tapeloom_plugins.layers.convolution.window import Window

_ELEMENT_COST = 32


class _Tables(NamedTuple):
    """The tables that `loops.Job` describes."""

    places: tl.Array
    origins: tl.Array
    offsets: tl.Array
    in_order: tl.Array


@functools.lru_cache(maxsize=64)
def _tables(window: Window) -> _Tables:
    def offsets(indices: list[Any]) -> tl.Array:
        flat = np.ravel_multi_index(np.ix_(*indices), [axis.padded for axis in window])
        return SQUARE * np.array(flat, np.int32).reshape(-1)

    origins = offsets([axis.stride * np.arange(axis.positions) for axis in window])
    return _Tables(
        places=offsets([axis.before + np.arange(axis.size) for axis in window]),
        origins=np.pad(origins, (0, SQUARE), "edge"),  # Their errors are zero.
        offsets=offsets([range(0, axis.span, axis.dilation) for axis in window]),
        in_order=SQUARE * np.arange(origins.size, dtype=np.int32),
    )


@attrs.frozen(eq=False)
class Depthwise(Conv):
    """Depthwise convolution."""

    def accepts(self, site: tl.Site) -> bool:
        x, y = site.inputs[0].shape, site.outputs[0].shape
        is_large = min(x[1], math.prod(x[2:]), math.prod(y[2:])) >= SQUARE
        return x[1] == y[1] == self.original.groups and is_large and super().accepts(site)

    def _parts(self, site: tl.Site) -> list[slice]:
        x = site.inputs[0]
        return split(x.shape[1], _ELEMENT_COST * x.size, self.threads, SQUARE)

    def scratch(self, site: tl.Site) -> dict[str, tl.Scratch]:
        window, parts = self.original.window(site.inputs[0]), len(self._parts(site))
        padded = math.prod(axis.padded for axis in window)
        positions = math.prod(axis.positions for axis in window) + SQUARE
        filters = 2 * (math.prod(axis.kernel for axis in window) + 1)
        forward = {"image": padded, "response": positions, "filters": filters}
        phases: Any = {
            "forward": forward,
            "backward": forward | {"chained": positions, "gradient": padded},
        }
        return {
            f"{phase} {name}": tl.Scratch((parts, SQUARE * size), phase)
            for phase, sizes in phases.items()
            for name, size in sizes.items()
        }

    def prepare(self, call: tl.Call) -> Passes:
        x, weight, function = call.input, call.parameters["weight"], self.function
        tables = _tables(self.original.window(call.site.inputs[0]))

        def run(loop: Any, phase: str, **fields: int) -> Any:
            fields |= {name: address(table) for name, table in tables._asdict().items()}
            rooms = {k.split()[1]: v for k, v in call.scratch.items() if k.startswith(phase)}
            jobs = (
                loops.Job(
                    first=channels.start,
                    end=channels.stop,
                    channels=x.shape[1],
                    samples=len(x),
                    plane=x[0, 0].size,
                    padded=rooms["image"].shape[1],
                    positions=call.output[0, 0].size,
                    taps=weight[0].size,
                    images=address(x),
                    responses=address(call.output),
                    weights=address(weight),
                    bias=address(call.parameters.get("bias")),
                    **{name: address(room[part]) for name, room in rooms.items()},
                    **fields,
                )
                for part, channels in enumerate(self._parts(call.site))
            )
            return at_once(loop(job, tables) for job in jobs)

        formula = compiled(activation_formula, function, False) if function else 0
        forward = run(loops.forward, "forward", formula=formula)
        if not call.site.wanted:
            return forward, in_turn([])
        return forward, run(
            loops.backward,
            "backward",
            formula=compiled(chain_formula, function, unroll=2) if function else 0,
            errors=address(call.output_gradient),
            image_gradients=address(call.input_gradient),
            weight_gradients=address(call.parameter_gradients.get("weight")),
            bias_gradients=address(call.parameter_gradients.get("bias")),
        )
