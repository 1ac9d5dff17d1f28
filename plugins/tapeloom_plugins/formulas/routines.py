"""Routines: a formula and its derivative as lists of calls on buffers that are reused."""

import collections
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, Protocol, TypeAlias

import attrs
from numpy.typing import DTypeLike

import tapeloom as tl
from tapeloom.extend import Passes
from tapeloom_plugins.formulas import array_calls, operations, scans
from tapeloom_plugins.formulas.array_calls import Work
from tapeloom_plugins.formulas.derivatives import gradients
from tapeloom_plugins.formulas.expressions import Expression, held_as, in_order, leaf
from tapeloom_plugins.formulas.formula import Formula, gradient_name

Lifetime: TypeAlias = Literal["saved", "forward", "backward"]
_ALIGNMENT = 64


class Routine(Protocol):
    """A way to run a formula forward and backward. A backend may have one of its own."""

    def scratch(self) -> dict[str, tl.Scratch]:
        """Ask for working memory."""

    def prepare(self, call: tl.Call, arrays: Mapping[str, tl.Array]) -> Passes:
        """Return the two passes. `arrays` has the leaves, the outputs and their gradients."""


def in_turn(steps: Sequence[Work]) -> Work:
    """Return one call that makes all of `steps`."""

    def run() -> None:
        for step in steps:
            step()

    return run


def backward_of(formula: Formula) -> dict[str, Expression]:
    """Return the gradients that a formula's leaves need, by the names of their arrays."""
    seeds = [
        (output, leaf(gradient_name(name), output.shape, output.dtype))
        for name, output in formula.outputs.items()
        if name in formula.differentiated
    ]
    used = [name for name in formula.wanted if name in formula.leaves]
    found = gradients(seeds, [formula.leaves[name] for name in used], finite=formula.finite)
    named = dict(zip(used, found, strict=True))
    return {gradient_name(name): named.get(name) or operations.zeros(()) for name in formula.wanted}


@attrs.frozen
class _Place:
    """Where a computed value lies: so many bytes into the memory of one lifetime."""

    lifetime: Lifetime
    offset: int
    size: int


@attrs.frozen
class Prepared:
    """A routine's calls, and the array that holds each of its results."""

    forward: list[Work]
    backward: list[Work]
    results: dict[str, tl.Array]


