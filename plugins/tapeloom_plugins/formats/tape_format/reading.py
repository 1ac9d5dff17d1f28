"""Reading a file that may be damaged or hostile. Every size is checked before it is used."""

import contextlib
import math
import mmap
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import attrs
import msgpack
import numpy as np

import tapeloom as tl
from tapeloom.extend import migrate
from tapeloom_plugins.formats.tape_format import layout, limits
from tapeloom_plugins.formats.tape_format.checksums import Checksums
from tapeloom_plugins.formats.tape_format.errors import damage
from tapeloom_plugins.formats.tape_format.history import completed
from tapeloom_plugins.formats.tape_format.values import (
    Place,
    decode,
    from_bytes,
    spell,
    stored_dtype,
)

MAPPED_BYTES = 2**24
_VIEWED_BYTES = 2**14
_MADV_POPULATE_READ = 22


class Index(NamedTuple):
    """An index that has passed its checksum, still packed."""

    version: int
    offset: int
    packed: bytes


def read_index(file: BinaryIO, path: Path) -> Index:
    """Check the header, the trailer and the index's checksum."""
    header, size = file.read(layout.HEADER_BYTES), file.seek(0, os.SEEK_END)
    if not header.startswith(layout.MAGIC) or header == layout.MAGIC:
        raise damage(path, "the header is not that of a .tape file")
    version, end = header[-1], max(size - layout.TRAILER_BYTES, len(header))
    file.seek(end)
    trailer = layout.parse_trailer(file.read(layout.TRAILER_BYTES))
    fault = "the trailer is missing or wrong, as when a file is cut short"
    if trailer and len(header) <= trailer.offset == end - trailer.length:
        offset, length, checksum = trailer
        with _valid_content(path):
            limits.check_index_size(length)
        file.seek(offset)
        packed = file.read(length)
        fault = "the index does not match the checksum in the trailer"
        if layout.index_checksum(version, packed) == checksum:
            if version <= layout.VERSION:
                return Index(version, offset, packed)
        elif layout.index_checksum(layout.VERSION, packed) == checksum:
            raise damage(
                path,
                f"the header says format version {version}"
                f"{', newer than any known here' if version > layout.VERSION else ''}, "
                f"but the file was written as version {layout.VERSION}",
            )
    if version > layout.VERSION:
        raise tl.FileError(
            f"{path} is in version {version} of the .tape format, newer than version "
            f"{layout.VERSION}, which is the latest known here. Upgrade Tapeloom."
        )
    raise damage(path, fault)


def read_tape(path: Path, *, tensors: bool = True) -> tl.Snapshot:
    """Return the snapshot in a file, with any history that its run folder holds for it."""
    return completed(_read_file(path, tensors=tensors), path, _read_file)


def _read_file(path: Path, *, tensors: bool = True) -> tl.Snapshot:
    """Return the snapshot in a file. Without `tensors`, arrays have only shapes and dtypes."""
    with open(path, "rb") as file:
        return parse_tape(file, path, tensors=tensors)


def parse_tape(file: BinaryIO, path: Path, *, tensors: bool = True) -> tl.Snapshot:
    """Do as `read_tape` does with an open file. `path` names it in errors."""
    index = read_index(file, path)
    with _valid_content(path):
        content = migrate("tape", _unpack(index.packed), index.version, layout.VERSION)
        if type(content["snapshot"]) is not dict:
            raise ValueError("the snapshot is not a map")
        limits.check_sections(content["snapshot"], len(index.packed))
        contents = _contents(file, path, index.offset) if tensors else None
        body = _Body(content["segment_bytes"], index.offset, contents)
        snapshot: tl.Snapshot = decode(content["snapshot"], body.fetch)
        if body.position != index.offset or not isinstance(snapshot, dict):
            raise ValueError("the index does not account for the bytes before it")
        if faults := body.faults():
            raise damage(path, *faults)
        body.check_text()
    return snapshot


@contextlib.contextmanager
def _valid_content(path: Path) -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError, LookupError, AttributeError, OverflowError) as error:
        reason = str(error) if type(error) is ValueError else f"{error!r:.200}"
        raise tl.FileError(f"{path} is not a valid .tape file: {reason}.") from error


