"""What the npz and safetensors formats share.

Both store weights by name. The rest of the model, such as its graph, goes with their checksums
in a *note*: a string that other programs ignore.
"""

import base64
import io
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import cast

import attrs
import numpy as np

import tapeloom as tl
from tapeloom.internal import weights_for_use
from tapeloom_plugins.formats.tape_format.reading import parse_tape
from tapeloom_plugins.formats.tape_format.writing import write_tape
from tapeloom_plugins.formats.weights.pytorch_names import rename

_NOTED = ("version", "graph", "dtype", "seed", "precision", "metadata", "stream")


@attrs.frozen
class ArrayFile(tl.Serializer):
    """A format of named arrays: the weights that `tl.load` gives, and no training state."""

    def weights_for(
        self, model: tl.Model, weights: Mapping[str, tl.Array]
    ) -> Mapping[str, tl.Array]:
        return rename(weights, model.graph)


def split(snapshot: tl.Snapshot) -> tuple[dict[str, tl.Array], str]:
    """Return the weights, and the note: a `.tape` file of all but the weights, in base64."""
    weights, note = weights_for_use(snapshot), io.BytesIO()
    noted = {key: value for key, value in snapshot.items() if key in _NOTED}
    write_tape(cast(tl.Snapshot, noted | {"checksums": _checksums(weights)}), note)
    return weights, base64.b64encode(note.getvalue()).decode()


def join(
    weights: dict[str, tl.Array], note: str | bytes | None, path: Path, *, check: bool
) -> tl.Snapshot:
    """Undo `split`. Another program's file has no note, and so gives weights alone."""
    if note is None:
        return {"version": 1, "parameters": weights}
    try:
        tape = io.BytesIO(base64.b64decode(note, validate=True))
    except ValueError as error:
        raise tl.FileError(f"{path} is damaged: its note of the model is not base64.") from error
    snapshot = parse_tape(tape, path)
    written = cast(dict[str, object], snapshot).pop("checksums", None)
    if check and isinstance(written, dict) and written != (found := _checksums(weights)):
        name = next(name for name in written | found if written.get(name) != found.get(name))
        raise tl.FileError(
            f"{path} is damaged: the tensor {name!r} does not match its checksum. Use a backup. "
            "If you changed the weights on purpose, give them to load_weights as a dict."
        )
    snapshot["parameters"] = weights
    return snapshot


def _checksums(weights: Mapping[str, tl.Array]) -> dict[str, int]:
    """Return the CRC-32 of each array's dtype, shape and bytes, in little-endian C order."""
    checksums = {}
    for name, array in weights.items():
        stored = np.asarray(array, array.dtype.newbyteorder("<"), order="C")
        form = f"{stored.dtype.str}{stored.shape}".encode()
        checksums[name] = zlib.crc32(stored.reshape(-1).view(np.uint8).data, zlib.crc32(form))
    return checksums
