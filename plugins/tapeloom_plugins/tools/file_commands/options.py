"""Options that the commands share."""

from typing import Any

import click


def _reading_options(context: click.Context, option: click.Parameter, version: Any) -> object:
    if version is None:
        return {}
    if version not in ("latest", "best") and not version.isdecimal():
        raise click.BadParameter(f"{version!r} is not latest, best or a number.")
    return {"version": int(version) if version.isdecimal() else version}


version_option = click.option(
    "--version",
    "reading",
    metavar="VERSION",
    callback=_reading_options,
    help="In a run folder: latest (the default), best or a number.",
)
