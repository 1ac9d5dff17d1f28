"""NumPy's zip of arrays."""

import math
import tokenize
import zipfile
import zlib
from pathlib import Path
from typing import BinaryIO

import attrs
import numpy as np

import tapeloom as tl
from tapeloom_plugins.formats.array_files.base import ArrayFile, join, split

_NOTE = "tapeloom:"
_GREATEST_DEFLATION = 1032
_FAULTS = (
    zipfile.BadZipFile,
    zlib.error,
    EOFError,
    RuntimeError,
    SyntaxError,
    tokenize.TokenError,
    TypeError,
    ValueError,
)


@attrs.frozen
class NpzFile(ArrayFile):
    """One array for each parameter. The note of the model is the archive's comment, if it fits."""

    suffixes = (".npz",)

    def write(self, snapshot: tl.Snapshot, file: BinaryIO) -> None:
        weights, note = split(snapshot)
        with zipfile.ZipFile(file, "w") as archive:
            for name, array in weights.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.lib.format.write_array(member, array, allow_pickle=False)
            if len(_NOTE + note) < 2**16:  # There, numpy.load shows nothing but the weights.
                archive.comment = (_NOTE + note).encode()
            else:
                archive.writestr(zipfile.ZipInfo(_NOTE), note)

    def read(self, path: Path) -> tl.Snapshot:
        return _read(path, contents=True)

    def outline(self, path: Path) -> tl.Snapshot:
        return _read(path, contents=False)


def _read(path: Path, *, contents: bool) -> tl.Snapshot:
    weights, note = {}, None
    try:
        with zipfile.ZipFile(path) as archive:
            _check_sizes(archive.infolist(), path.stat().st_size)
            if archive.comment.startswith(_NOTE.encode()):
                note = archive.comment[len(_NOTE) :]
            for member in archive.infolist():
                if member.filename == _NOTE:
                    note = archive.read(member)
                else:
                    weights[member.filename.removesuffix(".npy")] = _array(
                        archive, member, contents
                    )
    except _FAULTS as error:
        raise tl.FileError(f"{path} is damaged, or not an npz file of weights: {error}") from error
    return join(weights, note, path, check=contents)


def _check_sizes(members: list[zipfile.ZipInfo], size: int) -> None:
    """NumPy allocates whatever a file claims, so the claims are compared with its size first."""
    ratios = {zipfile.ZIP_STORED: 1, zipfile.ZIP_DEFLATED: _GREATEST_DEFLATION}
    if sum(member.compress_size for member in members) > size or any(
        member.file_size > member.compress_size * ratios.get(member.compress_type, -1)
        for member in members
    ):
        raise ValueError("it claims more bytes than it can hold, or an unusual compression.")


def _array(archive: zipfile.ZipFile, member: zipfile.ZipInfo, contents: bool) -> tl.Array:
    with archive.open(member) as file:
        if np.lib.format.read_magic(file) == (1, 0):
            shape, _, dtype = np.lib.format.read_array_header_1_0(file)
        else:
            shape, _, dtype = np.lib.format.read_array_header_2_0(file)
        if dtype.hasobject:
            raise ValueError(
                f"{member.filename} is a pickle, which is never loaded because it can run code."
            )
        if (
            not dtype.itemsize
            or math.prod(shape) * dtype.itemsize != member.file_size - file.tell()
        ):
            raise ValueError(f"{member.filename} claims the shape {shape}, but has another size.")
        if not contents:
            return np.broadcast_to(np.zeros((), dtype), shape)
        file.seek(0)
        return np.lib.format.read_array(file, allow_pickle=False)
