"""A backend that watches how layers treat the buffers that they are handed."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import attrs
import numpy as np

import tapeloom as tl
from tapeloom.extend import Backend, Passes
from tapeloom_plugins.formulas.sites import derive_sites


class Probe(Backend):
    """A backend that finds layers which read stale memory or write to read-only buffers.

    Each layer gets private buffers. A buffer is *stale* if the layer must write it before reading
    it, as with an output. To *spoil* one is to fill it with rubbish before the pass.

    Attributes:
        spoil: Picks by label the buffers that get `rubbish`. The others get zeros.
        rubbish: What a spoiled buffer of floats holds.
        labels: Every buffer that could be spoiled.
        written: The read-only buffers that were changed.
        updates: The new values of statistics, by label.
    """

    name = "probe"

    def __init__(self, spoil: Callable[[str], bool], rubbish: float = np.nan) -> None:
        super().__init__(1)
        self.spoil, self.rubbish = spoil, rubbish
        self.labels: dict[str, None] = {}
        self.written: list[str] = []
        self.updates: dict[str, tl.Array] = {}

    def tune(self, sites: list[tl.Site], outputs: Collection[str]) -> list[tl.Site]:
        sites = derive_sites(sites, outputs, join=False)
        wrappers: list[Any] = [_Watched(site, self) for site in sites]
        return [
            attrs.evolve(site, node=attrs.evolve(site.node, layer=stand_in))
            for site, stand_in in zip(sites, wrappers, strict=True)
        ]

    def run(
        self,
        step: Callable[[], object],
        where: str,
        stale: dict[str, tl.Array],
        read_only: dict[str, tl.Array],
    ) -> None:
        """Run one pass: fill the `stale` buffers first, and note changes to `read_only` ones."""
        for label, array in stale.items():
            self.labels[f"{label} {where}"] = None
            rubbish = self.rubbish if array.dtype.kind == "f" else 1
            array[...] = rubbish if self.spoil(f"{label} {where}") else 0
        before = {label: array.tobytes() for label, array in read_only.items()}
        step()
        self.written += [f"{k} {where}" for k, a in read_only.items() if a.tobytes() != before[k]]


class _Watched:
    """A wrapper around a layer, which runs its passes through the probe."""

    def __init__(self, site: tl.Site, probe: Probe) -> None:
        self._site, self._layer, self._probe = site, site.node.layer, probe

    def __getattr__(self, name: str) -> Any:
        return getattr(self._layer, name)

    def prepare(self, shared: tl.Call) -> Passes:
        layer, site, probe = self._layer, self._site, self._probe
        lifetimes = {name: request.lifetime for name, request in layer.scratch(site).items()}
        # In the arena these overlap other nodes' memory, which spoiling them would damage.
        call = attrs.evolve(
            shared,
            site=site,
            inputs=tuple(None if array is None else array.copy() for array in shared.inputs),
            outputs=tuple(array.copy() for array in shared.outputs),
            scratch={name: array.copy() for name, array in shared.scratch.items()},
        )
        passes = layer.prepare(call)
        inputs, outputs = _labelled("inputs", call.inputs), _labelled("outputs", call.outputs)
        given = inputs | _labelled("parameters", call.parameters) | _labelled("state", call.state)

        def scratch(*wanted: str) -> dict[str, tl.Array]:
            chosen = {name: a for name, a in call.scratch.items() if lifetimes.get(name) in wanted}
            return _labelled("scratch", chosen)

        def forward() -> None:
            _copy(call.inputs, shared.inputs)
            stale = outputs | scratch("saved", "forward", "backward")
            updates = _labelled("updates", call.updates)
            stale |= _labelled("next_state", call.next_state) | updates
            probe.run(passes[0], f"in the forward pass of {site.node}", stale, given)
            _copy(shared.outputs, call.outputs)
            probe.updates |= {label: array.copy() for label, array in updates.items()}

        def backward() -> None:
            stale = _labelled("input_gradients", call.input_gradients)
            stale |= _labelled("parameter_gradients", call.parameter_gradients)
            stale |= scratch("forward", "backward")
            for side, buffers in (("inputs", inputs), ("outputs", outputs)):
                if side not in layer.backward_reads:
                    stale |= {f"{k}, which backward_reads omits,": a for k, a in buffers.items()}
            read_only = given | _labelled("output_gradients", call.output_gradients)
            probe.run(passes[1], f"in the backward pass of {site.node}", stale, read_only)

        return forward, backward


def _labelled(attribute: str, buffers: Any) -> dict[str, tl.Array]:
    pairs = buffers.items() if isinstance(buffers, Mapping) else enumerate(buffers)
    return {f"call.{attribute}[{key!r}]": array for key, array in pairs if array is not None}


def _copy(targets: tuple[tl.Array | None, ...], sources: tuple[tl.Array | None, ...]) -> None:
    for target, source in zip(targets, sources, strict=True):
        if target is not None:
            target[...] = source
