"""Turning a file's bytes into text, without guessing where a guess could be wrong."""

import codecs
import os
import sys
from collections.abc import Iterable
from pathlib import Path

import tapeloom as tl

# UTF-32 comes first, because its little-endian mark begins with that of UTF-16.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
_INSPECTED_BYTES = 4096


def read_text(
    path: str | os.PathLike[str], encoding: str | None = None, *, keep_bytes: bool = False
) -> str:
    """Return the text of a file, or of standard input for `-`.

    With `keep_bytes`, bytes that are not UTF-8 survive as surrogates, for a model of bytes.
    """
    try:
        data = sys.stdin.buffer.read() if path == "-" else Path(path).read_bytes()
    except OSError as error:
        raise tl.FileError(f"Cannot read {path}: {error.strerror or error}.") from error
    marked = next((name for mark, name in _MARKS.items() if data.startswith(mark)), None)
    encoding = marked or encoding or _unmarked_encoding(data[:_INSPECTED_BYTES])
    try:
        text = data.decode(encoding, "surrogateescape" if keep_bytes else "strict")
    except LookupError:
        raise tl.UsageError(
            f"{encoding!r} is not a text encoding. Give one such as utf-8, cp1252 or shift_jis."
        ) from None
    except UnicodeDecodeError as error:
        line = error.object[: error.start].decode(encoding, "replace").count("\n") + 1
        raise tl.FileError(
            f"{path} is not {error.encoding} text: line {line} has the byte "
            f"0x{error.object[error.start]:02X}. Name its encoding, such as --encoding cp1252."
        ) from None
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise tl.FileError(
            f"{path} is not plain text: line {line} has a NUL character. "
            "Unpack it or save it as text, or name its encoding with --encoding."
        )
    if not text:
        raise tl.FileError(f"{path} is empty.")
    return text


def read_texts(paths: Iterable[str | os.PathLike[str]], encoding: str | None = None) -> str:
    """Return several files as one text, in which each starts on a new line."""
    *earlier, last = (read_text(path, encoding) for path in paths)
    return "".join(text if text[-1] in "\r\n" else text + "\n" for text in earlier) + last


def _unmarked_encoding(head: bytes) -> str:
    """Tell UTF-16 by its zero bytes: UTF-8 text has none, and here they favour one side."""
    even, odd = head[0::2].count(0), head[1::2].count(0)
    if max(even, odd) > max(8 * min(even, odd), len(head) // 32):
        return "utf-16-be" if even > odd else "utf-16-le"
    return "utf-8"
