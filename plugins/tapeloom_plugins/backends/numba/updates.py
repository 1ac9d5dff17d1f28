"""Any optimizer as machine code, from its traced `update`, and the gradient's norm.

What is element-wise runs in one pass that loads each array once and stores it in place. Whatever
that pass needs of another kind, such as a bias correction or a norm, is computed before it.
"""

import copy
import functools
import operator
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple, NoReturn

import attrs
import numpy as np

import tapeloom as tl
from tapeloom.extend import sizes
from tapeloom_plugins.backends.numba.blocks.linking import machine_code
from tapeloom_plugins.backends.numba.blocks.programs import Program, at_once, calling
from tapeloom_plugins.backends.numba.blocks.rows import ELEMENT_COST, spans
from tapeloom_plugins.backends.numba.blocks.target import LANES
from tapeloom_plugins.backends.numba.compiler.lines import UncompilableError
from tapeloom_plugins.backends.numba.nests import elements, loops
from tapeloom_plugins.backends.numba.nests.blocks import WRONG_INDEX, Block, Target
from tapeloom_plugins.backends.numba.nests.indices import ZERO
from tapeloom_plugins.backends.numba.nests.lowering import lower
from tapeloom_plugins.backends.numba.nests.memory import Buffer, Function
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
from tapeloom_plugins.formulas.reusing import BATCH as SIZE
from tapeloom_plugins.formulas.updates import COUNT, RATE, trace_update

_DOUBLE = np.dtype(np.float64)
_NUMBERS = "rate", "count", "factor"
_ARITHMETIC = "add", "subtract", "multiply", "divide", "where"


