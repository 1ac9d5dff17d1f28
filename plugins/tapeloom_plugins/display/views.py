"""How a history, a summary and a profile look, in a terminal and in a notebook."""

from collections.abc import Mapping, Sequence
from html import escape

from tapeloom.extend import Profile, Summary
from tapeloom_plugins.display.tables import as_html, as_shape, as_text

_MOST_RECORDS = 50  # A longer history would fill the screen, so it shows only its two ends.
_RECORDS_AT_EACH_END = 10


def show(table: Summary | Profile | list[dict[str, float]], *, html: bool) -> str:
    """Return a summary, a profile or a history as text or HTML."""
    if isinstance(table, Summary):
        return _summary(table, html=html)
    return _profile(table, html=html) if isinstance(table, Profile) else _history(table, html=html)


def _history(history: list[dict[str, float]], *, html: bool) -> str:
    """Return a table with a row for each record."""
    keys = list(dict.fromkeys(key for record in history for key in record))
    records: Sequence[Mapping[str, float | str]] = history
    if len(history) > _MOST_RECORDS:
        gap = dict.fromkeys(keys, "...")
        records = [*history[:_RECORDS_AT_EACH_END], gap, *history[-_RECORDS_AT_EACH_END:]]
    cells = [keys, *([_cell(record.get(key, "")) for key in keys] for record in records)]
    return as_html(cells) if html else as_text(cells)


def _cell(value: float | str) -> str:
    return f"{value:.5g}" if isinstance(value, float) else str(value)


def _summary(summary: Summary, *, html: bool) -> str:
    """Return a table with a row for each node, followed by the totals."""
    cells = [["node", "layer", "output", "parameters", "from"]]
    for row in summary.rows:
        shape = as_shape(row.shape)
        cells.append([row.name, row.layer, shape, f"{row.parameters:,}", ", ".join(row.inputs)])
    totals = f"{summary.parameters:,} parameters."
    if summary.arena_bytes is not None:
        sizes = ", ".join(f"{axis}={size}" for axis, size in summary.sizes.items())
        totals += f" Training arena{sizes and ' at '}{sizes}: {summary.arena_bytes:,} bytes"
        totals += f" ({summary.live_bytes:,} live at once)."
    return _with_totals(cells, totals, html=html)


def _profile(profile: Profile, *, html: bool) -> str:
    """Return a table with a row for each node that does work, followed by the total."""
    total = sum(row.forward + row.backward for row in profile.rows)
    cells = [["node", "layer", "forward, µs", "backward, µs", "share", "no kernel, because"]]
    for row in profile.rows:
        times = [
            f"{seconds * 1e6:,.1f}" if seconds else "" for seconds in (row.forward, row.backward)
        ]
        share = f"{(row.forward + row.backward) / (total or 1):.0%}"
        cells.append([row.name, row.layer, *times, share, row.without_kernel])
    shapes = ", ".join(f"{name}{shape}" for name, shape in profile.shapes.items())
    totals = f"{total * 1e6:,.1f} µs for {shapes} on the {profile.backend} backend."
    return _with_totals(cells, totals, html=html)


def _with_totals(cells: Sequence[Sequence[str]], totals: str, *, html: bool) -> str:
    if not html:
        return f"{as_text(cells)}\n{totals}"
    table = f'<div style="max-height:30em;overflow:auto">{as_html(cells)}</div>'
    return f"{table}<p>{escape(totals)}</p>"
