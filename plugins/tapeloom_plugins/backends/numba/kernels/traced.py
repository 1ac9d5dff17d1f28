"""Choosing the kernel of forward-only code: the sweep for a cell, and otherwise fused loops."""

import contextlib

import tapeloom as tl
from tapeloom_plugins.backends.numba.backend import NO_KERNEL
from tapeloom_plugins.backends.numba.compiler.lines import UncompilableError
from tapeloom_plugins.backends.numba.kernels.base import check_instructions, is_single
from tapeloom_plugins.backends.numba.kernels.cells import compile_cell
from tapeloom_plugins.backends.numba.kernels.fused_rows import FusedRoutine
from tapeloom_plugins.backends.numba.kernels.recurrent import Recurrent
from tapeloom_plugins.backends.numba.kernels.walking import WalkRoutine
from tapeloom_plugins.formulas.contracts import Recurring, runs_on_our_driver
from tapeloom_plugins.formulas.derived import derived
from tapeloom_plugins.formulas.joining import Region
from tapeloom_plugins.formulas.replacing import named_after
from tapeloom_plugins.formulas.routines import Routine
from tapeloom_plugins.formulas.sites import formula_for, on_arrays


def kernel_for(site: tl.Site, threads: int) -> tl.Layer | None:
    """Return the kernel of a forward-only layer, loss or cell, or None if it has none."""
    layer = site.node.layer
    if not is_single(site) or isinstance(layer, Recurring):
        return None
    try:
        if (formula := formula_for(site)) is None:
            raise UncompilableError("its forward pass cannot be traced, or must run as written")
        check_instructions(formula.outputs.values())
        if not isinstance(layer, tl.Cell):
            shared = [f"parameter {role}" for role in site.parameters]
            return derived(layer, formula, FusedRoutine.of(formula, shared, threads))
        if not runs_on_our_driver(layer):
            raise UncompilableError("it has a driver of its own")
        return named_after(Recurrent, layer)(layer, threads, compile_cell(layer, site, formula))
    except UncompilableError as reason:
        site.memo[NO_KERNEL] = str(reason)
        return None


def routine_for(region: Region, threads: int) -> Routine | None:
    """Return the routine of neighbouring sites, or None to leave each to its own kernel."""
    formula, ndim = region.formula, region.sites[-1].outputs[0].ndim
    if not all(map(is_single, region.sites)):
        return on_arrays(region)
    with contextlib.suppress(UncompilableError):
        return WalkRoutine(formula, threads)
    with contextlib.suppress(UncompilableError):
        check_instructions(formula.outputs.values())
        shared = [name for name, leaf in formula.leaves.items() if leaf.ndim < ndim]
        # With only the batch for rows, the code would grow with the length or the channels.
        return FusedRoutine.of(formula, shared, threads, least=2)
    return on_arrays(region) if region.may_overflow else None