class ArrayRoutine:
    """A formula as calls to an array module.

    Args:
        formula: What to compute.
        precision: The dtype of floats.
        name: A prefix for the names of its scratch buffers.
        backward: The results of the backward pass, if not those of `backward_of`.
    """

    def __init__(
        self,
        formula: Formula,
        precision: DTypeLike,
        name: str = "derived",
        backward: Mapping[str, Expression] | None = None,
    ) -> None:
        self._precision, self._name = precision, name
        self.forward, self.backward = (
            formula.outputs,
            backward_of(formula) if backward is None else backward,
        )
        nodes = in_order(self.forward.values())
        draws = sorted((n for n in nodes if n.operation == "random"), key=lambda n: n.setting.order)
        self._results = scans.results_in([*self.forward.values(), *self.backward.values()])
        forward = scans.with_results([*draws, *self.forward.values()], self._results)
        self._nodes = {
            "forward": forward,
            "backward": scans.with_results(self.backward.values(), self._results, set(forward)),
        }
        self._owners: dict[Expression, Expression] = {}  # What a view shares its memory with.
        contiguous: dict[Expression, bool] = {}
        for node in (*forward, *self._nodes["backward"]):
            is_view = _is_view(node, contiguous)
            self._owners[node] = self._owners[node.operands[0]] if is_view else node
            contiguous[node] = not is_view or (contiguous[node.operands[0]] and keeps_order(node))
        needed = [operand for node in self._nodes["backward"] for operand in node.operands]
        self._needed = {self._owners[node] for node in (*needed, *self.backward.values())}
        self._places: dict[Expression, _Place] = {}
        self._direct: dict[Expression, str] = {}  # Computed straight into a result's array.
        self.sizes: dict[Lifetime, int] = {"saved": 0, "forward": 0, "backward": 0}
        self._place("forward", self.forward)
        self._place("backward", self.backward)

    def reads_in_backward(self, name: str) -> bool:
        """Whether the backward pass reads the leaf `name`."""
        return any(node.operation == "leaf" and node.setting == name for node in self._needed)

    def _is_computed(self, node: Expression) -> bool:
        return self._owners[node] is node and node.operation not in ("leaf", "constant")

    def _place(self, phase: Lifetime, results: Mapping[str, Expression]) -> None:
        """Give each computed value of a pass its memory, which a later one takes over."""
        nodes = [node for node in self._nodes[phase] if self._is_computed(node)]
        last_reader = {self._owners[operand]: node for node in nodes for operand in _read_by(node)}
        computed = set(nodes)
        saved = self._needed if phase == "forward" else set()
        for name, result in results.items():
            last_reader.pop(self._owners[result], None)
            whole = result.operands[0] if result.operation == "reshape" else result
            if whole in computed and whole not in saved:
                self._direct.setdefault(whole, name)
        free = collections.defaultdict[int, list[_Place]](list)

        def release(values: Iterable[Expression]) -> None:
            for value in values:
                if value in self._places and self._places[value].lifetime == phase:
                    free[self._places[value].size].append(self._places[value])

        for node in nodes:
            owners = [self._owners[operand] for operand in _read_by(node)]
            ending = [owner for owner in dict.fromkeys(owners) if last_reader.get(owner) is node]
            in_place = [owner for owner in ending if self._may_overwrite(node, owner)]
            release(in_place)
            size = node.size * held_as(node.dtype, self._precision).itemsize
            if node not in self._direct:
                lifetime: Lifetime = "saved" if node in saved else phase
                if lifetime == phase and free[size]:
                    self._places[node] = free[size].pop()
                else:
                    self._places[node] = _Place(lifetime, self.sizes[lifetime], size)
                    self.sizes[lifetime] += -(-size // _ALIGNMENT) * _ALIGNMENT
            release(owner for owner in ending if owner not in in_place)

    def _may_overwrite(self, node: Expression, value: Expression) -> bool:
        readers = [operand for operand in node.operands if self._owners[operand] is value]
        alike = (value.shape, value.dtype) == (node.shape, node.dtype)
        is_single_pass = node.operation in operations.ELEMENTWISE and node.operation != "chain"
        return is_single_pass and alike and set(readers) == {value}

    def scratch(self) -> dict[str, tl.Scratch]:
        return {
            f"{self._name} {lifetime}": tl.Scratch((size,), lifetime, "uint8")
            for lifetime, size in self.sizes.items()
        }

    def prepare(self, call: tl.Call, arrays: Mapping[str, tl.Array]) -> Passes:
        prepared = self.bind(call.xp, call.scratch, arrays, call)
        return in_turn(prepared.forward), in_turn(prepared.backward)

    def bind(
        self,
        xp: Any,
        scratch: Mapping[str, tl.Array],
        arrays: Mapping[str, tl.Array],
        call: tl.Call | None = None,
    ) -> Prepared:
        """Return the calls on these arrays. A result that has no array in `arrays` is given one."""
        values: dict[Expression, tl.Array] = {}
        prepared = Prepared([], [], {})
        for phase, results, steps in (
            ("forward", self.forward, prepared.forward),
            ("backward", self.backward, prepared.backward),
        ):
            for node in self._nodes[phase]:
                operands = [values[operand] for operand in node.operands]
                dtype = held_as(node.dtype, self._precision)
                if node.operation == "leaf":
                    values[node] = arrays[node.setting]
                elif node.operation == "constant":
                    values[node] = xp.asarray(node.value.astype(dtype))
                elif not self._is_computed(node):
                    if node.operation == "reshape" and _needs_copy(node, operands[0]):
                        copy = xp.empty(operands[0].shape, dtype)
                        steps.append(array_calls.copying(operands[0], copy))
                        operands = [copy]
                    values[node] = array_calls.view(node, xp, operands[0])
                else:
                    if node in self._direct:
                        name = self._direct[node]
                        memory = arrays[name] if name in arrays else xp.empty(node.shape, dtype)
                    else:
                        place = self._places[node]
                        memory = scratch[f"{self._name} {place.lifetime}"]
                        memory = memory[place.offset : place.offset + place.size].view(dtype)
                    values[node] = memory.reshape(node.shape)
                    if node.operation not in ("scan", *scans.RESULTS):
                        steps += array_calls.calls(node, xp, operands, values[node], call)
                    elif self._ends_scan(node):
                        steps.append(self._loop(node.operands[0], xp, values))
            for name, result in results.items():
                prepared.results[name] = arrays.get(name, values[result])
                whole = result.operands[0] if result.operation == "reshape" else result
                if name in arrays and self._direct.get(whole) != name:
                    steps.append(array_calls.copying(values[result], arrays[name]))
        return prepared

    def _ends_scan(self, node: Expression) -> bool:
        return node.operation != "scan" and self._results[node.operands[0]][-1] is node

    def _loop(self, node: Expression, xp: Any, values: Mapping[Expression, tl.Array]) -> Work:
        """Return the call that fills all of a scan's results. Its step has buffers of its own."""
        loop, results = node.setting, self._results[node]
        roots = {str(at): root for at, root in enumerate(scans.body_of(node, results))}
        body = ArrayRoutine(Formula(roots), self._precision)

        def buffers(likes: Iterable[Expression]) -> list[tl.Array]:
            return [xp.empty(x.shape, held_as(x.dtype, self._precision)) for x in likes]

        starts, sequences, fixed = ([values[x] for x in part] for part in scans.operands_of(node))
        states, entries, following = map(buffers, (loop.states, loop.entries, loop.following))
        arrays = zip(loop.leaves, (*states, *entries, *fixed), strict=True)
        named = {x.setting: array for x, array in arrays} | dict(
            zip(roots, following, strict=False)
        )
        scratch = {name: xp.empty(each.shape, "uint8") for name, each in body.scratch().items()}
        step = body.bind(xp, scratch, named)
        stacks = [values[x] for x in results if x.operation == "steps"]
        shown = list(zip(stacks, list(step.results.values())[len(states) :], strict=True))
        read, kept = list(zip(entries, sequences, strict=True)), (states, following)
        advance = in_turn([array_calls.copying(new, old) for old, new in zip(*kept, strict=True)])
        compute = in_turn(step.forward)

        def run() -> None:
            for state, start in zip(states, starts, strict=True):
                state[...] = start
            for time in range(loop.length)[:: -1 if loop.reverse else 1]:
                for entry, sequence in read:
                    entry[...] = sequence[time]
                compute()
                for stack, value in shown:
                    stack[time] = value
                advance()

        finals = (x for x in results if x.operation == "final")
        return in_turn([run, *(array_calls.copying(states[x.setting], values[x]) for x in finals)])


def _read_by(node: Expression) -> Sequence[Expression]:
    """A scan runs once all its results have their memory, so they all read its operands."""
    return (node.operands[0] if node.operation in scans.RESULTS else node).operands


def _without_ones(shape: tl.Shape) -> list[int]:
    return [size for size in shape if size != 1]


def _needs_copy(reshape: Expression, array: tl.Array) -> bool:
    """Whether a reshape is no view after all, as with a parameter that is used transposed."""
    return not array.flags.c_contiguous and _without_ones(array.shape) != _without_ones(
        reshape.shape
    )


def _is_view(node: Expression, contiguous: Mapping[Expression, bool]) -> bool:
    if node.operation == "reshape":
        (source,) = node.operands
        return contiguous[source] or _without_ones(source.shape) == _without_ones(node.shape)
    return node.operation in ("slice", "transpose", "broadcast", "windows")


def keeps_order(view: Expression) -> bool:
    """Whether a view of a contiguous array is contiguous."""
    if view.operation == "slice":
        return view.setting.step == 1 and not _without_ones(view.shape[: view.setting.axis])
    return view.operation == "reshape"
