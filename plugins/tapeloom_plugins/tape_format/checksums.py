"""CRC-32 over large buffers, on several cores: zlib releases the interpreter's lock."""

import functools
import os
import zlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

PIECE_BYTES = 2**23
_POLYNOMIAL = 0xEDB88320
_ONE = 1 << 31  # CRC-32 keeps the coefficient of x⁰ in the top bit.


def checksums(buffers: Sequence[Any]) -> list[int]:
    """Return the CRC-32 of each flat array of bytes."""
    workers = min(4, os.cpu_count() or 1, sum(map(len, buffers)) // PIECE_BYTES)
    if workers < 2:
        return [zlib.crc32(buffer) for buffer in buffers]
    pieces = [
        (number, start, buffer[start : start + PIECE_BYTES])
        for number, buffer in enumerate(buffers)
        for start in range(0, len(buffer), PIECE_BYTES)
    ]
    results = [0] * len(buffers)
    with ThreadPoolExecutor(workers) as pool:
        sums = pool.map(zlib.crc32, (piece for *_, piece in pieces))
        for (number, start, piece), checksum in zip(pieces, sums, strict=True):
            # crc(a + b) = crc(a) · x^(bits in b) + crc(b), modulo the polynomial.
            earlier = _multiply(results[number], _power(8 * len(piece))) if start else 0
            results[number] = earlier ^ checksum
    return results


def _multiply(left: int, right: int) -> int:
    product = 0
    for degree in range(32):
        product ^= right if left & (_ONE >> degree) else 0
        right = (right >> 1) ^ (_POLYNOMIAL if right & 1 else 0)
    return product


@functools.lru_cache(256)
def _power(exponent: int) -> int:
    """Return x to this power, modulo the polynomial."""
    if exponent < 32:
        return _ONE >> exponent
    half = _power(exponent // 2)
    return _multiply(_multiply(half, half), _power(exponent % 2))
