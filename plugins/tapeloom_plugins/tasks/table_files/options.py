"""What a user can say about a file, in Python and on the command line."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import attrs
import click

import tapeloom as tl
from tapeloom.internal import Picklable
from tapeloom_plugins.tasks.shared.settings import check_fields

_SPELLED_OUT = {"tab": "\t", "\\t": "\t", "comma": ",", "semicolon": ";", "space": " "}


def _character(value: str | None) -> str | None:
    return value and _SPELLED_OUT.get(value.lower(), value)


def as_strings(values: str | int | Iterable[str | int]) -> tuple[str, ...]:
    """Return one value or several as a tuple of strings."""
    return (str(values),) if isinstance(values, str | int) else tuple(map(str, values))


@attrs.frozen(kw_only=True)
class ReadingOptions(Picklable):
    """How to read a table. Whatever is left as None is worked out from the file."""

    separator: str | None = attrs.field(default=None, converter=_character)
    decimal: str | None = attrs.field(default=None, converter=_character)
    encoding: str | None = None
    header: bool | None = None
    skip_rows: tl.NonNegative[int] | None = None
    skip_footer: tl.NonNegative[int] | None = None
    sheet: str | None = None
    day_first: bool | None = None
    missing: tuple[str, ...] = attrs.field(default=(), converter=as_strings)
    categorical: tuple[str, ...] = attrs.field(default=(), converter=as_strings)
    not_missing: tuple[str, ...] = attrs.field(default=(), converter=as_strings)
    wide: bool = False

    def __attrs_post_init__(self) -> None:
        check_fields(self, ReadingOptions)
        if self.separator is not None and (len(self.separator) != 1 or self.separator in "\"'\r\n"):
            raise tl.UsageError(
                f"The separator should be one character, such as ';', or 'tab', "
                f"but is {self.separator!r}."
            )
        if self.decimal not in (None, ".", ","):
            raise tl.UsageError(f"The decimal mark should be '.' or ',', but is {self.decimal!r}.")
        if both := sorted({*self.missing} & {*self.not_missing}):
            raise tl.UsageError(f"{both[0]!r} is given to both --missing and --not-missing.")


_FLAGS = [
    click.option("--separator", metavar="CHAR", help="Between cells: ',', ';' or tab."),
    click.option("--decimal", metavar="CHAR", help="The decimal mark: '.' or ','."),
    click.option("--encoding", metavar="NAME", help="Such as cp1250, cp1251 or shift_jis."),
    click.option("--header/--no-header", default=None, help="Whether a row names the columns."),
    click.option("--skip-rows", type=click.IntRange(0), help="Lines above the table."),
    click.option("--skip-footer", type=click.IntRange(0), help="Non-empty rows below it."),
    click.option("--sheet", metavar="NAME", help="The sheet of an xlsx file."),
    click.option("--day-first/--month-first", default=None, help="How to read 01/02/2024."),
    click.option("--missing", multiple=True, metavar="TEXT", help="Also means an empty cell."),
    click.option("--not-missing", multiple=True, metavar="TEXT", help="Is a value, as NA may be."),
    click.option("--categorical", multiple=True, metavar="COL", help="Holds labels, not amounts."),
]
wide_option = click.option("--wide", is_flag=True, help="Each row is a series, under its times.")


def reading_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add the reading flags to a command, which gets them as `reading`, with `wide_option`'s."""

    @functools.wraps(command)
    def wrapper(**arguments: Any) -> None:
        names = attrs.fields_dict(ReadingOptions).keys() & arguments.keys()
        given = {name: arguments.pop(name) for name in names}
        command(reading=ReadingOptions(**given), **arguments)

    for flag in reversed(_FLAGS):
        wrapper = flag(wrapper)
    return wrapper
