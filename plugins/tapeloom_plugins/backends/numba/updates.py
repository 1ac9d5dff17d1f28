"""Any optimizer as machine code, from its traced `update`, and the gradient's norm."""

import copy
import functools
import operator
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, NoReturn, TypeAlias

import attrs
import numpy as np

import tapeloom as tl
from tapeloom_plugins.backends.numba.blocks.programs import Program, at_once, chained
from tapeloom_plugins.backends.numba.blocks.rows import ELEMENT_COST, spans
from tapeloom_plugins.backends.numba.compiler.lines import UncompilableError
from tapeloom_plugins.backends.numba.in_place import SIZE, Code, code_for
from tapeloom_plugins.backends.numba.kernels.embedding import RowSums
from tapeloom_plugins.formulas import operations
from tapeloom_plugins.formulas.expressions import (
    FLOAT,
    INTEGER,
    DType,
    Expression,
    dependents,
    held_as,
    in_order,
    leaf,
    make,
    substitute,
)
from tapeloom_plugins.formulas.operations import cast, elementwise
from tapeloom_plugins.formulas.recording import Outputs, TraceError
from tapeloom_plugins.formulas.updates import COUNT, RATE, trace_update

_DOUBLE = np.dtype(np.float64)
_NUMBERS = "rate", "count", "factor"
_KEEPING_ZERO = "add", "subtract", "negative", "square", "sqrt", "absolute", "sign"
_ARITHMETIC = "add", "subtract", "multiply", "divide", "where"


class Table:
    """An embedding's gradient, of which only the rows that a batch names are written and read.

    Attributes:
        ids: A copy of the batch's, as their memory may be reused before the update.
        program: Takes the place of the embedding's backward pass.
    """

    def __init__(self, sums: RowSums) -> None:
        self.gradient, self.ids = sums.gradient, np.zeros(sums.ids.size, np.int64)
        self.width, dtype = self.gradient.shape[1], self.gradient.dtype
        copying = code_for((("parameter", leaf("ids", (SIZE,), INTEGER)),), dtype)
        keep = copying.bind({"ids": sums.ids, "parameter": self.ids}, self.ids.size)
        zeroing = code_for((("parameter", operations.zeros((SIZE,), FLOAT)),), dtype)
        clear = zeroing.bind_rows({"parameter": self.gradient}, {}, self.ids, self.width)
        self.program = chained([keep, clear, sums.add])


def _start_in(flat: tl.Array, part: tl.Array) -> int | None:
    """Return the place at which one array starts in another, if it does."""
    start = (part.ctypes.data - flat.ctypes.data) // flat.itemsize
    return start if 0 <= start < flat.size else None


def _outside(flat: tl.Array, tables: Sequence[Table]) -> Iterator[slice]:
    """Yield the parts of an array that lie in none of the tables."""
    found = ((_start_in(flat, table.gradient), table.gradient.size) for table in tables)
    end = 0
    for start, size in sorted((start, size) for start, size in found if start is not None):
        yield slice(end, start)
        end = start + size
    yield slice(end, flat.size)


class SquareNorm:
    """A function that gives the sum of the squares of what an array then holds.

    In `tables` a row counts as often as it is named, which serves to tell whether all is finite.

    Attributes:
        program: Fills `parts`, which add up to that in order.
    """

    def __init__(self, flat: tl.Array, threads: int, tables: Sequence[Table] = ()) -> None:
        x, pieces = leaf("flat", (SIZE,)), [flat[piece] for piece in _outside(flat, tables)]
        total = operations.reduce("sum", elementwise("multiply", x, x), [0])
        cuts = [[a[part] for part in spans(a.size, threads, ELEMENT_COST / 4)] for a in pieces]
        self.parts = np.zeros(sum(map(len, cuts)), flat.dtype)
        code, places = code_for((("sum", total),), flat.dtype), iter(self.parts[:, None])
        programs = [
            at_once(code.bind({"flat": part, "sum": next(places)}, part.size) for part in cut)
            for cut in cuts
        ]
        for table in tables:
            code = code_for((("sum", elementwise("add", leaf("sum", (1,)), total)),), flat.dtype)
            rows = {"flat": table.gradient}
            programs.append(code.bind_rows(rows, {"sum": self.parts}, table.ids, table.width))
        self.program = chained(programs)

    def __call__(self) -> float:
        self.program()
        return float(functools.reduce(operator.add, self.parts.tolist()))


class _Rule(NamedTuple):
    """An update's code.

    Attributes:
        constants: The optimizer's settings, which it reads as `constant N`.
        outputs: What it computes.
        skips: Whether it leaves an element and its state alone if that has a gradient of 0.
    """

    code: Code
    constants: dict[str, tl.Array]
    outputs: Outputs
    skips: bool


