"""The file: a format's name and version, and a snapshot."""

import json
from pathlib import Path
from typing import Any, BinaryIO

import attrs

import tapeloom as tl
from tapeloom.extend import migrate
from tapeloom_json.values import decode, encode

FORMAT, VERSION = "tapeloom-json", 1


@attrs.frozen
class JSON(tl.Serializer):
    """A whole snapshot as standard JSON, from which a run resumes exactly."""

    suffixes = (".json",)

    @classmethod
    def recognises(cls, path: Path, head: bytes) -> bool:
        return f'"{FORMAT}"'.encode() in head[:64] or super().recognises(path, head)

    def write(self, snapshot: tl.Snapshot, file: BinaryIO) -> None:
        document = {"format": FORMAT, "version": VERSION, "snapshot": encode(snapshot)}
        file.write(f"{_laid_out(document)}\n".encode(errors="backslashreplace"))

    def read(self, path: Path) -> tl.Snapshot:
        try:
            document = json.loads(path.read_bytes())
            if not isinstance(document, dict) or document.get("format") != FORMAT:
                raise tl.FileError(f"{path} is JSON, but not a Tapeloom checkpoint.")
            document = migrate(FORMAT, document, document["version"], VERSION)
            return dict(decode(document["snapshot"]))
        except (ValueError, LookupError, TypeError, OverflowError, RecursionError) as error:
            raise tl.FileError(f"{path} is damaged: {error!r}.") from error


def _laid_out(value: Any, indent: str = "") -> str:
    """Indent as `json.dumps` does, but keep each innermost list, such as a row, on one line."""
    inner = indent + "  "
    if isinstance(value, dict) and value:
        items = [f"{_laid_out(key)}: {_laid_out(item, inner)}" for key, item in value.items()]
    elif isinstance(value, list) and any(isinstance(item, dict | list) for item in value):
        items = [_laid_out(item, inner) for item in value]
    else:
        return json.dumps(value, ensure_ascii=False, allow_nan=False)
    opening, closing = "{}" if isinstance(value, dict) else "[]"
    return f"{opening}\n{inner}" + f",\n{inner}".join(items) + f"\n{indent}{closing}"
