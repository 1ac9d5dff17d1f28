"""From an xlsx file to rows of cells."""

import datetime
import io
import warnings
from typing import Any

import tapeloom as tl
from tapeloom.extend import import_extra, suggest
from tapeloom_plugins.tasks.table_files.cells import Row, fold, spelled


def read_sheet(data: bytes, wanted: str | None, origin: str, notes: list[str]) -> list[Row]:
    """Return the rows of the wanted sheet, or of the fullest visible one."""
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
    title = max(sheets, key=lambda title: len(sheets[title]))
    if others := [repr(other) for other, rows in sheets.items() if rows and other != title]:
        notes.append(
            f"{origin}: read the longest sheet, {title!r}. "
            f"Pass --sheet to read {' or '.join(others)} instead."
        )
    return sheets[title]


def _rows(sheet: Any) -> list[Row]:
    sheet.reset_dimensions()  # Some writers record a wrong size, which would cut rows off.
    rows = [
        Row(line, [_text(value) for value in values])
        for line, values in enumerate(sheet.iter_rows(values_only=True), 1)
        if any(value is not None for value in values)
    ]
    filled = {position for row in rows for position, cell in enumerate(row.cells) if cell}
    if not filled:
        return []
    left, right = min(filled), max(filled) + 1
    return [Row(line, (*cells, *[""] * right)[left:right]) for line, cells in rows]


def _text(value: Any) -> str:
    if isinstance(value, datetime.datetime):
        return value.isoformat(" ").removesuffix(" 00:00:00")
    return "" if value is None else spelled(value)
