"""Cross-entropy on class ids."""

import math
from typing import Any, NamedTuple

import attrs
import numpy as np

import tapeloom as tl
from tapeloom.extend import Passes
from tapeloom_plugins.losses import classification
from tapeloom_plugins.numba_backend.blocks.compiling import kernel
from tapeloom_plugins.numba_backend.blocks.formulas import Row, apply, compiled
from tapeloom_plugins.numba_backend.blocks.memory import (
    address,
    clear,
    flush_denormals,
    read,
    read_long,
    restore,
    write,
)
from tapeloom_plugins.numba_backend.kernels.base import Kernel


def _logit(logits: Row) -> Any:
    return logits[0]


def _exponential(logits: Row, exponentials: Row, largest: Row) -> Any:
    exponentials[0] = value = np.exp(logits[0] - largest.scalars(1)[0])
    return value


def _scaled(exponentials: Row, gradient: Row, factor: Row) -> None:
    gradient[0] = exponentials[0] * factor.scalars(1)[0]


class _Job(NamedTuple):
    items: int
    classes: int
    logits: int
    ids: int
    weights: int  # 0 if every item counts once.
    exponentials: int
    sums: int
    totals: int  # Forward, the output; backward, its gradient.
    gradient: int
    first_formula: int
    second_formula: int


@kernel
def _forward(job: _Job) -> bool:
    """Return whether every id that counts was in range."""
    mode, loss, total_weight, valid = flush_denormals(), 0.0, 0.0, True
    for item in range(job.items):  # Each loop's rounds are independent, so that they overlap.
        write(
            job.sums + item,
            apply(job.first_formula, job.classes, job.logits + item * job.classes, 0, 0, 0, 0),
        )
    for item in range(job.items):
        weight, label = read(job.weights + item) if job.weights else 1.0, read_long(job.ids, item)
        if weight != 0 and 0 <= label < job.classes:
            logits, exponentials = (
                job.logits + item * job.classes,
                job.exponentials + item * job.classes,
            )
            loss += weight * (read(job.sums + item) - read(logits + label))
            total = apply(
                job.second_formula, job.classes, logits, exponentials, job.sums + item, 0, 0
            )
            write(job.sums + item, total)
        elif weight != 0:
            valid = False
    for item in range(job.items):
        weight = read(job.weights + item) if job.weights else 1.0
        if weight != 0:
            loss += weight * math.log(read(job.sums + item))
            total_weight += weight
    write(job.totals, loss)
    write(job.totals + 1, total_weight)
    restore(mode)
    return valid


@kernel
def _backward(job: _Job) -> None:
    mode = flush_denormals()
    for item in range(job.items):
        weight = read(job.totals) * (read(job.weights + item) if job.weights else 1.0)
        gradient, exponentials = (
            job.gradient + item * job.classes,
            job.exponentials + item * job.classes,
        )
        if weight == 0:
            clear(gradient, job.classes)
            continue
        factor, label = weight / read(job.sums + item), read_long(job.ids, item)
        write(job.sums + item, factor)
        apply(job.first_formula, job.classes, exponentials, gradient, job.sums + item, 0, 0)
        write(gradient + label, factor * read(exponentials + label) - weight)
    restore(mode)


@attrs.frozen(eq=False)
class CrossEntropy(Kernel[classification.CrossEntropy]):
    """Softmax, loss and weighting in one call."""

    constant_inputs = (1, 2, 3)

    def accepts(self, site: tl.Site) -> bool:
        logits, target = site.inputs[:2]
        return bool(target.dtype == np.int64 and target.shape != logits.shape)

    def scratch(self, site: tl.Site) -> dict[str, tl.Scratch]:
        shape = site.inputs[0].shape
        requests = {"exponentials": tl.Scratch(shape), "sums": tl.Scratch(shape[:-1])}
        if self.original.class_weights or any(site.inputs[2:]):
            requests["weights"] = tl.Scratch(shape[:-1])
        return requests

    def prepare(self, call: tl.Call) -> Passes:
        scratch, classes, weights = call.scratch, call.input.shape[-1], call.scratch.get("weights")
        ids = call.inputs[1].reshape(call.input.shape[:-1])
        arrays = call.input, ids, weights, scratch["exponentials"], scratch["sums"], call.output
        formulas = compiled(_logit, reduce="max"), compiled(_exponential)
        job = _Job(ids.size, classes, *map(address, arrays), 0, *formulas)  # type: ignore[call-arg]
        run, by_class = _forward(job), self.original.class_weights

        def forward() -> None:
            if weights is not None:
                self.original.weigh(call, weights)
                if by_class:
                    self.original.check_ids(np.where(weights, ids, 0), classes)
                    np.multiply(weights, np.take(by_class, ids, mode="clip"), out=weights)
            if not run():
                self.original.check_ids(ids if weights is None else ids[weights != 0], classes)

        if call.input_gradient is None:
            return forward, forward
        totals, gradient = address(call.output_gradient), address(call.input_gradient)
        return forward, _backward(
            job._replace(totals=totals, gradient=gradient, first_formula=compiled(_scaled))
        )