_Memo: TypeAlias = dict[Any, tuple[str, _Rule | None]]


class _Bound(NamedTuple):
    """A rule with its arrays: those with an element for each weight, and the rest."""

    rule: _Rule
    flat: dict[str, tl.Array]
    fixed: dict[str, tl.Array]
    reads_gradient: bool


class _Withheld:
    """Stands for the parameter's name and the optimizer's own rate, and fails if it is used."""

    def _refuse(self, *_: object) -> NoReturn:
        raise TypeError("it is withheld")

    __eq__ = __bool__ = __str__ = _refuse


class CompiledUpdate:
    """A function of (rate, update count, gradient factor) that runs an optimizer.

    Attributes:
        program: The update itself, which finds those three in `numbers`.

    Raises:
        TraceError, UncompilableError: If the optimizer has to run as it is written.
    """

    def __init__(
        self,
        optimizer: tl.Optimizer,
        updates: Sequence[tl.Update],
        threads: int,
        memo: _Memo,
    ) -> None:
        self.numbers, self._bound, self._threads = np.zeros(len(_NUMBERS)), list[_Bound](), threads
        self._numbers = quick_view(self.numbers)
        numbers = {name: self.numbers[at:] for at, name in enumerate(_NUMBERS)}
        for update in updates:
            own = {"parameter": update.parameter, "gradient": update.gradient}
            own |= {f"slot {slot}": array for slot, array in update.state.items()}
            own |= {f"shared {slot}": array for slot, array in update.shared.items()}
            if not all(map(_is_plain, own.values())):
                raise UncompilableError("its state is not contiguous arrays")
            rule, size = _rule_for(optimizer, update, memo), update.parameter.size
            flat = {name: array.reshape(-1) for name, array in own.items() if array.size == size}
            fixed = numbers | rule.constants | own
            self._bound.append(_Bound(rule, flat, fixed, rule.code.reads("gradient")))
        self.program = self.by_rows([])

    def can_skip_rows(self, gradient: tl.Array) -> bool:
        """Whether the rows of this table can be left out where their gradient is 0."""
        return all(
            bound.rule.skips or not bound.reads_gradient
            for bound in self._bound
            if _start_in(bound.flat["gradient"], gradient) is not None
        )

    def by_rows(self, tables: Sequence[Table]) -> Program:
        """Return the update, with only the named rows of `tables`."""
        programs = []
        for rule, flat, fixed, reads_gradient in self._bound:
            gradient, sparse = flat["gradient"], tables if reads_gradient else ()
            for piece in _outside(gradient, sparse):
                size = piece.stop - piece.start
                parts = spans(size, self._threads if rule.code.is_elementwise else 1)
                programs.append(
                    at_once(
                        rule.code.bind(
                            fixed | {k: a[piece][part] for k, a in flat.items()},
                            part.stop - part.start,
                        )
                        for part in parts
                    )
                )
            for table in sparse:
                if (start := _start_in(gradient, table.gradient)) is not None:
                    # A row that is named again then has a gradient of 0, and so is left alone.
                    used = "gradient", operations.zeros(rule.outputs["parameter"].shape, FLOAT)
                    code = code_for((*rule.outputs.items(), used), gradient.dtype)
                    rows = {name: array[start:] for name, array in flat.items()}
                    programs.append(code.bind_rows(rows, fixed, table.ids, table.width))
        return chained(programs)

    def __call__(self, lr: float, count: int, factor: float) -> None:
        numbers = self._numbers
        numbers[0], numbers[1], numbers[2] = lr, count, factor
        self.program()


def quick_view(array: tl.Array) -> "memoryview[float]":
    """Return a view of float64 that is several times quicker to index than the array."""
    return array.data.cast("B").cast("d")


def _is_plain(array: object) -> bool:
    return type(array) is np.ndarray and array.flags.c_contiguous and array.flags.writeable


def _rule_for(optimizer: tl.Optimizer, update: tl.Update, memo: _Memo) -> _Rule:
    """Trace once for all parameters of a shape and for every rate, unless the code reads those."""

    def spec(array: tl.Array) -> tl.Spec:
        return tl.Spec((SIZE,) if optimizer.elementwise else array.shape, array.dtype)

    parameter, slots = spec(update.parameter), {k: spec(a) for k, a in update.state.items()}
    shared = {slot: tl.Spec(array.shape, array.dtype) for slot, array in update.shared.items()}

    def traced(optimizer: tl.Optimizer, name: str) -> _Rule:
        outputs = trace_update(optimizer, name, parameter, slots, parameter.dtype, shared)
        return _compile(outputs, parameter)

    key = type(optimizer), repr((parameter, slots, shared))
    settings = repr(attrs.asdict(optimizer, recurse=False) | {"lr": None})
    if key not in memo or memo[key][0] != settings:
        object.__setattr__(general := copy.copy(optimizer), "lr", _Withheld())
        try:
            memo[key] = settings, traced(general, _Withheld())  # type: ignore[arg-type]
        except TraceError:
            memo[key] = settings, None
    return memo[key][1] or traced(optimizer, update.name)


