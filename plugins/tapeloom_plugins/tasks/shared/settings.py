"""Declaring and checking the settings of a task, which are the fields of an attrs class."""

from typing import Any

import attrs

from tapeloom.extend import checked


def setting(default: object, description: str) -> Any:
    """Return an attrs field. `description` becomes the help of its command-line flag."""
    return attrs.field(default=default, metadata={"help": description})


def check_fields(settings: object, declared_by: type) -> None:
    """Check each field against its annotation, and store the value in its plain form.

    Only the fields of `declared_by` are checked, so that a user's subclass may add any others.
    """
    for field in attrs.fields(declared_by):
        value = checked(field.name, getattr(settings, field.name), field.type)
        object.__setattr__(settings, field.name, value)
