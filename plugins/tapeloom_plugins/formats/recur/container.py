"""The container: D. J. Bernstein's constant database (CDB).

It is 256 pairs of (table offset, slot count), then records of (key length, value length, key,
value), then the tables' slots of (hash, record offset). Integers are little-endian u32.
"""

import struct
from collections.abc import Mapping
from typing import BinaryIO

import tapeloom as tl

HEADER_SIZE = 2048
_PAIR = struct.Struct("<II")
_MOST_RECORDS = 1024  # recur writes under 50.
_LONGEST_KEY = 256


def read_records(data: bytes) -> dict[str, memoryview]:
    """Return the values by key.

    The format has no checksum, but its tables repeat where each record is and what its key is.
    Comparing the two finds any truncation, and any damage outside the values.
    """
    if len(data) < HEADER_SIZE:
        raise tl.FileError(f"It is cut short: {len(data):,} bytes are too few even for its header.")
    tables = list(_PAIR.iter_unpack(data[:HEADER_SIZE]))
    first = min(offset for offset, _ in tables)
    end = max(offset + _PAIR.size * slots for offset, slots in tables)
    if end != len(data) or first < HEADER_SIZE:
        raise tl.FileError(
            f"It is cut short or damaged: its header expects {end:,} bytes, "
            f"but it has {len(data):,}."
        )
    records: dict[str, memoryview] = {}
    places, at = set(), HEADER_SIZE
    while at < first:
        key_size, value_size = _PAIR.unpack(data[at : at + _PAIR.size].ljust(_PAIR.size))
        value_at = at + _PAIR.size + key_size
        if key_size > _LONGEST_KEY or value_at + value_size > first:
            raise tl.FileError(f"The record at byte {at:,} is damaged: its lengths do not fit.")
        key = data[at + _PAIR.size : value_at]
        if (name := key.decode("latin-1")) in records:
            raise tl.FileError(f"It has the key {name!r} twice.")
        if len(records) == _MOST_RECORDS:
            raise tl.FileError(f"It has over {_MOST_RECORDS} records, and recur writes under 50.")
        records[name] = memoryview(data)[value_at : value_at + value_size]
        places.add((_hash(key), at))
        at = value_at + value_size
    slots = memoryview(data)[first:]
    if slots and (
        len(slots) % _PAIR.size
        or len(slots) > _PAIR.size * 4 * _MOST_RECORDS
        or set(_PAIR.iter_unpack(slots)) - {(0, 0)} != places
    ):
        raise tl.FileError("It is damaged: its hash tables do not match its keys.")
    return records


def write_records(records: Mapping[str, bytes], file: BinaryIO) -> None:
    """Write a database in which recur can look the keys up."""
    buckets: list[list[tuple[int, int]]] = [[] for _ in range(256)]
    at = HEADER_SIZE
    for key, value in records.items():
        hashed = _hash(key.encode())
        buckets[hashed % 256].append((hashed, at))
        at += _PAIR.size + len(key) + len(value)
    if at + 2 * _PAIR.size * len(records) >= 1 << 32:
        raise tl.UsageError("A .net file cannot reach 4 GiB. Save as .tape.")
    for bucket in buckets:
        file.write(_PAIR.pack(at, 2 * len(bucket)))
        at += 2 * len(bucket) * _PAIR.size
    for key, value in records.items():
        file.write(_PAIR.pack(len(key), len(value)) + key.encode())
        file.write(value)
    for bucket in buckets:
        table = [(0, 0)] * (2 * len(bucket))
        for hashed, place in bucket:
            slot = (hashed >> 8) % len(table)
            while table[slot][1]:
                slot = (slot + 1) % len(table)
            table[slot] = hashed, place
        file.write(b"".join(_PAIR.pack(*entry) for entry in table))


def _hash(key: bytes) -> int:
    hashed = 5381
    for byte in key:
        hashed = (hashed * 33 ^ byte) & 0xFFFFFFFF
    return hashed
