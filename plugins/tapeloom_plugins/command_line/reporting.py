"""The `--json` flag, and the JSON that it prints."""

import json
import math

import click
import numpy as np

json_option = click.option("--json", "as_json", is_flag=True, help="Print the report as JSON.")


def print_json(report: object) -> None:
    """Print standard JSON, in which a number that is not finite is null."""
    click.echo(json.dumps(_plain(report), indent=2))


def _plain(value: object) -> object:
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value if isinstance(value, str | int | float | None) else str(value)
