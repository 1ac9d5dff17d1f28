"""Any contender's step, at the times when it has yet to trace or compile."""

import dataclasses
import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

_FIRST_STEP = """
import pickle, sys
library, row, weights, threads, batch = pickle.load(sys.stdin.buffer)
print(row.preparer(library)(row, weights, threads)(batch))
"""


def in_new_processes(library: str, row: Any, weights: Any, threads: int) -> Callable[[Any], float]:
    """Return a function that starts Python, imports a library and takes one step with it."""

    def step(batch: Any) -> float:
        job = library, dataclasses.replace(row, job="step"), weights, threads, batch
        with tempfile.TemporaryDirectory() as empty:
            printed = subprocess.check_output(
                [sys.executable, "-c", _FIRST_STEP],
                input=pickle.dumps(job),
                cwd=Path(__file__).parents[1],
                env=os.environ | ({"NUMBA_CACHE_DIR": empty} if row.job == "cold" else {}),
            )
        return float(printed)

    return step


def at_new_sizes(prepare: Any, row: Any, weights: Any, threads: int) -> Callable[[Any], float]:
    """Return a function that takes two steps at unseen sizes, which always have the same sum."""
    axis = int(row.job == "new length")
    total = row.shape[axis]

    def turns() -> Iterator[tuple[Callable[[Any], float], int]]:
        while True:  # Once the sizes are used up, a new model has seen none.
            step = prepare(dataclasses.replace(row, job="step"), weights, threads)
            for size in np.random.default_rng(0).permutation(range(2, total // 2)).tolist():
                yield step, size

    waiting = turns()

    def two_steps(batch: Any) -> float:
        step, size = next(waiting)
        cuts = ((slice(None),) * axis + (slice(count),) for count in (size, total - size))
        return sum(step({name: array[cut] for name, array in batch.items()}) for cut in cuts)

    return two_steps
