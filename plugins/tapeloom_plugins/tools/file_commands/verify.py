"""`tapeloom verify`."""

import warnings
from pathlib import Path
from typing import Any

import click

import tapeloom as tl
from tapeloom.extend import model_from_snapshot, read_snapshot, reader_for
from tapeloom_plugins.command_line.paths import NamedPath
from tapeloom_plugins.command_line.reporting import json_option, print_json
from tapeloom_plugins.formats.runs.versions import checkpoint_paths
from tapeloom_plugins.formats.tape_format.serializer import TapeFile


@click.command()
@click.argument("model", type=NamedPath(path_type=Path))
@json_option
def verify(model: Path, as_json: bool) -> None:
    """Check a file, or each checkpoint in a run folder, for damage."""
    listed = checkpoint_paths(model) if model.is_dir() else []
    results = [_check(path) for path in listed or [model]]
    # A run that is still going may have pruned some since they were listed.
    results = [r for r in results if r["sound"] or Path(r["path"]).exists()] or results
    faults = [result["message"] for result in results if not result["sound"]]
    if as_json:
        print_json({"sound": not faults, "files": results})
    else:
        for result in results:
            if result["sound"]:
                click.echo(result["message"])
    if faults:
        raise tl.FileError("\n".join(faults))


def _check(path: Path) -> dict[str, Any]:
    result: dict[str, Any] = {"path": str(path), "sound": True, "message": f"{path} is OK."}
    try:
        snapshot = read_snapshot(path)
        if not isinstance(reader_for(path), TapeFile):
            result["message"] += " Only a .tape file is checked byte for byte."
        try:
            _build(snapshot, path)
        except tl.PluginError as error:
            result["message"] = f"{path} is undamaged, but cannot be loaded here. {error}"
    except tl.TapeloomError as error:
        message = str(error) if str(path) in str(error) else f"{path}: {error}"
        result |= {"sound": False, "message": message}
    return result


def _build(snapshot: tl.Snapshot, path: Path) -> None:
    """Build the model or trainer, because valid checksums do not show that the content loads."""
    if "trainer" in snapshot:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", tl.TapeloomWarning)  # About the choice of backend.
            tl.load_trainer(path, backend="numpy")
    elif "graph" in snapshot:
        model_from_snapshot(snapshot, backend="numpy")
