"""Samples a second on the lstm row, for one-core ranks with the row's batch each."""

import dataclasses
import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import click
import numpy as np
from contenders.with_tapeloom import build
from rows import ROWS

import tapeloom as tl

LOOPBACK = {
    "UCX_TLS": "self,sm",
    "UCX_NET_DEVICES": "lo",
    "FI_TCP_IFACE": "lo",
    "FI_SOCKETS_IFACE": "lo",
}
TARGET = 1.7  # For two ranks over one.


def work(name: str, steps: int) -> None:
    """Time steps as one rank of a job. Rank 0 prints the figures."""
    from mpi4py import MPI

    world = MPI.COMM_WORLD
    if hasattr(os, "sched_setaffinity"):
        cores = sorted(os.sched_getaffinity(0))
        os.sched_setaffinity(0, {cores[-1 - world.rank % len(cores)]})
    row = dataclasses.replace(ROWS[name], batch=ROWS[name].batch * world.size)
    # One rank is timed as a plain process, so that the strategy's own overhead counts against it.
    strategy = "mpi" if world.size > 1 else None
    trainer = tl.Trainer(build(row, threads=1), "cross_entropy", "adam", strategy=strategy)
    batches, times, exchanges = row.batches(), [], []
    for step in range(steps + 3):
        batch, start = batches[step % len(batches)], time.perf_counter()
        trainer.step(batch["x"], batch["y"])
        times.append(time.perf_counter() - start)
    gradient = np.zeros_like(trainer.model.parameters.flat)
    for _ in range(20):
        start = time.perf_counter()
        trainer.strategy.sum(gradient)
        exchanges.append(time.perf_counter() - start)
    if world.rank == 0:
        step, exchange = float(np.median(times[3:])), float(np.median(exchanges))
        click.echo(json.dumps({"step": step, "exchange": exchange, "samples": row.batch / step}))


def launch(ranks: int, name: str, steps: int) -> dict[str, float]:
    """Run one job on this machine, and return its figures."""
    mpiexec = shutil.which("mpiexec", path=Path(sys.executable).parent) or shutil.which("mpiexec")
    if mpiexec is None:
        raise click.ClickException("This needs mpiexec: `pip install mpi4py mpich`.")
    worker = [sys.executable, __file__, "--worker", "--row", name, "--steps", str(steps)]
    output = subprocess.check_output(
        [mpiexec, "-n", str(ranks), *worker],
        env=os.environ | LOOPBACK | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"},
    )
    return json.loads(output.splitlines()[-1])


@click.command(help=__doc__)
@click.option("--row", "name", type=click.Choice(["lstm", "gru", "rnn-b32", "mlp"]), default="lstm")
@click.option("--ranks", type=click.IntRange(2), multiple=True, default=[2])
@click.option("--steps", type=click.IntRange(1), default=60, help="Steps in a round.")
@click.option("--rounds", type=click.IntRange(1), default=3, help="The best round counts.")
@click.option("--worker", is_flag=True, hidden=True)
def main(name: str, ranks: tuple[int, ...], steps: int, rounds: int, worker: bool) -> None:
    """Take turns between the numbers of ranks, and print a table."""
    if worker:
        work(name, steps)
        return
    counts = [1, *ranks]
    found = [{count: launch(count, name, steps) for count in counts} for _ in range(rounds)]
    best = {n: max((one[n] for one in found), key=lambda job: job["samples"]) for n in counts}
    click.echo(f"{name}, {ROWS[name].batch} samples and one core a rank\n")
    click.echo("| ranks | step, ms | all-reduce, ms | samples a second | over one | target |")
    click.echo("|---|---|---|---|---|---|")
    for count, job in best.items():
        ratio = job["samples"] / best[1]["samples"]
        verdict = f"{TARGET}×{'' if ratio >= TARGET else ' missed'}"
        click.echo(
            f"| {count} | {job['step'] * 1e3:.2f} | {job['exchange'] * 1e3:.2f} | "
            f"{job['samples']:,.0f} | {ratio:.2f}× | "
            f"{verdict if (name, count) == ('lstm', 2) else ''} |"
        )


if __name__ == "__main__":
    main()
