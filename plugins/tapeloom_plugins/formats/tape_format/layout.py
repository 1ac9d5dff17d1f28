"""The byte layout of a file: header, tensors, index and trailer, each valid msgpack."""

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
    """A piece of a tensor, stored as one msgpack bin (a byte string of under 4 GiB).

    `lead` is the padding and bin header before the data. The other fields are offsets in the file.
    """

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
    """Return a file's last bytes: the index's place and checksum, as a fixed-width array."""
    return _TRAILER.pack(0x93, 0xCF, offset, 0xCF, length, 0xCE, checksum)


class Trailer(NamedTuple):
    """The end of a file: where its index is, in bytes, and the index's checksum."""

    offset: int
    length: int
    checksum: int


def parse_trailer(data: bytes) -> Trailer | None:
    """Return the numbers in a file's last bytes, or None if those are not a trailer."""
    if len(data) != TRAILER_BYTES:
        return None
    numbers = Trailer(*_TRAILER.unpack(data)[2::2])
    return numbers if trailer(*numbers) == data else None
