"""How far back in time a backward pass goes: until the state's gradient has vanished."""

import math

import attrs
import numpy as np

import tapeloom as tl

# recur's bounds are on a sum of squares. These are their roots, for the size of one element.
_LEAST_THRESHOLD = 1e-10
_MOST_PER_ROOT_OF_ERROR = 1e-4
_GROWTH_PER_STEP = 1e-3
_LEAST_FACTOR = 0.5  # recur's factor would be negative in windows of over 1333 steps.


@attrs.frozen
class Limit:
    """When one backward pass may stop.

    Attributes:
        quiet: How many time steps, from the first on, get no gradient from the output. The pass
            can stop only among these.
        threshold: It stops once every element of the state's gradient is smaller than this.
        error: With an adaptive depth, S: the sum of |gradient| that a row's outputs got.
    """

    quiet: int = 0
    threshold: float = 0.0
    error: float = 0.0


class Depth:
    """The limit on one direction's backward passes, whose parameters' roles end in `suffix`."""

    def __init__(self, cell: tl.Cell, call: tl.Call, suffix: str, columns: slice) -> None:
        self._cell, self._call, self._columns = cell, call, columns
        self._reverse, self._rows = cell.directions[suffix], max(len(call.input), 1)
        role = "vanishing_threshold" + suffix
        self._stored = call.parameters[role] if cell.adaptive_depth else None
        self._next = call.updates.get(role) if cell.adaptive_depth else None

    def keep(self) -> None:
        """Leave the threshold as it is, unless a backward pass follows."""
        if self._next is not None:
            self._next[...] = self._stored

    def limit(self) -> Limit:
        """Return the limit for the output gradients that the call now holds."""
        if not self._cell.vanishing_threshold:
            return Limit()
        if self._stored is None:
            return Limit(self._quiet_steps(), self._cell.vanishing_threshold)
        gradients = self._call.output_gradients
        error = sum(float(abs(each[..., self._columns]).sum()) for each in gradients) / self._rows
        threshold = min(float(self._stored[0]), _MOST_PER_ROOT_OF_ERROR * math.sqrt(error))
        return Limit(self._quiet_steps(), threshold, error)

    def adapt(self, limit: Limit, skipped: int, left: tl.Array) -> None:
        """Move the threshold, so that a pass skips about a quarter of the window.

        With t = `skipped` + 1, or 0 if the pass did not stop, and k = ⌊time/4⌋ - t, its square is
        multiplied by 1 + k/1000. `left` is the gradient that reached the window's start.
        """
        if self._next is None or self._stored is None:
            return
        threshold, time = float(self._stored[0]), self._call.input.shape[1]
        excess = time // 4 - (skipped + 1 if skipped else 0)
        exploded = float((left * left).sum()) / self._rows > limit.error
        capped = excess >= 0 and threshold > limit.threshold
        factor = 1.0 if exploded or capped else max(1 + excess * _GROWTH_PER_STEP, _LEAST_FACTOR)
        # All ranks must keep the same threshold, so each has a vote for each of its rows.
        votes = self._call.xp.asarray(np.array([factor, 1.0]) * len(self._call.input))
        self._call.sum_across_ranks(votes)
        total, count = votes.tolist()
        self._next[...] = max(
            threshold * math.sqrt(total / count if count else 1), _LEAST_THRESHOLD
        )

    def _quiet_steps(self) -> int:
        time = int(self._call.input.shape[1])
        if not self._cell.return_sequences:
            return time
        loud = (self._call.output_gradient[..., self._columns] != 0).any(axis=(0, 2))
        loud = loud[::-1] if self._reverse else loud
        return int(loud.argmax()) if bool(loud.any()) else time
