"""Moving between UTC and the clocks of a time zone."""

import datetime

import numpy as np

import tapeloom as tl


class RecordedZone(datetime.tzinfo):
    """A zone of which only some offsets are known, as in a file. Each holds until the next."""

    def __init__(self, times: tl.Array, offsets: tl.Array) -> None:
        order = np.argsort(times)[: max(1, np.isfinite(times).sum())]
        changes = order[np.append(True, offsets[order][1:] != offsets[order][:-1])]
        self._times, self._offsets = times[changes], offsets[changes]

    def __getinitargs__(self) -> tuple[tl.Array, tl.Array]:
        return self._times, self._offsets

    def offsets(self, times: tl.Array) -> tl.Array:
        """Return the offset at each of these times, which are in UTC."""
        found: tl.Array = self._offsets[np.searchsorted(self._times[1:], times, "right")]
        return found

    def utcoffset(self, time: datetime.datetime | None) -> datetime.timedelta | None:
        if time is None:
            return None
        local = np.array([time.replace(tzinfo=None)], "datetime64[us]")
        offset: datetime.timedelta = (local - to_utc(local, self))[0].item()
        return offset

    def dst(self, time: datetime.datetime | None) -> datetime.timedelta:
        return datetime.timedelta()

    def tzname(self, time: datetime.datetime | None) -> None:
        return None


def to_local(times: tl.Array, zone: datetime.tzinfo) -> tl.Array:
    """Return what the zone's clocks show at these times, which are in UTC."""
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


def spell_with_offsets(local: tl.Array, times: tl.Array) -> list[str]:
    """Return local times as text such as `2024-07-01 13:00:00+02:00`. `times` are those in UTC."""
    pairs = zip(local.tolist(), (local - times).tolist(), strict=True)
    return [str(time.replace(tzinfo=datetime.timezone(offset))) for time, offset in pairs]


def times_of_day(times: tl.Array) -> int:
    """Count the different times of day."""
    return len(np.unique(times - times.astype("datetime64[D]")))
