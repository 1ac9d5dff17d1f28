"""The parts of Numba and llvmlite that we use, though they are not public.

Compiling falls back to an uncached route on any error, so a change to them would otherwise show
only as a slow start.
"""

import inspect
import threading

import pytest

numba = pytest.importorskip("numba", reason="the numba extra is not installed")

from llvmlite import binding  # noqa: E402
from numba.core import caching, ccallback, cgutils, codegen, compiler_lock  # noqa: E402

from tapeloom_plugins.backends.numba.blocks import cache, compiling  # noqa: E402


@pytest.mark.parametrize(
    ("owner", "name", "arguments"),
    [
        (caching.IndexDataCacheFile, "__init__", "self cache_path filename_base source_stamp"),
        (caching.IndexDataCacheFile, "save", "self key data"),
        (caching.IndexDataCacheFile, "load", "self key"),
        (caching.IndexDataCacheFile, "_load_index", "self"),
        (caching.IndexDataCacheFile, "_load_data", "self name"),
        (caching.IndexDataCacheFile, "_data_path", "self name"),
        (caching.IndexDataCacheFile, "_open_for_write", "self filepath"),
        (caching.FunctionCache, "load_overload", "self sig target_context"),
        (caching.FunctionCache, "_load_overload", "self sig target_context"),
        (ccallback.CFunc, "__init__", "self pyfunc sig locals options"),
        (cgutils, "memset", "builder ptr size value"),
        (cgutils, "alloca_once_value", "builder value"),
        (cgutils, "get_or_insert_function", "module fnty name"),
        (codegen, "get_host_cpu_features", ""),
    ],
)
def test_what_we_call_or_override_takes_the_same_arguments(owner, name, arguments):
    found = inspect.signature(getattr(owner, name)).parameters.values()
    assert [each.name for each in found if each.default is each.empty] == arguments.split()


def test_the_locks_that_a_forked_child_frees_are_there():
    for guard in (compiler_lock.global_compiler_lock, binding.ffi.lib._lock):
        assert isinstance(guard._lock, type(threading.RLock()))


def test_numba_compiles_into_our_cache_and_announces_only_that(tmp_path, monkeypatch):
    def nothing():
        pass

    passes = []
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(compiling, "_announce", lambda: passes.append(None))
    compiling.compile_function(nothing, numba.void())
    written = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert (len(written), bool(passes)) == (2, True)
    assert all(cache._read(str(path)) for path in written)
    passes.clear()
    compiling.compile_function(nothing, numba.void())
    assert not passes