def _unpack(packed: bytes) -> Any:
    # msgpack allocates an array when it meets its length, so first see that the items are there.
    walker = msgpack.Unpacker(max_buffer_size=max(len(packed), 1))
    walker.feed(packed)
    try:
        walker.skip()
    except msgpack.StackError:
        raise ValueError(f"the index is nested over {limits.NESTING} deep") from None
    except msgpack.UnpackException:
        raise ValueError("the index is not one whole msgpack value") from None
    del walker
    return msgpack.unpackb(packed)


def _contents(file: BinaryIO, path: Path, size: int) -> object:
    """Return the first bytes of a file as a writable array, whose changes stay in memory."""
    if size >= MAPPED_BYTES and sys.platform == "linux":
        # Mapping saves a copy, but a disk error in a mapped page kills the process. So map only
        # where the kernel can read every page in beforehand, and report failure as an error.
        with contextlib.suppress(OSError, ValueError):
            mapping = mmap.mmap(file.fileno(), size, access=mmap.ACCESS_COPY)
            mapping.madvise(_MADV_POPULATE_READ)
            return np.frombuffer(mapping, np.uint8)
    contents = np.empty(size, np.uint8)
    file.seek(0)
    if file.readinto(contents) != size:  # type: ignore[attr-defined]
        raise damage(path, "it was cut short while it was being read")
    return contents


@attrs.define
class _Body:
    """The tensors of a file. They must fill the space before the index, in the index's order."""

    segment_bytes: int
    end: int
    contents: Any
    position: int = layout.HEADER_BYTES
    _fetched: list[tuple[Place, np.dtype, tl.Array, int]] = attrs.Factory(list)
    _bad_leads: list[str] = attrs.Factory(list)

    def __attrs_post_init__(self) -> None:
        size = self.segment_bytes
        if type(size) is not int or not 0 < size < 2**32 or size % layout.ALIGNMENT:
            raise ValueError(f"segment_bytes is {size!r:.40}, not a 32-bit multiple of 64")

    def fetch(self, description: dict[str, Any], place: Place) -> tl.Array:
        dtype, shape = stored_dtype(description["dtype"], place), description["shape"]
        if len(shape) > 64 or not all(type(length) is int and length >= 0 for length in shape):
            raise ValueError(f"{spell(place)} has the shape {shape!r:.80}")
        size = math.prod(shape) * dtype.itemsize
        if size > self.end - self.position:
            raise ValueError(f"{spell(place)} claims {size:,} bytes, more than the file has left")
        bins = list(layout.segments(self.position, size, self.segment_bytes))
        self.position = bins[-1].stop
        if description["offset"] != bins[0].start or self.position > self.end:
            raise ValueError(f"{spell(place)} is not at the offset where it should be")
        if self.contents is None:
            return np.broadcast_to(np.zeros((), dtype), shape) if size else np.zeros(shape, dtype)
        if any(self.contents[at - len(lead) : at].tobytes() != lead for lead, at, _ in bins):
            self._bad_leads.append(
                f"the padding or bin header of the tensor {spell(place)} is wrong"
            )
        parts = [self.contents[start:stop] for _, start, stop in bins]
        # A small array, such as a setting, may be kept for long, and a view would pin the file.
        data = parts[0] if len(parts) == 1 and size >= _VIEWED_BYTES else np.concatenate(parts)
        self._fetched.append((place, dtype, data, description["crc32"]))
        return np.ndarray(shape, dtype, data)

    def faults(self) -> list[str]:
        """Name each damaged tensor."""
        with Checksums([data.data for _, _, data, _ in self._fetched]) as checksums:
            found = checksums.result()
        return self._bad_leads + [
            f"the tensor {spell(place)} does not match its checksum"
            for (place, *_, stored), checksum in zip(self._fetched, found, strict=True)
            if checksum != stored
        ]

    def check_text(self) -> None:
        """Refuse code points that NumPy would fail on later."""
        for place, dtype, data, _ in self._fetched:
            from_bytes(data, dtype, place)
