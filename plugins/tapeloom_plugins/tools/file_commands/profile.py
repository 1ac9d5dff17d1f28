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
    help=(
        f"The size of a free axis, by default {_USUAL_SIZE}. One with no name is INPUT.POSITION. "
        "Also sets an input that holds one integer, by default 0."
    ),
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
    settings = _settings(loaded, sizes)
    try:
        found = loaded.profile(_made_up_inputs(loaded, settings), training=training)
    except tl.UsageError as error:
        if not settings:
            raise
        tried = " ".join(f"--size {name}={number}" for name, number in settings.items())
        raise tl.UsageError(f"{error} The inputs were made up with {tried}.") from error
    if as_json:
        print_json(attrs.asdict(found))
    else:
        click.echo(repr(found))


def _axes(source: tl.Input) -> list[int | str]:
    """Return an input's shape, with a name for every free axis."""
    return [f"{source.name}.{at}" if n is None else n for at, n in enumerate(source.shape)]


def _settings(model: tl.Model, given: dict[str, int]) -> dict[str, int]:
    """Return each free axis's size, and the value of each given input that holds one integer."""
    graph = model.graph
    usual = {n: _USUAL_SIZE for source in graph.inputs for n in _axes(source) if isinstance(n, str)}
    if graph.one_at_a_time and "batch" in usual:
        usual["batch"] = 1
    for source in graph.inputs:
        if np.dtype(source.dtype or model.dtype).kind != "f" and set(source.shape) <= {1}:
            usual.setdefault(source.name, 0)
    for axis in given.keys() - usual.keys():
        raise tl.UsageError(f"The model has no free axis {axis!r}. {suggest(axis, usual)}")
    return {name: number for name, number in (usual | given).items() if number}


def _made_up_inputs(model: tl.Model, sizes: dict[str, int]) -> dict[str, tl.Array]:
    """Return noise for floats, full lengths for lengths, and zeros for integers not in `sizes`."""
    graph, random = model.graph, np.random.default_rng(0)
    shapes = {
        source.name: [n if isinstance(n, int) else sizes[n] for n in _axes(source)]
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
            value = shortest * (source.name in lengths)
            if set(source.shape) <= {1}:
                value = sizes.get(source.name, value)
            arrays[source.name] = np.full(shape, value).astype(dtype)
    return arrays
