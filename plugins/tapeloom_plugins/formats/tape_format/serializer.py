"""The `.tape` format as a serializer."""

from pathlib import Path
from typing import BinaryIO

import attrs

import tapeloom as tl
from tapeloom_plugins.formats.tape_format.layout import MAGIC
from tapeloom_plugins.formats.tape_format.reading import read_tape
from tapeloom_plugins.formats.tape_format.writing import write_tape


@attrs.frozen
class TapeFile(tl.Serializer):
    """Tapeloom's own format, which holds a whole snapshot and checks every byte."""

    suffixes = (".tape",)

    @classmethod
    def recognises(cls, path: Path, head: bytes) -> bool:
        return head.startswith(MAGIC) or super().recognises(path, head)

    def write(self, snapshot: tl.Snapshot, file: BinaryIO) -> None:
        write_tape(snapshot, file)

    def read(self, path: Path) -> tl.Snapshot:
        return read_tape(path)

    def outline(self, path: Path) -> tl.Snapshot:
        return read_tape(path, tensors=False)
