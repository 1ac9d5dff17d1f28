"""The Gregorian calendar inside a whole-task file, where a date is the seconds since 1970."""

from tapeloom_plugins.formats.onnx.whole_task import Value, where

_CYCLE = 146_097  # The days in 400 years.
_UNTIL_1970 = 719_468  # The days from 1 March of the year 0.
_UNTIL_JANUARY = 306


def _year_and_day(days: Value) -> tuple[Value, Value]:
    """Return the year and the day within it, for years that start in March.

    The leap day is then the last, and moves no other (Hinnant's `civil_from_days`).
    """
    cycle, day = (days + _UNTIL_1970) // _CYCLE, (days + _UNTIL_1970) % _CYCLE
    year = (day - day // 1460 + day // 36_524 - day // (_CYCLE - 1)) // 365
    return 400 * cycle + year, day - (365 * year + year // 4 - year // 100)


def month_number(days: Value) -> Value:
    """Number the months, given whole days since 1970."""
    year, day = _year_and_day(days)
    return 12 * year + (5 * day + 2) // 153


def day_of_year(days: Value) -> Value:
    """Return the days since 1 January, given whole days since 1970."""
    year, day = _year_and_day(days)
    leap = ((year % 4).equals(0) & (year % 100 > 0)) | (year % 400).equals(0)
    return where(day >= _UNTIL_JANUARY, day - _UNTIL_JANUARY, day + 365 - _UNTIL_JANUARY + leap)
