"""The `.onnx` format."""

import os
from pathlib import Path
from typing import Any, BinaryIO

import attrs

import tapeloom as tl
from tapeloom.extend import import_extra, model_from_snapshot


def _optional_path(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


@attrs.frozen
class Onnx(tl.Serializer):
    """ONNX files. The onnx package loads only when one is read or written.

    Attributes:
        into: Write a copy of this ONNX file with the model's weights in it, and no new graph.
        state: Make the recurrent state inputs and outputs of the new graph.
    """

    into: str | None = attrs.field(default=None, converter=_optional_path)
    state: bool = False

    suffixes = (".onnx",)

    def outline(self, path: Path) -> tl.Snapshot:
        import_extra("onnx", "onnx", "Reading an ONNX file")
        from tapeloom_plugins.formats.onnx.importing.model import import_snapshot

        if self.into is not None or self.state:
            raise tl.UsageError("The options into and state apply to saving, not to loading.")
        try:
            snapshot, problems = import_snapshot(path)
        except MemoryError as error:
            raise tl.FileError(f"{path} is damaged, or too large for memory. {error}") from error
        if problems:
            snapshot["problems"] = problems
        return snapshot

    def read(self, path: Path) -> tl.Snapshot:
        snapshot = self.outline(path)
        if "problems" in snapshot:
            listed = "".join(f"\n  {problem}" for problem in snapshot["problems"])
            raise tl.FileError(f"{path} cannot be imported as it is:{listed}")
        return snapshot

    def write(self, snapshot: tl.Snapshot, file: BinaryIO) -> None:
        import_extra("onnx", "onnx", "Writing an ONNX file")
        from tapeloom_plugins.formats.onnx.exporting import export_model, write_back

        if self.into is not None and self.state:
            raise tl.UsageError("Write-back keeps the original inputs. Leave out into or state.")
        model = model_from_snapshot(snapshot, backend="numpy")
        if self.into is None:
            proto = export_model(model, state=self.state)
        else:
            proto = write_back(model, self.into)
        file.write(proto.SerializeToString())
