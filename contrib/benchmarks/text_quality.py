"""Time to quality: `text train` at its defaults against a tuned PyTorch LSTM, on one core.

Both get the same CPU seconds on the Erewhon split, in the folder that TAPELOOM_TEST_DATA names.
Imports, compilation and the final scoring are outside the budget for both. Tapeloom's
validation and checkpoints are inside it. PyTorch's schedule is fitted to each budget, and its
best size counts; Tapeloom's recipe does not know when it will be stopped.
"""

import argparse
import itertools
import math
import os
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch

import tapeloom as tl

STREAMS, INTERVAL, WIDTH = 32, 32, 32
PEAK_RATE, WEIGHT_DECAY, WARM_UP_SHARE = 0.01, 0.1, 0.03


class Budget(tl.Callback):
    """End a run after so many seconds of CPU time."""

    def __init__(self, seconds: float) -> None:
        self.seconds, self.end, self.steps = seconds, math.inf, 0

    def on_start(self, trainer: tl.Trainer) -> None:
        self.end = time.process_time() + self.seconds

    def should_stop(self, trainer: tl.Trainer) -> bool:
        self.steps = trainer.progress.steps
        return time.process_time() >= self.end


def run_tapeloom(
    training: str, validation: str, seconds: float, seed: int, precision: str
) -> tuple[float, int]:
    """Return the validation bits per character, and the steps taken."""
    options = {"validation": validation, "seed": seed, "threads": 1, "precision": precision}
    tl.tasks.TextModel.train(training, max_steps=2, **options)
    budget = Budget(seconds)
    with tempfile.TemporaryDirectory() as run:
        model = tl.tasks.TextModel.train(
            training, run=run, max_steps=sys.maxsize, callbacks=[budget], **options
        )
    return model.score(validation).bits_per_char, budget.steps


def run_pytorch(
    training: str, validation: str, seconds: float, seed: int, units: int
) -> tuple[float, int]:
    """Return the same as `run_tapeloom`, for AdamW with a warm-up and a linear decay to zero."""
    torch.manual_seed(seed)
    symbols, ids = np.unique([ord(letter) for letter in training + validation], return_inverse=True)
    ids, held_out = torch.from_numpy(ids).split([len(training), len(validation)])
    layers = torch.nn.ModuleList(
        [
            embedding := torch.nn.Embedding(len(symbols), WIDTH),
            lstm := torch.nn.LSTM(WIDTH, units),
            head := torch.nn.Linear(units, len(symbols)),
        ]
    )
    optimizer = torch.optim.AdamW(
        layers.parameters(), betas=(0.9, 0.99), weight_decay=WEIGHT_DECAY, fused=True
    )

    def loss_of(window: torch.Tensor, state: list | None) -> tuple[torch.Tensor, list]:
        outputs, state = lstm(embedding(window[:-1]), state)
        loss = torch.nn.functional.cross_entropy(head(outputs).flatten(0, 1), window[1:].flatten())
        return loss, [block.detach() for block in state]

    columns = ids[: len(ids) // STREAMS * STREAMS].view(STREAMS, -1).T.contiguous()
    loss_of(columns[: INTERVAL + 1], None)[0].backward()
    started, steps, state = time.process_time(), 0, None
    for at in itertools.cycle(range(0, len(columns) - INTERVAL, INTERVAL)):
        if (spent := (time.process_time() - started) / seconds) >= 1:
            break
        factor = min(spent / WARM_UP_SHARE, (1 - spent) / (1 - WARM_UP_SHARE))
        optimizer.param_groups[0]["lr"] = PEAK_RATE * factor
        optimizer.zero_grad()
        loss, state = loss_of(columns[at : at + INTERVAL + 1], state if at else None)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(layers.parameters(), 1.0)
        optimizer.step()
        steps += 1
    with torch.no_grad():
        return float(loss_of(held_out[:, None], None)[0]) / math.log(2), steps


def main() -> None:
    """Print a row for each budget."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, nargs="+", default=[10, 30])
    parser.add_argument("--units", type=int, nargs="+", default=[192, 256], help="PyTorch's sizes")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    if not (data := os.environ.get("TAPELOOM_TEST_DATA")):
        print("Skipped: TAPELOOM_TEST_DATA does not name the folder that holds text/.")
        return
    torch.set_num_threads(1)
    texts = [
        Path(data, f"text/erewhon-{part}.txt").read_text("utf-8") for part in ("train", "valid")
    ]
    print("Validation bits per character (steps). A ratio under 1 favours Tapeloom.")
    for seconds in arguments.seconds:
        ours, our_steps = run_tapeloom(*texts, seconds, arguments.seed, "float32")
        mixed, mixed_steps = run_tapeloom(*texts, seconds, arguments.seed, "mixed")
        theirs, their_steps, units = min(
            (*run_pytorch(*texts, seconds, arguments.seed, units), units)
            for units in arguments.units
        )
        print(
            f"{seconds:4g} s  Tapeloom {ours:.3f} ({our_steps:,})  "
            f"mixed {mixed:.3f} ({mixed_steps:,})  "
            f"PyTorch, {units} units {theirs:.3f} ({their_steps:,})  ratio {ours / theirs:.3f}"
        )


if __name__ == "__main__":
    main()
