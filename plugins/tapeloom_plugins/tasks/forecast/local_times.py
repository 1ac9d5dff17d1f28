"""Showing a forecast in the zone of its series."""

import collections
from collections.abc import Sequence
from typing import TypeVar

import attrs

from tapeloom_plugins.tasks.forecast.cleaning import Track
from tapeloom_plugins.tasks.forecast.clock import spell
from tapeloom_plugins.tasks.forecast.results import Forecast
from tapeloom_plugins.tasks.forecast.zones import spell_with_offsets, to_local

Result = TypeVar("Result", bound=Forecast)


def with_local_time(result: Result, tracks: Sequence[Track]) -> Result:
    """Add what the clocks of each series' zone show, if any has one."""
    zoned = {track.name: track for track in tracks if track.home is not None}
    if result.time is None or result.time.dtype.kind != "M" or not zoned:
        return result
    entries = collections.defaultdict(list)
    for index, name in enumerate(result.series.tolist()):
        if name in zoned:
            entries[zoned[name].home].append(index)
    local = result.time.copy()
    for zone, indices in entries.items():
        assert zone is not None
        local[indices] = to_local(result.time[indices], zone)
    on_calendar = all(track.zone is not None for track in zoned.values())
    return attrs.evolve(result, local_time=local, on_local_calendar=on_calendar)


def spelled_times(result: Forecast) -> list[str]:
    """Return a forecast's times as text: the local date and time, or the time with its offset."""
    assert result.time is not None
    if result.local_time is None or result.on_local_calendar:
        return spell(result.columns()["time"])
    return spell_with_offsets(result.local_time, result.time)
