"""Work of many kinds and sizes on one core, beside the fastest peer at each.

Most optimizer rows need `contrib/tapeloom-more-optimizers`.
"""

import contextlib
import dataclasses
import fnmatch
import os
import statistics
from concurrent.futures import ProcessPoolExecutor

import click
import workers
from contenders.networks_in_tapeloom import build
from untuned_rows import ROWS, Row

PEERS = {
    "pytorch": "PyTorch",
    "jax": "JAX",
    "onnxruntime": "ONNX Runtime",
    "sklearn": "scikit-learn",
}


def measure(row: Row, processes: dict[str, ProcessPoolExecutor], rounds: int) -> dict[str, float]:
    """Check that Tapeloom and a row's peers agree, and return the seconds that each takes."""
    weights = dict(build(row, backend="numpy").parameters.copied())
    entrants = {who: workers.Entrant(processes[who], who) for who in ("tapeloom", *row.peers)}
    # Each library draws its own dropout masks, so they can agree only without any.
    workers.check(dataclasses.replace(row, dropout=0.0), weights, entrants, steps=1)
    for entrant in entrants.values() if row.dropout else ():
        entrant.prepare(row, weights, steps=1)
    return workers.take_turns(entrants, rounds, 0.1, least=1)


@click.command(epilog=f"The rows are {', '.join(ROWS)}.")
@click.argument("patterns", nargs=-1)
@click.option(
    "--rounds",
    default=5,
    help="Turns that each contender gets. Give 2 for a quick run.",
)
def main(patterns: tuple[str, ...], rounds: int) -> None:
    """Time the rows that match PATTERNS, such as ctc or 'fit-*', or all of them."""
    if unknown := [pattern for pattern in patterns if not fnmatch.filter(ROWS, pattern)]:
        raise click.UsageError(f"No row matches {unknown}. --help lists the rows.")
    names = [name for pattern in patterns or ["*"] for name in fnmatch.filter(ROWS, pattern)]
    workers.confine(1)
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # An installed package has its bytecode.
    print(build(ROWS[names[0]], backend="numpy").backend.processor(), "\n")
    print(f"| Row | Tapeloom, µs | Fastest peer | Its µs | Over it |\n{'|---' * 5}|")
    ratios = {}
    with contextlib.ExitStack() as stack:
        processes = {
            who: stack.enter_context(workers.new_process()) for who in ("tapeloom", *PEERS)
        }
        for name in dict.fromkeys(names):
            seconds = measure(ROWS[name], processes, rounds)
            ours, peer = seconds.pop("tapeloom"), min(seconds, key=seconds.__getitem__)
            ratios[name] = seconds[peer] / ours
            cells = (
                name,
                workers.microseconds(ours),
                PEERS[peer],
                workers.microseconds(seconds[peer]),
            )
            print(f"| {' | '.join(cells)} | {ratios[name]:.2f}× |", flush=True)
    losing = [
        f"{name} ({ratios[name]:.2f}×)"
        for name in sorted(ratios, key=ratios.__getitem__)
        if ratios[name] < 1
    ]
    mean = statistics.geometric_mean(ratios.values())
    print(f"\nThe geometric mean of {len(ratios)} rows is {mean:.2f}×.")
    print(f"Rows that lose: {', '.join(losing) or 'none'}.")


if __name__ == "__main__":
    main()
