"""Cells written forward-only, beside jitted JAX with `scan` and a PyTorch loop, on one core."""

import contextlib
import dataclasses
import time

import click
import numpy as np
import workers
from contenders.with_tapeloom import build
from own_cells import OWN_CELLS
from rows import Row

SIZES = ((16, 64, 64), (7, 37, 100), (5, 50, 23))
"""Batch, steps and units."""
OURS, BUILT_IN = "tapeloom-numba", "built-in"
CONTENDERS = (OURS, "tapeloom-numpy", "jax", "pytorch")


@click.command()
@click.argument("kinds", nargs=-1, type=click.Choice(list(OWN_CELLS)))
@click.option("--rounds", default=6, help="Turns that each contender gets.")
def main(kinds: tuple[str, ...], rounds: int) -> None:
    """Time a training step of the named cells, or of all of them."""
    workers.confine(1)
    headings = "cell", "batch, steps, units", "Numba, µs", "over JAX", "over PyTorch"
    headings += "NumPy over PyTorch", "time over the built-in's", "first step, s"
    print(f"| {' | '.join(headings)} |\n{'|---' * len(headings)}|")
    with contextlib.ExitStack() as stack:
        everyone = (*CONTENDERS, BUILT_IN)
        processes = {who: stack.enter_context(workers.new_process()) for who in everyone}
        # The kernels that all models share are loaded first, so a first step times the new cell.
        processes[OURS].submit(workers.prepare, OURS, Row("rnn", 4, 4, (4,)), None, 1).result()
        for kind in kinds or OWN_CELLS:
            for batch, steps, units in SIZES:
                row = Row(kind, batch, steps, (units,))
                weights = build(row, backend="numpy").parameters.copied()
                jobs = {who: (who, row) for who in CONTENDERS}
                if kind == "own-lstm":
                    jobs[BUILT_IN] = OURS, dataclasses.replace(row, kind="lstm")
                losses, first = {}, {}
                for who, job in jobs.items():
                    start = time.perf_counter()
                    losses[who] = processes[who].submit(workers.prepare, *job, weights, 1).result()
                    first[who] = time.perf_counter() - start
                    np.testing.assert_allclose(losses[who], losses[OURS], rtol=1e-3, err_msg=who)
                best = dict.fromkeys(jobs, float("inf"))
                for who in list(jobs) * rounds:
                    best[who] = min(
                        best[who], processes[who].submit(workers.time_prepared, 0.1).result()
                    )
                cells = [
                    kind,
                    f"{batch}, {steps}, {units}",
                    f"{best[OURS] * 1e6:,.0f}",
                    *(f"{best[peer] / best[OURS]:.2f}×" for peer in ("jax", "pytorch")),
                    f"{best['pytorch'] / best['tapeloom-numpy']:.2f}×",
                    f"{best[OURS] / best[BUILT_IN]:.2f}×" if BUILT_IN in best else "",
                    f"{first[OURS]:.2f}",
                ]
                print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
