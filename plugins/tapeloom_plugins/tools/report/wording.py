"""How a report writes numbers, and the names of figures."""

import math
import re
from collections.abc import Iterable

import numpy as np

_DIGITS = 4
_NAMES = {
    "mae": "mean absolute error",
    "mase": "mean absolute scaled error",
    "mse": "mean squared error",
    "rmse": "root mean squared error",
    "char": "character",
    "lr": "learning rate",
}


def number(value: float) -> str:
    """Return four significant digits, as in 0.5000 or 12,350. Only extremes get an exponent."""
    rounded = float(f"{value:.{_DIGITS}g}")
    if not 1e-6 <= abs(rounded) < 1e12:
        return f"{value:.{_DIGITS - 1}e}" if value else "0"
    return f"{rounded:,.{max(0, _DIGITS - 1 - math.floor(math.log10(abs(rounded))))}f}"


def tick(value: float, ticks: Iterable[float]) -> str:
    """Return the label of a place on an axis, with as many decimals as any of `ticks` needs."""
    places = [np.format_float_positional(round(place, 12), 10, fractional=False) for place in ticks]
    decimals = max((len(place.partition(".")[2].rstrip("0")) for place in places), default=0)
    return f"{round(value, 12) + 0:,.{decimals}f}"


def plain_name(key: str) -> str:
    """Return words for the key of a figure, such as "Bits per character" for `bits_per_char`."""
    name = " ".join(_NAMES.get(word.lower(), word) for word in key.split("_"))
    return name[:1].upper() + name[1:]


def cell(value: object, *, of_task: bool) -> str:
    """Return the text for a cell of scores. A task's texts are reworded, and a user's are not."""
    text = str(value)
    if isinstance(value, float) or (of_task and re.fullmatch(r"-?[\d.]+(e[+-]\d+)?", text)):
        return number(float(text))
    return plain_name(text) if of_task else text
