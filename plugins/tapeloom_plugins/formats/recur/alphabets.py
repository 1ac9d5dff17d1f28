"""The two forms in which recur's text models keep their alphabet in the metadata string."""

import json
import re
import string
import urllib.parse
from collections.abc import Mapping
from typing import Any

_LINES = re.compile(
    rb"alphabet (\S+)\ncollapse_chars (\S*)\nutf8 ([01])\n"
    rb"collapse_space ([01])\ncase_insensitive ([01])\n?"
)


def stored_settings(metadata: str | bytes | None) -> dict[str, object]:
    """Return the settings in either form, or none: metadata is free text, and may be anything."""
    raw = metadata.encode() if isinstance(metadata, str) else metadata or b""
    try:
        if lines := _LINES.fullmatch(raw):
            utf8, collapse_space, case_insensitive = (flag == b"1" for flag in lines.groups()[2:])
            alphabet, collapsed = (
                urllib.parse.unquote_to_bytes(value).decode("utf-8" if utf8 else "latin-1")
                for value in lines.groups()[:2]
            )
            return {
                "alphabet": alphabet,
                "collapse_chars": collapsed,
                "utf8": utf8,
                "collapse_space": collapse_space,
                "case_insensitive": case_insensitive,
            }
        settings = json.loads(raw)
    except (ValueError, RecursionError):
        return {}
    return settings if isinstance(settings, dict) else {}


def text_metadata(
    settings: dict[str, Any], inputs: int, outputs: int, *, shifted: bool
) -> dict[str, object] | None:
    """Return the `text` entry of a model's metadata, if the settings fit a net of these sizes."""
    symbols, collapsed = settings.get("alphabet"), settings.get("collapse_chars") or ""
    classes = settings.get("classnames") or []
    if not (
        isinstance(classes, list)
        and all(isinstance(item, str) for item in (symbols, collapsed, *classes))
        and symbols
        and len(symbols) * (len(classes) or 1) == outputs
        and len(symbols) - shifted <= inputs
    ):
        return None
    alphabet = alphabet_of(settings)
    return {"version": 1, "alphabet": alphabet, "classes": classes, "input_shift": int(shifted)}


def alphabet_of(settings: dict[str, Any]) -> dict[str, Any]:
    """Return the fields of the alphabet that folds text as recur does with these settings."""
    symbols = settings["alphabet"]
    aliases = dict.fromkeys(settings.get("collapse_chars") or "", symbols[0])
    if settings.get("case_insensitive"):
        aliases |= {small.upper(): small for small in string.ascii_lowercase if small in symbols}
    return {
        "symbols": symbols,
        "normalize": False,
        "lowercase": False,
        "per_byte": not settings.get("utf8"),
        "aliases": {alias: symbol for alias, symbol in aliases.items() if alias not in symbols},
        "unknown": max(0, symbols.find(" ")),
        "collapse_space": bool(settings.get("collapse_space")),
    }


def folds_capitals(symbols: str, aliases: Mapping[str, str]) -> bool | None:
    """Whether an alphabet is what recur calls case-insensitive, or None if no letter shows it."""
    # The capital of symbol 0 may count as that symbol just because it is rare.
    letters = set(symbols[1:]).intersection(string.ascii_lowercase)
    return any(aliases.get(small.upper()) == small for small in letters) if letters else None


def as_lines(text: dict[str, Any], inputs: int, outputs: int, *, shifted: bool) -> str | None:
    """Return the line form from which `text_metadata` makes `text` again, or None if none does."""
    alphabet = text["alphabet"]
    symbols, aliases, utf8 = alphabet["symbols"], alphabet["aliases"], not alphabet["per_byte"]
    collapsed = "".join(alias for alias, symbol in aliases.items() if symbol == symbols[0])

    def quoted(characters: str) -> str:
        raw = characters.encode("utf-8" if utf8 else "latin-1", "replace")
        return "".join(chr(b) if 32 < b < 127 and b != ord("%") else f"%{b:02x}" for b in raw)

    lines = (
        f"alphabet {quoted(symbols)}\ncollapse_chars {quoted(collapsed)}\nutf8 {utf8:d}\n"
        f"collapse_space {alphabet['collapse_space']:d}\n"
        f"case_insensitive {bool(folds_capitals(symbols, aliases)):d}\n"
    )
    again = text_metadata(stored_settings(lines), inputs, outputs, shifted=shifted)
    return lines if again == text else None
