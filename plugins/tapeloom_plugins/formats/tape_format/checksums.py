"""CRC-32 over large buffers, on several cores: zlib releases the interpreter's lock."""

import collections
import contextlib
import functools
import os
import threading
import zlib
from collections.abc import Sequence
from typing import Self

PIECE_BYTES = 2**22
_POLYNOMIAL = 0xEDB88320
_ONE = 1 << 31  # CRC-32 keeps the coefficient of x⁰ in the top bit.


class Checksums:
    """The CRC-32 of each flat array of bytes. Spare cores work on them inside a `with` block."""

    def __init__(self, buffers: Sequence[bytes | memoryview]) -> None:
        self._buffers = buffers
        self._waiting = collections.deque(
            (number, start)
            for number, buffer in enumerate(buffers)
            for start in range(0, len(buffer), PIECE_BYTES)
        )
        self._sums: dict[tuple[int, int], int] = {}
        self._helpers: list[threading.Thread] = []

    def __enter__(self) -> Self:
        pieces = sum(map(len, self._buffers)) // PIECE_BYTES
        # Threads cannot start at interpreter exit, when a program may still want to save.
        with contextlib.suppress(RuntimeError):
            for _ in range(min(4, os.cpu_count() or 1, pieces) - 1):
                (helper := threading.Thread(target=self._work)).start()
                self._helpers.append(helper)
        return self

    def __exit__(self, *_: object) -> None:
        self._waiting.clear()
        self._join()

    def result(self) -> list[int]:
        """Compute the remaining pieces on this thread too, and return the checksums."""
        self._work()
        self._join()
        results = []
        for number, buffer in enumerate(self._buffers):
            checksum = self._sums[number, 0] if len(buffer) else 0
            for start in range(PIECE_BYTES, len(buffer), PIECE_BYTES):
                # crc(a + b) = crc(a) · x^(bits in b) + crc(b), modulo the polynomial.
                bits = 8 * min(PIECE_BYTES, len(buffer) - start)
                checksum = _multiply(checksum, _power(bits)) ^ self._sums[number, start]
            results.append(checksum)
        return results

    def _work(self) -> None:
        with contextlib.suppress(IndexError):  # Nothing is waiting.
            while True:
                number, start = self._waiting.popleft()
                piece = self._buffers[number][start : start + PIECE_BYTES]
                self._sums[number, start] = zlib.crc32(piece)

    def _join(self) -> None:
        for helper in self._helpers:
            helper.join()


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
