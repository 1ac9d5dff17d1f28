"""The attention kernel: the projections, and the buffers for `attention_loops`."""

import functools
from typing import Any

import attrs
import numpy as np

import tapeloom as tl
from tapeloom.extend import Passes
from tapeloom_plugins.backends.numba.blocks.memory import address
from tapeloom_plugins.backends.numba.blocks.products import product
from tapeloom_plugins.backends.numba.blocks.programs import Program, Work, at_once, in_turn
from tapeloom_plugins.backends.numba.blocks.rows import column_sums, zero
from tapeloom_plugins.backends.numba.blocks.target import LANES, PANEL
from tapeloom_plugins.backends.numba.blocks.threads import split
from tapeloom_plugins.backends.numba.kernels import attention_loops as loops
from tapeloom_plugins.backends.numba.kernels.base import Kernel, rows_of
from tapeloom_plugins.layers.attention.layer import MultiHeadAttention, allowed_pairs, projection

_SOFTMAX_COST = 32  # In multiply-adds, for each score.


@attrs.frozen(eq=False)
class Attention(Kernel[MultiHeadAttention]):
    """Attention whose memory is in proportion to the length, but for dropout's mask."""

    def accepts(self, site: tl.Site) -> bool:
        return not any(use.transposed for use in site.node.parameters.values())

    def _parts(self, site: tl.Site) -> list[slice]:
        (batch, queries, width), heads = site.inputs[0].shape, self.original.heads
        cost = batch * queries * site.inputs[1].shape[1] * (2 * width + _SOFTMAX_COST * heads)
        return split(batch * heads, cost, self.threads)

    def scratch(self, site: tl.Site) -> dict[str, tl.Scratch]:
        (batch, queries, width), keys = site.inputs[0].shape, site.inputs[1].shape[1]
        heads, mask = self.original.heads, (*site.inputs, None, None)[4]
        panels = len(self._parts(site)), 4, max(keys + loops.KEYS, width // heads), PANEL
        requests = {
            "moments": tl.Scratch((batch * heads, -(-queries // _lanes(queries)), 2, PANEL)),
            "forward panels": tl.Scratch(panels, "forward"),
            "backward panels": tl.Scratch(panels, "backward"),
        }
        for at, length in enumerate((queries, keys, keys, queries)):  # The last is the means.
            requests[f"projected {at}"] = tl.Scratch((batch * length, width))
            requests[f"gradient {at}"] = tl.Scratch((batch * length, width), "backward")
        if any(site.inputs[3:]):
            requests["used"] = tl.Scratch((batch, keys))
            requests |= {f"input {at}": tl.Scratch(site.inputs[at].shape) for at in (1, 2)}
        if mask and mask.ndim == 3:
            requests["allowed"] = tl.Scratch(mask.shape)
        if site.training and self.original.dropout:
            requests["kept"] = tl.Scratch((batch, heads, queries, keys))
            requests["draws"] = tl.Scratch((heads, queries, keys), "forward", "float64")
        return requests

    def _mask(self, call: tl.Call) -> None:
        """Find the keys that some query sees. The others are cleared, since they may hold NaN."""
        layer, scratch, queries = self.original, call.scratch, call.input.shape[1]
        if "allowed" in scratch:
            scratch["allowed"][...] = call.inputs[4]
            scratch["used"][...] = allowed_pairs(call, layer.causal, layer.window).any(axis=1)
        else:
            scratch["used"][...] = allowed_pairs(call, False, None)[:, 0]
            if layer.causal:
                scratch["used"][:, queries:] = 0
        for at in (1, 2):
            scratch[f"input {at}"][...] = call.inputs[at]
            scratch[f"input {at}"][scratch["used"] == 0] = 0

    def _draw(self, call: tl.Call) -> None:
        for kept in call.scratch["kept"]:
            draws = call.random.random(out=call.scratch["draws"])
            np.greater_equal(draws, self.original.dropout, out=kept)

    def _attending(self, call: tl.Call, *, backward: bool) -> Program:
        layer, scratch, (_, queries, width) = self.original, call.scratch, call.input.shape
        lanes, features, allowed = _lanes(queries), width // layer.heads, scratch.get("allowed")
        places, dropout = np.arange(lanes, dtype=np.int32) * width, layer.dropout * call.training
        formulas = loops.formulas(lanes, features, dropout, backward=backward)
        projected: Any = tuple(address(scratch[f"projected {at}"]) for at in range(4))
        gradients: Any = tuple(address(scratch.get(f"gradient {at}")) for at in range(4))
        rooms = scratch["backward panels" if backward else "forward panels"]
        jobs = (
            loops.Job(
                first=part.start,
                end=part.stop,
                heads=layer.heads,
                features=features,
                queries=queries,
                keys=call.inputs[1].shape[1],
                lanes=lanes,
                window=min(layer.window or queries, queries) * layer.causal,
                formulas=formulas,
                projected=projected[:3],
                gradients=gradients[:3],
                means=(gradients if backward else projected)[3],
                moments=address(scratch["moments"][part]),
                used=address(scratch.get("used")),
                allowed=address(allowed),
                allowed_row=0 if allowed is None or len(allowed) == 1 else allowed[0].size,
                kept=address(scratch.get("kept")),
                places=address(places),
                panels=tuple(map(address, room)),  # type: ignore[arg-type]
            )
            for part, room in zip(self._parts(call.site), rooms, strict=True)
        )
        return at_once((loops.backward if backward else loops.forward)(job, places) for job in jobs)

    def prepare(self, call: tl.Call) -> Passes:
        scratch, threads, width = call.scratch, self.threads, call.input.shape[2]
        multiply = functools.partial(product, threads=threads)
        inputs = [rows_of(scratch.get(f"input {at}", call.inputs[at])) for at in range(3)]
        inputs.append(scratch["projected 3"])
        outputs = [*(scratch[f"projected {at}"] for at in range(3)), rows_of(call.output)]

        def project(at: int) -> Program:
            weight, bias = projection(call.parameters, at, width)
            return multiply(outputs[at], inputs[at], weight.T, bias)

        def differentiate(at: int, error: tl.Array, gradient: tl.Array | None) -> list[Program]:
            weight, bias = projection(call.parameter_gradients, at, width)
            steps = [] if bias is None else column_sums(bias, error, threads)
            if weight is not None:
                steps.append(multiply(weight, error.T, inputs[at]))
            if gradient is not None:
                own = projection(call.parameters, at, width)[0]
                steps.append(multiply(rows_of(gradient), error, own))
            return steps

        forward: list[Work] = [
            functools.partial(step, call)
            for name, step in (("used", self._mask), ("kept", self._draw))
            if name in scratch
        ]
        forward += [*map(project, range(3)), self._attending(call, backward=False), project(3)]
        if not call.site.wanted:
            return in_turn(forward), in_turn([])
        backward = differentiate(3, rows_of(call.output_gradient), scratch["gradient 3"])
        backward += [zero(scratch[f"gradient {at}"]) for at in (1, 2)]
        backward.append(self._attending(call, backward=True))
        for at in range(3):
            backward += differentiate(at, scratch[f"gradient {at}"], call.input_gradients[at])
        return in_turn(forward), in_turn(backward)


def _lanes(queries: int) -> int:
    """Return how many queries a block takes: a power of two, so that it divides a panel's row."""
    return min(PANEL, max(LANES, 1 << (queries - 1).bit_length()))
