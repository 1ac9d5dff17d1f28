"""`tapeloom convert`."""

from pathlib import Path
from typing import Any

import click

import tapeloom as tl
from tapeloom.extend import (
    model_from_snapshot,
    read_snapshot,
    take_snapshot,
    upgrade,
    write_snapshot,
)
from tapeloom_plugins.file_commands.options import version_option
from tapeloom_plugins.runs.versions import version_path, versions


@click.command()
@click.argument("source", type=click.Path(path_type=Path))
@click.argument("target", type=click.Path(path_type=Path, dir_okay=False))
@click.option(
    "--into",
    type=click.Path(path_type=Path, exists=True, dir_okay=False),
    help="Write a copy of this ONNX file, with the source's weights in it.",
)
@click.option("--model-only", is_flag=True, help="Keep the weights for use, and no training state.")
@version_option
def convert(
    source: Path, target: Path, into: Path | None, model_only: bool, reading: dict[str, Any]
) -> None:
    """Write a file or run folder in another format, or at today's version.

    The suffix of TARGET picks the format. SOURCE is never changed.
    """
    originals = [version_path(source, v) for v in versions(source)] if source.is_dir() else [source]
    for original in [*originals, *filter(None, [into])]:
        if target.exists() and original.exists() and target.samefile(original):
            raise tl.UsageError(f"That would overwrite {original}. Give the target another name.")
    snapshot = upgrade(read_snapshot(source, **reading))
    snapshot.pop("run", None)
    if "graph" in snapshot:
        model = model_from_snapshot(snapshot, backend="numpy")  # So that what is written loads.
        snapshot = take_snapshot(model) if model_only else snapshot
    elif not target.name.lower().endswith((".tape", ".npz", ".safetensors")):
        raise tl.UsageError(
            f"{source} holds weights but no graph. Build the model, use tapeloom.load_weights, "
            "and save that."
        )
    options: dict[str, Any] = {} if into is None else {"into": str(into)}
    write_snapshot(snapshot, target, **options)
    click.echo(f"Wrote {target}.", err=True)
