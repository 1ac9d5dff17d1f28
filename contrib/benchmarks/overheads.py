"""What should cost little: `fit`, late steps, third-party activations, size, and a neighbour."""

import dataclasses
import gc
import itertools
import time
import tracemalloc
from collections.abc import Callable
from typing import Any

import attrs
import numpy as np
import workers
from contenders.with_tapeloom import build
from rows import ROWS, Row

import tapeloom as tl


@attrs.frozen
class Softsign(tl.Activation):
    """x / (1 + |x|), as a third party would write it."""

    def forward(self, xp: Any, x: Any) -> Any:
        return x / (1 + xp.abs(x))

    def slope(self, xp: Any, x: Any, y: Any) -> Any:
        return 1 / (1 + xp.abs(x)) ** 2


def timer(row: Row, trainer: tl.Trainer | None = None, **options: Any) -> Callable[[], float]:
    """Return a function that times a row's step."""
    chosen, batches = trainer or tl.Trainer(build(row, **options), "cross_entropy"), row.batches()
    return lambda: workers.median_seconds(
        lambda batch: chosen.step(batch["x"], batch["y"]), batches, 0.15
    )


def ratio(slower: Callable[[], float], faster: Callable[[], float]) -> str:
    """Compare the best of several turns each."""
    best = np.min([(slower(), faster()) for _ in range(6)], axis=0)
    return f"{best[0] / best[1]:.2f}×"


def fit_over_steps() -> str:
    """Compare a shuffled epoch with the same number of bare steps."""
    row = ROWS["mlp"]
    batches, trainer = row.batches(200), tl.Trainer(build(row), "cross_entropy")
    data = tuple(np.concatenate([batch[part] for batch in batches]) for part in "xy")

    def timed(work: Callable[[], Any]) -> float:
        start = time.perf_counter()
        work()
        return time.perf_counter() - start

    return ratio(
        lambda: timed(
            lambda: trainer.fit(data, batch_size=row.batch, max_epochs=trainer.progress.epochs + 1)
        ),
        lambda: timed(lambda: [trainer.step(batch["x"], batch["y"]) for batch in batches]),
    )


def late_over_early(name: str, backend: str) -> str:
    """Kill half the units, and train until their moments have decayed to nothing."""
    row = ROWS[name]
    trainer = tl.Trainer(build(row, backend=backend), "cross_entropy")
    batch = row.batches(1)[0]
    for step in range(1500):
        trainer.step(batch["x"], batch["y"])
        if step == 10:
            trainer.model.parameters["l0.bias_ih" if row.recurrent else "l0.bias"][::2] = -1e3
    return ratio(timer(row, trainer), timer(row, backend=backend))


def traced_growth(backend: str, steps: int, lengths: int) -> str:
    """Return how much more memory is held after the steps than after their first tenth."""
    trainer = tl.Trainer(build(Row("rnn", 1, 1, (8,)), "tanh", backend=backend), "cross_entropy")
    x, y = np.zeros((1, lengths, 64), np.float32), np.zeros((1, lengths), np.int64)
    trainer.step(x, y)
    tracemalloc.start()
    for step, length in enumerate(
        np.resize(np.random.default_rng(0).permutation(lengths) + 1, steps)
    ):
        trainer.step(x[:, :length], y[:, :length])
        if step == steps // 10:
            gc.collect()
            early = tracemalloc.get_traced_memory()[0]
    gc.collect()
    late = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    return f"{(late - early) / 1024:+,.0f} KiB"


def arena(row: Row) -> Any:
    """Return a row's summary, which has the size of its arena."""
    return build(row).summary(batch=row.batch, **({"time": row.time} if row.recurrent else {}))


def one_core() -> None:
    """Print the figures that need a single process."""
    print(f"fit over bare steps, mlp: {fit_over_steps()}")
    for name, backend in itertools.product(("mlp", "rnn-b1"), ("numba", "numpy")):
        print(f"Late steps over early ones, {name}, {backend}: {late_over_early(name, backend)}")
    timers = timer(ROWS["rnn-b32"], activation=Softsign()), timer(ROWS["rnn-b32"])
    print(f"A third party's activation over ReLU, rnn-b32: {ratio(*timers)}")
    for name in ("lstm-small", "lstm"):
        small = ROWS[name]
        for axis in ("time", "batch"):
            large = dataclasses.replace(small, **{axis: 10 * getattr(small, axis)})
            growth = arena(large).arena_bytes / arena(small).arena_bytes
            slowing = ratio(timer(large), timer(small))
            print(f"Ten times the {axis} axis, {name}: time {slowing}, arena {growth:.2f}×")
    waste = max(found.arena_bytes / found.live_bytes for found in map(arena, ROWS.values()))
    print(f"Arena over live buffers, worst row: {waste:.3f}×")
    print(f"Memory growth over 100,000 steps: {traced_growth('numba', 100_000, 1)}")
    print(f"Memory growth over 2,000 lengths: {traced_growth('numba', 2000, 2000)}")


def main() -> None:
    """Print every figure."""
    workers.confine(1)
    with workers.new_process() as process:
        process.submit(one_core).result()
    workers.confine(2)
    with workers.new_process() as first, workers.new_process() as second:
        for process in (first, second):
            process.submit(workers.prepare, "tapeloom-numba", ROWS["lstm"], None, 2).result()
        alone = first.submit(workers.time_prepared, 1).result()
        shared = [process.submit(workers.time_prepared, 2) for process in (first, second)]
        slowest = max(job.result() for job in shared)
        print(f"A step beside a second job over one alone, lstm: {slowest / alone:.2f}×")


if __name__ == "__main__":
    main()
