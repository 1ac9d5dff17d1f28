"""Truncated backpropagation through time, over parallel streams."""

import copy
import functools
import hashlib
import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

import tapeloom as tl
from tapeloom.extend import Strategy, checked, fingerprint
from tapeloom.internal import most_mapped_bytes
from tapeloom_plugins.streaming.carried_state import PaddedWindow
from tapeloom_plugins.streaming.scoring import product

_UNNAMED = ""


class _Part(NamedTuple):
    """What a stream has left to read of one sequence."""

    sequence: int
    first: int
    end: int
    steps_read: int = 0

    def after(self, steps: int) -> "_Part":
        """Return what is left after so many steps."""
        return _Part(self.sequence, self.first + steps, self.end, self.steps_read + steps)


class _Column:
    """The sequences of one input, target, set of weights or mask."""

    masked = mapped = False  # For a pickle of release 0.1.0.

    def __init__(self, given: Any) -> None:
        several = isinstance(given, list | tuple)
        arrays = given if several else [given]
        self.masked = any(map(np.ma.is_masked, arrays))
        self.sequences = [a if np.ma.is_masked(a) else np.asarray(a) for a in arrays]
        self.mapped = any(isinstance(array, np.memmap) for array in arrays)
        self.lengths = [len(array) if array.ndim else 0 for array in self.sequences]
        if not self.lengths or not all(self.lengths):
            raise tl.UsageError(
                "Streams needs an array of (time, ...) or a list of them, none of them empty, "
                f"but got shapes {[array.shape for array in self.sequences]!r:.60}."
            )
        if len(shapes := {array.shape[1:] for array in self.sequences}) > 1:
            raise tl.UsageError(f"The sequences' steps must have one shape, but have {shapes}.")
        self._dtype = np.result_type(*{array.dtype for array in self.sequences})

    def window(
        self, rows: list[_Part | None], wanted: slice, width: int, rate: Fraction | int, fill: bool
    ) -> tl.Array:
        """Return (rows, width, ...), with zeros past a part's end and outside the wanted rows.

        The rows and the width count the inputs' steps, for each of which this has `rate`.
        With `fill`, a real step takes the place of the zeros in the wanted rows.
        """
        width = math.ceil(width * rate)
        window = np.zeros((len(rows), width, *self.sequences[0].shape[1:]), self._dtype)
        if self.masked:
            window = np.ma.array(window, mask=False)
        for target, part in zip(window[wanted], rows[wanted], strict=True):
            if row := part or (_Part(0, 0, 1) if fill else None):
                first, end = int(row.first * rate), math.ceil(row.end * rate)
                steps = self.sequences[row.sequence][first : min(first + width, end)]
                target[: len(steps)], target[len(steps) :] = steps, steps[-1] if fill else 0
        return window


def _columns(given: object) -> dict[str, _Column]:
    named = given if isinstance(given, Mapping) else {_UNNAMED: given}
    return {name: _Column(sequences) for name, sequences in named.items() if sequences is not None}


def _for_each_step(given: Any, lengths: list[int]) -> object:
    """Spread weights or a mask along time, where they give one number for each sequence."""
    if isinstance(given, Mapping):
        return {name: _for_each_step(each, lengths) for name, each in given.items()}
    listed = isinstance(given, list | tuple) or (np.ndim(given) == 1 and len(lengths) > 1)
    if listed and len(given) == len(lengths) and all(map(np.isscalar, given)):
        return [np.broadcast_to(*pair) for pair in zip(given, lengths, strict=True)]
    return given


def _rate(inputs: list[int], targets: list[int], interval: int) -> Fraction | int:
    """Return the targets for each step of the inputs: a whole number for each step or hop."""
    if inputs == targets or len(inputs) != len(targets):
        return 1
    seen = Fraction(sum(targets), sum(inputs))
    hops = [Fraction(1, hop) for hop in range(2, interval + 1) if not interval % hop]
    for rate in sorted([*hops, Fraction(math.ceil(seen))], key=lambda rate: abs(rate - seen)):
        if all(abs(m - n * rate) < 1 for n, m in zip(inputs, targets, strict=True)):
            return rate
    is_exact = all(m == n * seen for n, m in zip(inputs, targets, strict=True))
    return seen if is_exact and not interval % seen.denominator else 1


