"""From bytes to text."""

import codecs
import contextlib
import re

import tapeloom as tl
from tapeloom_plugins.tasks.table_files.cells import shown

_MARKS = {  # UTF-32 comes first because its mark starts with that of UTF-16.
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
_OTHER_PAGES = ("cp1250", "cp1251", "cp1253", "cp932", "gbk", "cp949", "cp1252")
# Western text has accents here and there. Other scripts have whole words of high bytes.
_NOT_WESTERN = re.compile(rb"[\x80-\xff]{4}|(?:[\x81-\x9f][\x40-\xfc]){3}|[\x81\x8d\x8f\x90\x9d]")


def decode(
    data: bytes, encoding: str | None, usual: str | None, origin: str, notes: list[str]
) -> str:
    """Return a file's text, or say which encodings it might be in.

    `usual` is the encoding of earlier files, for one that turns out not to be Unicode.
    """
    encoding = encoding or _evident_encoding(data)
    try:
        text = data.decode(encoding or "utf-8")
    except LookupError:
        raise tl.UsageError(
            f"{encoding!r} is not a text encoding. Give --encoding a name such as cp1250."
        ) from None
    except UnicodeDecodeError as error:
        _refuse_binary(data[:4096].decode("latin-1") if encoding is None else "", origin)
        if encoding:
            raise tl.UsageError(
                f"{origin} is not valid {encoding} at byte {error.start}. "
                f"Name its encoding with --encoding, or save it again as UTF-8."
            ) from None
        if usual and not codecs.lookup(usual).name.startswith("utf"):
            notes.append(f"{origin} is not UTF-8, so it was read as {usual}, as in training.")
            return decode(data, usual, None, origin, notes)
        return _decode_code_page(data, error.start, origin, notes)
    _refuse_binary(text[:4096], origin)
    return text.removeprefix("\ufeff").removesuffix("\x1a")


def _evident_encoding(data: bytes) -> str | None:
    for mark, encoding in _MARKS.items():
        if data.startswith(mark):
            return encoding
    start = data[:4096]
    even, odd = start[0::2].count(0), start[1::2].count(0)
    if max(even, odd) > len(start) / 8 and min(even, odd) < max(even, odd) / 8:
        return "utf-16-le" if odd > even else "utf-16-be"
    return None


def _refuse_binary(start: str, origin: str) -> None:
    if len(re.findall("[\x01-\x08\x0e-\x19]", start)) > max(1, len(start) / 50):
        raise tl.FileError(f"{origin} is not a text file. Save the table as CSV or xlsx.")


def _decode_code_page(data: bytes, position: int, origin: str, notes: list[str]) -> str:
    lenient = data.decode("utf-8", "replace")
    damaged = lenient.count("\ufffd")
    mostly_utf8 = len(lenient) - len(lenient.encode("ascii", "ignore")) > 4 * damaged
    foreign = _NOT_WESTERN.search(data)
    if foreign and not mostly_utf8:
        position = foreign.start()
    line = len(data[: position + 1].splitlines())
    if mostly_utf8:
        raise tl.UsageError(
            f"{origin}, line {line} is not valid UTF-8, although the rest of the file is. "
            f"Retype that line, or name the file's encoding with --encoding."
        )
    start = max(data.rfind(mark, 0, position) for mark in (b"\n", b"\r", b",", b";", b"\t")) + 1
    sample = re.split(rb"[\r\n,;\t]", data[start : position + 200])[0]
    if not foreign:
        notes.append(
            f"{origin} is not UTF-8, so it was read as Windows-1252: line {line} has "
            f"{shown(sample.decode('cp1252'))}. If that looks wrong, pass --encoding."
        )
        return data.decode("cp1252")
    readings = []
    for page in _OTHER_PAGES:
        with contextlib.suppress(UnicodeDecodeError):
            readings.append(f"{shown(sample.decode(page))} in {page}")
    raise tl.UsageError(
        f"{origin} is not UTF-8, and does not say which code page it is in. Name it with "
        f"--encoding." + (f" Line {line} has {', '.join(readings)}." if readings else "")
    )
