"""What the npz and safetensors formats share.

Both store weights by name. The rest of the model, such as its graph, goes in a *note*: a string
that other programs ignore.
"""

import base64
import io
from collections.abc import Mapping
from pathlib import Path
from typing import Any, cast

import attrs

import tapeloom as tl
from tapeloom_plugins.formats.array_files.pytorch_names import rename
from tapeloom_plugins.formats.tape_format.reading import parse_tape
from tapeloom_plugins.formats.tape_format.writing import write_tape

_NOTED = ("version", "graph", "dtype", "seed", "metadata", "stream")


@attrs.frozen
class ArrayFile(tl.Serializer):
    """A format of named arrays: the weights that `tl.load` gives, and no training state."""

    def weights_for(
        self, model: tl.Model, weights: Mapping[str, tl.Array]
    ) -> Mapping[str, tl.Array]:
        return rename(weights, model.graph)


def split(snapshot: tl.Snapshot) -> tuple[dict[str, Any], str]:
    """Return the weights, and the note: a `.tape` file of all but the weights, in base64."""
    kept, note = snapshot.get("kept", {}), io.BytesIO()
    write_tape(cast(tl.Snapshot, {k: v for k, v in snapshot.items() if k in _NOTED}), note)
    chosen = kept.get("best") or kept.get("average") or kept.get("latest") or {}
    weights = {**snapshot["parameters"], **chosen}
    return weights, base64.b64encode(note.getvalue()).decode()


def join(weights: dict[str, Any], note: str | bytes | None, path: Path) -> tl.Snapshot:
    """Undo `split`. Another program's file has no note, and so gives weights alone."""
    if note is None:
        return {"version": 1, "parameters": weights}
    try:
        tape = io.BytesIO(base64.b64decode(note, validate=True))
    except ValueError as error:
        raise tl.FileError(f"{path} is damaged: its note of the model is not base64.") from error
    snapshot = parse_tape(tape, path)
    snapshot["parameters"] = weights
    return snapshot
