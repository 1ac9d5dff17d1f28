"""Choosing the kernel of forward-only code: the sweep for a cell, and otherwise fused loops."""

import tapeloom as tl
from tapeloom_plugins.backends.numba.backend import NO_KERNEL
from tapeloom_plugins.backends.numba.compiler.lines import UncompilableError
from tapeloom_plugins.backends.numba.kernels.base import compiles, is_single, named_after
from tapeloom_plugins.backends.numba.kernels.cells import compile_cell
from tapeloom_plugins.backends.numba.kernels.fused_rows import FusedRoutine
from tapeloom_plugins.backends.numba.kernels.recurrent import Recurrent
from tapeloom_plugins.formulas.expressions import in_order
from tapeloom_plugins.formulas.sites import formula_for, with_routine


def kernel_for(site: tl.Site, threads: int) -> tl.Layer | None:
    """Return the kernel of a forward-only layer, loss or cell, or None to run it on NumPy."""
    layer = site.node.layer
    if not is_single(site):
        return None
    try:
        if (formula := formula_for(site)) is None:
            raise UncompilableError("its forward pass cannot be traced, or must run as written")
        activations = (n for n in in_order(formula.outputs.values()) if n.operation == "activate")
        if not all(compiles(node.setting.activation) for node in activations):
            raise UncompilableError("its activation cannot be compiled")
        if not isinstance(layer, tl.Cell):
            return with_routine(site, formula, FusedRoutine.of(formula, threads))
        if not _runs_on_our_driver(layer):
            raise UncompilableError("it has a driver of its own")
        return named_after(Recurrent, layer)(layer, threads, compile_cell(layer, site, formula))
    except UncompilableError as reason:
        site.memo[NO_KERNEL] = str(reason)
        return None


def _runs_on_our_driver(cell: tl.Cell) -> bool:
    return cell.driver == tl.Cell.driver and type(cell).prepare is tl.Cell.prepare
