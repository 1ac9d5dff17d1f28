"""The kernels that are nests of loops: for recurrences, and for any formula as a whole."""

import contextlib
import functools

import attrs

import tapeloom as tl
from tapeloom_plugins.backends.numba.nests.routine import (
    NestRoutine,
    compiled_passes,
    lanes_for,
    one_row,
)
from tapeloom_plugins.formulas.calls import precision_of
from tapeloom_plugins.formulas.expressions import DType
from tapeloom_plugins.formulas.formula import Formula
from tapeloom_plugins.formulas.recording import TraceError
from tapeloom_plugins.formulas.reusing import BATCH, TIME, free_formula_of, needs_chunks
from tapeloom_plugins.formulas.scans import in_chunks
from tapeloom_plugins.formulas.specialising import specialise


def sweep_by_rows(site: tl.Site, threads: int) -> NestRoutine | None:
    """Return the routine of a cell or a scan, if its rows stay apart. It serves any length."""
    axes, row = dict(zip((BATCH, TIME), site.inputs[0].shape, strict=False)), None
    with contextlib.suppress(TraceError):
        formula = free_formula_of(site)
        if needs_chunks(formula, axes):
            formula = _in_chunks(formula, axes[TIME])
        row = one_row(formula, BATCH)
    if row is None:
        return None
    precision = precision_of(site)
    code = compiled_passes(row, precision, lanes_for(row, axes[BATCH], precision, axes))
    return NestRoutine(code, axes[BATCH], axes, threads)


@functools.lru_cache(16)
def _in_chunks(formula: Formula, time: int) -> Formula:
    outputs = specialise(formula.outputs, {BATCH: BATCH, TIME: time})  # type: ignore[dict-item]
    return attrs.evolve(formula, outputs=in_chunks(outputs))


def as_a_whole(formula: Formula, precision: DType) -> NestRoutine:
    """Return the routine of any formula at fixed sizes, on one thread."""
    row = one_row(formula, None)
    assert row is not None
    return NestRoutine(compiled_passes(row, precision, 1), 1, {}, 1)
