"""From an xlsx file to rows of cells."""

import datetime
import io
import itertools
import warnings
from typing import Any

import tapeloom as tl
from tapeloom.extend import import_extra, suggest
from tapeloom_plugins.tasks.table_files.cells import Row, digest, fold, spelled

_WIDEST_GAP = 16


def read_sheet(
    data: bytes, wanted: str | None, usual: int | None, origin: str, notes: list[str]
) -> tuple[list[Row], int]:
    """Return a sheet's rows and its title's digest: the wanted, the usual or the fullest one."""
    openpyxl = import_extra("openpyxl", "tables", "Reading an xlsx file")
    try:
        with warnings.catch_warnings(action="ignore"):  # They concern styles, not values.
            book = openpyxl.load_workbook(io.BytesIO(data), read_only=True, data_only=True)
            sheets = {
                sheet.title: _rows(sheet)
                for sheet in book.worksheets
                if (fold(sheet.title) == fold(wanted) if wanted else sheet.sheet_state == "visible")
            }
    except MemoryError:
        raise
    except Exception as error:  # A damaged archive or damaged XML raises almost anything.
        raise tl.FileError(
            f"{origin} is not a readable xlsx file ({error}). Save it again as xlsx or CSV."
        ) from error
    if not sheets:
        raise tl.UsageError(
            f"{origin} has no sheet {wanted or 'that is visible'!r}. "
            f"{suggest(wanted or '', book.sheetnames)}"
        )
    title = max(sheets, key=lambda title: (digest(title) == usual, len(sheets[title])))
    others = [repr(other) for other, rows in sheets.items() if rows and other != title]
    if others and digest(title) != usual:
        notes.append(
            f"{origin}: read the longest sheet, {title!r}. "
            f"Pass --sheet to read {' or '.join(others)} instead."
        )
    return sheets[title], digest(title)


def _rows(sheet: Any) -> list[Row]:
    sheet.reset_dimensions()  # Some writers record a wrong size, which would cut rows off.
    rows = {
        line: {at: _text(value) for at, value in enumerate(values) if value is not None}
        for line, values in enumerate(sheet.iter_rows(values_only=True), 1)
        if values.count(None) < len(values)
    }
    kept = _kept_columns({at for cells in rows.values() for at, cell in cells.items() if cell})
    if not kept:
        return []
    return [Row(line, tuple(cells.get(at, "") for at in kept)) for line, cells in rows.items()]


def _kept_columns(filled: set[int]) -> list[int]:
    """Return the filled columns and the narrow gaps between them, which count in positions.

    A wide gap is closed, or one far cell would add thousands of empty ones to every row.
    """
    ordered = sorted(filled)
    kept = ordered[:1]
    for left, right in itertools.pairwise(ordered):
        kept += range(left + 1, right + 1) if right - left - 1 <= _WIDEST_GAP else [right]
    return kept


def _text(value: object) -> str:
    if isinstance(value, datetime.datetime):
        return value.isoformat(" ").removesuffix(" 00:00:00")
    return "" if value is None else spelled(value)
