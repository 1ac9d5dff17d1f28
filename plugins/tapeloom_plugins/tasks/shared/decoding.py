"""Turning the bytes of a table or a text file into text."""

import codecs
import re
from typing import NamedTuple

import tapeloom as tl

# Encodings by the names that chardet gives them.
_WITH_A_MARK = ("utf-8-sig", "utf-16", "utf-32")
_WIDE = ("utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be")
WESTERN = "cp1252"
_OTHER_SCRIPTS = ("cp1251", "cp1253", "cp1255", "cp1256", "cp932", "cp949", "gb18030", "big5hkscs")
# Western text has an accent here and there, where other scripts have whole words of high bytes.
# Only a file with such a word is tried in them: chardet would take a short "café" for Cyrillic.
_FOREIGN_WORD = re.compile(
    rb"""[\x80-\xff] (?:  # Starting with one class of bytes makes the search fast.
        [\x80-\xff]{3}  # Four high bytes in a row,
        | (?<=[\x81-\x9f]) [\x40-\xfc] (?:[\x81-\x9f][\x40-\xfc]){2}  # three Shift JIS letters,
        | (?<=[\x81\x8d\x8f\x90\x9d])  # or a byte that Windows-1252 lacks.
    )""",
    re.VERBOSE,
)
_INSPECTED = 4096


class Decoded(NamedTuple):
    """A file's text.

    Attributes:
        text: Without its byte order mark.
        code_page: The code page that was assumed, if the file is not Unicode and none was named.
        note: A sentence about that assumption, which the user should see.
    """

    text: str
    code_page: str | None = None
    note: str | None = None


def decode(
    data: bytes,
    origin: str,
    encoding: str | None = None,
    *,
    usual: str | None = None,
    keep_bytes: bool = False,
    refusal: type[tl.TapeloomError] = tl.UsageError,
) -> Decoded:
    """Decode by the byte order mark if there is one, else by `encoding`, else as chardet finds.

    Args:
        data: The whole file.
        origin: Its name, for messages.
        encoding: The one that the user named.
        usual: The encoding of the training file, for a later file that is not Unicode.
        keep_bytes: Keep bytes that are not UTF-8 as surrogates, and assume no code page.
        refusal: The class of the error for bytes that cannot be decoded.
    """
    import chardet  # Here, so that a program which reads no file does not wait for it.

    foreign = None if encoding or data.isascii() else _FOREIGN_WORD.search(data)
    code_pages = (WESTERN, *_OTHER_SCRIPTS) if foreign else (WESTERN,)
    found = chardet.detect(
        data,
        max_bytes=len(data) + 1,  # The only accent may be in the last line.
        include_encodings=("utf-8", *_WITH_A_MARK, *_WIDE, *code_pages),
        compat_names=False,
    )["encoding"]
    if found in _WITH_A_MARK or (found in _WIDE and not encoding):
        encoding = found
    try:
        return Decoded(
            data.decode(encoding or "utf-8", "surrogateescape" if keep_bytes else "strict")
        )
    except LookupError:
        raise tl.UsageError(
            f"{encoding!r} is not a text encoding. Give --encoding a name such as cp1250."
        ) from None
    except UnicodeDecodeError as error:
        if encoding:
            line = error.object[: error.start].decode(encoding, "replace").count("\n") + 1
            raise refusal(
                f"{origin} is not valid {encoding}: line {line} has the byte "
                f"0x{error.object[error.start]:02X}. Name its encoding with --encoding, or save "
                "it again as UTF-8."
            ) from None
        position = error.start

    refuse_binary(data[:_INSPECTED].decode("latin-1"), origin)
    if usual and not codecs.lookup(usual).name.startswith("utf"):
        note = f"{origin} is not UTF-8, so it was read as {usual}, as in training."
        return Decoded(decode(data, origin, usual, refusal=refusal).text, usual, note)
    if _is_mostly_utf8(data):
        raise refusal(
            f"{origin}, line {_line_at(data, position)} is not valid UTF-8, although the rest of "
            "the file is. Retype that line, or name the file's encoding with --encoding."
        )
    page = found if found and found in code_pages else WESTERN
    note = _note(data, foreign.start() if foreign else position, page, origin)
    return Decoded(decode(data, origin, page, refusal=refusal).text, page, note)


def refuse_binary(text: str, origin: str) -> None:
    """Raise an error if the start of `text` has more control characters than text ever does."""
    start = text[:_INSPECTED]
    if len(re.findall("[\x01-\x08\x0e-\x19]", start)) > max(1, len(start) / 50):
        raise tl.FileError(
            f"{origin} is not a text file. Save a table as CSV or xlsx, and a text as plain text."
        )


def _is_mostly_utf8(data: bytes) -> bool:
    """Whether this is UTF-8 with a few damaged bytes, which a code page would garble throughout."""
    lenient = data.decode("utf-8", "replace")
    beyond_ascii = len(lenient) - len(lenient.encode("ascii", "ignore"))
    return beyond_ascii > 4 * lenient.count("\ufffd")


def _line_at(data: bytes, position: int) -> int:
    return len(data[: position + 1].splitlines())


def _note(data: bytes, position: int, page: str, origin: str) -> str:
    """Quote the cell or phrase at `position`, from which a user can tell a wrong code page."""
    separators = rb"[\r\n,;\t]"
    before = re.split(separators, data[max(0, position - 20) : position])[-1]
    after = re.split(separators, data[position : position + 40])[0]
    sample = (before + after).decode(page, "ignore").strip()
    return (
        f"{origin} is not UTF-8, so it was read as {'Windows-1252' if page == WESTERN else page}: "
        f"line {_line_at(data, position)} has {sample!r}. If that looks wrong, pass --encoding."
    )
