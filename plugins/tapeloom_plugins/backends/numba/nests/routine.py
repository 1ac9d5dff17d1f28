"""A formula's two passes as nests of loops."""

import functools
from collections.abc import Collection, Mapping
from typing import cast

import attrs
import numpy as np

import tapeloom as tl
from tapeloom.extend import Passes, sizes
from tapeloom_plugins.backends.numba.blocks.programs import Work, in_turn
from tapeloom_plugins.backends.numba.compiler.lines import UncompilableError
from tapeloom_plugins.backends.numba.nests.arranging import arrangement
from tapeloom_plugins.backends.numba.nests.passes import CompiledPasses, compiled_passes, one_row
from tapeloom_plugins.backends.numba.nests.rows import RowFunction
from tapeloom_plugins.formulas import array_calls, operations, scans
from tapeloom_plugins.formulas.expressions import (
    DType,
    Expression,
    held_as,
    leaf,
    traced_as,
)
from tapeloom_plugins.formulas.formula import Formula, gradient_name
from tapeloom_plugins.formulas.operations import elementwise
from tapeloom_plugins.formulas.reusing import BATCH, TIME, needs_chunks
from tapeloom_plugins.formulas.specialising import assumed_equal, specialise


@functools.lru_cache(16)
def _at(formula: Formula, time: int, *, in_chunks: bool = False) -> Formula:
    try:
        outputs = specialise(formula.outputs, {BATCH: BATCH, TIME: time})
    except (ValueError, IndexError) as error:
        raise UncompilableError(f"it fails at this length: {error}") from error
    return attrs.evolve(formula, outputs=scans.in_chunks(outputs) if in_chunks else outputs)


@functools.lru_cache(256)
def _assumptions(formula: Formula) -> set[tuple[int, int]]:
    return assumed_equal(list(formula.outputs.values()))


@attrs.frozen
class NestRoutine:
    """Compiled passes for so many `rows`, at these sizes of the formula's free `axes`."""

    code: CompiledPasses
    rows: int
    axes: Mapping[sizes.Size, int]
    threads: int

    @classmethod
    def of(
        cls,
        formula: Formula,
        precision: DType,
        axes: Mapping[sizes.Size, int],
        threads: int,
        *,
        by_rows: bool,
        is_loss: bool = False,
    ) -> "NestRoutine":
        """Compile a formula, either for each row of `BATCH` or as a whole."""
        if any(sizes.evaluate(a - b, axes) for a, b in _assumptions(formula)):
            formula = _at(formula, axes.get(TIME, 1))
        if any(sizes.evaluate(a - b, axes) for a, b in _assumptions(formula)):
            raise UncompilableError("its shapes do not agree at this size of batch")
        rows = axes.get(BATCH, 1) if by_rows else 1
        if (row := one_row(formula, BATCH if rows > 1 else None)) is None:
            raise UncompilableError("its rows meet")
        lanes, repeats, together = arrangement(row, rows, precision, axes)
        at_once = lanes if (repeats or is_loss) and not together else rows
        if needs_chunks(formula, {**axes, BATCH: at_once} if by_rows else axes):
            formula, repeats = _at(formula, axes.get(TIME, 1), in_chunks=True), False
        row = one_row(formula, BATCH if rows > 1 else None, together=together)
        assert row is not None
        code = compiled_passes(row, precision, lanes, repeats=repeats or is_loss, is_loss=is_loss)
        return cls(code, rows, axes, threads)

    def _request(self, x: Expression, rows: int = 1) -> tl.Scratch:
        """Ask for so many rows of a value, which may itself be that of several."""
        axes = {**self.axes, BATCH: 1} if self.code.row.batch else self.axes
        shape = [sizes.evaluate(size, axes) for size in x.shape]
        return tl.Scratch((rows, *shape), dtype=held_as(x.dtype, self.code.precision))

    def scratch(self) -> dict[str, tl.Scratch]:
        code, padded = self.code, -(-self.rows // self.code.lanes) * self.code.lanes
        requests = {name: self._request(x, padded) for name, x in code.saved.items()}
        requests |= {
            name: tl.Scratch(
                tuple(sizes.evaluate(size, self.axes) for size in x.shape),
                dtype=held_as(x.dtype, code.precision),
            )
            for name, x in code.row.draws.items()
        }
        for name in code.unscaled:
            rows = self.rows if name in code.row.by_row else 1
            requests[f"unscaled {name}"] = self._request(code.row.formula.leaves[name], rows)
        for phase, function in (("forward", code.forward), ("backward", code.backward)):
            if function:
                shape = function.work_shape(self.rows, self.threads, self.axes)
                requests[f"{phase} work"] = tl.Scratch(shape, phase, "uint8")  # type: ignore[arg-type]
        return requests

    def prepare(self, call: tl.Call, arrays: Mapping[str, tl.Array]) -> Passes:
        code, arrays = self.code, {**call.scratch, **arrays}
        before, after = (
            list[Work](),
            list[Work](functools.partial(arrays[k].fill, 0) for k in code.unused),
        )
        for name, x in code.row.draws.items():
            drawn = attrs.evolve(x, shape=arrays[name].shape)
            before += array_calls.calls(drawn, np, [], arrays[name], call)
        for name in _scattered(arrays, code.row.formula):
            given, arrays[name] = arrays[name], np.empty(arrays[name].shape, arrays[name].dtype)
            if name in code.row.formula.leaves:
                before.append(array_calls.copying(given, arrays[name]))
            else:
                after.append(array_calls.copying(arrays[name], given))
        scaling = []
        for name in code.unscaled:
            own = {"x": arrays[f"unscaled {name}"], "y": arrays[gradient_name(name)]}
            own["factor"] = arrays[gradient_name(*code.row.formula.differentiated)]
            scale = _scaling(code.precision, own["x"].dtype, own["factor"].dtype)
            scaling.append(scale.bind(own, 1, axes={BATCH: own["x"].size}))
            arrays[gradient_name(name)] = own["x"]
        forward, *backward = (
            function.bind(arrays, self.rows, self.threads, self.axes, arrays[f"{phase} work"])
            for phase, function in (("forward", code.forward), ("backward", code.backward))
            if function
        )
        return in_turn([*before, forward]), in_turn([*backward, *scaling, *after])


@functools.cache
def _scaling(precision: DType, of_x: DType, of_factor: DType) -> RowFunction:
    x = leaf("x", (cast(int, BATCH),), traced_as(of_x, precision))
    factor = leaf("factor", (), traced_as(of_factor, precision))
    y = elementwise("chain", x, operations.cast(factor, x.dtype))
    return RowFunction({"y": y}, (), precision, 1)


def _scattered(arrays: Mapping[str, tl.Array], formula: Formula) -> Collection[str]:
    """Return the arrays that are not contiguous: parameters that are used transposed."""
    names = [*formula.leaves, *map(gradient_name, formula.wanted)]
    return [name for name in names if not arrays[name].flags.c_contiguous]
