"""Each contender runs in a process of its own, held to the same cores."""

import functools
import importlib
import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import numpy as np
from rows import Row

AVX2 = {
    "NUMBA_CPU_NAME": "haswell",
    "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma,+bmi,+bmi2,+f16c,-avx512f",
    "ATEN_CPU_CAPABILITY": "avx2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "OPENBLAS_CORETYPE": "Haswell",
    "NPY_DISABLE_CPU_FEATURES": "X86_V4 AVX512_ICL AVX512_SPR",
    # From a shared cache, torch.compile takes code for wider vectors, and gives wrong results.
    "TORCHINDUCTOR_CACHE_DIR": os.path.join(tempfile.gettempdir(), "torchinductor-avx2"),
    "XLA_FLAGS": "--xla_cpu_max_isa=AVX2",
}
_CORES = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
_prepared: dict[str, Any] = {}


def confine(cores: int, *, avx2: bool = False) -> None:
    """Set the cores and the environment that new processes will inherit."""
    for name in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):  # These can halve NumPy's speed.
        os.environ.pop(name, None)
    os.environ.update(
        {"OMP_NUM_THREADS": str(cores), "OPENBLAS_NUM_THREADS": str(cores)},
        **(AVX2 if avx2 else {}),
    )
    if _CORES:
        os.sched_setaffinity(0, _CORES[-cores:])


def new_process() -> ProcessPoolExecutor:
    """Return a fresh interpreter to call functions in."""
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def prepare(contender: str, row: Row, weights: Any, threads: int) -> list[Any]:
    """Set up a row in this process, and return the results of its first steps."""
    library, _, backend = contender.partition("-")
    make = importlib.import_module(f"contenders.with_{library}").prepare
    step = (functools.partial(make, backend=backend) if backend else make)(row, weights, threads)
    _prepared.update(step=step, batches=row.batches())
    return [np.ravel(step(batch)) for batch in _prepared["batches"][:3]]


def time_prepared(seconds: float) -> float:
    """Time the row that `prepare` set up."""
    return median_seconds(_prepared["step"], _prepared["batches"], seconds)


def median_seconds(step: Callable[[Any], Any], batches: list[Any], seconds: float) -> float:
    """Return the median time of a step, over at least `seconds` and five steps."""
    times: list[float] = []
    end = time.perf_counter() + seconds
    while len(times) < 5 or time.perf_counter() < end:
        batch, start = batches[len(times) % len(batches)], time.perf_counter()
        step(batch)
        times.append(time.perf_counter() - start)
    return float(np.median(times))


def matrix_rate() -> tuple[float, str]:
    """Return BLAS's multiply-adds a second on large matrices, and the name of its kernel."""
    import threadpoolctl

    matrix = np.ones((1536, 1536), np.float32)
    best = min(median_seconds(lambda a: a @ a, [matrix], 0.2) for _ in range(8))
    libraries = [info for info in threadpoolctl.threadpool_info() if info["user_api"] == "blas"]
    return 1536**3 / best, ", ".join(
        f"{i['internal_api']} {i.get('architecture')}" for i in libraries
    )
