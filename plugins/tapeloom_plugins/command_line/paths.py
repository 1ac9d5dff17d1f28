"""Paths on the command line."""

from typing import Any

import click


class NamedPath(click.Path):
    """A path that is not empty. An unset shell variable would otherwise mean the working folder."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if value == "":
            self.fail("The path is empty. Name a file or folder.", param, ctx)
        return super().convert(value, param, ctx)
