"""Migrating a fine-tuning run of 0.1.0, which kept its losses on nodes named `OUTPUT.logits`."""

from typing import Any

import tapeloom as tl


def upgrade_logits(snapshot: tl.Snapshot) -> None:
    """Move each such loss to its output, in place, and drop the branch that it was on."""
    graph = snapshot["graph"]
    read = {name for node in graph["nodes"] for name in node["inputs"]}
    read.update(graph["outputs"].values())
    for output in graph["outputs"]:
        branch = f"{output}.logits"
        if branch in snapshot["trainer"]["settings"]["loss"] and branch not in read:
            graph["nodes"] = [n for n in graph["nodes"] if not n["name"].startswith(branch)]
            graph["output_batch_axes"].pop(branch, None)
            snapshot["trainer"] = _renamed(snapshot["trainer"], branch, output)


def _renamed(value: object, old: str, new: str) -> Any:
    """Return plain data with `old` replaced in its keys, such as those of the history."""
    if isinstance(value, dict):
        return {key.replace(old, new): _renamed(item, old, new) for key, item in value.items()}
    return [_renamed(item, old, new) for item in value] if isinstance(value, list) else value
