"""The formula of a stretch, which grows site by site."""

import functools
from collections.abc import Callable, Collection, Mapping

import attrs
import numpy as np

import tapeloom as tl
from tapeloom.extend import Passes, place, sizes
from tapeloom.internal import check_weights
from tapeloom_plugins.backends.numba.backend import NO_KERNEL
from tapeloom_plugins.backends.numba.blocks.programs import Check, Work, in_turn
from tapeloom_plugins.backends.numba.nests.routine import NestRoutine
from tapeloom_plugins.formulas import operations
from tapeloom_plugins.formulas.calls import arrays_of
from tapeloom_plugins.formulas.contracts import (
    Recurring,
    check_lengths,
)
from tapeloom_plugins.formulas.expressions import (
    DType,
    Expression,
    constant,
    in_order,
    leaf,
    make,
    traced_as,
)
from tapeloom_plugins.formulas.formula import Formula
from tapeloom_plugins.formulas.recording import Outputs, TraceError, explaining, record
from tapeloom_plugins.formulas.replacing import Derived, named_after
from tapeloom_plugins.formulas.reusing import BATCH, TIME, remembered
from tapeloom_plugins.formulas.specialising import specialise
from tapeloom_plugins.layers.control.tracing import trace_node

_LARGEST_WEIGHT = 128 * 128  # Beyond it, products that are cut into blocks are faster.
_LARGEST_CONSTANT = 64
_LARGEST_COUNT = 8  # A larger number that equals the length probably is that.
_SLIDING = {"convolve", "spread", "window_argmax"}


