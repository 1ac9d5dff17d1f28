"""The binding: a graph at one set of shapes, as lists of forward and backward calls."""

import contextvars
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeAlias

import attrs
import numpy as np

from tapeloom._base.errors import UsageError
from tapeloom._contracts.backend import Backend
from tapeloom._execution.arena import Block
from tapeloom._execution.flat import NamedArrays
from tapeloom._execution.layout import Layout, Merge, Placement, Slot
from tapeloom._graph.call import Array, Call, Context
from tapeloom._graph.empty import prepare

_Step: TypeAlias = tuple[Call | None, Callable[[], Any]]
"""Work to do, with the call of the node that it belongs to, if there is one."""

_overflow_raises = contextvars.Context()  # Cheaper than `np.errstate`, and safe from Ctrl-C.
_overflow_raises.run(np.seterr, all="ignore", over="raise")


@attrs.frozen
class Buffers:
    """The arrays of a pass that lie outside the arena, each by the name of a parameter.

    Attributes:
        parameters: The model's own, which a pass only reads.
        gradients: Those that a backward pass fills.
        statistics: New values of statistics such as running means, which a forward pass fills.
    """

    parameters: NamedArrays
    gradients: NamedArrays
    statistics: NamedArrays

    @classmethod
    def of(
        cls, parameters: NamedArrays, trained: Iterable[str] = (), statistics: Iterable[str] = ()
    ) -> "Buffers":
        """Return buffers for the gradients of `trained` and the new values of `statistics`."""
        return cls(parameters, parameters.zeros_for(trained), parameters.zeros_for(statistics))


