"""Saving and loading `.tape` files, beside safetensors in the same run.

Both saves end with an fsync, and both loads read from the page cache. Tapeloom's load checks every
byte and returns a model; safetensors' checks none and returns arrays.
"""

import argparse
import contextlib
import functools
import io
import os
import tempfile
import time
import tracemalloc
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import load_file, save_file

import tapeloom as tl
from tapeloom_plugins.command_line.program import program

Work = Callable[[], Any]


def build(layers: int, width: int) -> tl.Model:
    """Return a model of square matrices."""
    value = x = tl.Input("x", ("batch", width))
    for _ in range(layers):
        value = tl.layers.Dense(width, bias=False)(value)
    return tl.Model(x, value, backend="numpy")


def medians(turns: int, *works: Work) -> list[float]:
    """Return each operation's median time. They take turns, so that all meet the same load."""

    def timed(work: Work) -> float:
        start = time.perf_counter()
        result = work()  # Freeing it is no part of the time.
        seconds = time.perf_counter() - start
        del result
        return seconds

    rounds = [[timed(work) for work in works] for _ in range(turns + 1)]
    return list(np.median(rounds[1:], axis=0))


def save_safetensors(model: tl.Model, path: Path) -> None:
    """Save, and wait for the disk."""
    save_file(dict(model.parameters), path)
    with open(path, "r+b") as file:
        os.fsync(file.fileno())


def inspect(path: Path) -> None:
    """Run the command, without its output."""
    with contextlib.redirect_stdout(io.StringIO()):
        program(["inspect", str(path)], standalone_mode=False)


def works(model: tl.Model, path: Path) -> dict[str, Work]:
    """Return the Tapeloom operations to time."""
    return {
        "save": functools.partial(tl.save, model, path),
        "load": functools.partial(tl.load, path, backend="numpy"),
        "inspect": functools.partial(inspect, path),
    }


def compare(model: tl.Model, folder: Path, turns: int) -> None:
    """Print the ratios to safetensors, and the memory that a save adds."""
    tape, other = folder / "a.tape", folder / "a.safetensors"
    ours = works(model, tape)
    print(f"{model.parameters.flat.nbytes / 2**20:.0f} MiB in {len(model.parameters)} tensors")
    theirs = {"save": lambda: save_safetensors(model, other), "load": lambda: load_file(other)}
    for name, work in theirs.items():
        own, peer = medians(turns, ours[name], work)
        print(f"  {name}: {own * 1e3:.0f} ms, safetensors {peer * 1e3:.0f} ms: {own / peer:.2f}×")
    if not np.array_equal(ours["load"]().parameters.flat, model.parameters.flat):
        raise SystemExit("The weights that were loaded are not those that were saved.")
    tracemalloc.start()
    ours["save"]()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    share = peak / tape.stat().st_size
    print(f"  peak extra memory when saving: {peak / 1024:,.0f} KiB, {share:.2%} of the file")


def scale(title: str, small: tl.Model, large: tl.Model, folder: Path, turns: int) -> None:
    """Print how many times longer the larger model takes."""
    lesser, greater = works(small, folder / "small.tape"), works(large, folder / "a.tape")
    times = {name: medians(turns, greater[name], lesser[name]) for name in lesser}
    print(f"{title}: " + ", ".join(f"{name} {a / b:.1f}×" for name, (a, b) in times.items()))


def main() -> None:
    """Print every figure."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mebibytes", type=int, default=256, help="the size of the weights")
    parser.add_argument("--turns", type=int, default=7, help="timings to take the median of")
    parser.add_argument("--folder", default=".", help="a folder on the disk to measure")
    options = parser.parse_args()

    def sized(layers: int, share: float = 1) -> tl.Model:
        return build(layers, round((share * options.mebibytes * 2**18 / layers) ** 0.5))

    # Not the system's temporary folder, which may be memory.
    with tempfile.TemporaryDirectory(dir=options.folder) as name:
        folder, turns = Path(name), options.turns
        for layers in (16, 256):
            compare(sized(layers), folder, turns)
        # Both sizes are too large for a processor's cache, which would flatter the smaller.
        scale("Ten times the bytes", sized(16, 0.4), sized(16, 4), folder, turns)
        scale("Ten times the nodes", build(300, 4), build(3000, 4), folder, turns)


if __name__ == "__main__":
    main()