@attrs.define
class Stretch:
    """The sites so far, and what they compute.

    Attributes:
        axes: The real size of each free axis.
        shared: The values that are the same for every batch, and so have no free axis.
        needed: The values whose gradients any site wants.
        inputs: The leaves for what it reads from outside, by name.
        specs: The real specs of those, and of what it makes.
        general: The same with free axes.
        checks: What only Python checks, as functions of the inputs' arrays.
    """

    axes: dict[sizes.Size, int]
    precision: DType
    shared: Collection[str]
    needed: Collection[str]
    sites: list[tl.Site] = attrs.Factory(list)
    values: dict[str, Expression] = attrs.Factory(dict)
    inputs: dict[str, Expression] = attrs.Factory(dict)
    specs: dict[str, tl.Spec] = attrs.Factory(dict)
    general: dict[str, tl.Spec] = attrs.Factory(dict)
    next_state: Outputs = attrs.Factory(dict)
    checks: list[tuple[str, Callable[[tl.Array], Check]]] = attrs.Factory(list)
    draws: int = 0

    def reads_from(self, site: tl.Site) -> bool:
        """Whether a site reads something that it makes."""
        return any(name in self.values and name not in self.inputs for name in site.node.reads())

    def _generalised(self, name: str, spec: tl.Spec, *, decides: bool) -> tl.Spec:
        """Free the sizes that are the batch's and time's. At the real sizes any guess is right."""
        if name in self.general:
            return self.general[name]
        if decides and spec.value is not None and spec.dtype.kind == "i":
            free = {size: axis for axis, size in reversed(self.axes.items())}
            value = np.array([free.get(n, n) for n in spec.value.ravel().tolist()], object)
            is_free = sizes.free_axes(value)
            return attrs.evolve(spec, value=value.reshape(spec.shape)) if is_free else spec
        is_timed = spec.size > _LARGEST_CONSTANT and self.axes.get(TIME) in spec.shape[1:2]
        if name in self.shared or (spec.value is not None and not is_timed):
            return spec
        shape: list[sizes.Length] = list(spec.shape)
        for at, axis in enumerate((BATCH, TIME)[: spec.ndim]):
            if shape[at] != self.axes.get(axis, 1):
                break
            shape[at] = axis if axis in self.axes else 1
        return spec.with_shape(*shape)

    def add(self, site: tl.Site) -> bool:
        """Take a site in, if it can be traced at free sizes."""
        node, layer = site.node, site.node.layer
        checks = _checks(site)
        if (site.state and self.next_state) or any(
            k in self.values for k in checks.keys() - self.inputs
        ):
            return False
        real = {k: spec for k, spec in zip(node.inputs, site.inputs, strict=True) if k}
        given = tuple(
            self._generalised(name, real[name], decides=at in layer.value_inputs) if name else None
            for at, name in enumerate(node.inputs)
        )
        is_timed = (
            TIME not in self.axes
            or not is_recurrent(site)
            or TIME in (given[0] or site.inputs[0]).shape
        )
        if not is_timed and self.reads_from(site):  # It would be compiled anew for each length.
            return False
        try:
            outputs = place(node, given, self.precision).outputs
            state = {k: self._generalised("", s, decides=False) for k, s in site.state.items()}
            free = attrs.evolve(site, inputs=given, outputs=outputs, state=state)
            traced = remembered(free, _trace)
        except tl.UsageError as error:
            site.memo[NO_KERNEL] = error.cause if isinstance(error, TraceError) else str(error)
            return False
        unknown = set(sizes.free_axes(n for s in outputs for n in s.shape)) - self.axes.keys()
        loses_rows = BATCH in sizes.free_axes(n for s in given if s for n in s.shape) and not any(
            BATCH in sizes.free_axes(s.shape) for s in outputs
        )
        if (
            unknown
            or (loses_rows and not isinstance(layer, tl.Loss))
            or not _is_light(site, traced)
        ):
            return False
        leaves = {
            f"input {at}": self._read(site, name, real[name], spec)
            for at, (name, spec) in enumerate(zip(node.inputs, given, strict=True))
            if name and spec and at not in (*layer.value_inputs, *layer.shape_inputs)
        }
        for role, use in node.parameters.items():
            spec = site.parameters[role]
            spec = spec.with_shape(*spec.shape[:: -1 if use.transposed else 1])
            x = self._read(site, use.name, spec, spec)
            order = range(x.ndim)[:: -1 if use.transposed else 1]
            leaves[f"parameter {role}"] = operations.transpose(x, order)
        results = self._on(traced, leaves)
        self.values |= {name: results[f"output {at}"] for at, name in enumerate(node.outputs)}
        self.next_state |= {k: x for k, x in results.items() if k.startswith("next state")}
        self.specs |= zip(node.outputs, site.outputs, strict=True)
        self.general |= zip(node.outputs, outputs, strict=True)
        self.checks += checks.items()
        self.sites.append(site)
        return True

    def _read(self, site: tl.Site, name: str, real: tl.Spec, spec: tl.Spec) -> Expression:
        dtype = traced_as(spec.dtype, self.precision)
        if spec.value is not None and not spec.is_free and spec.size <= _LARGEST_CONSTANT:
            if spec.value.tolist() == self.axes.get(TIME, 0) > _LARGEST_COUNT:
                return operations.cast(operations.of_size(TIME), dtype)
            if name not in _checks(site):
                return constant(spec.value, dtype)
        if name not in self.values:
            self.values[name] = self.inputs[name] = leaf(
                f"input {len(self.inputs)}", spec.shape, dtype
            )
            self.specs[name], self.general[name] = real, spec
        is_stopped = name in self.needed and name not in site.wanted
        return (
            operations.elementwise("stop", self.values[name]) if is_stopped else self.values[name]
        )

    def _on(self, traced: Outputs, leaves: Mapping[str, Expression]) -> Outputs:
        """Return a site's formula on the stretch's values, with draws that follow the earlier."""
        nodes = in_order(traced.values())
        given = {
            x: leaves[x.setting] for x in nodes if x.operation == "leaf" and x.setting in leaves
        }
        for x in sorted(
            (x for x in nodes if x.operation == "random"), key=lambda x: x.setting.order
        ):
            self.draws += 1
            given[x] = make(
                "random", (), x.shape, x.dtype, attrs.evolve(x.setting, order=self.draws)
            )
        with explaining(type(self), self.precision):
            return specialise(traced, {axis: axis for axis in self.axes}, given)

    def joined(self, read: Collection[str], threads: int, *, by_rows: bool) -> tl.Site:
        """Return the site that does all the work, and gives what is `read` elsewhere."""
        names = [k for site in self.sites for k in site.node.outputs if k in read]
        outputs = {f"output {at}": self.values[name] for at, name in enumerate(names)}
        wanted = frozenset(k for site in self.sites for k in site.wanted if k in self.inputs)
        formula = Formula(
            outputs | self.next_state,
            tuple(name for name, x in outputs.items() if x.kind == "f"),
            tuple(x.setting for name, x in self.inputs.items() if name in wanted),
        )
        losses = [s.node.outputs[0] for s in self.sites if isinstance(s.node.layer, tl.Loss)]
        is_loss = bool(wanted) and len(names) == 1 and names[0] in losses
        routine = NestRoutine.of(
            formula, self.precision, self.axes, threads, by_rows=by_rows, is_loss=is_loss
        )
        places = {name: at for at, name in enumerate(self.inputs)}
        checks = [(places[name], check) for name, check in self.checks]

        def prepare(call: tl.Call) -> Passes:
            forward, backward = routine.prepare(call, arrays_of(call))
            first: list[Work] = [check(call.inputs[at]) for at, check in checks]
            return in_turn([*first, forward]), backward

        chief = max(self.sites, key=lambda s: (bool(s.state), is_recurrent(s), bool(s.parameters)))
        layer = named_after(Derived, chief.node.layer)(
            chief.node.layer, lambda _: routine.scratch(), prepare
        )
        node = attrs.evolve(
            chief.node, layer=layer, inputs=tuple(places), outputs=tuple(names), parameters={}
        )
        chief.memo.pop(NO_KERNEL, None)
        inputs, results = (tuple(self.specs[name] for name in each) for each in (places, names))
        return attrs.evolve(
            chief, node=node, inputs=inputs, outputs=results, parameters={}, wanted=wanted
        )


