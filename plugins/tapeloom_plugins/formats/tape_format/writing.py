"""Writing a file, with the tensors of a large model going straight from their buffers."""

import zlib
from collections.abc import Iterator
from typing import Any, BinaryIO, NamedTuple

import msgpack
import numpy as np

import tapeloom as tl
from tapeloom_plugins.formats.tape_format import layout, limits
from tapeloom_plugins.formats.tape_format.checksums import Checksums
from tapeloom_plugins.formats.tape_format.values import encode

_CHUNK_BYTES = 2**20
_MOST_COPIED_BYTES = 2**22


class _Tensor(NamedTuple):
    array: tl.Array
    dtype: np.dtype
    description: dict[str, Any]

    def raw(self) -> tl.Array | None:
        """Return the array's bytes, if their layout in memory is already the file's."""
        if self.array.flags.c_contiguous and self.array.dtype == self.dtype:
            return self.array.reshape(-1).view(np.uint8)
        return None


def write_tape(snapshot: tl.Snapshot, file: BinaryIO) -> None:
    """Write a snapshot, or raise `UsageError` with the key of what cannot be saved."""
    tensors: list[_Tensor] = []

    def store(array: tl.Array, dtype: np.dtype) -> dict[str, Any]:
        description = {"dtype": dtype.str, "shape": list(array.shape)}
        tensors.append(_Tensor(np.asarray(array), dtype, description))
        return description

    try:
        sections = encode(snapshot, store)
        end = _write_tensors(file, file.write(layout.header(layout.VERSION)), tensors)
        index = msgpack.packb(
            {
                "writer": f"tapeloom {tl.__version__}",
                "segment_bytes": layout.SEGMENT_BYTES,
                "snapshot": sections,
            }
        )
        limits.check_index_size(len(index))
        limits.check_sections(sections, len(index))
    except ValueError as error:
        raise tl.UsageError(f"Nothing was saved: {error}.") from error
    file.write(index)
    file.write(layout.trailer(end, len(index), layout.index_checksum(layout.VERSION, index)))


def _write_tensors(file: BinaryIO, position: int, tensors: list[_Tensor]) -> int:
    """Write the bins, note each tensor's offset and checksum, and return where they end."""
    buffers = [tensor.raw() for tensor in tensors]
    if sum(tensor.array.nbytes for tensor in tensors) <= _MOST_COPIED_BYTES:
        # If another thread changed a buffer between its checksum and its write, nothing would load.
        buffers = [None if raw is None else raw.copy() for raw in buffers]
    # The checksums cost about as much as the writes, so the two run side by side.
    with Checksums([b"" if raw is None else raw.data for raw in buffers]) as checksums:
        for (array, dtype, description), raw in zip(tensors, buffers, strict=True):
            done = 0
            for lead, start, stop in layout.segments(position, array.nbytes, layout.SEGMENT_BYTES):
                description.setdefault("offset", start)
                begin, done, position = done, done + stop - start, stop
                file.write(lead)
                if raw is not None:
                    file.write(raw[begin:done].data)
                    continue
                for chunk in _converted(array, dtype, begin, done):
                    file.write(chunk)
                    description["crc32"] = zlib.crc32(chunk, description.get("crc32", 0))
        for tensor, checksum in zip(tensors, checksums.result(), strict=True):
            tensor.description.setdefault("crc32", checksum)
    return position


def _converted(array: tl.Array, dtype: np.dtype, start: int, stop: int) -> Iterator[bytes]:
    """Yield a range of the bytes of a strided or big-endian array, without copying it whole."""
    for begin in range(start, stop, _CHUNK_BYTES):
        end = min(begin + _CHUNK_BYTES, stop)
        first, skip = divmod(begin, dtype.itemsize)
        items = array.flat[first : -(-end // dtype.itemsize)].astype(dtype, copy=False)
        yield items.tobytes()[skip : skip + end - begin]
