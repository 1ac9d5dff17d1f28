"""The safetensors format, through its own library."""

from pathlib import Path
from typing import Any, BinaryIO

import attrs
import numpy as np

import tapeloom as tl
from tapeloom.extend import import_extra
from tapeloom_plugins.formats.array_files.base import ArrayFile, join, split

_HEADER_BYTES = 100_000_000  # The most that the library reads.
_DTYPES = {
    "BOOL": "?",
    "BF16": "<f4",  # NumPy has no such type, and float32 holds it exactly.
    **{f"F{8 * size}": f"<f{size}" for size in (2, 4, 8)},
    **{f"{kind.upper()}{8 * size}": f"<{kind}{size}" for kind in "iu" for size in (1, 2, 4, 8)},
}


def _library(module: str = "safetensors") -> Any:
    return import_extra(module, "safetensors", "A .safetensors file")


@attrs.frozen
class SafetensorsFile(ArrayFile):
    """One tensor for each parameter. The note of the model is the metadata's `tapeloom` entry."""

    suffixes = (".safetensors",)

    def write(self, snapshot: tl.Snapshot, file: BinaryIO) -> None:
        weights, note = split(snapshot)
        if len(note) + sum(len(name) + 200 for name in weights) > _HEADER_BYTES:
            raise tl.UsageError(
                "The model's 'metadata' and graph are too large for a safetensors header. "
                "Save as .tape."
            )
        # The library takes an array's memory as it lies, whatever its strides.
        weights = {name: np.asarray(array, order="C") for name, array in weights.items()}
        file.write(_library("safetensors.numpy").save(weights, {"tapeloom": note}))

    def read(self, path: Path) -> tl.Snapshot:
        return _read(path, contents=True)

    def outline(self, path: Path) -> tl.Snapshot:
        return _read(path, contents=False)


def _read(path: Path, *, contents: bool) -> tl.Snapshot:
    library = _library()
    try:
        with library.safe_open(str(path), framework="np") as file:
            note, names = (file.metadata() or {}).get("tapeloom"), file.keys()
            slices = {name: file.get_slice(name) for name in names}
            dtypes = {name: entry.get_dtype() for name, entry in slices.items()}
            for name, dtype in dtypes.items():
                if dtype not in _DTYPES:
                    raise tl.FileError(f"In {path}, {name!r} is {dtype}. Save it as float32.")
            if not contents:
                weights = {
                    name: np.broadcast_to(np.zeros((), _DTYPES[dtypes[name]]), entry.get_shape())
                    for name, entry in slices.items()
                }
            elif "BF16" in dtypes.values():
                weights = {k: _widened(raw) for k, raw in library.deserialize(path.read_bytes())}
            else:
                weights = {name: file.get_tensor(name) for name in names}
    except (library.SafetensorError, ValueError) as error:
        raise tl.FileError(f"{path} is damaged, or not a safetensors file: {error}.") from error
    return join(weights, note, path, check=contents)


def _widened(raw: dict[str, Any]) -> tl.Array:
    """A bfloat16 is the upper half of a float32."""
    if raw["dtype"] == "BF16":
        flat = (np.frombuffer(raw["data"], "<u2").astype(np.uint32) << 16).view(np.float32)
    else:
        flat = np.frombuffer(raw["data"], _DTYPES[raw["dtype"]])
    return flat.reshape(raw["shape"])
