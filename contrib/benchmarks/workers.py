"""Each contender runs in a process of its own, held to the same cores."""

import functools
import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple, Protocol

import numpy as np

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


class Row(Protocol):
    """A piece of work that is timed."""

    def batches(self) -> list[Any]:
        """Return its data."""

    def preparer(self, library: str) -> Callable[..., Callable[[Any], Any]]:
        """Return a library's function of the row, its weights and a count of threads."""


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


def prepare(contender: str, row: Row, weights: Any, threads: int, steps: int = 3) -> list[Any]:
    """Set up a row in this process, and return the results of its first steps."""
    library, _, backend = contender.partition("-")
    make = row.preparer(library)
    step = (functools.partial(make, backend=backend) if backend else make)(row, weights, threads)
    _prepared.update(step=step, batches=row.batches())
    results = map(step, _prepared["batches"][:steps])
    return [np.concatenate(each if isinstance(each, list) else [each], None) for each in results]


class Entrant(NamedTuple):
    """A contender, such as `pytorch` or `tapeloom-numba`, in its process."""

    process: ProcessPoolExecutor
    contender: str
    threads: int = 1

    def prepare(self, row: Row, weights: Any, steps: int) -> list[Any]:
        """Set up a row, and return the results of its first steps."""
        job = self.contender, row, weights, self.threads, steps
        return self.process.submit(prepare, *job).result()


def check(row: Row, weights: Any, entrants: Mapping[str, Entrant], steps: int = 3) -> None:
    """Set up a row for all entrants, who must give the same results from the same weights."""
    results = {who: entrant.prepare(row, weights, steps) for who, entrant in entrants.items()}
    for who, result in results.items():
        first = next(iter(results.values()))
        np.testing.assert_allclose(result, first, rtol=1e-3, atol=1e-5, err_msg=f"{who} on {row}")


def take_turns(
    entrants: Mapping[str, Entrant], rounds: int, seconds: float, least: int = 5
) -> dict[str, float]:
    """Return each entrant's best round on the row that it has set up."""
    best = dict.fromkeys(entrants, float("inf"))
    is_threaded = any(entrant.threads > 1 for entrant in entrants.values())
    for _ in range(rounds):
        for who, entrant in entrants.items():
            time.sleep(0.15 * is_threaded)  # Let the last contender's threads stop spinning.
            best[who] = min(
                best[who], entrant.process.submit(time_prepared, seconds, least).result()
            )
    return best


def microseconds(seconds: float | None) -> str:
    """Return a time for a table."""
    return "" if seconds is None else f"{seconds * 1e6:,.{int(seconds < 1e-4)}f}"


def time_prepared(seconds: float, least: int = 5) -> float:
    """Time the row that `prepare` set up."""
    return median_seconds(_prepared["step"], _prepared["batches"], seconds, least)


def median_seconds(
    step: Callable[[Any], Any], batches: list[Any], seconds: float, least: int = 5
) -> float:
    """Return the median time of a step, over at least `seconds` and `least` steps."""
    times: list[float] = []
    end = time.perf_counter() + seconds
    while len(times) < least or time.perf_counter() < end:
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
