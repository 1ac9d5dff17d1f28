"""Running a batch in parts, one after another, as if they ran side by side."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import attrs

from tapeloom._base.errors import UsageError
from tapeloom._graph.call import Array

_ROW = re.compile(r"\brow \d+")


@attrs.frozen
class Part:
    """Rows of a batch that run together.

    Attributes:
        arrays: Their share of each input of the objective.
        rows: Their numbers in the data, if messages need them.
    """

    arrays: list[Any]
    rows: Sequence[int] = ()

    def explain(self, error: UsageError) -> UsageError:
        """Return a layer's error with the rows numbered as they are in the data."""
        if _ROW.search(str(error)):
            return renumbered(error, self.rows)
        return UsageError(f"{error} This came from rows {self.rows!r:.60}.")


def renumbered(error: UsageError, rows: Sequence[int]) -> UsageError:
    """Return a layer's error, with each row of the batch that it names replaced from `rows`."""
    numbers = {f"row {at}": f"row {row}" for at, row in enumerate(rows)}
    error.args = (_ROW.sub(lambda found: numbers.get(found[0], found[0]), str(error)),)
    return error


class _SumNeeded(BaseException):
    """A pass cannot go on until every part has added its share to a sum."""

    def __init__(self, share: Array) -> None:
        self.share = share


class InTurn:
    """Parts that take turns, and yet share sums as ranks do, such as batch norm's moments.

    A pass that asks for a sum not yet known is broken off. Once every part has given its share,
    all start again. So n sums cost up to n + 1 passes, and the memory of one.
    """

    def __init__(self, parts: Sequence[Part], sum_across_ranks: Callable[[Array], None]) -> None:
        self._parts, self._sum_across_ranks = parts, sum_across_ranks
        self._known: list[Array] = []
        self._asked = 0

    def sum(self, array: Array) -> None:
        """Replace `array` by its sum over all parts on all ranks."""
        if len(self._parts) == 1:
            return self._sum_across_ranks(array)
        if self._asked == len(self._known):
            raise _SumNeeded(array.copy())
        array[...] = self._known[self._asked]
        self._asked += 1
        return None

    def run(self, one_pass: Callable[[int, Part], None]) -> None:
        """Call `one_pass` with each part's number and the part, until it has finished for all."""
        while True:
            shares = []
            for number, part in enumerate(self._parts):
                self._asked = 0
                try:
                    one_pass(number, part)
                except _SumNeeded as needed:
                    shares.append(needed.share)
                except UsageError as error:
                    if not part.rows:
                        raise
                    raise part.explain(error) from None
            if not shares:
                return
            if len(shares) != len(self._parts):
                raise UsageError(
                    "A layer takes sums over the batch for some lengths and not for others, so "
                    "it cannot train on rows of different lengths. Give rows of one length."
                )
            self._known.append(sum(shares[1:], shares[0]))
            self._sum_across_ranks(self._known[-1])
