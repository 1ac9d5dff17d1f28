"""Training steps in mixed precision, beside float32 and PyTorch at both precisions."""

import contextlib

import click
import numpy as np
import workers
from contenders.with_tapeloom import build
from rows import ROWS

CONTENDERS = ("tapeloom-mixed", "tapeloom-numba", "pytorch", "pytorch-autocast")
TARGETS = dict.fromkeys(("rnn-b32", "lstm", "gru"), 1.4)
TARGETS |= dict.fromkeys(("lstm-odd", "lstm-250", "gru-odd", "lstm-short-batch"), 1.2)
TARGETS |= dict.fromkeys(("rnn-b1", "lstm-small", "mlp", "mlp-odd", "mlp-tiny", "cnn"), 1.0)


@click.command()
@click.argument("names", nargs=-1, type=click.Choice(list(TARGETS)))
@click.option("--rounds", default=5, help="Turns that each contender gets.")
@click.option("--autocast/--no-autocast", default=True, help="It is very slow without bfloat16.")
def main(names: tuple[str, ...], rounds: int, autocast: bool) -> None:
    """Time the named rows on one core, or all of them."""
    workers.confine(1)
    print(
        "| row | mixed, µs | over float32 | target | over PyTorch |" + " over autocast |" * autocast
    )
    print("|---" * (5 + autocast) + "|")
    with contextlib.ExitStack() as stack:
        running = {
            who: stack.enter_context(workers.new_process()) for who in CONTENDERS[: 3 + autocast]
        }
        for name in names or TARGETS:
            weights = build(ROWS[name], backend="numpy").parameters.copied()
            losses = [
                process.submit(workers.prepare, who, ROWS[name], weights, 1).result()
                for who, process in running.items()
            ]
            np.testing.assert_allclose(losses[0], losses[2], rtol=1e-3)
            turns = [
                [
                    process.submit(workers.time_prepared, 0.15).result()
                    for process in running.values()
                ]
                for _ in range(rounds)
            ]
            ours, *others = np.min(turns, axis=0)
            single, *peers = (f"{seconds / ours:.2f}×" for seconds in others)
            target = f"{TARGETS[name]:g}×" + " missed" * bool(others[0] / ours < TARGETS[name])
            print(f"| {name} | {ours * 1e6:,.0f} | {single} | {target} | {' | '.join(peers)} |")


if __name__ == "__main__":
    main()
