"""The `.onnx` format."""

import contextlib
import os
from pathlib import Path
from typing import Any, BinaryIO, Literal

import attrs

import tapeloom as tl
from tapeloom.extend import import_extra, model_from_snapshot
from tapeloom_plugins.formats.runs.outputs import check_output


def _optional_path(value: object) -> object:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


@attrs.frozen
class Onnx(tl.Serializer):
    """ONNX files. The onnx package loads only when one is read or written.

    Attributes:
        into: Write a copy of this ONNX file with the model's weights in it, and no new graph.
        state: Make the recurrent state inputs and outputs of the new graph.
        graph: Write a trainer's whole step, or its loss and gradients, in place of the model.
        example: A batch, whose kinds of targets, weights and mask that `graph` is to take.
        whole_task: Write a table, forecast or text model's encoding and decoding with it.
    """

    into: str | None = attrs.field(default=None, converter=_optional_path)
    state: bool = False
    graph: Literal["train_step", "gradients"] | None = attrs.field(default=None, kw_only=True)
    example: tl.Batch | None = attrs.field(default=None, kw_only=True)
    whole_task: bool = attrs.field(default=False, kw_only=True)

    suffixes = (".onnx",)

    def _chosen(self) -> list[str]:
        """Return the names of the options that were given."""
        return [f.name for f in attrs.fields(type(self)) if getattr(self, f.name) is not f.default]

    def outline(self, path: Path) -> tl.Snapshot:
        import_extra("onnx", "onnx", "Reading an ONNX file")
        from tapeloom_plugins.formats.onnx.importing.model import import_snapshot

        if options := self._chosen():
            raise tl.UsageError(
                f"The options for ONNX apply to saving, not to loading. Leave out {options[0]}."
            )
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

    def save(self, snapshot: tl.Snapshot, path: Path, *, backup: bool = False) -> None:
        if self.into is not None and not backup:
            check_output(path, reads=[self.into])
        super().save(snapshot, path, backup=backup)

    def write(self, snapshot: tl.Snapshot, file: BinaryIO) -> None:
        import_extra("onnx", "onnx", "Writing an ONNX file")
        from tapeloom_plugins.formats.onnx.exporting import export_model, fold_layouts, write_back
        from tapeloom_plugins.formats.onnx.whole_task import export_task, warn_of_encoding

        if self.graph is not None or self.example is not None:
            file.write(_encoded(self._training_file(snapshot)))
            return
        if self.into is not None and (others := self._chosen()[1:]):
            raise tl.UsageError(
                f"Write-back keeps the original inputs. Leave out into or {others[0]}."
            )
        model = model_from_snapshot(snapshot, backend="numpy")
        if self.whole_task:
            proto = export_task(model, state=self.state)
        elif self.into is None:
            proto = export_model(model, state=self.state)
            fold_layouts(proto)
            warn_of_encoding(model)
        else:
            proto = write_back(model, self.into)
        file.write(_encoded(proto))

    def _training_file(self, snapshot: tl.Snapshot) -> Any:
        from tapeloom_plugins.formats.onnx.training import export_training

        if self.graph is None:
            raise tl.UsageError('An example is for graph="train_step" or graph="gradients".')
        if others := [name for name in self._chosen() if name not in ("graph", "example", "state")]:
            raise tl.UsageError(
                f"graph={self.graph!r} writes a new graph that trains on encoded batches. "
                f"Leave out {' and '.join(others)}."
            )
        return export_training(snapshot, self.graph, self.example, state=self.state)


def _encoded(proto: Any) -> bytes:
    """Return the bytes of a model, if protobuf can read them back."""
    import onnx
    from google.protobuf.message import EncodeError  # type: ignore[import-untyped, unused-ignore]

    with contextlib.suppress(EncodeError, ValueError):  # Not all its versions refuse by themselves.
        content: bytes = proto.SerializeToString()
        if len(content) <= onnx.checker.MAXIMUM_PROTOBUF:
            return content
    raise tl.UsageError(
        "Nothing was written: an ONNX file holds less than 2 GB, and this model needs more, with "
        "any weights that its original keeps in external files. Save a .tape or .safetensors."
    )