class Code:
    """Machine code that puts `outputs` in the arrays of the same names, which it may read too.

    Attributes:
        is_elementwise: Whether it can be run on any part of the arrays.
    """

    def __init__(self, outputs: tuple[tuple[str, Expression], ...], precision: DType) -> None:
        self._precision, self._function = precision, Function()
        self._write(lower(dict(outputs)))
        self._slots, self._work_size = list(self._function.slots), self._function.work_size
        if WRONG_INDEX in self._slots:
            raise UncompilableError("an index could be out of range")
        self._address = machine_code(str(self._function.function.module), optimise=True)
        del self._function

    def _buffer(self, name: str, x: Expression) -> Buffer:
        return Buffer(self._function.address(("array", name)), held_as(x.dtype, self._precision))

    def _write(self, outputs: Outputs) -> None:
        function, precision, nodes = self._function, self._precision, in_order(outputs.values())
        shape = outputs["parameter"].shape if "parameter" in outputs else None
        in_pass = {name: x for name, x in outputs.items() if x.shape == shape}
        others = {name: x for name, x in outputs.items() if name not in in_pass}
        ends = {x for x in nodes if x.operation not in operations.ELEMENTWISE or x.shape != shape}
        body = in_order(in_pass.values(), ends)
        read = [*in_pass.values(), *(operand for x in body for operand in x.operands)]
        sources = {x: _source(x, shape) for x in read if x in ends}
        given = {x: self._buffer(x.setting, x) for x in nodes if x.operation == "leaf"}
        self.is_elementwise = not others and not any(
            x.shape != () and x not in given for x in in_order(sources.values())
        )

        def copied(x: Expression) -> Target:
            return Target(x, function.allocate(x.size, held_as(x.dtype, precision), 1))

        wanted = [*(x for x in sources.values() if x not in given), *others.values()]
        before = [copied(x) for x in dict.fromkeys(wanted)]
        Block(function, given, precision, 1).write(before)
        ready = given | {target.value: target.buffer for target in before}
        fixed = {x: function.load(ready[s], ZERO) for x, s in sources.items() if s.shape != shape}
        axis = loops.Axis(SIZE, (), lanes=4 * LANES // precision.itemsize)
        for (index,) in loops.rounds(function, axis, []) if in_pass else ():
            values = {x: fixed.get(x) or function.load(ready[s], index) for x, s in sources.items()}
            for x in body:
                operands = [values[operand] for operand in x.operands]
                values[x] = elements.apply(function.builder, x, operands, precision)
            for name, x in in_pass.items():
                function.store(self._buffer(name, x), index, values[x])
        for name, x in others.items():
            Block(function, ready, precision, 1).write([Target(x, self._buffer(name, x))])
        function.builder.ret_void()

    def bind(self, arrays: Mapping[str, tl.Array], size: int) -> Program:
        """Return the call on contiguous arrays, where the parameter has `size` elements."""
        work = np.empty(sizes.evaluate(self._work_size, {SIZE: size}), np.uint8)

        def word(slot: Hashable) -> int:
            if isinstance(slot, sizes.Size):
                return int(sizes.evaluate(slot, {SIZE: size}))
            array = arrays[slot[1]] if isinstance(slot, tuple) else work
            return int(array.__array_interface__["data"][0])

        return calling(self._address, np.array([*map(word, self._slots)], np.int64), arrays, work)


_code = functools.lru_cache(256)(Code)


def _source(x: Expression, shape: tl.Shape | None) -> Expression:
    """Return what the pass loads in place of `x`: one number, or an array of the whole shape."""
    while x.operation in ("broadcast", "reshape") and x.operands[0].size == 1:
        x = x.operands[0]
    return x if x.size == 1 or shape is None else operations.broadcast(x, shape)


class SquareNorm:
    """A function that gives the sum of the squares of what an array then holds.

    Attributes:
        program: Fills `parts`, which add up to that in order.
    """

    def __init__(self, flat: tl.Array, threads: int) -> None:
        x, parts = leaf("flat", (SIZE,)), spans(flat.size, threads, ELEMENT_COST / 4)
        total = operations.reduce("sum", elementwise("multiply", x, x), [0])
        code, self.parts = _code((("sum", total),), flat.dtype), np.zeros(len(parts), flat.dtype)
        self.program = at_once(
            code.bind({"flat": flat[part], "sum": self.parts[at:]}, part.stop - part.start)
            for at, part in enumerate(parts)
        )

    def __call__(self) -> float:
        self.program()
        return float(functools.reduce(operator.add, self.parts.tolist()))


class _Rule(NamedTuple):
    """An update's code, with the optimizer's settings that it reads as `constant N`."""

    code: Code
    constants: dict[str, tl.Array]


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
        memo: dict[Hashable, tuple[str, _Rule | None]],
    ) -> None:
        self.numbers, stages = np.zeros(len(_NUMBERS)), list[Program]()
        self._numbers = memoryview(self.numbers)  # Quicker to write to.
        numbers = {name: self.numbers[at:] for at, name in enumerate(_NUMBERS)}
        for update in updates:
            own = {"parameter": update.parameter, "gradient": update.gradient}
            own |= {f"slot {slot}": array for slot, array in update.state.items()}
            shared = {f"shared {slot}": array for slot, array in update.shared.items()}
            if not all(map(_is_plain, (own | shared).values())):
                raise UncompilableError("its state is not contiguous arrays")
            code, constants = _rule_for(optimizer, update, memo)
            fixed, size = numbers | constants | shared, update.parameter.size
            whole = {name: array for name, array in own.items() if array.size != size}
            flat = {name: array.reshape(-1) for name, array in own.items()}
            parts = (
                code.bind(
                    fixed | {k: a[part] for k, a in flat.items()} | whole,
                    len(flat["gradient"][part]),
                )
                for part in (spans(size, threads) if code.is_elementwise else [slice(None)])
            )
            stages += at_once(parts).stages
        self.program = Program(stages)

    def __call__(self, lr: float, count: int, factor: float) -> None:
        numbers = self._numbers
        numbers[0], numbers[1], numbers[2] = lr, count, factor
        self.program()


def _is_plain(array: object) -> bool:
    return type(array) is np.ndarray and array.flags.c_contiguous and array.flags.writeable


def _rule_for(
    optimizer: tl.Optimizer, update: tl.Update, memo: dict[Hashable, tuple[str, _Rule | None]]
) -> _Rule:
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
    outputs, constants = _with_settings_given(_in_float64(outputs), parameter.dtype)
    gradient, factor = leaf("gradient", parameter.shape), cast(leaf("factor", (), _DOUBLE), FLOAT)
    outputs = substitute(outputs, {gradient: elementwise("multiply", gradient, factor)})
    return _Rule(_code(tuple(outputs.items()), parameter.dtype), constants)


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
