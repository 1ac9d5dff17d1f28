"""The loss and gradient of recurrences of one's own, on one core, beside two versions of JAX.

JAX made small loops much slower in 0.4.32, so its users in this field pin 0.4.31. Each row counts
the faster of that and the installed one. The models are those of `contrib/examples/recurrences`.
"""

import contextlib
import fnmatch
import importlib
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import click
import numpy as np
import workers
from sequence_losses import LOSSES

import tapeloom as tl

sys.path.append(str(Path(__file__).parents[1]))
TOLERANCES = {"float32": 2e-3, "float64": 1e-8}
_prepared: list[Callable[[], Any]] = []


class Row(NamedTuple):
    """An example and a batch. The settings are pairs, for its `build` and its `data`."""

    model: str
    rows: int
    time: int
    dtype: str = "float32"
    built: tuple[tuple[str, int], ...] = ()
    made: tuple[tuple[str, int], ...] = ()

    def name(self) -> str:
        """Return such as `kalman13-64-f64`: a model, its size, its rows and its precision."""
        size = "".join(str(value) for _, value in (self.built or self.made)[:1])
        return f"{self.model}{size}-{self.rows}{'-f64' * (self.dtype == 'float64')}"


_BOTH, _WIDE = tuple(TOLERANCES), (("width", 64),)
_LARGE_FILTER = (("states", 13), ("sensors", 4)), (("sensors", 4),)
ROWS = {
    row.name(): row
    for row in (
        *(Row("garch", rows, 2000, dtype) for rows in (1, 256) for dtype in _BOTH),
        *(Row("holt_winters", rows, 240, dtype) for rows in (1, 1000) for dtype in _BOTH),
        *(Row("gr4j", rows, 1460, "float64") for rows in (1, 100)),
        *(Row("hbv", rows, 730) for rows in (1, 100)),
        *(Row("kalman", rows, 200, "float64") for rows in (1, 64)),
        *(Row("kalman", rows, 200, "float64", *_LARGE_FILTER) for rows in (1, 16)),
        *(Row("fsrs", rows, 64, "float64") for rows in (1, 512)),
        *(Row("neural_ode", rows, 100) for rows in (1, 64)),
        *(Row("biquads", rows, 4096) for rows in (1, 32)),
        *(Row(model, rows, 256) for model in ("spiking", "lru") for rows in (1, 32)),
        *(Row(model, rows, 256) for model in ("mamba", "deltanet") for rows in (1, 16)),
        Row("deltanet", 8, 256, "float32", _WIDE, _WIDE),
        *(Row("decoder", rows, 30) for rows in (1, 32)),
        Row("decoder", 32, 30, made=(("places", 100),)),
        *(Row("ctc", r, t, made=(("labels", n),)) for r, t, n in ((16, 200, 35), (2, 1000, 120))),
        *(Row("crf", 24, 50, "float32", *[(("tags", tags),)] * 2) for tags in (9, 45)),
    )
}


def _example(row: Row) -> Any:
    return LOSSES.get(row.model) or importlib.import_module(f"examples.recurrences.{row.model}")


def _start(row: Row, backend: str, weights: Any, inputs: Any, targets: Any) -> tuple[Any, ...]:
    """Set a row up in this process. Return the loss, the gradients and the seconds to get them."""
    if backend == "jax":
        prepare = importlib.import_module("contenders.recurrences_in_jax").prepare
        began, step = time.perf_counter(), prepare(row.model, row.dtype, weights, inputs, targets)
    else:
        began, example = time.perf_counter(), _example(row)
        model = example.build(**dict(row.built), dtype=row.dtype, backend=backend, threads=1)
        trainer = tl.Trainer(model, example.LOSS)

        def step() -> Any:
            return trainer.gradients(inputs, targets)

    (loss, gradients), _prepared[:] = step(), [step]
    seconds = time.perf_counter() - began
    return float(loss), {name: np.array(gradients[name]) for name in weights}, seconds


