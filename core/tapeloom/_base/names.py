"""Making names that differ from all the others in a graph or a file."""

from collections.abc import Iterable


class Names:
    """The names that are in use, and a supply of new ones.

    Attributes:
        taken: Every name so far. Add to it to reserve one.
    """

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self.taken = set(taken)
        self._latest: dict[str, int] = {}  # So that the thousandth name costs as much as the first.

    def fresh(self, stem: str) -> str:
        """Reserve and return the first of `stem`, `stem_1`, `stem_2` and so on that is free."""
        number = self._latest.get(stem, 0)
        while (name := f"{stem}_{number}" if number else stem) in self.taken:
            number += 1
        self._latest[stem] = number
        self.taken.add(name)
        return name
