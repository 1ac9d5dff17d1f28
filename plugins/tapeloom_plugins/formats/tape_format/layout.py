"""Where the bytes go: header, tensors, index, trailer. All four are valid msgpack."""

import struct
import zlib
from collections.abc import Iterator
from typing import NamedTuple

VERSION = 1
MAGIC = b"\x92\xa8tapeloom"
"""The start of the header `["tapeloom", version]`. The version is the next byte."""
HEADER_BYTES = len(MAGIC) + 1

ALIGNMENT = 64
SEGMENT_BYTES = 2**32 - ALIGNMENT
"""The most that goes in one bin, whose length is a 32-bit number."""

_BIN = struct.Struct(">BI")
_TRAILER = struct.Struct(">BBQBQBI")
TRAILER_BYTES = _TRAILER.size


class Segment(NamedTuple):
    """One bin: the padding and bin header that lead up to its bytes, and their place."""

    lead: bytes
    start: int
    stop: int


def segments(position: int, size: int, segment_bytes: int) -> Iterator[Segment]:
    """Lay out a tensor of `size` bytes after `position`. An empty one has one empty bin."""
    for done in range(0, max(size, 1), segment_bytes):
        length = min(segment_bytes, size - done)
        lead = b"\xc0" * (-(position + _BIN.size) % ALIGNMENT) + _BIN.pack(0xC6, length)
        position += len(lead) + length
        yield Segment(lead, position - length, position)


def header(version: int) -> bytes:
    """Return the first bytes of a file."""
    return MAGIC + bytes([version])


def index_checksum(version: int, index: bytes) -> int:
    """Return the CRC-32 of the header and the index together."""
    return zlib.crc32(index, zlib.crc32(header(version)))


def trailer(offset: int, length: int, checksum: int) -> bytes:
    """Return the array of these three numbers, each at its full width."""
    return _TRAILER.pack(0x93, 0xCF, offset, 0xCF, length, 0xCE, checksum)


def parse_trailer(data: bytes) -> tuple[int, int, int] | None:
    """Undo `trailer`, if these bytes are one."""
    if len(data) != TRAILER_BYTES:
        return None
    numbers = _TRAILER.unpack(data)[2::2]
    return numbers if trailer(*numbers) == data else None
