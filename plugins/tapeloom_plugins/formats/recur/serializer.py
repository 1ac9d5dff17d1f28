"""The `.net` format."""

from pathlib import Path
from typing import BinaryIO

import attrs

import tapeloom as tl

_FIRST_KEYS = (b"save_format_version", b"i_size")
_FIRST_KEY_AT = 2056


@attrs.frozen
class RecurNet(tl.Serializer):
    """recur's files. The modules that do the work load only for one of those.

    Attributes:
        approximate: Write a net from before version 8, although version 10 clips differently.
        adaptive_depth: Read a net so that its stored threshold limits and adapts the depth of BPTT.
    """

    approximate: bool = False
    adaptive_depth: bool = False

    suffixes = (".net",)

    @classmethod
    def recognises(cls, path: Path, head: bytes) -> bool:
        return head.startswith(_FIRST_KEYS, _FIRST_KEY_AT) or super().recognises(path, head)

    def read(self, path: Path) -> tl.Snapshot:
        from tapeloom_plugins.formats.recur import container, fields, importing, migrators

        try:
            found = migrators.upgraded(fields.decode(container.read_records(path.read_bytes())))
            return importing.import_net(found, adaptive_depth=self.adaptive_depth)
        except (tl.FileError, tl.UsageError) as error:
            raise tl.FileError(f"Cannot read {path} as a recur net. {error}") from error

    def write(self, snapshot: tl.Snapshot, file: BinaryIO) -> None:
        from tapeloom_plugins.formats.recur import container, exporting, fields, migrators

        try:
            records = fields.encode(exporting.export_net(snapshot, approximate=self.approximate))
            migrators.upgraded(fields.decode({k: memoryview(v) for k, v in records.items()}))
        except tl.UsageError:
            raise
        except (tl.FileError, LookupError, TypeError, ValueError, ArithmeticError) as error:
            raise tl.UsageError(
                f"This would not be a valid recur net: {error} "
                "Check the weights and metadata['recur'], or save as .tape."
            ) from error
        container.write_records(records, file)
