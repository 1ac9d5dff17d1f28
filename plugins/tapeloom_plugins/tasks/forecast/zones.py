"""Moving between UTC and the clocks of a time zone."""

import collections
import datetime
import functools
import zoneinfo
from collections.abc import Iterable

import numpy as np

import tapeloom as tl

_REGIONS = ("Africa/", "America/", "Asia/", "Atlantic/", "Australia/", "Europe/", "Pacific/")
_available = functools.cache(zoneinfo.available_timezones)


class RecordedZone(datetime.tzinfo):
    """A zone of which only some offsets are known, as in a file. Each holds until the next.

    It never reaches a user, so only `to_local` reads it, and not `datetime`.
    """

    def __init__(self, times: tl.Array, offsets: tl.Array) -> None:
        order = np.argsort(times)[: max(1, np.isfinite(times).sum())]
        changes = order[np.append(True, offsets[order][1:] != offsets[order][:-1])]
        self._times, self._offsets = times[changes], offsets[changes]

    def offsets(self, times: tl.Array) -> tl.Array:
        """Return the offset at each of these times, which are in UTC."""
        found: tl.Array = self._offsets[np.searchsorted(self._times[1:], times, "right")]
        return found


def to_local(times: tl.Array, zone: datetime.tzinfo | None) -> tl.Array:
    """Return what the zone's clocks show at these times, which are in UTC."""
    if zone is None:
        return times
    if isinstance(zone, RecordedZone):
        recorded: tl.Array = times + zone.offsets(times)
        return recorded
    distinct, places = np.unique(times, return_inverse=True)
    offsets = [
        time and time.replace(tzinfo=datetime.UTC).astimezone(zone).utcoffset()
        for time in distinct.tolist()
    ]
    local: tl.Array = times + np.array(offsets, "timedelta64[us]")[places]
    return local


def to_utc(local: tl.Array, zone: datetime.tzinfo | None) -> tl.Array:
    """Undo `to_local`. A time that the clocks skip moves forward."""
    if zone is None:
        return local
    # The offset depends on the answer, so a first guess finds it.
    guess = local - (to_local(local, zone) - local)
    times = local - (to_local(guess, zone) - guess)
    found: tl.Array = np.where(to_local(times, zone) == local, times, np.maximum(guess, times))
    return found


def changes_of(zone: datetime.tzinfo) -> tuple[tl.Array, tl.Array]:
    """Return when the clocks change from 1970 to 2100, and the offsets around those times."""
    days = np.arange("1970", "2100", dtype="M8[D]").astype("M8[us]")
    changing = days[:-1][np.diff(to_local(days, zone) - days).astype(bool)]
    times = np.append(days[0], changing[:, None] + np.arange(97) * np.timedelta64(15, "m"))
    offsets = to_local(times, zone) - times
    changes = np.flatnonzero(np.diff(offsets)) + 1
    return times[changes], offsets[np.append(0, changes)]


def zone_named(name: str) -> datetime.tzinfo:
    """Return the zone with a name such as `Europe/Berlin` or `+0530`."""
    fixed = name[0] in "+-" and datetime.datetime.strptime(name, "%z").tzinfo
    return fixed or zoneinfo.ZoneInfo(name)


def matching(names: Iterable[str], zone: datetime.tzinfo, times: tl.Array) -> list[str]:
    """Return the names of the zones that agree with `zone` at these sorted times."""
    changes = np.flatnonzero(np.diff(to_local(times, zone) - times))[-8:]
    probes = times[np.r_[changes, changes + 1, 0 : len(times) : 1 + len(times) // 16, -1]]
    local = to_local(probes, zone)
    return [name for name in names if (to_local(probes, zone_named(name)) == local).all()]


def name_of(zone: datetime.tzinfo, times: tl.Array, likely: Iterable[str]) -> str:
    """Name the zone of these sorted times. A file has only offsets, but their changes tell it.

    Of the zones that changed at the same times, it is one that goes on as most of them do.
    """
    if str(zone) in _available():
        return str(zone)
    if np.ptp(to_local(times, zone) - times):
        regional = sorted(name for name in _available() if name.startswith(_REGIONS))
        names = matching(likely, zone, times) or matching(regional, zone, times)
        year, alike = times[-1] + np.arange(366).astype("m8[D]"), collections.defaultdict(list)
        for name in names:
            alike[to_local(year, zone_named(name)).tobytes()].append(name)
        if alike:
            return max(alike.values(), key=len)[-1]
    offset = (to_local(times[-1:], zone) - times[-1:]).item()
    return datetime.time(tzinfo=datetime.timezone(offset)).strftime("%z")


def times_of_day(times: tl.Array) -> int:
    """Count the different times of day."""
    return len(np.unique(times - times.astype("datetime64[D]")))
