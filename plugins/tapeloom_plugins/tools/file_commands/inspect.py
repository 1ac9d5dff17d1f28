"""`tapeloom inspect`."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import click

import tapeloom as tl
from tapeloom.extend import reader_for, registry
from tapeloom_plugins.command_line.paths import NamedPath
from tapeloom_plugins.command_line.reporting import json_option, print_json
from tapeloom_plugins.display.tables import as_shape, as_text
from tapeloom_plugins.tools.file_commands.facts import call_text, facts
from tapeloom_plugins.tools.file_commands.options import version_option

_LONGEST_VALUE = 160


@click.command()
@click.argument("model", type=NamedPath(path_type=Path))
@version_option
@json_option
def inspect(model: Path, reading: dict[str, Any], as_json: bool) -> None:
    """Show what a file or run folder holds, without loading it."""
    reader = reader_for(model, **reading)
    outline = reader.outline(model)
    report = {"path": str(model), "format": registry.identify("serializers", type(reader)).name}
    try:
        report |= facts(outline)
        lines = list(_lines(report))
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise tl.FileError(f"The content of {model} is not valid: {error!r:.300}.") from error
    if as_json:
        print_json(report)
    else:
        click.echo("\n".join(map(_printable, lines)))
    if report["problems"]:
        problems = "".join(f"\n  {_printable(str(problem))}" for problem in report["problems"])
        raise tl.FileError(f"{model} cannot be loaded as it is:{problems}")


def _lines(report: dict[str, Any]) -> Iterator[str]:
    heading = [report["format"], report["dtype"]]
    if checkpoint := report["checkpoint"]:
        heading.append(f"checkpoint {checkpoint['version']}")
        if best := checkpoint["best"]:
            heading.append(f"best is {best['version']} ({best['monitor']} {best['score']:.5g})")
    yield f"{report['path']}: {', '.join(filter(None, heading))}"
    inputs = [[s["name"], as_shape(s["shape"]), s["dtype"] or ""] for s in report["inputs"]]
    yield from _section("Inputs", inputs)
    nodes = [
        [node["name"], ", ".join(node["inputs"]), call_text(node["layer"], node["settings"])]
        for node in report["nodes"]
    ]
    yield from _section("Nodes (name, reads, layer)", nodes)
    yield from _section("Outputs", [[name] for name in report["outputs"]])
    parameters = [
        [
            entry["name"],
            as_shape(entry["shape"]),
            "trainable" if entry["trainable"] else "statistic" if entry["statistic"] else "fixed",
        ]
        for entry in report["parameters"]
    ]
    counts = f"{report['parameter_count']:,}, of which {report['trainable_count']:,} are trainable"
    yield from _section(f"Parameters ({counts})", parameters)
    training = (report["training"] or {}).items()
    yield from _section("Training", [[k.replace("_", " "), _brief(v)] for k, v in training if v])
    yield from _section("Metadata", [[k, _brief(v)] for k, v in report["metadata"].items()])
    yield from _section("Missing plugins", [[text] for text in report["missing_plugins"]])


def _section(title: str, rows: list[list[object]]) -> Iterator[str]:
    if rows:
        # Escaping comes first, so that a line break in a name cannot start a row.
        cells = [[_printable(str(cell)) for cell in row] for row in rows]
        yield from ["", title]
        yield from (f"  {line}" for line in as_text(cells, widest=48).split("\n"))


def _brief(value: object) -> str:
    if isinstance(value, Mapping):
        text = ", ".join(f"{key}: {_brief(item)}" for key, item in value.items())
    else:
        text = f"{value:.5g}" if isinstance(value, float) else str(value)
    return text if len(text) <= _LONGEST_VALUE else f"{text[:_LONGEST_VALUE]}..."


def _printable(line: str) -> str:
    """Escape control characters, so that a name in a file cannot control the terminal."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in line)