def _time() -> float:
    return workers.median_seconds(lambda step: step(), _prepared, 0.05)


def _use_jax(environment: Path | None) -> str:
    """Have this process take JAX from a virtual environment, and return its version."""
    sys.path[:0] = map(str, environment.glob("lib/*/site-packages")) if environment else ()
    return f"JAX {importlib.import_module('jax').__version__}"


def race(
    row: Row, contenders: list[tuple[ProcessPoolExecutor, str]], rounds: int
) -> tuple[list[float], list[float]]:
    """Check that the contenders agree. Return each one's best round, and its first step."""

    def cast(x: Any) -> Any:
        return x if x is None else np.ascontiguousarray(x, row.dtype if x.dtype == float else None)

    example = _example(row)
    weights = example.build(**dict(row.built), dtype=row.dtype, backend="numpy").parameters.copied()
    inputs, targets = example.data(row.rows, row.time, **dict(row.made))
    given = weights, {name: cast(x) for name, x in inputs.items()}, cast(targets)
    starts = [process.submit(_start, row, kind, *given).result() for process, kind in contenders]
    (loss, gradients, _), tolerance = starts[0], TOLERANCES[row.dtype]
    for other_loss, others, _ in starts[1:]:
        np.testing.assert_allclose(loss, other_loss, tolerance, err_msg=f"The loss of {row}")
        for name, other in others.items():
            error = tolerance * abs(other).max()
            np.testing.assert_allclose(gradients[name], other, 0, error, err_msg=f"{name} of {row}")
    turns = [[process.submit(_time).result() for process, _ in contenders] for _ in range(rounds)]
    return list(np.min(turns, 0)), [seconds for *_, seconds in starts]


@click.command(epilog=f"The rows are {', '.join(ROWS)}.")
@click.argument("patterns", nargs=-1)
@click.option(
    "--old-jax",
    type=click.Path(exists=True, path_type=Path),
    envvar="OLD_JAX",
    help="A virtual environment with JAX 0.4.31, made by this version of Python.",
)
@click.option("--backend", default="numba", help="Tapeloom's backend.")
@click.option("--rounds", default=3, help="Turns that each contender gets.")
def main(patterns: tuple[str, ...], old_jax: Path | None, backend: str, rounds: int) -> None:
    """Time the rows that match PATTERNS, such as garch-1 or 'kalman*', or all but ctc and crf."""
    if unknown := [pattern for pattern in patterns if not fnmatch.filter(ROWS, pattern)]:
        raise click.UsageError(f"No row matches {unknown}. --help lists the rows.")
    names = [name for pattern in patterns for name in fnmatch.filter(ROWS, pattern)]
    names = names or [name for name, row in ROWS.items() if row.model not in LOSSES]
    workers.confine(1)
    with contextlib.ExitStack() as stack:
        ours = stack.enter_context(workers.new_process())
        peers = {}
        for environment in dict.fromkeys([None, old_jax]):
            process = stack.enter_context(workers.new_process())
            peers[process.submit(_use_jax, environment).result()] = process
        contenders, ratios = [(ours, backend), *((peer, "jax") for peer in peers.values())], []
        headings = ("row", "Tapeloom, µs", *peers, "over the faster", "first step, s", "JAX's")
        print(f"| {' | '.join(headings)} |\n{'|---' * len(headings)}|")
        for name in names:
            seconds, firsts = race(ROWS[name], contenders, rounds)
            ratios.append(min(seconds[1:]) / seconds[0])
            cells = [name, *(f"{1e6 * each:,.0f}" for each in seconds), f"{ratios[-1]:.2f}×"]
            print(f"| {' | '.join(cells)} | {firsts[0]:.2f} | {min(firsts[1:]):.2f} |", flush=True)
    print(f"\nGeometric mean {statistics.geometric_mean(ratios):.2f}×, least {min(ratios):.2f}×.")


if __name__ == "__main__":
    main()
