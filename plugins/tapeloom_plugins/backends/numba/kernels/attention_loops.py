"""Attention for one head and one block of queries at a time.

The queries lie in the vector lanes. A *panel* has a column for each of them, and a row for each
key or feature, so softmax needs no sums across lanes and each product finds its operand packed.
Going back, the scores are computed again from each query's largest score and total.
"""

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from tapeloom_plugins.backends.numba.blocks.compiling import inlined
from tapeloom_plugins.backends.numba.blocks.formulas import Row, apply, compiled
from tapeloom_plugins.backends.numba.blocks.memory import clear, read, write
from tapeloom_plugins.backends.numba.blocks.pixels import transpose
from tapeloom_plugins.backends.numba.blocks.products import PACKED, multiply, pack_block
from tapeloom_plugins.backends.numba.blocks.programs import kernel
from tapeloom_plugins.backends.numba.blocks.target import PANEL

KEYS = 8
"""The rows of a panel that a formula does in one call."""
_LOWEST = float(np.finfo(np.float32).min)  # Not -inf, from which no score could be subtracted.


def _largest(rows: tuple[int, ...], scores: Row, largest: Row) -> None:
    # A NaN that this loses is still in the scores.
    values = [largest[0], *(scores[at] for at in rows)]
    largest[0] = functools.reduce(lambda a, b: np.where(a > b, a, b), values)


def _weights(
    rows: tuple[int, ...], scale: float, drops: bool,
    scores: Row, largest: Row, total: Row, kept: Row,
) -> None:  # fmt: skip
    top, weights = largest[0], []
    for at in rows:
        weights.append(np.exp((scores[at] - top) * scale))
        scores[at] = weights[-1] * kept[at] if drops else weights[-1]
    total[0] += sum(weights[1:], weights[0])


def _normalised(share: float, means: Row, total: Row) -> None:
    means[0] = np.where(total[0] == 0, 0.0, means[0] / (total[0] * share))


def _weights_again(
    rows: tuple[int, ...], scale: float, share: float,
    scores: Row, moments: Row, errors: Row, mean: Row, kept: Row,
) -> None:  # fmt: skip
    top, total, terms = moments[0], moments[rows[1]], []
    factor = np.where(total == 0, 0.0, 1 / total)
    for at in rows:
        scores[at] = weight = np.exp((scores[at] - top) * scale) * factor
        if share < 1:
            errors[at] *= kept[at] * (1 / share)
        terms.append(weight * errors[at])
    mean[0] += sum(terms[1:], terms[0])


def _score_gradients(
    rows: tuple[int, ...], scale: float, share: float,
    weights: Row, errors: Row, mean: Row, kept: Row,
) -> None:  # fmt: skip
    centre = mean[0]
    for at in rows:
        errors[at] = weights[at] * (errors[at] - centre) * scale
        if share < 1:
            weights[at] *= kept[at] * (1 / share)


