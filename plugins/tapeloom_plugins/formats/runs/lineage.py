"""Telling whether a trainer's state grew out of a checkpoint."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

import tapeloom as tl
from tapeloom.extend import describe, rebuild, upgrade


def same(left: Any, right: Any) -> bool:
    """Compare plain data and arrays. A NaN equals itself."""
    if isinstance(left, Mapping) and isinstance(right, Mapping):
        return left.keys() == right.keys() and all(same(left[key], right[key]) for key in left)
    if isinstance(left, list | tuple) and isinstance(right, list | tuple):
        return len(left) == len(right) and all(map(same, left, right))
    if isinstance(left, np.ndarray) and isinstance(right, np.ndarray):
        if (left.dtype, left.shape) != (right.dtype, right.shape):
            return False
        # In slices, so that comparing needs little memory.
        left, right, size = left.reshape(-1), right.reshape(-1), 2**16
        starts = range(0, left.size, size)
        return all(
            left[at : at + size].tobytes() == right[at : at + size].tobytes() for at in starts
        )
    if isinstance(left, np.ndarray) or isinstance(right, np.ndarray):
        return False
    return bool(left == right or (left != left and right != right))


def progress_of(snapshot: tl.Snapshot, folder: Path) -> dict[str, Any]:
    """Return a checkpoint's counters, history and data identity."""
    match snapshot:
        case {"trainer": {"progress": {"steps": int(), "history": list(), "data": dict() | None}}}:
            return snapshot["trainer"]["progress"]  # type: ignore[no-any-return]
    raise tl.FileError(
        f"A checkpoint in {folder} needs a trainer's state, and this has none. "
        "Save a model as a .tape file, outside the numbered ones."
    )


def check_descent(
    saved: tl.Snapshot, live: tl.Snapshot, folder: Path, *, allow_changes: bool = False
) -> None:
    """Raise `UsageError` unless `live` is the run in `saved`, at that point or a later one."""
    before, now = progress_of(saved, folder), progress_of(live, folder)
    saved, history = upgrade(saved), before["history"]
    pairs = {
        "graph": (describe(rebuild(saved["graph"])), live["graph"]),
        "dtype": (saved["dtype"], live["dtype"]),
        "seed": (saved["seed"], live["seed"]),
        "history": (history, now["history"][: len(history)]),
    }
    settings = describe(rebuild(saved["trainer"]["settings"]))
    changeable = {k: (settings.get(k), v) for k, v in live["trainer"]["settings"].items()}
    if before["data"] is not None:
        changeable["data"] = before["data"], now["data"]
    pairs |= {} if allow_changes else changeable
    if differing := [name for name, pair in pairs.items() if not same(*pair)]:
        remedy = "fit with allow_changes=True, or " if set(differing) <= set(changeable) else ""
        raise tl.UsageError(
            f"This is not the run that was saved in {folder}: this trainer differs from it in "
            f"{', '.join(differing)}. To keep both, {remedy}use another run folder."
        )
    if now["steps"] < before["steps"]:
        raise tl.UsageError(
            f"{folder} has reached step {before['steps']}, but this trainer is at step "
            f"{now['steps']}. Resume from the folder, or save somewhere else."
        )
