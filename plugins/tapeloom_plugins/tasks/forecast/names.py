"""Which rows of a table belong to which series, when a name has several spellings."""

import collections
import unicodedata
from collections.abc import Collection

import numpy as np

import tapeloom as tl
from tapeloom_plugins.tasks.table_files import Table
from tapeloom_plugins.tasks.table_files.cells import shown

_CODES = ("NA", "na")  # North America or Namibia, since a series' name cannot be missing.


def rows_by_series(
    table: Table, column: str, times: tl.Array | None, known: Collection[str]
) -> dict[str, list[int]]:
    """Return the rows of each series, in the order of their first rows.

    Names that differ only in case, spacing or a final stop are one series if they share no time,
    unless the model knows them apart. It goes by the spelling among `known`, or the commonest.
    """
    members: dict[str, list[int]] = {}
    for index, name in enumerate(table.texts(column, keeping=_CODES)):
        if name is None:
            raise tl.UsageError(
                f"{table.where(index, column)} is empty or marks a missing value, but must name "
                "a series."
            )
        members.setdefault(name, []).append(index)
    for code in _CODES:
        if code in members:
            table.note(f"Column {column!r}: {code!r} was read as the name of a series.")
    trained, joined = _by_key(known), dict[str, list[int]]()
    for key, spellings in _by_key(members).items():
        usual = trained.get(key) or [max(spellings, key=lambda name: len(members[name]))]
        parts = [members[name] for name in spellings]
        if len(usual) > 1 or not _share_no_time(parts, times):
            joined |= dict(zip(spellings, parts, strict=True))
            if len(spellings) > 1:
                alike = " and ".join(map(shown, spellings))
                table.note(f"Column {column!r}: {alike} look alike, but are separate series.")
            continue
        joined[usual[0]] = sorted(row for part in parts for row in part)
        if others := [shown(name) for name in spellings if name != usual[0]]:
            table.note(f"Column {column!r}: read {' and '.join(others)} as {shown(usual[0])}.")
    return dict(sorted(joined.items(), key=lambda item: item[1][0]))


def _by_key(names: Collection[str]) -> dict[str, list[str]]:
    groups = collections.defaultdict(list)
    for name in names:
        words = unicodedata.normalize("NFKC", name).casefold().split()
        groups[" ".join(words).removesuffix(".")].append(name)
    return groups


def _share_no_time(parts: list[list[int]], times: tl.Array | None) -> bool:
    if len(parts) == 1 or times is None:
        return len(parts) == 1
    every = np.concatenate([np.unique(times[rows]) for rows in parts])
    return len(np.unique(every)) == len(every)
