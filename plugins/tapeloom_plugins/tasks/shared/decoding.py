"""Turning the bytes of a table or a text file into text."""

import re
from typing import NamedTuple

import tapeloom as tl

# Encodings by the names that chardet gives them.
_WITH_A_MARK = ("utf-8-sig", "utf-16", "utf-32")
_UNICODE = ("utf-8", *_WITH_A_MARK, "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be")
_CODE_PAGES = (
    *(f"cp{number}" for number in range(1250, 1259)),
    *("cp874", "cp850", "cp866", "koi8-r", "mac-roman"),
    *("cp932", "euc_jp", "cp949", "gb18030", "big5hkscs"),
)
# A lone £ or ï fits other code pages a little better, but is far likelier to be Western. No list of
# pages avoids that, and a larger head start misreads short tables of Czech or DOS names.
_HEAD_START = {"cp1252": 0.007}
# chardet knows Japanese by its kana, so names in kanji alone score twice as high as Chinese.
_WEIGHT = {"euc_jis_2004": 2.5}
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

    guesses = chardet.detect_all(
        data,
        ignore_threshold=True,
        max_bytes=len(data) + 1,  # The only accent may be in the last line.
        include_encodings=(*_UNICODE, *_CODE_PAGES),
        compat_names=False,
    )
    best = max(
        guesses,
        key=lambda one: (
            one["confidence"] * _WEIGHT.get(name := str(one["encoding"]), 1)
            + _HEAD_START.get(name, 0)
        ),
    )
    found, page = best["encoding"] or "cp1252", None
    if found in _WITH_A_MARK or (found in _UNICODE and not encoding):
        encoding = found
    elif not encoding and not keep_bytes:
        page = usual if usual and not usual.lower().startswith("utf") else found
        encoding, page = ("utf-8", None) if _is_mostly_utf8(data) else (page, page)
    try:
        text = data.decode(encoding or "utf-8", "surrogateescape" if keep_bytes else "strict")
    except LookupError:
        raise tl.UsageError(
            f"{encoding!r} is not a text encoding. Give --encoding a name such as cp1250."
        ) from None
    except UnicodeDecodeError as error:
        refuse_binary(data[:_INSPECTED].decode("latin-1"), origin)
        line = error.object[: error.start].decode(encoding or "utf-8", "replace").count("\n") + 1
        raise refusal(
            f"{origin} is not valid {encoding}: line {line} has the byte "
            f"0x{error.object[error.start]:02X}. Retype that line, name the file's encoding with "
            "--encoding, or save it again as UTF-8."
        ) from None
    return Decoded(text, page, page and _note(text, page, origin))


def refuse_binary(text: str, origin: str) -> None:
    """Raise an error if the start of `text` has more control characters than text ever does."""
    start = text[:_INSPECTED]
    if len(re.findall("[\x01-\x08\x0e-\x19]", start)) > max(1, len(start) / 50):
        raise tl.FileError(
            f"{origin} is not a text file. Save a table as CSV or xlsx, and a text as plain text."
        )


def _is_mostly_utf8(data: bytes) -> bool:
    """Whether this is UTF-8 but for a few bytes, which a code page would garble throughout."""
    lenient = data.decode("utf-8", "replace")
    return len(lenient) - len(lenient.encode("ascii", "ignore")) >= 5 * lenient.count("\ufffd")


def _note(text: str, page: str, origin: str) -> str:
    """Quote the first cell or phrase beyond ASCII, from which a user can tell a wrong code page."""
    position = len(re.split("[^\0-\x7f]", text, maxsplit=1)[0])
    before = re.split("[\r\n,;\t]", text[max(0, position - 20) : position])[-1]
    after = re.split("[\r\n,;\t]", text[position : position + 40])[0]
    return (
        f"{origin} is not UTF-8, so it was read as {page.replace('cp125', 'Windows-125')}: line "
        f"{len(text[: position + 1].splitlines())} has {(before + after).strip()!r}. If that looks "
        "wrong, pass --encoding."
    )