class Binding:
    """A graph that is ready to run at one set of input shapes.

    Its arrays lie in an arena that other bindings share, so they last only until the next pass.
    """

    def __init__(
        self,
        layout: Layout,
        arena: Array,
        buffers: Buffers,
        context: Context,
        backend: Backend,
        inputs: Sequence[str],
        outputs: Sequence[str],
    ) -> None:
        self._layout, self._arena, self._buffers = layout, arena, buffers
        self._context, self._backend = context, backend
        self._constants: dict[str, Array] = {}

        shapes = {
            placement.site.node.state_key(role): spec.shape
            for placement in layout.placements
            for role, spec in placement.site.state.items()
        }
        dtype = buffers.parameters.flat.dtype
        self.state = NamedArrays(shapes, dtype, backend)
        self.next_state = NamedArrays(shapes, dtype, backend)
        self.inputs = [
            (position, self._array(layout.values[name]))
            for position, name in enumerate(inputs)
            if name in layout.values and isinstance(layout.values[name].home, Block)
        ]
        self.integer_inputs = [
            (position, inputs[position], np.iinfo(buffer.dtype))
            for position, buffer in self.inputs
            if buffer.dtype.kind in "iu"
        ]
        self.outputs = [self._array(layout.values[name]) for name in outputs]
        self.seeds = {position: self._array(slot) for position, slot in layout.seeds.items()}
        self.input_gradients = {k: self._array(slot) for k, slot in layout.input_gradients.items()}

        self.calls: list[Call] = []
        self.forward_steps: list[tuple[Call, Callable[[], object]]] = []
        backward, updated = dict[Placement, _Step](), set[str]()
        for placement in layout.placements:
            self.calls.append(call := self._call(placement))
            for role, update in call.updates.items():
                if (name := call.site.node.parameters[role].name) in updated:
                    # A statistic that several nodes share goes on from where the last left it.
                    latest = call.parameters[role] = backend.xp.zeros_like(update)
                    copy = functools.partial(backend.xp.copyto, latest, update)
                    self.forward_steps.append((call, copy))
                updated.add(name)
            passes = prepare(call)
            self.forward_steps.append((call, passes[0]))
            backward[placement] = call, passes[1]
        self.backward_steps: list[_Step] = [
            (None, functools.partial(buffers.gradients[name].fill, 0))
            for name in buffers.gradients
            if name not in layout.totals
        ]
        for work in layout.backward:
            if isinstance(work, Placement):
                self.backward_steps.append(backward[work])
            elif isinstance(work, Merge):
                self.backward_steps += [(None, step) for step in self._merging(work)]
            else:
                self.backward_steps.append((None, functools.partial(self._array(work).fill, 0)))
        self._whole_forward = backend.join([step for _, step in self.forward_steps])
        whole = self._whole_forward
        self._forward = self._joined(self.forward_steps) if whole is None else [(None, whole)]
        self._backward = [step for _, step in self._joined(self.backward_steps)]

    def _joined(self, steps: Sequence[_Step]) -> list[_Step]:
        """Return the steps, with each run of them that the backend can join as one."""
        join, joined = self._backend.join, list[_Step]()
        for joinable, group in itertools.groupby(steps, lambda step: join([step[1]]) is not None):
            run = list(group)
            whole = join([step for _, step in run]) if joinable else None
            joined += run if whole is None else [(None, whole)]
        return joined

    def load(self, arrays: Sequence[Any], *, padded: bool = False) -> None:
        """Copy the caller's arrays in. If `padded`, a float that is too large becomes infinite."""
        for position, name, limits in self.integer_inputs:  # Converting would wrap round.
            array = arrays[position]
            if array.dtype != limits.dtype and array.size:
                low, high = int(array.min()), int(array.max())
                if low < limits.min or high > limits.max:
                    raise UsageError(
                        f"Input {name!r} is {limits.dtype}, which cannot hold "
                        f"{low if low < limits.min else high}. Check the data, or widen its dtype."
                    )
        upload = self._backend.upload if padded else self.upload
        for position, buffer in self.inputs:
            upload(buffer, arrays[position])

    def upload(self, buffer: Array, array: Array) -> None:
        """Copy one input in, unless it has a float that is too large for the buffer."""
        try:
            _overflow_raises.copy().run(self._backend.upload, buffer, array)
        except FloatingPointError:
            largest = np.abs(array[np.isfinite(array)]).max()
            raise UsageError(
                f"An input of shape {array.shape} is {buffer.dtype}, which cannot hold {largest}. "
                "Check the data, or make the model's dtype float64."
            ) from None

    def forward(self) -> None:
        """Compute `outputs` and `next_state`. The caller has entered `Backend.running`."""
        for call, step in self._forward:
            try:
                step()
            except UsageError as error:
                assert call is not None  # Joined steps raise nothing.
                raise UsageError(f"{call.site.node} {error}") from None

    def run(self) -> None:
        """Do the forward pass, entering `Backend.running` if it needs that."""
        if self._whole_forward is not None:
            self._whole_forward()
        else:
            with self._backend.running():
                self.forward()

    def backward(self) -> None:
        """Compute the gradients from `seeds`. This uses up the forward pass."""
        for step in self._backward:
            step()

    def _array(self, slot: Slot) -> Array:
        spec = slot.spec
        if isinstance(slot.home, Block):
            start = slot.home.offset
            return self._arena[start : start + slot.home.size].view(spec.dtype).reshape(spec.shape)
        table, name = slot.home
        if table != "constants":
            arrays: NamedArrays = getattr(self._buffers, table)
            return arrays[name].reshape(spec.shape)
        if name not in self._constants:
            value: Any = self._layout.values[name].spec.value
            self._constants[name] = self._backend.zeros(spec.size, spec.dtype)
            self._backend.upload(self._constants[name], value.reshape(-1))
        return self._constants[name].reshape(spec.shape)

    def _call(self, placement: Placement) -> Call:
        site, node, values = placement.site, placement.site.node, self._layout.values
        parameters = {role: self._array(values[use.name]) for role, use in node.parameters.items()}
        statistics = self._buffers.statistics if site.updating else {}
        gradients = {at: self._array(slot) for at, slot in placement.input_gradients.items()}
        return Call(
            self._backend.xp,
            site,
            inputs=tuple(self._array(values[name]) if name else None for name in node.inputs),
            outputs=tuple(self._array(values[name]) for name in node.outputs),
            parameters={
                role: array.T if node.parameters[role].transposed else array
                for role, array in parameters.items()
            },
            scratch={name: self._array(slot) for name, slot in placement.scratch.items()},
            state={role: self.state[node.state_key(role)] for role in site.state},
            next_state={role: self.next_state[node.state_key(role)] for role in site.state},
            updates={
                role: statistics[use.name]
                for role, use in node.parameters.items()
                if use.name in statistics
            },
            output_gradients=tuple(map(self._array, placement.output_gradients)),
            input_gradients=tuple(gradients.get(at) for at in range(len(node.inputs))),
            parameter_gradients={
                k: self._array(s) for k, s in placement.parameter_gradients.items()
            },
            context=self._context,
        )

    def _merging(self, merge: Merge) -> Iterator[Callable[[], object]]:
        xp, part, total = self._backend.xp, self._array(merge.part), self._array(merge.total)
        if merge.use.gradient_scale != 1:
            yield functools.partial(xp.multiply, part, merge.use.gradient_scale, out=part)
        source = part.T if merge.use.transposed else part
        if merge.first:
            yield functools.partial(xp.copyto, total, source)
        else:
            yield functools.partial(xp.add, total, source, out=total)
