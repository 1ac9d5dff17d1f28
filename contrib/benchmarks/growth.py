"""How costs grow: each job at a size and at ten times that size, as a ratio of CPU times.

A job whose cost is proportional to its size gives about 10, and a quadratic one up to 100.
"""

import argparse
import gc
import pickle
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

import tapeloom as tl
from tapeloom import layers

Job = tuple[str, Callable[[], object]]
"""A name and the work to time. Whatever a case does between its jobs is not timed."""

WIDTH = 8
BATCH = np.zeros((4, WIDTH), "float32")


def source(name: str = "x") -> tl.Input:
    """Return an input that takes `BATCH`."""
    return tl.Input(name, ("batch", WIDTH))


def chain(nodes: int) -> tuple[Any, Any]:
    """Wire dense layers one after another."""
    x = source()
    hidden: Any = x
    for _ in range(nodes):
        hidden = layers.Dense(WIDTH, "tanh")(hidden)
    return x, hidden


def residual(nodes: int) -> tuple[Any, Any]:
    """Wire residual blocks of several widths."""
    x = source()
    hidden: Any = x
    for block in range(nodes // 3):
        inner = layers.Dense(WIDTH * (1 + block % 5), "relu")(hidden)
        hidden = layers.Add()(hidden, layers.Dense(WIDTH)(inner))
    return x, hidden


def fan(nodes: int) -> tuple[Any, Any]:
    """Wire dense layers side by side, and join them."""
    x = source()
    branches = [layers.Dense(1 + branch % 7)(x) for branch in range(nodes)]
    return x, layers.Dense(WIDTH)(layers.Concatenate()(*branches))


def shared(nodes: int) -> tuple[Any, Any]:
    """Wire a chain in which every layer has the same parameters."""
    x = source()
    first: Any = layers.Dense(WIDTH, "tanh")(x)
    hidden = first
    for _ in range(nodes - 1):
        hidden = layers.Dense(WIDTH, "tanh")(hidden, parameters=first.parameters)
    return x, hidden


def heads(nodes: int) -> tuple[Any, Any]:
    """Wire dense layers that each have an input and an output of their own."""
    inputs = [source(f"x{index}") for index in range(nodes)]
    return inputs, [layers.Dense(WIDTH)(x) for x in inputs]


GRAPHS = {wire.__name__: wire for wire in (chain, residual, fan, shared, heads)}


def graph_jobs(kind: str, nodes: int, folder: Path) -> Iterator[Job]:
    """Yield everything that is done to a graph of one kind."""
    inputs, outputs = GRAPHS[kind](nodes)
    yield "wire", lambda: GRAPHS[kind](nodes)
    yield "make a model", lambda: tl.Model(inputs, outputs, backend="numpy")
    for backend in "numpy", "numba":
        model = tl.Model(inputs, outputs, backend=backend, threads=1)
        data = {x.name: BATCH for x in model.graph.inputs}
        targets = dict.fromkeys(model.graph.outputs, BATCH)
        yield f"first prediction, {backend}", lambda m=model, x=data: m.predict(x)
        yield (
            f"first step, {backend}",
            lambda m=model, x=data, y=targets: tl.Trainer(m, "mse").step(x, y),
        )
    model = tl.Model(inputs, outputs, backend="numpy", threads=1)
    names = [str(parameter.name) for parameter in model.graph.parameters]
    stems = [name.partition(".")[0] for name in names[::2]]
    plan = tl.Plan(freeze=names[1::4], groups={f"{stem}.*": {"lr": 0.1} for stem in stems})
    yield "a group for each node", lambda: tl.Trainer(model, "mse", plan=plan).step(data, targets)
    yield "summary", lambda: repr(model.summary())
    yield "pickle and unpickle", lambda: pickle.loads(pickle.dumps(model))
    for suffix in ".tape", ".onnx":
        path = folder / f"model{suffix}"
        yield f"save {suffix}", lambda path=path: tl.save(model, path)
        yield f"load {suffix}", lambda path=path: tl.load(path, backend="numpy")


def history_jobs(records: int, folder: Path) -> Iterator[Job]:
    """Yield a run that adds a record to its history, and a checkpoint, at every step."""
    model = tl.Model(*chain(1), backend="numpy", threads=1)
    trainer = tl.Trainer(model, "mse")
    yield (
        "a checkpoint at each",
        lambda: trainer.fit((BATCH, BATCH), max_epochs=records, checkpoints=folder / "run"),
    )


Case = Callable[[int, Path], Iterator[Job]]
CASES: dict[str, tuple[Case, int]] = {
    **{
        f"nodes: {kind}": (lambda nodes, folder, kind=kind: graph_jobs(kind, nodes, folder), 100)
        for kind in GRAPHS
    },
    "records in a history": (history_jobs, 100),
}
"""Each case's jobs, and the smaller of its two sizes."""


def measure(case: Case, size: int) -> dict[str, float]:
    """Return the CPU seconds of each of a case's jobs."""
    seconds = {}
    with tempfile.TemporaryDirectory() as folder:
        for name, work in case(size, Path(folder)):
            gc.collect()
            start = time.process_time()
            work()
            seconds[name] = time.process_time() - start
    return seconds


def main() -> None:
    """Print a Markdown row for each job."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="run the cases whose names hold this text")
    parser.add_argument("--scale", type=float, default=1, help="a factor on every size")
    options = parser.parse_args()
    print("| Case | Job | Size | Seconds | At ten times the size | Ratio |")
    print("|---|---|--:|--:|--:|--:|")
    for name, (case, usual) in CASES.items():
        if options.only in name:
            size = round(usual * options.scale)
            measure(case, max(size // 10, 3))  # Imports and compilation happen once.
            small, large = measure(case, size), measure(case, 10 * size)
            for job, seconds in small.items():
                print(
                    f"| {name} | {job} | {size:,} | {seconds:.3f} | {large[job]:.3f} "
                    f"| {large[job] / seconds:.1f} |",
                    flush=True,
                )


if __name__ == "__main__":
    main()
