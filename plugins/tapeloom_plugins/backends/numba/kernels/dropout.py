"""The dropout kernel. It drops the same elements as the layer's own code."""

import math

import attrs
import numpy as np

import tapeloom as tl
from tapeloom.extend import Passes
from tapeloom_plugins.backends.numba.blocks.formulas import Row, compiled
from tapeloom_plugins.backends.numba.blocks.programs import in_turn
from tapeloom_plugins.backends.numba.blocks.rows import each_element
from tapeloom_plugins.backends.numba.kernels.base import Kernel
from tapeloom_plugins.layers.basic import dropout

_ONE = 0x3F800000  # Added to an integer, these bits make it a float that compares as it does.


def _dropped(rate: float, bits: Row, x: Row, y: Row) -> None:
    """NumPy's uniform float32 is the top 24 of 32 random bits, over 2²⁴."""
    least = np.uint32(math.ceil(float(np.float32(rate)) * 2**24) + _ONE).view(np.float32)
    is_kept = bits[0].with_bits("lshr", 8).with_bits("add", _ONE) >= least
    y[0] = x[0] * np.where(is_kept, 1 / (1 - rate), 0.0)


@attrs.frozen(eq=False)
class Dropout(Kernel[dropout.Dropout]):
    """Dropout from the generator's raw bits, which come at half the price of floats."""

    backward_reads = ()

    def accepts(self, site: tl.Site) -> bool:
        return self.original.shared_axes == ()

    def scratch(self, site: tl.Site) -> dict[str, tl.Scratch]:
        return {"bits": tl.Scratch((site.outputs[0].size,), dtype="uint32")}

    def prepare(self, call: tl.Call) -> Passes:
        bits, code = call.scratch["bits"], compiled(_dropped, self.original.rate)

        def draw() -> None:
            source = call.random.bit_generator
            if len(bits) % 2 or source.state["has_uint32"]:  # Half of a draw is kept for the next.
                bits[...] = call.random.integers(2**32, size=len(bits), dtype=np.uint32)
            else:
                bits[...] = source.random_raw(len(bits) // 2).view(np.uint32)

        forward = each_element(code, bits, call.input, call.output, threads=self.threads)
        if call.input_gradient is None:
            return in_turn([draw, forward]), in_turn([])
        arrays = bits, call.output_gradient, call.input_gradient
        return in_turn([draw, forward]), each_element(code, *arrays, threads=self.threads)
