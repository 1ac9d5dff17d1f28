"""Read a `.tape` file without Tapeloom: `python read_tape.py model.tape` lists its parameters.

It follows docs/tape-format.md, and checks the checksums, but not the padding or the limits.
"""

import math
import sys
import zlib
from pathlib import Path
from typing import Any

import msgpack
import numpy as np


def read_tape(path: str | Path) -> dict[str, Any]:
    """Return the file's snapshot, as a dict of its sections."""
    data = Path(path).read_bytes()
    assert msgpack.unpackb(data[:11]) == ["tapeloom", 1]
    offset, length, checksum = msgpack.unpackb(data[-24:])
    packed = data[offset : offset + length]
    assert zlib.crc32(data[:11] + packed) == checksum
    index = msgpack.unpackb(packed)

    def tensor(dtype: str, shape: list[int], offset: int, crc32: int) -> np.ndarray:
        size, step = math.prod(shape) * np.dtype(dtype).itemsize, index["segment_bytes"]
        raw = b""
        while len(raw) < size:
            raw += data[offset : offset + min(step, size - len(raw))]
            offset += step + 64
        assert zlib.crc32(raw) == crc32
        return np.frombuffer(raw, dtype).reshape(shape)

    def decode(value: Any) -> Any:
        if isinstance(value, list):
            return [decode(item) for item in value]
        if not isinstance(value, dict):
            return value
        match list(value.items()):
            case [("$tensor", description)]:
                return tensor(**description)
            case [("$scalar", [dtype, raw])]:
                return np.frombuffer(raw, dtype)[0]
            case [("$integer", digits)]:
                return int(digits, 16)
            case [("$tuple", items)]:
                return tuple(decode(items))
            case [("$map", pairs)]:
                return dict(decode(pairs))
        return {key: decode(item) for key, item in value.items()}

    return dict(decode(index["snapshot"]))


if __name__ == "__main__":
    for name, array in read_tape(sys.argv[1])["parameters"].items():
        print(name, array.shape)