def _for_each_sequence(
    constants: Mapping[str, ArrayLike], inputs: object, count: int
) -> dict[str, tl.Array]:
    """Return each input that is constant over time as (sequences, ...)."""
    if not constants:
        return {}
    if not isinstance(inputs, Mapping) or inputs.keys() & constants:
        raise tl.UsageError("Streams needs inputs and constants as two dicts with different names.")
    is_listed, found = isinstance(next(iter(inputs.values())), list | tuple), {}
    for name, given in constants.items():
        rows = given if is_listed else [given]
        shapes = list(map(np.shape, rows)) if np.iterable(rows) else []
        if len(shapes) != count or len(set(shapes)) > 1:
            raise tl.UsageError(
                f"Streams needs a value of {name!r} for each of {count} sequences, all of one "
                f"shape, but got {len(shapes)} of shapes {set(shapes)!r:.60}."
            )
        found[name] = np.asarray(rows)
    return found


def _weightings(weights: object, mask: object, scored: tl.Array | None) -> tuple[object, object]:
    """Return a batch's weights and mask, such that every loss counts only the `scored` steps."""
    if not isinstance(mask, dict):
        return weights, product(mask, scored)
    if not isinstance(weights, dict):
        return product(weights, scored), mask
    return {name: product(weights.get(name), mask.get(name)) for name in weights | mask}, scored


