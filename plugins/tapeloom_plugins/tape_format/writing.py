"""Writing a file, with each tensor going straight from its buffer."""

import zlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, BinaryIO

import msgpack
import numpy as np

import tapeloom as tl
from tapeloom_plugins.tape_format import layout, limits
from tapeloom_plugins.tape_format.values import encode

_CHUNK_BYTES = 2**20
_THREADED_BYTES = 2**22


def write_tape(snapshot: tl.Snapshot, file: BinaryIO) -> None:
    """Write a snapshot, or raise `UsageError` with the key of what cannot be saved."""
    tensors: list[tuple[Any, np.dtype[Any], dict[str, Any]]] = []

    def store(array: Any, dtype: np.dtype[Any]) -> dict[str, Any]:
        description = {"dtype": dtype.str, "shape": list(array.shape)}
        tensors.append((np.asarray(array), dtype, description))
        return description

    try:
        sections = encode(snapshot, store)
        position = file.write(layout.header(layout.VERSION))
        with ThreadPoolExecutor(1) as helper:
            for array, dtype, description in tensors:
                bins = list(layout.segments(position, array.nbytes, layout.SEGMENT_BYTES))
                checksum = _write_tensor(file, array, dtype, bins, helper)
                description.update(offset=bins[0].start, crc32=checksum)
                position = bins[-1].stop
        index = msgpack.packb({"segment_bytes": layout.SEGMENT_BYTES, "snapshot": sections})
        limits.check_index_size(len(index))
        limits.check_sections(sections, len(index))
    except ValueError as error:
        raise tl.UsageError(f"Nothing was saved: {error}.") from error
    file.write(index)
    file.write(layout.trailer(position, len(index), layout.index_checksum(layout.VERSION, index)))


def _write_tensor(
    file: BinaryIO,
    array: Any,
    dtype: np.dtype[Any],
    bins: list[layout.Segment],
    helper: ThreadPoolExecutor,
) -> int:
    """Write an array's bins and return its checksum."""
    if array.flags.c_contiguous and array.dtype == dtype:
        data = array.reshape(-1).view(np.uint8)
        # The checksum costs about as much as the write, so large ones run side by side.
        pending = helper.submit(zlib.crc32, data) if data.size >= _THREADED_BYTES else None
        done = 0
        for lead, start, stop in bins:
            file.write(lead)
            file.write(data[done : (done := done + stop - start)])
        return pending.result() if pending else zlib.crc32(data)
    checksum = done = 0
    for lead, start, stop in bins:
        file.write(lead)
        for chunk in _converted(array, dtype, done, done := done + stop - start):
            file.write(chunk)
            checksum = zlib.crc32(chunk, checksum)
    return checksum


def _converted(array: Any, dtype: np.dtype[Any], start: int, stop: int) -> Iterator[bytes]:
    """Yield a range of the bytes of a strided or big-endian array, without copying it whole."""
    for begin in range(start, stop, _CHUNK_BYTES):
        end = min(begin + _CHUNK_BYTES, stop)
        first, skip = divmod(begin, dtype.itemsize)
        items = array.flat[first : -(-end // dtype.itemsize)].astype(dtype, copy=False)
        yield items.tobytes()[skip : skip + end - begin]
