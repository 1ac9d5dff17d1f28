"""`tapeloom report`."""

import click

from tapeloom_plugins.command_line.paths import NamedPath
from tapeloom_plugins.command_line.reporting import json_option, print_json
from tapeloom_plugins.tools.report.page import Report


@click.command()
@click.argument("path", metavar="DIR", type=NamedPath())
@click.option("--out", metavar="FILE", type=NamedPath(), help="By default, report.html in DIR.")
@json_option
def report(path: str, out: str | None, as_json: bool) -> None:
    """Write one HTML page about a run folder or a model file."""
    run = Report.read(path)
    page = run.write(out)
    if as_json:
        print_json({"page": str(page), "steps": run.steps, "history": run.history})
    else:
        click.echo(page)
