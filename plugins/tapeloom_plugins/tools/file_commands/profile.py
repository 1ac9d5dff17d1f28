"""`tapeloom profile`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import attrs
import click
import numpy as np

import tapeloom as tl
from tapeloom.extend import suggest
from tapeloom_plugins.command_line.paths import NamedPath
from tapeloom_plugins.command_line.reporting import json_option, print_json
from tapeloom_plugins.command_line.training import precision_option
from tapeloom_plugins.tools.file_commands.options import version_option

_USUAL_SIZE = 32


def _sizes(context: click.Context, option: click.Parameter, given: Sequence[str]) -> dict[str, int]:
    pairs = [text.rpartition("=") for text in given]
    for text, (axis, _, size) in zip(given, pairs, strict=True):
        if not axis or not size.isdecimal() or not int(size):
            raise click.BadParameter(f"{text!r} is not an axis and a size, such as batch=8.")
    return {axis: int(size) for axis, _, size in pairs}


@click.command()
@click.argument("model", type=NamedPath(path_type=Path))
@click.option(
    "--size",
    "sizes",
    multiple=True,
    metavar="AXIS=N",
    callback=_sizes,
    help=f"The size of a free axis, by default {_USUAL_SIZE}.",
)
@click.option("--training", is_flag=True, help="Time the backward pass too.")
@click.option("--backend", help="By default the fastest that is installed.")
@precision_option
@click.option("--threads", type=click.IntRange(1), help="By default all that may be used.")
@version_option
@json_option
def profile(
    model: Path,
    sizes: dict[str, int],
    training: bool,
    reading: dict[str, Any],
    as_json: bool,
    **placement: Any,
) -> None:
    """Show where a model's time goes, node by node, on made-up inputs."""
    loaded = tl.load(model, **reading, **placement)
    found = loaded.profile(_made_up_inputs(loaded, sizes), training=training)
    if as_json:
        print_json(attrs.asdict(found))
    else:
        click.echo(repr(found))


def _made_up_inputs(model: tl.Model, sizes: dict[str, int]) -> dict[str, tl.Array]:
    """Return noise for floats, full lengths for lengths, and zeros for other integers."""
    graph, random = model.graph, np.random.default_rng(0)
    names = [axis for source in graph.inputs for axis in source.shape if isinstance(axis, str)]
    for axis in sizes.keys() - names:
        raise tl.UsageError(f"The model has no free axis {axis!r}. {suggest(axis, names)}")
    known: dict[Any, int] = {"batch": 1} | sizes if graph.one_at_a_time else sizes
    shapes = {
        source.name: [n if isinstance(n, int) else known.get(n, _USUAL_SIZE) for n in source.shape]
        for source in graph.inputs
    }
    lengths = {n.inputs[at] for n in graph.nodes for at in n.layer.padding_inputs if n.inputs[at:]}
    times = (
        shapes[s.name][1] for s in graph.inputs if s.shape[1:] and not isinstance(s.shape[1], int)
    )
    shortest = min(times, default=1)
    arrays = {}
    for source in graph.inputs:
        dtype, shape = np.dtype(source.dtype or model.dtype), shapes[source.name]
        if dtype.kind == "f":
            arrays[source.name] = random.random(shape).astype(dtype)
        else:
            arrays[source.name] = np.full(shape, shortest * (source.name in lengths), dtype)
    return arrays