def formulas(lanes: int, features: int, dropout: float, *, backward: bool) -> Any:
    """Return a pass's formulas, for blocks of `lanes` queries."""
    rows, scale = tuple(range(0, KEYS * PANEL // lanes, PANEL // lanes)), features**-0.5
    if backward:
        return *(
            compiled(f, rows, scale, 1 - dropout) for f in (_weights_again, _score_gradients)
        ), 0
    weights = compiled(_weights, rows, scale, 1 - dropout < 1)
    return compiled(_largest, rows), weights, compiled(_normalised, 1 - dropout)


class Job(NamedTuple):
    """One thread's heads, counted through the batch. Arrays are (batch, time, heads · features)."""

    first: int
    end: int
    heads: int
    features: int
    queries: int
    keys: int
    lanes: int
    window: int  # How many keys a causal query sees, or 0.
    formulas: tuple[int, int, int]
    projected: tuple[int, int, int]  # Queries, keys and values.
    gradients: tuple[int, int, int]
    means: int  # The results, or their gradients.
    moments: int  # For each head and block, a panel's two rows: largest scores, and totals.
    used: int  # If not 0, (batch, keys) with 0 for a key that no query may see.
    allowed: int  # If not 0, (batch, queries, keys) likewise.
    allowed_row: int
    kept: int  # If not 0, (batch, heads, queries, keys) with 0 for a weight that is dropped.
    places: int  # The offset of each of a block's queries.
    panels: tuple[int, int, int, int]  # For features, scores, their gradients and `kept`.


@inlined
def _fill(start: int, count: int, value: float) -> None:
    for at in range(start, start + count):
        write(at, value)


@inlined
def _scores(job: Job, head: int, top: int, count: int) -> tuple[int, int, int, int]:
    """Fill the scores. Return the offsets of the queries and keys, and the panel's used rows."""
    features, width, row = job.features, job.heads * job.features, head // job.heads
    turned, scores, _, kept = job.panels
    first, end = 0, job.keys
    if job.window:
        end = min(end, top + count)
        first = min(end, max(0, top + 1 - job.window))
    while job.used and end > first and not read(job.used + row * job.keys + end - 1):
        end -= 1
    column = head % job.heads * features
    query, key = (
        (row * job.queries + top) * width + column,
        (row * job.keys + first) * width + column,
    )
    keys, padded = end - first, -(-(end - first) // KEYS) * KEYS
    transpose(features, count, turned, PANEL, job.projected[0] + query, job.places, 0)
    multiply(
        keys, count, features, job.projected[1] + key, width, 1,
        turned, PACKED, PACKED, scores, PANEL, 0, 0,
    )  # fmt: skip
    _fill(scores + keys * PANEL, (padded - keys) * PANEL, -math.inf)
    for at in range(first, end if job.window or job.used else first):
        line = scores + (at - first) * PANEL
        if job.used and not read(job.used + row * job.keys + at):
            _fill(line, count, -math.inf)
        elif job.window:
            late = at + job.window - top
            _fill(line, at - top, -math.inf)
            _fill(line + late, count - late, -math.inf)
    if job.allowed:
        allowed = job.allowed + row * job.allowed_row + top * job.keys + first
        pack_block(keys, count, allowed, 1, job.keys, kept)
        for at in range(keys * PANEL):
            write(scores + at, read(scores + at) if read(kept + at) else np.float32(-math.inf))
    if job.kept:
        source = job.kept + (head * job.queries + top) * job.keys + first
        pack_block(keys, count, source, 1, job.keys, kept)
        clear(kept + keys * PANEL, (padded - keys) * PANEL)
    return query, key, keys, padded * PANEL


@inlined
def _mix(job: Job, count: int, keys: int, values: int, weights: int) -> None:
    """Fill the panel of features with each query's weighted sum of values."""
    multiply(
        job.features, count, keys, values, 1, job.heads * job.features,
        weights, PACKED, PACKED, job.panels[0], PANEL, 0, 0,
    )  # fmt: skip


@kernel
def forward(job: Job) -> None:
    """Fill the means and the moments."""
    (turned, scores, _, kept), lanes = job.panels, job.lanes
    largest = job.moments
    for head in range(job.first, job.end):
        for top in range(0, job.queries, lanes):
            count, total = min(lanes, job.queries - top), largest + PANEL
            query, key, keys, size = _scores(job, head, top, count)
            _fill(largest, lanes, _LOWEST)
            clear(total, lanes)
            for at in range(0, size, KEYS * PANEL):
                apply(job.formulas[0], lanes, scores + at, largest, 0, 0, 0)
            for at in range(0, size, KEYS * PANEL):
                apply(job.formulas[1], lanes, scores + at, largest, total, kept + at, 0)
            _mix(job, count, keys, job.projected[2] + key, scores)
            for feature in range(job.features):
                apply(job.formulas[2], lanes, turned + feature * PANEL, total, 0, 0, 0)
            transpose(job.features, count, turned, PANEL, job.means + query, job.places, 1)
            largest += 2 * PANEL


@kernel
def backward(job: Job) -> None:
    """Fill the gradients of the queries, and add to those of the keys and values."""
    (turned, weights, errors, kept), lanes = job.panels, job.lanes
    features, width, moments = job.features, job.heads * job.features, job.moments
    for head in range(job.first, job.end):
        for top in range(0, job.queries, lanes):
            count = min(lanes, job.queries - top)
            query, key, keys, size = _scores(job, head, top, count)
            transpose(features, count, turned, PANEL, job.means + query, job.places, 0)
            multiply(
                keys, count, features, job.projected[2] + key, width, 1,
                turned, PACKED, PACKED, errors, PANEL, 0, 0,
            )  # fmt: skip
            clear(errors + keys * PANEL, size - keys * PANEL)
            clear(turned, lanes)  # Now each query's weighted mean of its errors.
            for at in range(0, size, KEYS * PANEL):
                apply(job.formulas[0], lanes, weights + at, moments, errors + at, turned, kept + at)
            for at in range(0, size, KEYS * PANEL):
                apply(job.formulas[1], lanes, weights + at, errors + at, turned, kept + at, 0)
            _mix(job, count, keys, job.projected[1] + key, errors)
            transpose(features, count, turned, PANEL, job.gradients[0] + query, job.places, 1)
            for at, panel, rows in (1, errors, job.projected[0]), (2, weights, job.means):
                total = job.gradients[at] + key
                multiply(
                    keys, features, count, panel, PANEL, 1,
                    rows + query, width, 1, total, width, total, width,
                )  # fmt: skip
            moments += 2 * PANEL