def _trace(site: tl.Site) -> Outputs:
    layer = site.node.layer
    method = type(layer).measure if isinstance(layer, tl.Loss) else type(layer).forward
    return record(method, site.dtype, lambda: trace_node(site))


def is_recurrent(site: tl.Site) -> bool:
    """Whether a site is a cell's or a scan's."""
    return isinstance(site.node.layer, tl.Cell | Recurring)


def _checks(site: tl.Site) -> dict[str, Callable[[tl.Array], Check]]:
    layer, pairs = site.node.layer, list(zip(site.node.inputs, site.inputs, strict=True))
    if isinstance(layer, tl.losses.CrossEntropy):
        check = functools.partial(layer.check_ids, classes=site.inputs[0].shape[-1])
        return {str(pairs[1][0]): functools.partial(Check, check, when="failing")}
    if isinstance(layer, tl.Loss):
        weightings = (k for k, spec in pairs[2:] if k and spec.dtype != bool)
        return dict.fromkeys(weightings, functools.partial(Check, check_weights))
    lengths = (pairs[at][0] for at in layer.padding_inputs if at < len(pairs))
    return {
        k: functools.partial(Check, functools.partial(check_lengths, time=site.inputs[0].shape[1]))
        for k in lengths
        if k
    }


def _is_light(site: tl.Site, traced: Outputs) -> bool:
    """Whether nests do a site's work as fast as a kernel of its own, and know all its memory."""
    nodes = in_order(traced.values())
    weights = (x.operands[1].shape[-2:] for x in nodes if x.operation == "matmul")
    is_heavy = any(sizes.free_axes(each) or each[0] * each[1] > _LARGEST_WEIGHT for each in weights)
    return not (is_heavy or any(x.operation in (*_SLIDING, "unset") for x in nodes))
