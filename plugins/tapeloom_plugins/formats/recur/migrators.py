"""One step for each version of the format, on the dict of a file's decoded keys.

recur's arithmetic changed between versions, and no key records it. So a step that crosses such
a change writes the older behaviour down, under `legacy.`, for the importer to set on the cell.
"""

from collections.abc import Callable

import tapeloom as tl
from tapeloom.extend import migrate
from tapeloom_plugins.formats.recur.fields import (
    FORMAT,
    HAS_BOTTOM_LAYER,
    PREFIXED,
    VERSION,
    VERSION_KEY,
    Fields,
    check,
    has_group,
)

_BIAS_FLAG, _AMBIGUOUS_FLAG, _ZERO_TINY_FLAG, _CLAMP_FLAG = 4, 512, 1 << 18, 1 << 19


def upgraded(fields: Fields) -> Fields:
    """Return a file's keys as version 10 has them, complete and checked."""
    stored = fields.setdefault(VERSION_KEY, 0)
    fields = migrate(FORMAT, fields, stored, VERSION)
    fields = {"net.bias": 1, "net.clockwork_cycles": 0} | fields
    if has_group(fields, "bottom_layer"):
        fields.setdefault("bottom_layer.learn_rate_scale", 1.0)
    check(fields)
    return fields


def _step(version: int) -> Callable[[Callable[[Fields], Fields | None]], tl.Migrator]:
    return lambda step: tl.Migrator(FORMAT, version, step)


def _clear_flag(fields: Fields, key: str, flag: int) -> bool:
    """Clear a flag, and return whether it was set."""
    was_set = bool(fields.get(key, 0) & flag)
    if was_set:
        fields[key] &= ~flag
    return was_set


@_step(0)
def from_0(fields: Fields) -> None:
    """Version 1 was never written. A file that claims it is read as version 0."""


@_step(1)
def from_1(fields: Fields) -> None:
    """Version 2 stores the output layer's rate, and gives a flag a new meaning."""
    if "depth" in fields and fields.get("hidden_size"):
        fields.setdefault("ho_scale", fields.get("output_size", 0) / fields["hidden_size"])
    if _clear_flag(fields, "flags", _CLAMP_FLAG):
        fields["flags"] |= _ZERO_TINY_FLAG


@_step(2)
def from_2(fields: Fields) -> None:
    """Version 3 stores the threshold below which an error has vanished."""
    if "depth" in fields:
        fields.setdefault("min_error_factor", 1e-12 * fields.get("h_size", 0))


@_step(3)
def from_3(fields: Fields) -> Fields:
    """Version 4 prefixes the keys, and brings the bottom layer."""
    if prefixed := [key for key in fields if "." in key]:
        raise tl.FileError(f"Its version is under 4, or missing, yet it has the key {prefixed[0]}.")
    _clear_flag(fields, "flags", _AMBIGUOUS_FLAG | HAS_BOTTOM_LAYER)
    return {PREFIXED.get(key, key): value for key, value in fields.items()}


@_step(4)
def from_4(fields: Fields) -> None:
    """Version 5 settles the bottom layer's flag. Until then only its keys can be trusted."""
    _clear_flag(fields, "net.flags", _AMBIGUOUS_FLAG | HAS_BOTTOM_LAYER)
    if has_group(fields, "bottom_layer") and "net.flags" in fields:
        fields["net.flags"] |= HAS_BOTTOM_LAYER


@_step(5)
def from_5(fields: Fields) -> None:
    """Version 6 stops taking a penalty off each unit's sum."""
    fields["legacy.penalty"] = 1e-4


@_step(6)
def from_6(fields: Fields) -> None:
    """Version 7 always has a bias, and brings clockwork."""
    _clear_flag(fields, "net.flags", _BIAS_FLAG)
    fields.setdefault("net.bias", 1)


@_step(7)
def from_7(fields: Fields) -> None:
    """Version 8 loosens the input's soft clip, and drops the hidden one and clockwork."""
    fields.update({"legacy.input_limit": 4.0, "legacy.hidden_limit": 16.0})
    fields.setdefault("net.clockwork_cycles", fields.pop("net.clock_rates", 0))


@_step(8)
def from_8(fields: Fields) -> None:
    """Version 9 brings presynaptic noise."""
    fields.setdefault("net.presynaptic_noise", 0.0)


@_step(9)
def from_9(fields: Fields) -> None:
    """Version 10 brings a choice of activation, and rectifies the bottom layer."""
    fields.setdefault("net.activation", 1)
    fields["legacy.linear_bottom"] = True