class Streams(tl.Source):
    """Long sequences in short windows, with recurrent state carried from one to the next.

    One sequence is cut into `streams` equal parts. A list of sequences is dealt out among the
    streams, and a stream's state is reset where a new one starts. In each epoch every time step
    is scored exactly once, unless it is left out, and only a window at a time is read.

    Args:
        inputs: A (time, ...) array or memory map, or a list of them; or a dict of those by name.
        targets: Likewise: one or more for each step, or for each hop of a model that strides.
            Masked elements count for nothing. Leave them out if the loss needs none.
        constants: By name, inputs that have no time axis: one value for each sequence in a list,
            or the value itself for a single sequence.
        weights: How much each step counts: as `targets`, or one number for each sequence.
        mask: False at steps that are read but not scored. It is given as `weights` is.
        warm_up: Steps that are not scored after each reset, while the state settles.
        streams: The batch size.
        interval: Time steps from one update to the next.
        depth: Time steps that gradients flow back through: by default `interval`. If it is more,
            windows overlap and only their last `interval` steps are scored.
        shuffle: Whether each epoch deals the sequences in a new order, or cuts one at new places.
    """

    # What a pickle of release 0.1.0 lacks.
    _weights: Mapping[str, _Column] = {}
    _masks: Mapping[str, _Column] = {}
    _constants: Mapping[str, tl.Array] = {}
    _warm_up: int = 0
    _rate: Fraction | int = 1

    def __init__(
        self,
        inputs: object,
        targets: object = None,
        *,
        constants: Mapping[str, ArrayLike] | None = None,
        weights: object = None,
        mask: object = None,
        warm_up: int = 0,
        streams: int = 32,
        interval: int = 32,
        depth: int | None = None,
        shuffle: bool = False,
    ) -> None:
        self._inputs, self._targets = _columns(inputs), _columns(targets)
        if not self._inputs:
            raise tl.UsageError(f"Streams needs an array of (time, ...), but got {inputs!r}.")
        if any(column.masked for column in self._inputs.values()):
            raise tl.UsageError(
                "Streams cannot take inputs with masked elements. Fill them, with filled(value)."
            )
        self._lengths = next(iter(self._inputs.values())).lengths
        self._constants = _for_each_sequence(constants or {}, inputs, len(self._lengths))
        scored = next(iter((self._targets or self._inputs).values())).lengths
        self._weights = _columns(_for_each_step(weights, scored))
        self._masks = _columns(_for_each_step(mask, scored))
        self._warm_up = checked("warm_up", warm_up, tl.NonNegative[int])
        self._streams: int = checked("streams", streams, tl.Positive[int])
        self._interval: int = checked("interval", interval, tl.Positive[int])
        self._depth: int = checked("depth", depth, tl.Positive[int] | None) or interval
        self._shuffle, self._strategy = shuffle, Strategy()
        if self._depth < interval:
            raise tl.UsageError(
                f"depth must be at least the interval, {interval}, but got {depth}."
            )
        self._rate = _rate(self._lengths, scored, math.gcd(self._interval, self._depth))
        for field, columns in self._fields().items():
            lengths = self._lengths if field == "inputs" or self._rate == 1 else scored
            for column in columns.values():
                if column.lengths != lengths:
                    raise tl.UsageError(
                        f"Streams needs inputs and {field} of the same lengths, but got "
                        f"{self._lengths!r:.60} and {column.lengths!r:.60}. Give an input that has "
                        "no time axis in constants. A model that strides takes one target for each "
                        "hop, with an interval of whole hops."
                    )
        longest = max(self._lengths) if len(self._lengths) > 1 else -(-self._lengths[0] // streams)
        if warm_up >= longest:
            raise tl.UsageError(
                f"warm_up={warm_up} leaves nothing to score, because no stream runs for more than "
                f"{longest} steps. Lower it, or cut a single sequence into fewer streams."
            )

    def _fields(self) -> dict[str, Mapping[str, _Column]]:
        optional = {"weights": self._weights, "mask": self._masks}
        given = {field: columns for field, columns in optional.items() if columns}
        return {"inputs": self._inputs, "targets": self._targets, **given}

    def identity(self) -> dict[str, object]:
        sampled = range(0, len(self._lengths), -(-len(self._lengths) // 16))
        samples = {
            field: {
                f"{name}{index}": fingerprint(column.sequences[index], self._strategy)
                for name, column in columns.items()
                for index in sampled
            }
            for field, columns in self._fields().items()
        }
        if self._constants:
            samples["constants"] = {name: fingerprint(x) for name, x in self._constants.items()}
        columns = [column for field in self._fields().values() for column in field.values()]
        whole = {}
        mapped = sum(array.nbytes for each in columns if each.mapped for array in each.sequences)
        if len(sampled) < len(self._lengths) and mapped <= most_mapped_bytes(self._strategy):
            everything = [fingerprint(array) for column in columns for array in column.sequences]
            whole["whole_hash"] = hashlib.sha256(repr(everything).encode()).hexdigest()[:16]
        return {
            **whole,
            "lengths": fingerprint(self._lengths),
            **samples,
            **({"warm_up": self._warm_up} if self._warm_up else {}),
            "streams": self._streams,
            "interval": self._interval,
            "depth": self._depth,
            "shuffle": self._shuffle,
        }

    def for_rank(self, strategy: Strategy) -> "Streams":
        mine = copy.copy(self)
        mine._strategy = strategy
        return mine

    def batches(self, epoch: int, random: np.random.Generator) -> Iterator[tl.Batch]:
        return self.resume(epoch, random, 0)

    def resume(self, epoch: int, random: np.random.Generator, start: int) -> Iterator[tl.Batch]:
        waiting = iter(self._parts(random))
        rows: list[_Part | None] = list(itertools.islice(waiting, self._streams))
        for number in itertools.count():
            if not any(rows):
                return
            if number >= start:
                yield self._window(rows)
            rows = [
                row.after(self._interval)
                if row and row.first + self._depth < row.end
                else next(waiting, None)
                for row in rows
            ]

    def _parts(self, random: np.random.Generator) -> list[_Part]:
        if (count := len(self._lengths)) > 1:
            order = random.permutation(count).tolist() if self._shuffle else range(count)
            return [_Part(index, 0, self._lengths[index]) for index in order]
        (length,) = self._lengths
        hop = self._rate.denominator
        size = -(-length // (self._streams * hop)) * hop
        # Slack in the last part lets the cuts move without adding a window.
        size = -(-size // self._interval) * self._interval if self._shuffle else size
        slack = min(size * self._streams - length, size - 1)
        first = -int(random.integers(slack // hop + 1)) * hop if self._shuffle else 0
        return [_Part(0, max(at, 0), min(at + size, length)) for at in range(first, length, size)]

    def _window(self, rows: list[_Part | None]) -> tl.Batch:
        width = min(self._depth, max(row.end - row.first for row in rows if row))
        rate, reset = self._rate, np.ones(len(rows), bool)
        scored = np.zeros((len(rows), math.ceil(width * rate)), bool)
        lengths = next(iter((self._targets or self._inputs).values())).lengths
        for index, row in enumerate(rows):
            if row:
                overlap = self._depth - self._interval if row.steps_read else 0
                unscored = max(overlap, self._warm_up - row.steps_read)
                end = min(math.ceil(row.end * rate), lengths[row.sequence]) - int(row.first * rate)
                scored[index, math.ceil(unscored * rate) : end] = True
                reset[index] = not row.steps_read
        mine = self._strategy.shard(len(rows))

        def read(columns: Mapping[str, _Column], rate: Fraction | int, fill: bool = False) -> Any:
            arrays = {k: each.window(rows, mine, width, rate, fill) for k, each in columns.items()}
            if columns is self._inputs and self._constants:
                chosen = [row.sequence if row else 0 for row in rows]
                arrays |= {name: values[chosen] for name, values in self._constants.items()}
            return arrays.get(_UNNAMED, arrays or None)

        make: Callable[..., tl.Batch] = tl.Batch
        if not all(row and row.first + width <= row.end for row in rows):
            make = functools.partial(PaddedWindow, filled=read(self._inputs, 1, fill=True))
        weights, mask = read(self._weights, rate), read(self._masks, rate)
        return make(
            read(self._inputs, 1),
            read(self._targets, rate),
            *_weightings(weights, mask, None if scored.all() else scored),
            reset=reset,
            advance=self._interval if self._interval < width else None,
        )