def _compile(outputs: Outputs, parameter: tl.Spec) -> _Rule:
    outputs = {k: x for k, x in outputs.items() if x.setting != k or k == "parameter"}
    if any(x.operation == "matmul" for x in in_order(outputs.values())):
        raise UncompilableError("BLAS is faster at its matrix products")
    skips = _ignores_zero(outputs)
    outputs, constants = _with_settings_given(_in_float64(outputs), parameter.dtype)
    gradient, factor = leaf("gradient", parameter.shape), cast(leaf("factor", (), _DOUBLE), FLOAT)
    outputs = substitute(outputs, {gradient: elementwise("multiply", gradient, factor)})
    code = code_for(tuple(outputs.items()), parameter.dtype)
    return _Rule(code, constants, outputs, skips and code.is_elementwise)


def _ignores_zero(outputs: Outputs) -> bool:
    """Whether each output only has terms added to it that are 0 where the gradient is."""
    zeros, leaves = set[Expression](), dict[Expression, str]()
    for x in in_order(outputs.values()):
        name, are_zero = x.operation, [operand in zeros for operand in x.operands]
        if (
            x.number == 0
            or (name == "leaf" and x.setting == "gradient")
            or (name == "multiply" and any(are_zero))
            or (name == "divide" and are_zero[0])
            or (name in _KEEPING_ZERO and all(are_zero))
        ):
            zeros.add(x)
        elif name == "leaf":
            leaves[x] = x.setting
        elif name in ("add", "subtract") and are_zero[1] and x.operands[0] in leaves:
            leaves[x] = leaves[x.operands[0]]
    return all(leaves.get(x) == name for name, x in outputs.items())


def _in_float64(outputs: Outputs) -> Outputs:
    """Compute what follows from the rate, the count and shared numbers alone as Python would.

    In float32, 1 - βᵗ would lose half of its digits.
    """
    nodes = in_order(outputs.values())
    leaves = {x for x in nodes if x.operation == "leaf"}
    numbers = {x for x in leaves if not x.shape and x.setting.startswith(("shared ", *_NUMBERS))}
    moving = dependents(nodes, lambda x: bool(x.shape) or (x in leaves and x not in numbers))
    wide = {RATE: leaf("rate", (), _DOUBLE), COUNT: cast(leaf("count", (), _DOUBLE), INTEGER)}
    new: dict[Expression, Expression] = {}
    for x in nodes:
        if x in moving:
            new[x] = make(
                x.operation, map(new.__getitem__, x.operands), x.shape, x.dtype, x.setting
            )
            continue
        dtype = _DOUBLE if x.dtype is FLOAT else x.dtype
        if x in leaves:
            wide.setdefault(x, cast(x, dtype))
        elif x.operation == "cast":
            wide[x] = cast(wide[x.operands[0]], dtype)
        else:
            wide[x] = make(x.operation, map(wide.__getitem__, x.operands), (), dtype, x.setting)
        new[x] = x if x.operation == "constant" else cast(wide[x], x.dtype)
    return {name: new[x] for name, x in outputs.items()}


def _with_settings_given(outputs: Outputs, precision: DType) -> tuple[Outputs, dict[str, tl.Array]]:
    """Turn terms and factors into leaves, so that other settings need no other code."""
    constants: dict[str, tl.Array] = {}

    def given(x: Expression) -> Expression:
        if x.operation != "constant" or x.kind != "f":
            return new[x]
        with np.errstate(all="ignore"):
            constants[name := f"constant {len(constants)}"] = x.value.astype(
                held_as(x.dtype, precision)
            )
        return leaf(name, x.shape, x.dtype)

    new: dict[Expression, Expression] = {}
    for x in in_order(outputs.values()):
        free = len(x.operands) if x.operation in _ARITHMETIC else x.operation == "power"
        operands = [given(y) if at < free else new[y] for at, y in enumerate(x.operands)]
        new[x] = make(x.operation, operands, x.shape, x.dtype, x.setting)
    return {name: new[x] for name, x in outputs.items()}, constants
