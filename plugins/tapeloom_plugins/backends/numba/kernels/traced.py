"""Choosing the kernel of forward-only code: the sweep for a cell, and otherwise fused loops."""

import contextlib

import tapeloom as tl
from tapeloom_plugins.backends.numba.backend import NO_KERNEL
from tapeloom_plugins.backends.numba.compiler.lines import UncompilableError
from tapeloom_plugins.backends.numba.kernels.base import check_instructions, is_single
from tapeloom_plugins.backends.numba.kernels.cells import compile_cell
from tapeloom_plugins.backends.numba.kernels.fused_rows import FusedRoutine
from tapeloom_plugins.backends.numba.kernels.nested import as_a_whole, sweep_by_rows
from tapeloom_plugins.backends.numba.kernels.recurrent import Recurrent
from tapeloom_plugins.backends.numba.kernels.walking import WalkRoutine
from tapeloom_plugins.formulas.calls import precision_of
from tapeloom_plugins.formulas.contracts import Recurring
from tapeloom_plugins.formulas.derived import derived, running
from tapeloom_plugins.formulas.formula import Formula
from tapeloom_plugins.formulas.joining import Region
from tapeloom_plugins.formulas.replacing import named_after
from tapeloom_plugins.formulas.routines import Routine
from tapeloom_plugins.formulas.sites import for_every_length, formula_for, on_arrays

_WIDEST_IN_LANES = 16  # Units. A wider cell fills the vectors with its own.


def kernel_for(site: tl.Site, threads: int) -> tl.Layer | None:
    """Return the kernel of a forward-only layer, loss, cell or scan, or None to run it on NumPy."""
    layer = site.node.layer
    if not all(spec.size for spec in (*site.inputs, *site.outputs) if spec):
        return None
    try:
        if isinstance(layer, tl.Cell):
            return _cell_kernel(layer, site, threads)
        if isinstance(layer, Recurring):
            routine = sweep_by_rows(site, threads)
            return running(layer, routine or as_a_whole(_formula(site), precision_of(site)))
        if not is_single(site):
            return derived(layer, _formula(site), as_a_whole(_formula(site), precision_of(site)))
        check_instructions((formula := _formula(site)).outputs.values())
        shared = [f"parameter {role}" for role in site.parameters]
        return derived(layer, formula, FusedRoutine.of(formula, shared, threads))
    except UncompilableError as reason:
        site.memo[NO_KERNEL] = str(reason)
        return None


def _formula(site: tl.Site) -> Formula:
    if (formula := formula_for(site)) is None:
        raise UncompilableError("its forward pass cannot be traced, or must run as written")
    return formula


def _cell_kernel(cell: tl.Cell, site: tl.Site, threads: int) -> tl.Layer:
    """A wide cell in float32 has its units in the lanes, and any other runs as a scan does."""
    if not _runs_on_our_driver(cell):
        raise UncompilableError("it has a driver of its own")
    is_plain = not (cell.vanishing_threshold or (cell.noise and site.training))
    wide = None
    if not is_plain or cell.units > _WIDEST_IN_LANES:
        wide = for_every_length(_with_units_in_lanes, site, threads)
    if isinstance(wide, tl.Layer):
        return wide
    if is_plain and (routine := sweep_by_rows(site, threads)):
        return running(cell, routine)
    _formula(site)
    raise wide or UncompilableError("its step mixes the rows, or depends on their number")


def _with_units_in_lanes(site: tl.Site, threads: int) -> tl.Layer | UncompilableError:
    cell = site.node.layer
    assert isinstance(cell, tl.Cell)
    try:
        if not is_single(site):
            raise UncompilableError("noise and vanishing_threshold are compiled only in float32")
        check_instructions((formula := _formula(site)).outputs.values())
        return named_after(Recurrent, cell)(cell, threads, compile_cell(cell, site, formula))
    except UncompilableError as reason:
        return reason.with_traceback(None)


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


def _runs_on_our_driver(cell: tl.Cell) -> bool:
    return cell.driver == tl.Cell.driver and type(cell).prepare is tl.Cell.prepare
