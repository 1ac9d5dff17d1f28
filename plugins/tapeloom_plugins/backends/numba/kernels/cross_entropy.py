"""The kernel for cross-entropy whose targets are class ids."""

import functools
import math
from typing import Any, NamedTuple

import attrs
import numpy as np

import tapeloom as tl
from tapeloom.extend import Passes
from tapeloom_plugins.backends.numba.blocks.formulas import Row, apply, compiled
from tapeloom_plugins.backends.numba.blocks.memory import address, clear, read, read_long, write
from tapeloom_plugins.backends.numba.blocks.programs import Check, at_once, in_turn, kernel
from tapeloom_plugins.backends.numba.blocks.rows import ELEMENT_COST, column_sums, element
from tapeloom_plugins.backends.numba.blocks.threads import split
from tapeloom_plugins.backends.numba.kernels.base import Kernel, rows_of
from tapeloom_plugins.training.losses import classification


def _exponential(logits: Row, exponentials: Row, largest: Row) -> Any:
    exponentials[0] = value = np.exp(logits[0] - largest.scalars(1)[0])
    return value


def _scaled(exponentials: Row, gradient: Row, factor: Row) -> None:
    gradient[0] = exponentials[0] * factor.scalars(1)[0]


class _Job(NamedTuple):
    items: int
    classes: int
    logits: int  # Or their gradient.
    ids: int
    weights: int  # 0 if every item counts once.
    exponentials: int
    sums: int
    totals: int  # Forward, this part's loss and weight; backward, the gradient of the loss.
    formulas: tuple[int, int]


@kernel
def _forward(job: _Job) -> None:
    """Add up the weighted losses of some items. An id that is out of range makes the sum NaN."""
    loss, total_weight, classes = 0.0, 0.0, job.classes
    for item in range(job.items):  # Each loop's rounds are independent, so that they overlap.
        largest = apply(job.formulas[0], classes, job.logits + item * classes, 0, 0, 0, 0)
        write(job.sums + item, largest)
    for item in range(job.items):
        weight, label = read(job.weights + item) if job.weights else 1.0, read_long(job.ids, item)
        if weight != 0 and 0 <= label < classes:
            logits, exponentials = job.logits + item * classes, job.exponentials + item * classes
            loss += weight * (read(job.sums + item) - read(logits + label))
            total = apply(job.formulas[1], classes, logits, exponentials, job.sums + item, 0, 0)
            write(job.sums + item, total)
        elif weight != 0:
            loss = math.nan
    for item in range(job.items):
        weight = read(job.weights + item) if job.weights else 1.0
        if weight != 0:
            loss += weight * math.log(read(job.sums + item))
            total_weight += weight
    write(job.totals, loss)
    write(job.totals + 1, total_weight)


@kernel
def _backward(job: _Job) -> None:
    classes = job.classes
    for item in range(job.items):
        weight = read(job.totals) * (read(job.weights + item) if job.weights else 1.0)
        gradient, exponentials = job.logits + item * classes, job.exponentials + item * classes
        label = read_long(job.ids, item)
        if weight == 0 or not 0 <= label < classes:
            clear(gradient, classes)
            continue
        factor = weight / read(job.sums + item)
        write(job.sums + item, factor)
        apply(job.formulas[0], classes, exponentials, gradient, job.sums + item, 0, 0)
        write(gradient + label, factor * read(exponentials + label) - weight)


@attrs.frozen(eq=False)
class CrossEntropy(Kernel[classification.CrossEntropy]):
    """Softmax, loss and weighting in one call."""

    constant_inputs = (1, 2, 3)

    def accepts(self, site: tl.Site) -> bool:
        logits, target = site.inputs[:2]
        ids = target.dtype == np.int64 and target.shape != logits.shape
        return bool(ids and not self.original.label_smoothing)

    def _parts(self, logits: tl.Spec) -> list[slice]:
        return split(logits.size // logits.shape[-1], 2 * ELEMENT_COST * logits.size, self.threads)

    def scratch(self, site: tl.Site) -> dict[str, tl.Scratch]:
        shape = site.inputs[0].shape
        requests = {
            "exponentials": tl.Scratch(shape),
            "sums": tl.Scratch(shape[:-1]),
            "totals": tl.Scratch((len(self._parts(site.inputs[0])), 2), "forward"),
        }
        if self.original.class_weights or any(site.inputs[2:]):
            requests["weights"] = tl.Scratch(shape[:-1])
        return requests

    def prepare(self, call: tl.Call) -> Passes:
        scratch, classes, weights = call.scratch, call.input.shape[-1], call.scratch.get("weights")
        ids, output = call.inputs[1].reshape(call.input.shape[:-1]), call.output
        parts, by_class = self._parts(call.site.inputs[0]), self.original.class_weights

        def job(rows: slice, logits: tl.Array, totals: tl.Array, *formulas: int) -> _Job:
            return _Job(
                items=rows.stop - rows.start,
                classes=classes,
                logits=address(rows_of(logits)[rows]),
                ids=address(ids.reshape(-1)[rows]),
                weights=0 if weights is None else address(weights) + rows.start,
                exponentials=address(scratch["exponentials"]) + rows.start * classes,
                sums=address(scratch["sums"]) + rows.start,
                totals=address(totals),
                formulas=(formulas[0], formulas[-1]),
            )

        formulas = compiled(element, reduce="max"), compiled(_exponential)
        pairs = zip(parts, scratch["totals"], strict=True)
        measure = at_once(_forward(job(rows, call.input, sums, *formulas)) for rows, sums in pairs)
        run = in_turn([measure, *column_sums(output, scratch["totals"], 1)])

        def weigh(weights: tl.Array) -> None:
            self.original.weigh(call, weights)
            if by_class:
                self.original.check_ids(np.where(weights, ids, 0), classes)
                np.multiply(weights, np.take(by_class, ids, mode="clip"), out=weights)

        def explain(output: tl.Array) -> None:
            if math.isnan(output.item(0)):
                self.original.check_ids(ids if weights is None else ids[weights != 0], classes)

        first = [] if weights is None else [functools.partial(weigh, weights)]
        forward = in_turn([*first, run, Check(explain, output, "failing")])
        if (gradient := call.input_gradient) is None:
            return forward, forward
        jobs = (job(rows, gradient, call.output_gradient, compiled(_scaled)) for rows in parts)
        return forward, at_once(map(_backward, jobs))
