"""`tapeloom plugins`."""

import textwrap
from typing import Any

import click

import tapeloom as tl
from tapeloom.extend import registry
from tapeloom_plugins.command_line.reporting import json_option, print_json


@click.command()
@json_option
def plugins(as_json: bool) -> None:
    """List plugins, what each provides, and why any failed."""
    records: list[dict[str, Any]] = [
        {
            "name": plugin.name,
            "distribution": plugin.provider,
            "version": plugin.version,
            "provides": {kind: sorted(things) for kind, things in plugin.provides.items()},
            "error": plugin.error,
            "notes": _notes(plugin.provider, plugin.provides)
            if plugin.provider != "tapeloom"
            else [],
        }
        for plugin in registry.plugins()
    ]
    if as_json:
        print_json({"plugins": records})
        return
    for record in records:
        click.echo(f"{record['name']} ({record['distribution']} {record['version']})")
        lines = [f"{kind}: {', '.join(names)}" for kind, names in record["provides"].items()]
        lines += [f"FAILED: {record['error']}"] if record["error"] else []
        for line in lines + record["notes"]:
            click.echo(textwrap.fill(line, 100, initial_indent="  ", subsequent_indent="    "))


def _notes(provider: str, provides: dict[str, dict[str, object]]) -> list[str]:
    """Report a third party's lazy references that fail, and names that others also claim."""
    notes = []
    for kind, things in provides.items():
        for name in things:
            full = f"{provider}:{name}"
            try:
                own = registry.find(kind, full)
                if kind != "migrators" and registry.find(kind, name) is not own:
                    notes.append(
                        f"NOTE: {name!r} is taken by a built-in. Use {full!r}, or tl.register."
                    )
            except tl.TapeloomError as error:
                notes.append(f"NOTE: {error}")
    return notes
