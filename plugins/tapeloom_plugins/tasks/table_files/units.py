"""Numbers that carry a unit, as in 1.2 kW, or a magnitude, as in 3.5M."""

import re
import unicodedata
from collections.abc import Collection
from typing import NamedTuple

from tapeloom_plugins.tasks.table_files.number_spellings import is_number

_QUANTITY = re.compile(r"(.*?\d)(\s?)((?:°\s?)?[^\W\d_]{1,8}[23]?(?:[/·][^\W\d_]{1,4}[23]?)?|°)")
_DURATION = re.compile(r"(?:(-?\d{1,9}) days?,? \+?)?(\d{1,9}):([0-5]\d)(?::([0-5]\d(?:\.\d+)?))?")
_MAGNITUDES = {
    **dict.fromkeys(("k", "K"), 1e3),
    **dict.fromkeys(("m", "M", "MM", "mn", "Mil", "Mio"), 1e6),
    **dict.fromkeys(("b", "B", "G", "bn", "Bil"), 1e9),
    **dict.fromkeys(("T", "tn", "Tri"), 1e12),
}
_PREFIXES = {
    "": 1.0,
    "n": 1e-9,
    "μ": 1e-6,
    "u": 1e-6,
    "m": 1e-3,
    "c": 1e-2,
    "h": 1e2,
    "k": 1e3,
    "K": 1e3,
    "M": 1e6,
    "G": 1e9,
    "T": 1e12,
    "Ki": 2.0**10,
    "Mi": 2.0**20,
    "Gi": 2.0**30,
    "Ti": 2.0**40,
}
_SECONDS = {"min": 60.0, "mins": 60.0, "h": 3600.0, "hour": 3600.0, "hours": 3600.0}


class Quantity(NamedTuple):
    """A cell cut into its number and what follows, which is "" for a bare number."""

    number: str
    unit: str = ""
    spaced: bool = False


def may_have_unit(cell: str) -> bool:
    """Say cheaply whether a cell could end in a unit, such as kW or m3."""
    return not cell[-1].isdecimal() or cell[-2:-1].isalpha()


def are_durations(cells: Collection[str]) -> bool:
    """Say whether all cells are like 2 days 13:05:00, 13:05:00 or 13:05, with as many colons."""
    return all(map(_DURATION.fullmatch, cells)) and len({cell.count(":") for cell in cells}) == 1


def split_unit(cell: str) -> Quantity:
    """Cut off a cell's unit. A duration is in seconds, and any other cell stays whole."""
    if ":" in cell and (found := _DURATION.fullmatch(cell)):
        days, hours, minutes, seconds = (float(part or 0) for part in found.groups())
        seconds += 60 * (minutes + 60 * (hours + 24 * days))
        return Quantity(f"{seconds * 1e6:.0f}e-6", "s")  # It needs no decimal mark.
    if may_have_unit(cell) and not is_number(cell):
        found = _QUANTITY.fullmatch(unicodedata.normalize("NFKC", cell))
        if found and is_number(found[1]):
            return Quantity(found[1], found[3], bool(found[2]))
    return Quantity(cell)


def common_unit(quantities: Collection[Quantity]) -> str:
    """Return the unit in which to give a column, or "" if its suffixes are magnitudes.

    Among W, kW and mW that is the one without a prefix, and otherwise the smallest.
    """
    units = sorted({each.unit for each in quantities} - {""}, key=lambda unit: (len(unit), unit))
    if set(units) <= _MAGNITUDES.keys():
        if len(units) != 1:
            return ""
        # Alone, some of these letters are also kelvins, bytes, metres and so on.
        always_spaced = all(each.spaced for each in quantities if is_number(each.number))
        if units[0] not in "mbGT" and not (units[0] in "KB" and always_spaced):
            return ""
    if all(_ratio(unit, units[0], units[0]) for unit in units):
        return units[0]
    return min(units, key=lambda unit: factor(unit, units[0]) or float("inf"))


def factor(unit: str, common: str) -> float | None:
    """Return how many of `common` make one `unit`, or None if they measure different things."""
    if unit in ("", common):
        return 1.0
    if not common:
        return _MAGNITUDES.get(unit)
    bases = [common.removeprefix(prefix) for prefix in _PREFIXES]
    return next(filter(None, (_ratio(unit, common, base) for base in [*bases, "s"] if base)), None)


def _ratio(unit: str, other: str, base: str) -> float | None:
    def size(name: str) -> float | None:
        if base == "s" and name in _SECONDS:
            return _SECONDS[name]
        prefix = _PREFIXES.get(name.removesuffix(base)) if name.endswith(base) else None
        return prefix and prefix ** int(base[1] if base in ("m2", "m3") else 1)

    above, below = size(unit), size(other)
    return above / below if above and below else None
