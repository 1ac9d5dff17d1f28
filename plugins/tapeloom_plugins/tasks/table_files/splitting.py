"""From text to rows of cells."""

import collections
import csv
import functools
import re
from collections.abc import Iterator

import tapeloom as tl
from tapeloom_plugins.tasks.table_files.cells import Row, tidy

# In order of precedence: a file of decimal commas splits just as evenly at its commas.
_SEPARATORS = "\t;,|"
_SAMPLE_LINES = 300


def split(
    text: str, separator: str | None, usual: str | None, skip: int, origin: str
) -> tuple[list[Row], str]:
    """Return the rows after the first `skip` lines, and the separator. `usual` is training's."""
    lines = text.replace("\r\n", "\n").replace("\r", "\n").split("\n")
    if declared := re.fullmatch(r'"?sep=(.)"?', lines[0], re.IGNORECASE):  # A hint for Excel.
        separator, skip = separator or declared[1], max(skip, 1)
    lines = lines[skip:]
    sample = [line for line in lines[:_SAMPLE_LINES] if line.strip()]
    separator = separator or _find_separator(sample, usual or "")
    quote = _find_quote(sample, separator)
    try:
        return list(_rows(lines, separator, quote, skip, origin, strict=True)), separator
    except tl.UsageError:  # Perhaps only a space after a closing quote.
        return list(_rows(lines, separator, quote, skip, origin, strict=False)), separator


def _rows(
    lines: list[str], separator: str, quote: str, skip: int, origin: str, *, strict: bool
) -> Iterator[Row]:
    reader = csv.reader(
        (line + "\n" for line in lines),
        delimiter=separator,
        quotechar=quote,
        skipinitialspace=True,
        strict=strict,
    )
    shared = functools.lru_cache(1 << 16)(tidy)  # Repeated cells then share one string.
    start = 1
    try:
        for cells in reader:
            if not strict and reader.line_num > start:
                raise csv.Error  # An unclosed quote would swallow the rows below it.
            yield Row(skip + start, tuple(map(shared, cells)))
            start = reader.line_num + 1
    except csv.Error:
        raise tl.UsageError(
            f"{origin}, line {skip + start} has a quote ({quote}) that is not closed, or a cell "
            f"of over {csv.field_size_limit():,} characters. Close or remove the quote."
        ) from None


def _find_separator(sample: list[str], usual: str) -> str:
    """Choose the separator that gives the most lines the same number of cells."""
    if _is_one_column_of_decimal_commas(sample):
        return ";"
    bare = [re.sub(r'"[^"]*"', "", line) for line in sample]

    def agreement(separator: str) -> int:
        counts = collections.Counter(line.count(separator) for line in bare)
        without = counts.pop(0, 0)
        agreeing = max(counts.values(), default=0)
        return agreeing if 3 * agreeing >= without else 0

    best = max(_SEPARATORS + usual, key=agreement)
    return best if agreement(best) else ","


def _is_one_column_of_decimal_commas(sample: list[str]) -> bool:
    return (
        len(sample) > 1
        and not any(separator in sample[0] for separator in _SEPARATORS)
        and all(re.fullmatch(r"\s*(-?\d+(,\d+)?|[^\d,;\t|]*)\s*", line) for line in sample[1:])
        and any("," in line for line in sample)
    )


def _find_quote(sample: list[str], separator: str) -> str:
    def quoted_lines(quote: str) -> int:
        edge = re.escape(separator)
        cell = re.compile(rf"(^|{edge}) *{quote}[^{quote}]*{quote} *($|{edge})")
        return sum(bool(cell.search(line)) for line in sample)

    return "'" if quoted_lines("'") > len(sample) / 2 and not quoted_lines('"') else '"'
