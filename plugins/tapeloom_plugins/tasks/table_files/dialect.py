"""A dialect: all that was decided in reading a training table, which holds for later tables too.

It is plain data, which a model stores.
"""

from collections.abc import Mapping
from typing import Any, TypedDict, cast

RULES = 3


class ColumnDialect(TypedDict, total=False):
    """How one column is written. A key is absent where no cell raised the question."""

    sentinels: list[float]  # The numbers in it that stand for no value.
    floor: float  # The usual sentinels from here down stand for none either.
    is_flag: bool  # Whether it holds only 0 and 1.
    unit: str
    decimal: str
    day_first: bool
    has_intervals: bool  # Whether 13:00-14:00 is an interval, and not a time with an offset.
    has_stamps: bool  # Whether 2024013113 is a year, month, day and hour, and not Unix time.


class Dialect(TypedDict, total=False):
    """How a table is written. Keys that are also reading options mean the same."""

    rules: int  # The version of this format.
    names: list[str]
    columns: dict[str, ColumnDialect]
    ignored: list[str]  # The columns that the user left out.
    missing: list[str]
    not_missing: list[str]
    wide: bool
    encoding: str | None
    separator: str | None
    decimal: str | None
    day_first: bool | None
    sheet: int | None  # The digest of its title.
    footer: list[int]  # The digests of the labels of the rows below the table.
    joins_headers: bool  # Whether a name that repeats is completed from another header row.


def upgraded(stored: Mapping[str, Any]) -> Dialect:
    """Return a stored dialect in today's form, in which it reads its own files as it did."""
    if (rules := stored.get("rules", 1)) == RULES:
        return cast(Dialect, stored)
    columns = {name: ColumnDialect() for name in stored["names"]}
    for name, column in columns.items():
        if rules == 1:
            column["has_intervals"] = column["has_stamps"] = False
        if name in stored.get("sentinels", ()):
            column["sentinels"] = stored["sentinels"][name]
        if name in stored.get("units", ()):
            column["unit"] = stored["units"][name]
    kept = {key: value for key, value in stored.items() if key in Dialect.__annotations__}
    return cast(Dialect, kept | {"rules": RULES, "columns": columns, "joins_headers": rules > 1})
