"""Reading the text files that the `text` commands are given."""

import os
import sys
from collections.abc import Iterable
from pathlib import Path

import tapeloom as tl
from tapeloom_plugins.tasks.shared.decoding import decode
from tapeloom_plugins.tasks.shared.notes import tell


def read_text(
    path: str | os.PathLike[str], encoding: str | None = None, *, keep_bytes: bool = False
) -> str:
    """Return the text of a file, or of standard input for `-`.

    If a code page had to be assumed, a note says so.
    With `keep_bytes`, bytes that are not UTF-8 survive as surrogates, for a model of bytes.
    """
    try:
        data = sys.stdin.buffer.read() if path == "-" else Path(path).read_bytes()
    except OSError as error:
        raise tl.FileError(f"Cannot read {path}: {error.strerror or error}.") from error
    text, _, note = decode(data, str(path), encoding, keep_bytes=keep_bytes, refusal=tl.FileError)
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise tl.FileError(
            f"{path} is not plain text: line {line} has a NUL character. "
            "Unpack it or save it as text, or name its encoding with --encoding."
        )
    if not text:
        raise tl.FileError(f"{path} is empty.")
    tell([note] if note else [])
    return text


def read_texts(paths: Iterable[str | os.PathLike[str]], encoding: str | None = None) -> str:
    """Return several files as one text, in which each starts on a new line."""
    *earlier, last = (read_text(path, encoding) for path in paths)
    return "".join(text if text[-1] in "\r\n" else text + "\n" for text in earlier) + last
