"""A folder of finished fits. Each file holds one block's, so saving takes time in proportion."""

import hashlib
import os
import zipfile
from pathlib import Path

import numpy as np

import tapeloom as tl
from tapeloom.extend import atomic_write, describe
from tapeloom.internal import describe_graph, digest
from tapeloom_plugins.tasks.estimate.solving import Solver

_VERSION = 1


class Folder:
    """The checkpoints of one call. A *job* is one fit from one start, by its number."""

    def __init__(self, path: str | os.PathLike[str], solver: Solver, starts: tl.Array) -> None:
        problem, self._path = solver.problem, Path(path)
        bounds = [problem.low, problem.high]
        arrays = [
            x
            for part in problem.parts
            for x in (part.numbers, *part.arrays.values())
            if x is not None
        ]
        given = problem.objective.losses.items()
        losses = {name: x if isinstance(x, tl.Loss) else x.saved() for name, x in given}
        with np.printoptions(threshold=2**62, floatmode="unique", legacy="1.25"):
            graph = repr(describe([describe_graph(problem.model.graph), losses]))
        self._identity = {
            "model or loss": hashlib.sha256(graph.encode()).hexdigest(),
            "starting values": digest([starts, *bounds, *problem.weights.values()], np.float32),
            "data": digest(x for array in arrays for x in (np.array(array.shape), array)),
            "settings": f"{problem.each} {solver.limit} {solver.sandwich}",
        }

    def read(self, outcomes: tl.Array) -> tl.Array:
        """Fill in the jobs that have been done, and return `outcomes`."""
        for path in sorted(self._path.glob("jobs-*.npz")):
            try:
                with np.load(path) as file:
                    saved = dict(file)
                differing = [k for k, own in self._identity.items() if saved[k] != own]
            except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile):
                continue  # Its jobs are done again.
            if differing or saved["version"] != _VERSION:
                raise tl.UsageError(
                    f"{self._path} holds estimates for other {' and '.join(differing) or 'code'}. "
                    "Give the same call to resume, or a new folder."
                )
            outcomes[saved["jobs"]] = saved["outcomes"]
        return outcomes

    def write(self, jobs: tl.Array, outcomes: tl.Array) -> None:
        """Save some finished jobs."""
        try:
            self._path.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise tl.FileError(f"Cannot make the folder {self._path}: {error.strerror}.") from error
        with atomic_write(self._path / f"jobs-{jobs[0]:09}.npz") as file:
            np.savez(file, version=_VERSION, jobs=jobs, outcomes=outcomes, **self._identity)  # type: ignore[arg-type]
