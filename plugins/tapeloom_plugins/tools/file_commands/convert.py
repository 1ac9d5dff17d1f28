"""`tapeloom convert`."""

from pathlib import Path
from typing import Any

import click

import tapeloom as tl
from tapeloom.extend import (
    describe,
    model_from_snapshot,
    read_snapshot,
    rebuild,
    take_snapshot,
    upgrade,
    write_snapshot,
)
from tapeloom_plugins.command_line.paths import NamedPath
from tapeloom_plugins.formats.runs.outputs import check_output
from tapeloom_plugins.tools.file_commands.options import version_option


@click.command()
@click.argument("source", type=NamedPath(path_type=Path))
@click.argument("target", type=NamedPath(path_type=Path, dir_okay=False))
@click.option(
    "--into",
    type=NamedPath(path_type=Path, exists=True, dir_okay=False),
    help="Write a copy of this ONNX file, with the source's weights in it.",
)
@click.option(
    "--graph",
    type=click.Choice(["train_step", "gradients"]),
    help="Write the source's training step, or its loss and gradients, as an ONNX file.",
)
@click.option(
    "--whole-task",
    is_flag=True,
    help="Write a table, forecast or text model as an ONNX file from raw values to answers.",
)
@click.option("--model-only", is_flag=True, help="Keep the weights for use, and no training state.")
@version_option
def convert(
    source: Path,
    target: Path,
    into: Path | None,
    graph: str | None,
    whole_task: bool,
    model_only: bool,
    reading: dict[str, Any],
) -> None:
    """Write a file or run folder in another format, or at today's version.

    The suffix of TARGET picks the format. SOURCE is never changed.
    """
    if graph and model_only:
        raise tl.UsageError("--graph needs the training state. Leave out --model-only.")
    check_output(target, reads=[source])
    snapshot = read_snapshot(source, **reading)
    snapshot.pop("run", None)
    if "graph" in snapshot:
        # Building the model shows that it loads, and upgrades components inside layers too.
        model = take_snapshot(model_from_snapshot(snapshot, backend="numpy"))
        snapshot = model if model_only else _upgraded(snapshot) | {"graph": model["graph"]}
    elif not target.name.lower().endswith((".tape", ".npz", ".safetensors")):
        raise tl.UsageError(
            f"{source} holds weights but no graph. Build the model, use tapeloom.load_weights, "
            "and save that."
        )
    options: dict[str, Any] = {} if into is None else {"into": str(into)}
    if graph:
        options["graph"] = graph
    if whole_task:
        options["whole_task"] = True
    write_snapshot(snapshot, target, **options)
    click.echo(f"Wrote {target}.", err=True)


def _upgraded(snapshot: tl.Snapshot) -> tl.Snapshot:
    """Upgrade a snapshot, and with it a trainer's loss, schedule and metrics."""
    try:
        snapshot = upgrade(snapshot)
        if trainer := snapshot.get("trainer"):
            trainer["settings"] = describe(rebuild(trainer["settings"]))
    except tl.PluginError as error:
        raise tl.PluginError(f"{error} Or pass --model-only, which does not need it.") from error
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise tl.FileError(f"The saved training state is not valid: {error!r:.300}.") from error
    return snapshot
