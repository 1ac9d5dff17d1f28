"""The `tapeloom` program. It finds commands in the registry, and prints errors briefly."""

import codecs
import io
import logging
import os
import sys
import warnings
from typing import Any

import click

import tapeloom as tl
from tapeloom.extend import registry


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        names = set()
        for entry in registry.entries("commands"):
            try:
                if isinstance(entry.load(), click.Command):
                    names.add(entry.name)
            except tl.PluginError:  # `tapeloom plugins` reports it.
                continue
        return sorted(names)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command:
        command = registry.find("commands", cmd_name)
        if not isinstance(command, click.Command):
            raise tl.PluginError(
                f"The command {cmd_name!r} should be a click command, but is {command!r}."
            )
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        rows = []
        for name in self.list_commands(ctx):
            try:
                rows.append((name, self.get_command(ctx, name).get_short_help_str(70)))
            except tl.PluginError as error:  # Two plugins claim this name.
                rows.append((name, str(error)))
        with formatter.section("Commands"):
            formatter.write_dl(rows)


@click.group(
    cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "show_default": True}
)
@click.version_option(tl.__version__, prog_name="tapeloom")
def program() -> None:
    """Train small neural networks on the machine that will use them."""


def _show_warning(message: Warning | str, *_: object, **__: object) -> None:
    click.echo(f"Warning: {message}", err=True)


def _replacement(error: Any) -> tuple[str | bytes, int]:
    """Return what to print for text that cannot be encoded: a file name's own bytes, or escapes."""
    try:
        return codecs.lookup_error("surrogateescape")(error)
    except UnicodeError:
        return codecs.backslashreplace_errors(error)


def _print_any_text() -> None:
    """Write UTF-8 to files and pipes, since the locale's encoding may lack the user's letters."""
    codecs.register_error("tapeloom", _replacement)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding=None if stream.isatty() else "utf-8", errors="tapeloom")


def main() -> None:
    """Run the program. Unlike the library, it prints notices and warnings."""
    _print_any_text()
    notices = logging.getLogger("tapeloom")
    notices.addHandler(logging.StreamHandler())
    notices.setLevel(logging.INFO)
    warnings.showwarning = _show_warning
    try:
        program(prog_name="tapeloom")
    except (tl.TapeloomError, OSError, MemoryError) as error:
        if os.environ.get("TAPELOOM_TRACEBACK"):
            raise
        click.echo(f"Error: {str(error) or 'There is not enough memory.'}", err=True)
        sys.exit(1)
