"""Telling whether a trainer's state grew out of a checkpoint."""

from pathlib import Path
from typing import Any

import tapeloom as tl
from tapeloom.extend import differences, upgrade
from tapeloom_plugins.training.fitting.comparing import compare_runs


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
    changes, history = compare_runs(upgrade(saved), live), before["history"]
    # A run's seed and its past cannot change, even where its other settings may.
    fixed = differences(saved["seed"], live["seed"], "seed") + changes.graph
    if differences(history, now["history"][: len(history)]):
        fixed.append("its history is another")
    if found := fixed or ([] if allow_changes else changes.settings + changes.data + changes.start):
        remedy = "" if fixed else "fit with allow_changes=True, or "
        raise tl.UsageError(
            f"This is not the run that was saved in {folder}: {'; '.join(found[:8])}. "
            f"To keep both, {remedy}use another run folder."
        )
    if now["steps"] < before["steps"]:
        raise tl.UsageError(
            f"{folder} has reached step {before['steps']}, but this trainer is at step "
            f"{now['steps']}. Resume from the folder, or save somewhere else."
        )
