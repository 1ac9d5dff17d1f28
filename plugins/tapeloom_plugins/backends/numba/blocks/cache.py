"""Machine code on disk, with checksums. Without them, damaged code would be run.

Kernels go through Numba's cache. Formulas are kept beside them, one file each, named for its key.
"""

import contextlib
import functools
import hashlib
import io
import os
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path

from numba.core import caching

_DIGEST_SIZE = hashlib.sha256().digest_size
_MOST_FORMULAS = 2000  # At 1 to 100 KiB each.


def _read(path: str | Path) -> bytes | None:
    """Return what `_write` wrote, or None if the file is missing or damaged."""
    try:
        sealed = Path(path).read_bytes()
    except OSError:
        return None
    content, digest = sealed[:-_DIGEST_SIZE], sealed[-_DIGEST_SIZE:]
    return content if hashlib.sha256(content).digest() == digest else None


def _write(path: str | Path, content: bytes) -> None:
    """Write a file that ends with its digest. Other processes see all of it or none."""
    draft = Path(f"{path}.{uuid.uuid4().hex}.tmp")
    try:
        draft.write_bytes(content + hashlib.sha256(content).digest())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


class _CheckedFiles(caching.IndexDataCacheFile):  # type: ignore[misc]
    """Files that end with a digest, which pickle ignores. A damaged one counts as missing."""

    def save(self, key: object, data: object) -> None:
        super().save(key, (key, data))  # A new index may name a file that holds other code.

    def load(self, key: object) -> object:
        saved_key, data = super().load(key) or (None, None)
        return data if saved_key == key else None

    def _load_index(self) -> object:
        return super()._load_index() if _read(self._index_path) else {}

    def _load_data(self, name: str) -> object:
        return super()._load_data(name) if _read(self._data_path(name)) else None

    @contextlib.contextmanager
    def _open_for_write(self, path: str) -> Iterator[io.BytesIO]:
        content = io.BytesIO()
        yield content
        _write(path, content.getvalue())


class CheckedCache(caching.FunctionCache):  # type: ignore[misc]
    """The cache of one function."""

    def __init__(self, function: Callable[..., object]) -> None:
        super().__init__(function)
        stamp = self._impl.locator.get_source_stamp()
        self._cache_file = _CheckedFiles(self.cache_path, self._impl.filename_base, stamp)

    def load_overload(self, signature: object, context: object) -> object:
        # Numba's own first imports all that it can compile, and SciPy: a third of a short process.
        return self._load_overload(signature, context)


@functools.cache
def _formula_folder() -> Path | None:
    try:
        return Path(CheckedCache(_read).cache_path, "formulas")
    except RuntimeError:  # Numba found no folder that it can write to.
        return None


def cached_code(key: str, make: Callable[[], bytes]) -> bytes:
    """Return what `make` gave for this key, in this process or an earlier one."""
    if (folder := _formula_folder()) is None:
        return make()
    digest = hashlib.sha256(key.encode()).digest()
    path = folder / digest.hex()[:32]
    if (found := _read(path)) and found.startswith(digest):
        return found.removeprefix(digest)
    code = make()
    with contextlib.suppress(OSError):  # Read-only, full, or being thinned by another process.
        folder.mkdir(exist_ok=True)
        if len(names := os.listdir(folder)) >= _MOST_FORMULAS:
            by_age = sorted((folder / name for name in names), key=os.path.getmtime)
            for old in by_age[: -_MOST_FORMULAS // 2]:
                old.unlink()
        _write(path, digest + code)
    return code
